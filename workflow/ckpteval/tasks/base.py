"""The contract of a task type."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ckpteval.core.digest import digest
from ckpteval.core.records import Metric, PlannedCheckpoint
from ckpteval.core.settings import Select, Settings
from ckpteval.tasks.requests import Classifier, Embedder, Engine

Example = dict[str, Any]
"""Keys that start with "_" say where something is, and are no part of the task's key."""


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Metric]
    samples: list[dict[str, Any]] = field(default_factory=list)
    """One per example, with all that it takes to compute the metrics again."""
    truncated: int = 0
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    examples_key: str | None = None


class Subject(Protocol):
    """The checkpoint under evaluation. It loads on demand, and notes what each task reads."""

    member: PlannedCheckpoint
    output_dir: Path

    def engine(self, *, chat: bool, generates: bool = False) -> Engine: ...

    def classifier(self) -> Classifier: ...

    def embedder(self) -> Embedder: ...

    def logged(self) -> dict[str, float]: ...

    def unload(self) -> None:
        """Leave the device's memory to another process."""

    def model(self) -> Any:
        """The model, for code that may change it: later tasks get a fresh one."""

    def tokenizer(self) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def device(self) -> str: ...

    def run_args(self) -> dict[str, Any]: ...

    def run_dir(self) -> Path: ...

    def path(self) -> Path:
        """The checkpoint itself. The files directly in it then count as read."""

    def seed(self, *, with_torch: bool) -> None:
        """Reset the global random generators."""


class Task(Settings):
    """A task's settings, and how to run it.

    A task is known by its examples and its other settings, never by its name or its files' paths.
    """

    VERSION: ClassVar[int] = 1
    """Raise it to outdate every stored result. corrections/faults.py outdates only some."""
    NOT_IN_KEY: ClassVar[frozenset[str]] = frozenset({"type", "select", "higher_is_better"})
    """Settings that cannot change a score, or whose whole effect is in the examples."""
    RUNS_USER_CODE: ClassVar[bool] = False
    HAS_SUBTASKS: ClassVar[bool] = False
    """Whether metrics are stored as "subtask/metric", with their directions in the result."""

    type: str
    select: Select | None = None
    """Narrows the source's selection for this task."""
    higher_is_better: bool | dict[str, bool] | None = None
    """The direction of all this task's metrics, or of each by name, where names do not tell."""

    @abstractmethod
    def files(self) -> list[Path]:
        """The local files that `prepare` reads. A watcher prepares again when one changes."""

    @abstractmethod
    def prepare(self) -> list[Example]:
        """Read and check all input, as plain JSON data. Runs on the controller, without torch."""

    @abstractmethod
    def evaluate(self, examples: list[Example], subject: Subject) -> Scores: ...

    @abstractmethod
    def preview(self, examples: list[Example]) -> dict[str, str]:
        """What `ckpteval check` shows of the task."""

    def files_named_in(self, examples: list[Example]) -> list[str]:
        """Further files that `prepare` has read, such as images."""
        return []

    def metric_names(self) -> Collection[str] | None:
        """None where only running the task tells."""
        return None

    def key(self, examples: list[Example]) -> str:
        content = [{k: v for k, v in each.items() if k[0] != "_"} for each in examples]
        return self._key(content, leave_out=self.NOT_IN_KEY)

    def earlier_key(self, examples: list[Example]) -> str | None:
        """The key that these rows had before revision 1, if that left out a part of them."""
        return None

    def outputs_key(self, examples: list[Example]) -> str | None:
        """The key of what the model produces, for tasks that can score it again later."""
        return None

    def rescore(self, examples: list[Example], samples: list[dict[str, Any]]) -> Scores:
        """Score the samples of a result that has the same `outputs_key`."""
        raise NotImplementedError

    def _key(self, content: object, leave_out: frozenset[str]) -> str:
        # Leaving defaults out lets a later release add settings without outdating any result.
        settings = self.model_dump(mode="json", exclude=set(leave_out), exclude_defaults=True)
        return digest([self.type, self.VERSION, settings, content])
