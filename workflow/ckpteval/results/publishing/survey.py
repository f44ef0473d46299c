"""What a tracker is owed: the current results, less its ledger. It writes and sends nothing."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby
from pathlib import Path

from ckpteval.config.project import Project
from ckpteval.config.schema import Config
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.planning.status import CheckpointStatus, best_first
from ckpteval.results.publishing.ledger import Ledger, description, values_in
from ckpteval.results.values import values_of
from ckpteval.trackers.base import Best, Point, Target, Tracker, Training


@dataclass
class Survey:
    tracker: Tracker
    folder: Path
    """For the ledger, and the tracker's own files."""
    runs: list[tuple[Training, Target]] = field(default_factory=list)
    """All that can be published."""
    behind: list[tuple[Training, Target]] = field(default_factory=list)
    """Those of them that are owed something."""
    values: int = 0
    """How many are owed, by any run."""
    problem: str = ""
    """Why some runs cannot be published."""

    def advice(self) -> list[str]:
        return list(dict.fromkeys(target.advice for _, target in self.runs if target.advice))

    def __str__(self) -> str:
        places = some_of(dict.fromkeys(target.shown for _, target in self.runs), 3)
        if self.values:
            state = f"{count(self.values, 'value')} owed"
        elif self.behind:
            state = f"new names or summaries of {count(len(self.behind), 'run')} owed"
        else:
            state = "nothing owed"
        return f"{self.tracker.TITLE}: {state}" + (f" to {places}" if places else "")


def survey_all(
    project: Project, statuses: list[CheckpointStatus], only: Collection[str] | None = None
) -> dict[str, Survey]:
    """One for each tracker that the config names."""
    named = project.config.trackers().items()
    trackers = {name: each for name, each in named if only is None or name in only}
    trainings = _trainings(project.config, statuses) if trackers else []
    return {name: _survey(project, name, each, trainings) for name, each in trackers.items()}


def _survey(project: Project, name: str, tracker: Tracker, trainings: list[Training]) -> Survey:
    survey = Survey(tracker, project.store.tracker_dir().absolute() / name)
    ledger, refused = Ledger(survey.folder), {}
    for training in trainings:
        page = ledger.page(training)
        training = replace(training, arguments=training.arguments or page.arguments)
        try:
            target = tracker.target(training, survey.folder)
        except UserError as error:
            refused[training.name] = error
            survey.values += values_in(training.points)
            continue
        account = page.account(training, target)
        owed = account.owed(training.points)
        survey.runs.append((training, target))
        survey.values += values_in(owed)
        if owed or account.described != description(training, target):
            survey.behind.append((training, target))
    if refused:
        config, first = project.source.locate(()), next(iter(refused.values()))
        survey.problem = (
            f"{config}: {first}\n  not published to {tracker.TITLE}: {some_of(refused)}"
        )
    return survey


def _trainings(config: Config, statuses: list[CheckpointStatus]) -> list[Training]:
    trainings = []
    for name, group in groupby(statuses, key=lambda status: status.run.name):
        own = list(group)
        run = own[0].run
        if not run.is_reference and (points := [point for s in own for point in _points(s)]):
            folder, best = os.path.realpath(run.history.run_dir), _best(config, own)
            weights = {step: each.version.sketch for step, each in run.history.steps.items()}
            trainings.append(
                Training(name, folder, run.arguments, points, best, set(run.superseded), weights)
            )
    return trainings


def _points(status: CheckpointStatus) -> list[Point]:
    return [
        Point(
            step=status.step,
            epoch=status.epoch,
            task=task,
            values=values_of(replace(status, outcomes={task: status.outcomes[task]})),
            version=f"{result.key} {result.provenance.finished}",
            time=round(datetime.fromisoformat(result.provenance.finished).timestamp() * 1000),
        )
        for task, result in status.results().items()
        if result.metrics
    ]


def _best(config: Config, statuses: list[CheckpointStatus]) -> Best | None:
    best = next(iter(best_first(config, statuses)), None)
    if best is None or config.primary is None:
        return None
    return Best(config.primary, values_of(best)[config.primary], best.step, best.path)
