"""`ckpteval try`, and the chat prompts that `check` shows. Neither writes under `output`."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

from rich.console import Console

from ckpteval.checkpoints.hold import Hold
from ckpteval.config.project import Project
from ckpteval.control.look import Observer, Snapshot
from ckpteval.control.one_checkpoint import planned_alone, readable_checkpoint
from ckpteval.control.terminal.fields import print_field
from ckpteval.core.console import console
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.gpus import visible_gpus
from ckpteval.core.records import Job
from ckpteval.core.settings import Resources
from ckpteval.core.trial import TrialReport, TrialRequest, TriedRow, TriedTask
from ckpteval.core.worker_calls import call
from ckpteval.planning.job_files import arguments_for
from ckpteval.planning.packing import source_of
from ckpteval.planning.status import CheckpointStatus
from ckpteval.tasks.judge import judge_of

_LONGEST_TEXT = 20_000
_MOST_TEMPLATES = 3


def try_task(project: Project, label: str, name: str, limit: int) -> None:
    if (tasks := project.config.tasks_named([name])) != {name} or name not in project.tasks:
        parts = some_of(sorted(set(tasks) & project.tasks.keys()))
        raise UserError(f"{name} is computed from other tasks", f"try one of them: {parts}")
    observer, out = Observer(project), console()
    status = readable_checkpoint(observer.look(project), label, "tried")
    tried = _tried(project, status, observer.scanner.hold, [name], limit, runs_model=True)[name]
    if tried.error is not None:
        raise UserError(f"{name} failed on {status.label}: {tried.error}")
    for number, row in enumerate(tried.rows, 1):
        out.print(f"Row {number}", style="bold")
        _print_row(out, row)
        out.print()
    task = project.config.tasks[name]
    is_cut = tried.rows and not task.RUNS_USER_CODE
    rows = f", on {count(len(tried.rows), 'row')}" if is_cut else ""
    out.print(f"{name} at {status.label}{rows}", style="bold")
    for metric, value in tried.metrics.items():
        print_field(out, metric, f"{value:.4g}")
    if judge := judge_of(task):
        out.print(f"`try` calls no judge, so {judge} has graded nothing.")
    elif not tried.metrics:
        out.print("  The task has no value at this checkpoint.")
    out.print("Nothing was stored.", style="dim")


def chat_prompts(snapshot: Snapshot, hold: Hold) -> dict[str, list[tuple[str, str]]]:
    """Render each chat task's first prompt with the runs' templates. Return labels and texts."""
    project, shown = snapshot.project, defaultdict(list)
    config = project.config
    chats = {name for name in project.tasks if config.tasks[name].uses_chat()}
    newest = {
        (status.checkpoint.inputs.get("chat_template"), frozenset(names)): status
        for status in snapshot.statuses
        if status.checkpoint.is_present and (names := chats & status.run.tasks(config))
        if not (status.run.model.convert or status.run.average_of)  # `check` runs no converter
    }
    for (_, own), status in list(newest.items())[:_MOST_TEMPLATES]:
        for name, tried in _tried(project, status, hold, sorted(own), 1).items():
            if tried.error is not None:
                shown[name].append((f"warning, at {status.label}", tried.error))
            for row in tried.rows[:1]:
                text = "".join(text for _, text in row.texts[:2])
                shown[name].append((f"with the chat template of {status.label}", text))
    return shown


def _tried(
    project: Project,
    status: CheckpointStatus,
    hold: Hold,
    names: list[str],
    limit: int,
    *,
    runs_model: bool = False,
) -> dict[str, TriedTask]:
    config, tasks, examples = project.config, {}, {}
    for name in names:
        task, examples[name] = config.tasks[name].first_rows(project.examples[name], limit)
        settings = project.tasks[name].settings | task.model_dump(mode="json", include={"limit"})
        tasks[name] = project.tasks[name].model_copy(update={"settings": settings})
    # The config's GPUs are those of a job, and this may be a login node.
    is_as_in_job = runs_model and visible_gpus()
    with tempfile.TemporaryDirectory(prefix="ckpteval-try-") as folder:
        job = Job(
            id="try",
            output=folder,
            rank=0,
            resources=config.resources_for(source_of(config, status))
            if is_as_in_job
            else Resources(gpu=0),
            needs_weights=True,
            on_cluster=False,
            shared_gpus=[],
            tasks=tasks,
            checkpoints=[planned_alone(status, hold, Path(folder), weights=runs_model)],
            arguments=arguments_for([status]),
        )
        report = _call(TrialRequest(job=job, examples=examples, limit=limit, runs_model=runs_model))
    return report.tasks or dict.fromkeys(names, TriedTask(error=report.error))


def _call(request: TrialRequest) -> TrialReport:
    return call("trial", request, TrialReport, quiet=not request.runs_model)


def _print_row(out: Console, row: TriedRow) -> None:
    """A text of one line is quoted, since the spaces at its ends matter to the model."""
    labels = {label for label, _ in row.texts}
    for label, value in (*row.texts, *(f for f in row.sample.items() if f[0] not in labels)):
        if isinstance(value, str) and "\n" in value.strip():
            print_field(out, label, value, _LONGEST_TEXT)
        else:
            print_field(out, label, json.dumps(_rounded(value), ensure_ascii=False), _LONGEST_TEXT)


def _rounded(value: object) -> object:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value
