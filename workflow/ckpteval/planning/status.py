"""The state of each result: one for every task on every checkpoint."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self

from ckpteval.checkpoints.catalog import Checkpoint, Key, Run
from ckpteval.config.schema import Config
from ckpteval.core.activity import Activity
from ckpteval.core.parts import Part
from ckpteval.core.records import Failure, PlannedTask, Result

Work = Literal["evaluate", "rescore", "judge", "read", "hash"]
"""What is left to do: run the task, score or judge its stored outputs, read what the trainer
logged, or only hash the weights."""


class State(StrEnum):
    DONE = "done"
    PENDING = "pending"
    RUNNING = "running"
    INCOMPLETE = "incomplete"
    FAILED = "failed"
    LOST = "lost"
    STALE = "stale"


@dataclass(frozen=True, slots=True)
class Stored:
    results: Sequence[Result] = ()
    """Oldest first."""
    damaged_files: Sequence[str] = ()
    damaged_results: Mapping[str, str] = field(default_factory=dict)
    """A damaged file of each result whose metrics can still be read, by the result's key."""
    corrected: Mapping[str, str] = field(default_factory=dict)
    """Why a correction outdates each of these results, by the result's key."""
    failures: Mapping[str, Failure] = field(default_factory=dict)
    activities: Sequence[Activity] = ()
    """What each job that is at this checkpoint says that it is doing."""
    parts: Sequence[Part] = ()


@dataclass(frozen=True, slots=True)
class Outcome:
    state: State
    reason: str = ""
    result: Result | None = None
    """The current result where done; the outdated one where stale."""
    details: str = ""
    work: Work | None = None
    correction: str | None = None
    """The correction for which an earlier result is to be replaced."""
    unjudged: Result | None = None
    """The result whose outputs wait for the task's judge."""
    parts: Sequence[Part] = ()
    """The stored parts that a job would go on from."""

    def key_for(self, task: PlannedTask) -> str:
        """The task key under which this outcome's next result, or its failure, is stored."""
        return (task.judged if self.unjudged else task).key


@dataclass(frozen=True, slots=True)
class CheckpointStatus:
    run: Run
    checkpoint: Checkpoint
    stored: Stored
    outcomes: dict[str, Outcome]
    """By task. A task that is neither selected nor evaluated here has none."""
    selected: Collection[str] = ()
    is_requested: bool = False
    is_best_so_far: bool = False
    """Whether a task with `select: {best}` will run here unless a pending result is better."""

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def epoch(self) -> float | None:
        return self.checkpoint.record.epoch

    @property
    def path(self) -> str:
        return self.checkpoint.record.path

    @property
    def label(self) -> str:
        return f"{self.run.name}@{self.step}"

    @property
    def key(self) -> Key:
        return self.checkpoint.key

    @property
    def has_work(self) -> bool:
        return any(outcome.work for outcome in self.outcomes.values())

    @property
    def needs_weights(self) -> bool:
        return any(outcome.work in ("evaluate", "hash") for outcome in self.outcomes.values())

    def results(self, state: State = State.DONE) -> dict[str, Result]:
        return {t: o.result for t, o in self.outcomes.items() if o.state == state and o.result}

    def scored(self) -> dict[str, Result]:
        """The results in the tables: those that are done, or lack only their judge's grades."""
        return {
            task: result
            for task, each in self.outcomes.items()
            if (result := each.result if each.state == State.DONE else each.unjudged)
        }

    def unjudged(self) -> dict[str, Result]:
        return {t: o.unjudged for t, o in self.outcomes.items() if o.work and o.unjudged}

    def tasks_in(self, state: State) -> list[str]:
        return [task for task, outcome in self.outcomes.items() if outcome.state == state]

    def only(self, keeps: Callable[[Key, str], bool]) -> Self:
        return replace(
            self, outcomes={t: o for t, o in self.outcomes.items() if keeps(self.key, t)}
        )


def best_first(
    config: Config, statuses: Iterable[CheckpointStatus], metric: str | None = None
) -> list[CheckpointStatus]:
    """The checkpoints that have this task/metric, or else `primary`, ranked by it.

    The list is empty if the metric's direction is unknown.
    """
    if (name := metric or config.primary) is None:
        return []
    definition = config.definition(name)
    scored = [(s, value) for s in statuses if (value := definition.value(s.scored())) is not None]
    part = definition.parts[0]
    told = scored[0][0].scored()[part.task].higher_is_better.get(part.metric) if scored else None
    if (direction := config.direction(*name.partition("/")[::2], told)) is None:
        return []
    return [status for status, _ in direction.ranked(scored, lambda pair: pair[1])]


def awaits_primary(config: Config, status: CheckpointStatus) -> bool:
    """Whether work is left that may yet give the checkpoint its value of `primary`."""
    if config.primary is None:
        return False
    definition = config.definition(config.primary)
    has_work = any(each.work for task in definition.tasks if (each := status.outcomes.get(task)))
    return has_work and definition.value(status.scored()) is None


def tally(statuses: Iterable[CheckpointStatus]) -> Counter[State]:
    return Counter(outcome.state for status in statuses for outcome in status.outcomes.values())


def outcomes_in(
    statuses: Iterable[CheckpointStatus], state: State
) -> Iterator[tuple[CheckpointStatus, str, Outcome]]:
    return ((s, task, s.outcomes[task]) for s in statuses for task in s.tasks_in(state))
