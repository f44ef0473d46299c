"""MetricTable: the one source of the CSVs, statistics, report, plots, trackers and metrics.json."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from ckpteval.checkpoints.catalog import Run
from ckpteval.config.composites import composites_in
from ckpteval.config.directions import Direction
from ckpteval.config.project import store_of
from ckpteval.config.schema import Config
from ckpteval.core.definitions import Component, Definition
from ckpteval.core.digest import digest
from ckpteval.core.records import Metric, Result
from ckpteval.formats.arguments import flattened
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.results.composites import CompositeMetrics
from ckpteval.tasks import TASK_TYPES

T = TypeVar("T")
Key = TypeVar("Key")

Arguments = Mapping[str, Mapping[str, Any]]
"""Each run's flattened training arguments, by the run's name."""


@dataclass(eq=False, slots=True)
class MetricRow:
    step: int
    epoch: float | None
    task: str
    """The task as the tables name it: `h.arc_easy` for a subtask of the config's task `h`."""
    metric_name: str
    metric: Metric
    result: Result
    """For a composite, which has none of its own, this is the newest of its parts' results."""
    stored_as: tuple[str, str]
    """The task's name in the config and the metric's name in the result: `h`, `arc_easy/acc`."""
    parts: "tuple[tuple[Component, MetricRow], ...]" = ()
    """What a composite is made of. It is empty for a stored metric."""

    @property
    def stored_rows(self) -> "list[MetricRow]":
        """The rows of a composite's parts, or else this row."""
        return [row for _, row in self.parts] or [self]

    @property
    def identity(self) -> str:
        """A cache key that changes when the row's result, or a composite's weights, do."""
        return _identity_of(self.parts) if self.parts else identity(self.result)

    @property
    def name(self) -> str:
        return f"{self.task}/{self.metric_name}"

    @property
    def value(self) -> float:
        return self.metric.value


@dataclass(eq=False)
class Curve:
    run: str
    task: str
    metric: str
    direction: Direction | None
    points: list[MetricRow] = field(default_factory=list)
    chosen_by: "Curve | None" = None
    """The primary curve, if the task has `select: {best}`: a test set must not choose the best."""

    @property
    def name(self) -> str:
        return f"{self.task}/{self.metric}"

    @cached_property
    def ranked(self) -> list[MetricRow]:
        """The points from best to worst. The list is empty if the direction is unknown."""
        if self.chosen_by:
            own = {point.step: point for point in self.points}
            return [own[point.step] for point in self.chosen_by.ranked if point.step in own]
        return self.direction.ranked(self.points, lambda p: p.value) if self.direction else []

    @property
    def best(self) -> MetricRow | None:
        return self.ranked[0] if self.ranked else None


