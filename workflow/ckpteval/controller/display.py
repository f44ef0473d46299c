"""What people read in the terminal. Users' text is never taken for markup."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckpteval.controller.analysis.curves import Curve
from ckpteval.controller.analysis.directions import Direction
from ckpteval.controller.config import Config
from ckpteval.controller.hold import Hold
from ckpteval.controller.retention import best_checkpoints
from ckpteval.controller.scan import Scan
from ckpteval.controller.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.controller.tables import arguments_of, curves_of, trained_and_references, values_of
from ckpteval.core.errors import count, did_you_mean, some_of
from ckpteval.core.files import read_if_present
from ckpteval.core.store import PROBLEMS

_COLOURS = {State.FAILED: "red", State.LOST: "yellow", State.STALE: "yellow", State.DONE: "green"}
_TABLES = ("summary", "metrics", "best", "leaderboard", "references", "status", "stale")
_COLUMNS = 4
_MOST_ROWS = 40
_MOST_REASONS = 8


@cache
def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 160
    return made


def say(text: str, style: str | None = None) -> None:
    console(stderr=True).print(text, style=style)


def announce(text: str) -> None:
    say(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")


def explain_unfinished(*logs: Path) -> None:
    """Show the end of the first of these logs that has anything in it."""
    for log in logs:
        lines = (read_if_present(log) or b"").decode(errors="replace").strip().splitlines()
        if (
            ending := [line for line in lines if re.search("(?i)error|left for", line)][-4:]
            or lines[-4:]
        ):
            say("\n  ".join([f"error: a job did not finish its work. From {log}:", *ending]), "red")
            return


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow")


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index else "left", overflow="fold")
    return table


def totals(statuses: Iterable[CheckpointStatus]) -> str:
    counts = tally(statuses)
    return ", ".join(f"{counts[s]:,} {s}" for s in State if counts[s]) or "nothing is selected"


def activity(statuses: list[CheckpointStatus]) -> str:
    """What the workers are at."""
    running = outcomes_in(statuses, State.RUNNING)
    return some_of(dict.fromkeys(f"{s.label} {outcome.reason}" for s, _, outcome in running), 4)


def print_summary(scan: Scan, statuses: list[CheckpointStatus], hold: Hold) -> None:
    """The end of a run: the newest results, what went wrong, and where the tables are."""
    out = console(stderr=True)
    store, config = scan.project.store, scan.project.config
    trained, _ = trained_and_references(statuses)
    if newest := _newest(trained):
        out.print()
        out.print(_results_table(newest))
    curves = curves_of(config, trained)
    _print_best(out, config, curves)
    _print_directions(out, curves)
    if kept := sorted(best_checkpoints(config, statuses) & hold.keys()):
        out.print(f"Kept as best: {some_of(map(hold.folder, kept))}")
    out.print()
    print_problems(out, scan, statuses)
    out.print(f"Results: {totals(statuses)}.")
    tables = map(store.table_file, _TABLES)
    out.print(f"Tables: {', '.join(str(table) for table in tables if table.exists())}")
    if store.report_file().exists():
        out.print(f"Report: {store.report_file()}")


def runs_table(statuses: list[CheckpointStatus], most: int | None = None) -> Table:
    """One row per run: how many of its results are in each state."""
    by_run = defaultdict(list)
    for status in statuses:
        by_run[status.run.name].append(status)
    states = sorted(tally(statuses), key=list(State).index)
    table = new_table("run", "checkpoints", "steps", *states)
    busiest = sorted(by_run, key=lambda name: -tally(by_run[name])[State.PENDING])[:most]
    for name in sorted(busiest):
        each = by_run[name]
        counts = tally(each)
        steps = f"{each[0].step}" + (f" to {each[-1].step}" if len(each) > 1 else "")
        table.add_row(Text(name), str(len(each)), steps, *(str(counts[s] or "") for s in states))
    return table


def print_problems(out: Console, scan: Scan, statuses: list[CheckpointStatus]) -> None:
    store = scan.project.store
    for text in scan.warnings:
        out.print(f"warning: {text}", style="yellow")
    _print_unknown_arguments(out, scan)
    for state in (State.INCOMPLETE, State.LOST, State.STALE, State.FAILED):
        print_grouped(out, statuses, state)
    cut = defaultdict(list)
    for status in statuses:
        for task, result in status.results().items():
            if result.truncated:
                cut[task].append(result.truncated)
    for task, counts in cut.items():
        most = count(max(counts), "input")
        where = count(len(counts), "checkpoint")
        out.print(
            f"warning: {task}: {most} truncated to fit the window, in {where}", style="yellow"
        )
    if stale := tally(statuses)[State.STALE]:
        out.print(f"{count(stale, 'stale result')}: see {store.table_file('stale')}")
    if first := next(outcomes_in(statuses, State.FAILED), None):
        log = store.results_dir(first[0].run.name, first[0].step) / PROBLEMS
        config = scan.project.source.files[-1] if scan.project.source.files else "CONFIG"
        out.print(f"Details: {log}. To try the failed results again: ckpteval retry {config}")


def print_grouped(out: Console, statuses: list[CheckpointStatus], state: State) -> None:
    """The results in one state, those with the same reason on one line."""
    groups: dict[str, tuple[dict[str, None], dict[str, None]]] = defaultdict(lambda: ({}, {}))
    for status, task, outcome in outcomes_in(statuses, state):
        labels, tasks = groups[outcome.reason]
        labels[status.label] = tasks[task] = None
    for reason, (labels, tasks) in list(groups.items())[:_MOST_REASONS]:
        line = f"{state}: {some_of(labels, 8)} ({some_of(tasks)})"
        out.print(f"{line}: {reason}" if reason else line, style=_COLOURS.get(state))
    if len(groups) > _MOST_REASONS:
        out.print(f"{state}: {len(groups) - _MOST_REASONS} more reasons are in status.csv")


def _newest(statuses: list[CheckpointStatus]) -> list[CheckpointStatus]:
    """The last few checkpoints of the runs that got results most recently."""
    by_run = defaultdict(list)
    for status in statuses:
        if status.results():
            by_run[status.run.name].append(status)

    def last_finished(run: str) -> str:
        return max(result.provenance.finished for result in by_run[run][-1].results().values())

    runs = sorted(sorted(by_run, key=last_finished)[-_COLUMNS:])
    return [status for run in runs for status in by_run[run][-(_COLUMNS // len(runs)) :]]


def _results_table(statuses: list[CheckpointStatus]) -> Table:
    columns = [values_of(status) for status in statuses]
    table = new_table("newest results", *(status.label for status in statuses))
    for name in list(dict.fromkeys(name for values in columns for name in values))[:_MOST_ROWS]:
        table.add_row(Text(name), *(f"{v[name]:.4g}" if name in v else "" for v in columns))
    return table


def _print_best(out: Console, config: Config, curves: list[Curve]) -> None:
    primary = [curve for curve in curves if curve.name == config.primary]
    ranked = [(c.direction.sign, c.best, c.run) for c in primary if c.direction and c.best]
    if ranked:
        _, best, run = max(ranked, key=lambda each: each[0] * each[1].value)
        out.print(f"\nBest {config.primary}: {best.value:.4g} at {run}@{best.step}")
    elif primary:
        out.print(f"\nSet `higher_is_better` on its task to rank checkpoints by {config.primary}.")
    elif config.primary and curves:
        hint = did_you_mean(config.primary, {curve.name for curve in curves})
        out.print(f"\nNo checkpoint has the primary metric {config.primary} yet; {hint}")


def _print_directions(out: Console, curves: list[Curve]) -> None:
    """What best.csv took for granted, and what it had to leave out."""
    names: dict[Direction | None, dict[str, None]] = defaultdict(dict)
    for curve in curves:
        names[curve.direction][curve.name] = None
    for direction, each in names.items():
        if direction is None:
            out.print(f"Not in best.csv until `higher_is_better` is set: {some_of(each)}")
        elif direction.inferred:
            out.print(f"Going by the name, {direction} for {some_of(each)}")


def _print_unknown_arguments(out: Console, scan: Scan) -> None:
    if names := scan.project.config.group_by:
        known = {"run"}.union(*arguments_of(scan).values())
        for name in names:
            if name not in known:
                problem = f'group_by: no run has the argument "{name}"; {did_you_mean(name, known)}'
                out.print(f"warning: {problem}", style="yellow")
