"""One metric of one run, over its checkpoints."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from ckpteval.config.directions import Direction
from ckpteval.core.records import Metric, Result


@dataclass(eq=False, slots=True)
class Point:
    step: int
    epoch: float | None
    metric: Metric
    result: Result

    @property
    def value(self) -> float:
        return self.metric.value

    @property
    def stored_name(self) -> str:
        """The metric's name in its result, which a table may show in two parts."""
        return next(name for name, each in self.result.metrics.items() if each is self.metric)


@dataclass(eq=False)
class Curve:
    run: str
    task: str
    metric: str
    direction: Direction | None
    points: list[Point] = field(default_factory=list)
    """Ascending by step."""
    chosen_by: "Curve | None" = None
    """For a task on the best checkpoints, the primary curve: a test set must not choose."""

    @property
    def name(self) -> str:
        return f"{self.task}/{self.metric}"

    @cached_property
    def ranked(self) -> list[Point]:
        """Empty where the direction is unknown."""
        if self.chosen_by:
            own = {point.step: point for point in self.points}
            return [own[point.step] for point in self.chosen_by.ranked if point.step in own]
        return self.direction.ranked(self.points, lambda p: p.value) if self.direction else []

    @property
    def best(self) -> Point | None:
        return self.ranked[0] if self.ranked else None


def by_run(curves: Iterable[Curve]) -> dict[str, list[Curve]]:
    grouped = defaultdict(list)
    for curve in curves:
        grouped[curve.run].append(curve)
    return dict(grouped)


def identity(result: Result) -> str:
    """Tells a run's results apart, even one that was deleted from the one computed in its place."""
    return f"{result.step} {result.task_key[:12]} {result.provenance.finished}"