class MetricTable:
    """The metrics of these checkpoints. Each part is computed on first use, and only once."""

    def __init__(self, config: Config, statuses: list[CheckpointStatus]) -> None:
        self.config, self.statuses = config, statuses
        self._rows: dict[tuple[str, int], list[MetricRow]] = {}
        self._values: dict[tuple[str, int], dict[str, float]] = {}

    @cached_property
    def trained(self) -> list[CheckpointStatus]:
        return [status for status in self.statuses if not status.run.is_reference]

    @cached_property
    def references(self) -> list[CheckpointStatus]:
        return [status for status in self.statuses if status.run.is_reference]

    def rows(self, status: CheckpointStatus) -> list[MetricRow]:
        """The checkpoint's current metrics. A row that is added here appears in every output."""
        if status.key not in self._rows:
            stored = list(_stored_rows(status, status.scored()))
            self._rows[status.key] = [*stored, *self._composite_rows(status, stored)]
        return self._rows[status.key]

    @cached_property
    def composite_metrics(self) -> CompositeMetrics:
        return CompositeMetrics(store_of(self.config))

    @cached_property
    def _composites(self) -> dict[str, Definition]:
        config = self.config
        return {name: config.definition(f"{name}/score") for name in composites_in(config)}

    def _composite_rows(
        self, status: CheckpointStatus, stored: list[MetricRow]
    ) -> Iterator[MetricRow]:
        rows = {row.stored_as: row for row in stored} if self._composites else {}
        for name, definition in self._composites.items():
            if (value := definition.value(status.scored())) is not None:
                parts = tuple((part, rows[part.task, part.metric]) for part in definition.parts)
                results = {part.task: row.result for part, row in parts}
                newest = max(results.values(), key=lambda result: result.provenance.finished)
                metric = self.composite_metrics.metric(
                    definition, value, results, _identity_of(parts)
                )
                yield replace(
                    parts[0][1],
                    task=name,
                    metric_name="score",
                    metric=metric,
                    result=newest,
                    stored_as=(name, "score"),
                    parts=parts,
                )

    def stale_rows(self, status: CheckpointStatus) -> Iterator[MetricRow]:
        return _stored_rows(status, status.results(State.STALE))

    def values(self, status: CheckpointStatus) -> dict[str, float]:
        if status.key not in self._values:
            self._values[status.key] = {row.name: row.metric.value for row in self.rows(status)}
        return self._values[status.key]

    def position(self, run: str, step: int) -> float | None:
        """The checkpoint's place on the config's `x_axis`, or None if that is unknown."""
        return self._runs[run].checkpoints[step].position(self.config.x_axis)

    @cached_property
    def _runs(self) -> dict[str, Run]:
        return {status.run.name: status.run for status in self.statuses}

    def category_of(self, row: MetricRow) -> str | None:
        """Return the value of `by` that a row is for, or None if it is for the whole task."""
        task, metric = row.stored_as
        return self.config.tasks[task].split_metric(metric)[1]

    def overall_values(self, status: CheckpointStatus) -> dict[str, float]:
        return {row.name: row.value for row in self.rows(status) if not self.category_of(row)}

    @cached_property
    def current_paths(self) -> dict[tuple[str, int], str | None]:
        """Where each checkpoint's files are now, by run and step. None if they are gone."""
        return {status.key: status.checkpoint.current_path for status in self.statuses}

    @cached_property
    def arguments(self) -> Arguments:
        runs = {status.run.name: status.run for status in self.trained}
        return {name: flattened(run.arguments) for name, run in runs.items()}

    @cached_property
    def curves(self) -> list[Curve]:
        return self.curves_of(self.trained)

    @cached_property
    def reference_curves(self) -> list[Curve]:
        return self.curves_of(self.references)

    def curves_of(self, statuses: list[CheckpointStatus]) -> list[Curve]:
        config, curves = self.config, list[Curve]()
        for run, own in grouped(statuses, lambda status: status.run.name).items():
            rows = (row for status in own for row in self.rows(status))
            for names, points in grouped(rows, lambda row: (row.task, row.metric_name)).items():
                reported = points[0].result.higher_is_better.get(points[0].stored_as[1])
                curves.append(Curve(run, *names, config.direction(*names, reported), points))
        primary = {curve.run: curve for curve in curves if curve.name == config.primary}
        for_best = config.tasks_for_best()
        for curve in curves:
            if any(row.stored_as[0] in for_best for row in curve.points[0].stored_rows):
                curve.chosen_by = primary.get(curve.run) or Curve(curve.run, "", "", None)
        return curves


def _stored_rows(status: CheckpointStatus, results: dict[str, Result]) -> Iterator[MetricRow]:
    for task, result in results.items():
        is_split = has_subtasks(result)
        for stored, metric in result.metrics.items():
            shown, name = task, stored
            if is_split and "/" in stored:
                subtask, _, name = stored.partition("/")
                shown = f"{task}.{subtask}"
            yield MetricRow(status.step, status.epoch, shown, name, metric, result, (task, stored))


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def has_subtasks(result: Result) -> bool:
    """The result's own task type decides, since a stale result's may differ from the config's."""
    kind = TASK_TYPES.get(str(result.provenance.definition.get("type")))
    return kind is not None and kind.HAS_SUBTASKS


def _identity_of(parts: Iterable[tuple[Component, MetricRow]]) -> str:
    return digest([(part.metric, part.factor, part.examples, row.identity) for part, row in parts])


def identity(result: Result) -> str:
    """A cache key for one of a run's results. It changes when the result is computed again."""
    return f"{result.step} {result.task_key[:12]} {result.provenance.finished}"
