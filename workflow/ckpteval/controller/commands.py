"""The commands that look at a project without running it."""

import json
from typing import Any

from rich.console import Console
from rich.text import Text

from ckpteval.controller.display import console, print_grouped, print_problems, print_runs, totals
from ckpteval.controller.project import Project
from ckpteval.controller.scan import Scan, scan
from ckpteval.controller.status import State, assess_all, outcomes_in, tally
from ckpteval.controller.tables import STATUS_COLUMNS, status_rows
from ckpteval.core.errors import count

_LONGEST_PREVIEW = 1500
_MOST_SKIPPED = 10


def check(project: Project) -> None:
    out, found = console(), scan(project)
    for name, task in project.config.tasks.items():
        examples = project.examples[name]
        size = "" if task.RUNS_USER_CODE else f", {count(len(examples), 'example')}"
        out.print(f"{name} ({task.type}{size})", style="bold")
        for label, text in task.preview(examples).items():
            _print_field(out, label, text)
        out.print()
    found.require_checkpoints()
    statuses = assess_all(found)
    print_runs(out, statuses)
    out.print()
    _print_skipped(out, found)
    print_grouped(out, statuses, State.PENDING)
    print_problems(out, found, statuses)
    pending = sum(bool(status.tasks_in(State.PENDING)) for status in statuses)
    work = f"{count(tally(statuses)[State.PENDING], 'result')} for {count(pending, 'checkpoint')}"
    out.print(f"The config is valid. A run would compute {work}.", style="green")


def status(project: Project, *, as_json: bool) -> None:
    found = scan(project)
    statuses = assess_all(found)
    if as_json:
        rows: list[dict[str, Any]] = [dict(zip(STATUS_COLUMNS, r, strict=True)) for r in status_rows(statuses)]
        print(json.dumps(rows, indent=2))
    else:
        out = console()
        print_runs(out, statuses)
        out.print()
        print_grouped(out, statuses, State.RUNNING)
        print_problems(out, found, statuses)
        if holder := project.store.controller_lock().holder():
            out.print(f"In use by {holder}.")
        out.print(f"Results: {totals(statuses)}.")


def forget_failures(project: Project) -> int:
    """Make the failed results pending again, and return how many there were."""
    failed = list(outcomes_in(assess_all(scan(project)), State.FAILED))
    for each, task, _ in failed:
        project.store.set_failure(each.run.name, each.step, project.tasks[task].key, None)
    return len(failed)


def _print_field(out: Console, label: str, text: str) -> None:
    if len(text) > _LONGEST_PREVIEW:
        half = _LONGEST_PREVIEW // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
    if "\n" in text:
        out.print(f"  {label}:", style="dim")
        out.print("\n".join(f"    | {line}" for line in text.split("\n")))
    else:
        out.print(Text.assemble((f"  {label}: ", "dim"), text))


def _print_skipped(out: Console, found: Scan) -> None:
    for path, reason in list(found.skipped.items())[:_MOST_SKIPPED]:
        out.print(f"skipped {path}: {reason}")
    if len(found.skipped) > _MOST_SKIPPED:
        out.print(f"skipped {len(found.skipped) - _MOST_SKIPPED:,} more")
