"""The checkpoints among which `bisect` and `race` search, and the tasks that they need there."""

import math

from ckpteval.config.project import Project
from ckpteval.control.look import lookup
from ckpteval.core.errors import UserError, did_you_mean, some_of
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.table import MetricTable


def tasks_for(project: Project, metric: str) -> set[str]:
    """The tasks behind a task/metric. A composite has several."""
    if problem := project.config.why_no_metric(metric):
        raise UserError(f"--metric: {problem}")
    return set(project.config.definition(metric).tasks)


def has_all(status: CheckpointStatus, tasks: set[str]) -> bool:
    return tasks <= status.results().keys()


def candidates(
    project: Project,
    name: str,
    tasks: set[str],
    span: tuple[int, int | None],
    *,
    needed_by: str,
    fewest: int = 2,
) -> list[CheckpointStatus]:
    """The run's checkpoints that have the results or can get them, whatever the selection."""
    found = lookup(project)
    run, (first, last) = found.statuses(name)[0].run, span
    if run.sources and (missing := some_of(sorted(tasks - run.tasks(project.config)))):
        raise UserError(f"the source of {run.name} leaves out {missing}", "add it to its `tasks`")
    statuses = [
        status
        for status in found.statuses(run.name)
        if first <= status.step <= (math.inf if last is None else last)
        if not status.checkpoint.superseded
        if has_all(status, tasks) or (run.sources and status.checkpoint.is_readable)
    ]
    if len(statuses) < fewest:
        needed = "a checkpoint that has" if fewest == 1 else "two checkpoints that have"
        raise UserError(
            f"{needed_by} needs {needed} {some_of(sorted(tasks))} or can still be read, "
            f"and {run.name} has {len(statuses)}",
            "widen --from and --to" if first or last is not None else "",
        )
    return statuses


def no_such_metric(project: Project, status: CheckpointStatus, name: str) -> UserError:
    """The error for a checkpoint whose results are all there, and lack the metric."""
    known = MetricTable(project.config, [status]).values(status)
    return UserError(f"--metric: {status.label} has no {name}", did_you_mean(name, known))


def why_no_value(status: CheckpointStatus, tasks: set[str]) -> str:
    missing = (each for task, each in status.outcomes.items() if task in tasks and not each.result)
    return next((f"{each.state}: {each.reason}" for each in missing if each.reason), "no value")
