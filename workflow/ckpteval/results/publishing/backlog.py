"""A tracker's backlog: the current results that its ledger lacks. Nothing here writes."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from ckpteval.config.project import Project
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.s3 import is_remote
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.publishing.ledger import Ledger, metadata_digest, values_in
from ckpteval.results.table import MetricTable, grouped
from ckpteval.trackers.base import Best, Point, Target, Tracker, TrainingRun


@dataclass
class Backlog:
    tracker: Tracker
    folder: Path
    runs: list[tuple[TrainingRun, Target]] = field(default_factory=list)
    behind: list[tuple[TrainingRun, Target]] = field(default_factory=list)
    values: int = 0
    problem: str = ""

    def advice(self) -> list[str]:
        return list(dict.fromkeys(target.advice for _, target in self.runs if target.advice))

    def __str__(self) -> str:
        places = some_of(dict.fromkeys(target.shown for _, target in self.runs), 3)
        if self.values:
            state = f"{count(self.values, 'value')} to send"
        elif self.behind:
            state = f"new names or summaries of {count(len(self.behind), 'run')} to send"
        else:
            state = "nothing to send"
        return f"{self.tracker.TITLE}: {state}" + (f" to {places}" if places else "")


def backlogs(
    project: Project, table: MetricTable, only: Collection[str] | None = None
) -> dict[str, Backlog]:
    named = project.config.trackers().items()
    trackers = {name: each for name, each in named if only is None or name in only}
    trainings = _trainings(table) if trackers else []
    return {name: _backlog(project, name, each, trainings) for name, each in trackers.items()}


def _backlog(
    project: Project, name: str, tracker: Tracker, trainings: list[TrainingRun]
) -> Backlog:
    backlog = Backlog(tracker, project.store.tracker_dir().absolute() / name)
    ledger, refused = Ledger(backlog.folder), {}
    for training in map(tracker.adapted, trainings):
        entry = ledger.entry(training)
        training = replace(training, arguments=training.arguments or entry.arguments)
        try:
            target = tracker.target(training, backlog.folder)
        except UserError as error:
            refused[training.name] = error
            backlog.values += values_in(training.points)
            continue
        delivery = entry.delivery(training, target)
        unsent = delivery.unsent(training.points)
        backlog.runs.append((training, target))
        backlog.values += values_in(unsent)
        if unsent or delivery.described != metadata_digest(training, target):
            backlog.behind.append((training, target))
    if refused:
        file, why = project.source.locate(()), next(iter(refused.values()))
        backlog.problem = f"{file}: {why}\n  not published to {tracker.TITLE}: {some_of(refused)}"
    return backlog


def _trainings(table: MetricTable) -> list[TrainingRun]:
    trainings, primary = [], table.config.primary
    best_steps = {c.run: c.best.step for c in table.curves if c.name == primary and c.best}
    for name, group in grouped(table.trained, lambda status: status.run.name).items():
        own = {status.step: status for status in group}
        if points := [point for status in own.values() for point in _points(table, status)]:
            run, best = group[0].run, None
            if primary and (status := own.get(best_steps.get(name, -1))):
                best = Best(primary, table.values(status)[primary], status.step, status.path)
            folder = run.folder if is_remote(run.folder) else os.path.realpath(run.folder)
            checkpoints = run.checkpoints.items()
            weights = {s: c.record.version.sketch for s, c in checkpoints if c.record.versions}
            superseded = {step for step, each in checkpoints if each.superseded}
            training = TrainingRun(name, folder, run.arguments, points, best, superseded, weights)
            is_joined = any(source.run for source in run.sources)
            trainings.append(replace(training, axis=table.config.x_axis, is_joined=is_joined))
    return trainings


def _points(table: MetricTable, status: CheckpointStatus) -> list[Point]:
    """A checkpoint has no points until its place on the axis is known."""
    if (position := status.checkpoint.position(table.config.x_axis)) is None:
        return []
    points = []
    for task, rows in grouped(table.rows(status), lambda row: row.stored_as[0]).items():
        # No tracker takes a point back, so a task's is sent once, with its judge's grades.
        if any(status.outcomes[each.stored_as[0]].unjudged for each in rows[0].stored_rows):
            continue
        first, finished = rows[0], rows[0].result.provenance.finished
        point = Point(
            step=status.step,
            epoch=status.epoch,
            task=task,
            values={row.name: row.value for row in rows},
            version=first.identity if first.parts else f"{first.result.key} {finished}",
            time=round(datetime.fromisoformat(finished).timestamp() * 1000),
            position=position,
        )
        points.append(point)
    return points
