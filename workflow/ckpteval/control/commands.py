"""The commands that look at a project without running it."""

import json
import math
from collections import defaultdict
from pathlib import Path

from rich.console import Console

from ckpteval.checkpoints.run_hints import resumed_runs
from ckpteval.config.project import Project
from ckpteval.control.download_queue import too_large
from ckpteval.control.judges import calls_ahead
from ckpteval.control.look import Observer, Snapshot, look
from ckpteval.control.requests import Holder, Request
from ckpteval.control.terminal.fields import print_field
from ckpteval.control.terminal.states import print_grouped, print_problems, runs_table, totals
from ckpteval.control.trial import chat_prompts
from ckpteval.core.console import console
from ckpteval.core.errors import UserError, count, did_you_mean, duration, some_of
from ckpteval.core.gpus import visible_gpus
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import weights_of, why_it_cannot_fit
from ckpteval.planning.packing import source_of
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.planning.timings import outlook
from ckpteval.results.output import STATUS_COLUMNS, status_rows
from ckpteval.results.publishing.backlog import backlogs
from ckpteval.results.publishing.publisher import Publisher

_MOST_SKIPPED = 10


def check(project: Project) -> None:
    out, observer = console(), Observer(project)
    found = observer.look(project)
    chats = chat_prompts(found, observer.scanner.hold)
    for name, task in project.config.tasks.items():
        examples = project.examples[name]
        size = (
            ""
            if task.RUNS_USER_CODE or name not in project.tasks
            else f", {count(task.example_count(examples), 'example')}"
        )
        out.print(f"{name} ({task.type}{size})", style="bold")
        for label, text in task.preview(examples).items():
            print_field(out, label, text)
        for label, text in chats.get(name, ()):
            print_field(out, label, text)
        out.print()
    found.catalog.require_checkpoints()
    statuses = found.statuses
    out.print(runs_table(statuses))
    out.print()
    _print_skipped(out, found)
    if unknown := [name for name, run in found.catalog.runs.items() if not run.has_known_model]:
        problem = f"the model of {some_of(unknown)} is unknown, so a task that runs it will fail"
        out.print(f"note: {problem}; set model.base or model.factory", style="yellow")
    for note in resumed_runs(found.catalog):
        out.print(f"note: {note}", style="yellow")
    print_grouped(out, statuses, State.PENDING)
    print_problems(out, found)
    _print_misfits(out, project, statuses)
    _print_unpublished(out, found)
    for line in calls_ahead(found):
        out.print(line)
    pending = sum(bool(status.tasks_in(State.PENDING)) for status in statuses)
    work = f"{count(tally(statuses)[State.PENDING], 'result')} for {count(pending, 'checkpoint')}"
    out.print(f"The config is valid. A run would compute {work}.", style="green")


def status(project: Project, *, as_json: bool) -> None:
    found = look(project)
    statuses = found.statuses
    if as_json:
        rows = [dict(zip(STATUS_COLUMNS, row, strict=True)) for row in status_rows(statuses)]
        print(json.dumps(rows, indent=2))
    else:
        out = console()
        out.print(runs_table(statuses))
        out.print()
        print_grouped(out, statuses, State.RUNNING)
        print_grouped(out, list(map(_begun, statuses)), State.PENDING)
        print_problems(out, found)
        _print_outlook(out, found, statuses)
        _print_unpublished(out, found)
        out.print(f"Results: {totals(statuses)}.")


def forget_failures(project: Project) -> int:
    found = look(project)
    failed = list(outcomes_in(found.statuses, State.FAILED))
    for each, task, outcome in failed:
        project.store.set_failure(*each.key, outcome.key_for(found.project.tasks[task]), None)
    return len(failed)


def request(project: Project, checkpoint: str) -> Path | None:
    """Leave a request for RUN@STEP. Returns its target, if the checkpoint has been saved."""
    name, _, step = checkpoint.rpartition("@")
    if not name or not step.isdecimal():
        raise UserError(f'"{checkpoint}" must look like RUN@STEP, such as lr-high@300')
    runs = {n: run for n, run in look(project).catalog.runs.items() if run.sources}
    if name not in runs:
        raise UserError(f'there is no run "{name}"', did_you_mean(name, runs))
    Request(run=name, step=int(step)).leave(project.store)
    is_saved = int(step) in runs[name].checkpoints
    return project.store.metrics_file(name, int(step)) if is_saved else None


def publish(project: Project, *, again: bool) -> bool:
    """It needs no lock, so it works beside a watcher. Returns whether all was sent."""
    if not project.config.trackers():
        raise UserError(
            f"{project.source.locate(())} names no tracker",
            "add `wandb: {project: NAME}`, or `mlflow: {tracking_uri: URI, experiment_name: NAME}`",
        )
    return Publisher().publish(project, look(project).table, again=again)


def _print_misfits(out: Console, project: Project, statuses: list[CheckpointStatus]) -> None:
    """Warn of the checkpoints that are still to be evaluated, and are too large for their jobs."""
    config, machine = project.config, Machine(1, gpus=visible_gpus())
    labels = defaultdict(list)
    for status in statuses:
        if any(each.work == "evaluate" for each in status.outcomes.values()):
            resources = config.resources_for(source_of(config, status))
            weights = weights_of(status.run, status.checkpoint)
            for reason in why_it_cannot_fit(weights, resources, machine.gpus, machine.memory):
                labels[reason].append(status.label)
    for text in too_large(statuses, config.hold.max_gb * 1e9, config.hold.max_gb):
        out.print(f"warning: {text}", style="yellow")
    for reason, each in labels.items():
        out.print(f"warning: {some_of(each, 3)}: {reason}", style="yellow")


def _print_unpublished(out: Console, found: Snapshot) -> None:
    for backlog in backlogs(found.project, found.table).values():
        reason = backlog.tracker.switched_off()
        out.print(f"{backlog}; {reason}." if reason else f"{backlog}.")
        for advice in backlog.advice():
            out.print(advice)
        if backlog.problem:
            out.print(f"warning: {backlog.problem}", style="yellow")


def _begun(status: CheckpointStatus) -> CheckpointStatus:
    return status.only(lambda _, task: bool(status.outcomes[task].parts))


def _print_outlook(out: Console, found: Snapshot, statuses: list[CheckpointStatus]) -> None:
    holder = Holder.of(found.project.store)
    out.print(f"In use by {holder}." if holder else "No watcher or run is active.")
    if unsaved := [f"{run}@{step}" for run, step in sorted(found.requests - found.by_key.keys())]:
        out.print(f"Requested, but not saved yet: {some_of(unsaved)}")
    if backlog := [s for s in statuses if s.has_work]:
        ahead = outlook(statuses, holder.slots if holder else 1)
        time = "its time is unknown until each task has been timed"
        if ahead.seconds_left is not None:
            jobs = count(ahead.jobs, "job")
            time = (
                f"about {duration(ahead.seconds_left)} with {jobs} at a time, plus any queue wait"
            )
        out.print(f"Backlog: {count(len(backlog), 'checkpoint')}; {time}.")
        out.print(f"{min(99, math.floor(100 * ahead.done))}% of all the work is done.")


def _print_skipped(out: Console, found: Snapshot) -> None:
    for path, reason in list(found.catalog.skipped.items())[:_MOST_SKIPPED]:
        out.print(f"skipped {path}: {reason}")
    if len(found.catalog.skipped) > _MOST_SKIPPED:
        out.print(f"skipped {len(found.catalog.skipped) - _MOST_SKIPPED:,} more")
