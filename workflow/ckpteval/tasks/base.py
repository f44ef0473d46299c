"""The base classes of task types, and what a task can ask of a checkpoint."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from ckpteval.core.digest import digest
from ckpteval.core.records import Metric, PlannedCheckpoint, Result
from ckpteval.core.settings import Select, Settings
from ckpteval.tasks.requests import AnyRequest, Classifier, Embedder

Example = dict[str, Any]
"""The input for one row. Fields that start with "_", such as paths, are left out of the key."""

Sample = dict[str, Any]
"""One example's scores, as plain JSON data."""


@dataclass(frozen=True)
class Scores:
    """A task's outcome on one checkpoint. `Result` describes the fields."""

    metrics: dict[str, Metric]
    samples: list[Sample] = field(default_factory=list)
    truncated: int = 0
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    examples_key: str | None = None


class CheckpointReader(Protocol):
    """A task's access to the checkpoint. `LoadedCheckpoint` implements and describes it."""

    planned: PlannedCheckpoint
    output_dir: Path

    def classifier(self) -> Classifier: ...
    def embedder(self) -> Embedder: ...
    def logged(self) -> dict[str, float]: ...
    def unload(self) -> None: ...
    def model(self) -> Any: ...
    def tokenizer(self) -> Any: ...
    def state_dict(self) -> dict[str, Any]: ...
    def device(self) -> str: ...
    def run_args(self) -> dict[str, Any]: ...
    def run_dir(self) -> Path: ...
    def path(self) -> Path: ...
    def seed(self, *, with_torch: bool) -> None: ...


class Task(Settings):
    """A task's settings, and the three steps that evaluate it: `requests`, `score`, `summarize`.

    Results are stored under a key of the examples and settings, so renaming a task or moving its
    files computes nothing again.
    """

    VERSION: ClassVar[int] = 1
    """Raising this outdates all the type's results. corrections/faults.py outdates only some."""
    NOT_IN_KEY: ClassVar[frozenset[str]] = frozenset({"type", "select", "higher_is_better"})
    """Settings that cannot change a score, or whose whole effect is in the examples."""
    METRICS: ClassVar[tuple[str, ...]] = ()
    """The names of the metrics. It is empty if they are known only once the task has run."""
    RUNS_USER_CODE: ClassVar[bool] = False
    NEEDS_WEIGHTS: ClassVar[bool] = True
    """A task that does not takes no job slot: it runs where the command was typed."""
    HAS_SUBTASKS: ClassVar[bool] = False
    """Whether metrics are stored as "subtask/metric", with their directions in the result."""

    type: str
    select: Select | None = None
    """Runs this task on only some of its source's checkpoints."""
    higher_is_better: bool | dict[str, bool] | None = None
    """Whether higher is better: for all of this task's metrics, or for each by name."""

    def files(self) -> list[Path]:
        """List the local files that `prepare` reads. A watcher prepares again when one changes."""
        return []

    def reads_only_files(self) -> bool:
        """Whether `prepare` depends only on its settings, `files` and `files_named_in`.

        A later command then takes the examples of an earlier one, until one of those changes.
        """
        return False

    def prepare(self) -> list[Example]:
        """Read and check all input, as plain JSON data. The controller runs this, without torch."""
        return []

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {}

    def example_count(self, prepared: list[Example]) -> int:
        return len(prepared)

    def first_rows(self, prepared: list[Example], count: int) -> tuple[Self, list[Example]]:
        """Return this task and its examples, cut to their first rows for `ckpteval try`."""
        return self, prepared[:count]

    def examples_for(self, prepared: list[Example], checkpoint: CheckpointReader) -> list[Example]:
        """Return the examples to evaluate. A type overrides this if only a job can list them."""
        return prepared

    @abstractmethod
    def requests(self, example: Example) -> Sequence[AnyRequest]:
        """Step 1: say what the model has to compute for one example."""

    @abstractmethod
    def score(self, example: Example, answers: Sequence[Any]) -> Sample:
        """Step 2: score one example from the answers, which are in the order of its requests."""

    @abstractmethod
    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        """Step 3: compute the metrics from the examples' scores. This needs no model or torch."""

    def finish(self, examples: list[Example], scores: Scores) -> Scores:
        """Add what is computed from the finished samples alone, such as the categories of `by`."""
        return scores

    def summarize_some(
        self, prepared: list[Example], samples: Mapping[int, Sample], metrics: Collection[str]
    ) -> Scores:
        """Compute at least these metrics of some examples alone. `samples` are by index."""
        scores = self.summarize(prepared, list(samples.values()))
        if scores.metrics.keys() >= set(metrics):
            return scores
        return self.finish([prepared[index] for index in samples], scores)

    def finishing_often(self) -> AbstractContextManager[None]:
        """Within this, `finish` gets the same samples again and again, and may keep its work."""
        return nullcontext()

    def uses_chat(self) -> bool:
        return False

    def generates(self, examples: list[Example]) -> bool:
        """Check whether the task has the model write text."""
        return False

    def files_named_in(self, examples: list[Example]) -> list[str]:
        return []

    def metric_names(self) -> Collection[str] | None:
        return self.METRICS or None

    def direction(self, metric: str) -> bool | None:
        """Say whether more of a metric is better, where the type knows more than the name tells."""
        return None

    def split_metric(self, name: str) -> tuple[str, str | None]:
        """Split a name such as `acc.algebra` into the metric and its category, if it has one."""
        return name, None

    def key(self, examples: list[Example]) -> str:
        content = [{k: v for k, v in each.items() if k[0] != "_"} for each in examples]
        return self._key(content, leave_out=self.NOT_IN_KEY)

    def earlier_key(self, examples: list[Example]) -> str | None:
        """Return the key that these rows had before revision 1, if it was a different one."""
        return None

    def outputs_key(self, examples: list[Example]) -> str | None:
        """Return a key for the model's outputs alone. None means that `key` is that key."""
        return None

    def rescore(self, examples: list[Example], stored: list[Sample], earlier: Result) -> Scores:
        """Score the samples of a result with the same outputs. Tasks with rows implement this."""
        raise NotImplementedError

    def score_again(self, example: Example, sample: Sample) -> Sample:
        """Bring a sample of a task with the same `outputs_key` up to date with this one."""
        return sample

    def _key(self, content: object, leave_out: frozenset[str]) -> str:
        # Leaving defaults out lets a later release add settings without outdating any result.
        settings = self.model_dump(mode="json", exclude=set(leave_out), exclude_defaults=True)
        return digest([self.type, self.VERSION, settings, content])


class WholeTask(Task):
    """A task that cannot be divided into examples. It has `evaluate` in place of the steps."""

    @abstractmethod
    def evaluate(self, examples: list[Example], checkpoint: CheckpointReader) -> Scores: ...

    def requests(self, example: Example) -> Sequence[AnyRequest]:
        return ()

    def score(self, example: Example, answers: Sequence[Any]) -> Sample:
        raise NotImplementedError

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        raise NotImplementedError


def column(samples: list[Sample], name: str) -> list[Any]:
    return [sample[name] for sample in samples]
