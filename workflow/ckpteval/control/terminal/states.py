"""How the results stand, and what went wrong."""

from collections import defaultdict
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

from ckpteval.control.look import Snapshot
from ckpteval.control.notices import notices
from ckpteval.core.console import new_table
from ckpteval.core.errors import count, did_you_mean, some_of
from ckpteval.core.store import PROBLEMS
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.results.table import MetricTable

_COLOURS = {State.FAILED: "red", State.LOST: "yellow", State.STALE: "yellow", State.DONE: "green"}
_MOST_REASONS = 8


def totals(statuses: Iterable[CheckpointStatus]) -> str:
    counts = tally(statuses)
    return ", ".join(f"{counts[s]:,} {s}" for s in State if counts[s]) or "nothing is selected"


def activity(statuses: list[CheckpointStatus]) -> str:
    running = outcomes_in(statuses, State.RUNNING)
    return some_of(dict.fromkeys(f"{s.label} {outcome.reason}" for s, _, outcome in running), 4)


def runs_table(statuses: list[CheckpointStatus], most: int | None = None) -> Table:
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
        table.add_row(name, str(len(each)), steps, *(str(counts[s] or "") for s in states))
    return table


def print_problems(out: Console, snapshot: Snapshot) -> None:
    store, statuses = snapshot.project.store, snapshot.statuses
    for text in (*snapshot.warnings, *notices(snapshot)):
        out.print(f"warning: {text}", style="yellow")
    _print_unknown_arguments(out, snapshot.table)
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
        config = snapshot.project.source.name
        out.print(f"Details: {log}. To try the failed results again: ckpteval retry {config}")


def print_grouped(out: Console, statuses: list[CheckpointStatus], state: State) -> None:
    groups: dict[str, tuple[dict[str, None], dict[str, None]]] = defaultdict(lambda: ({}, {}))
    for status, task, outcome in outcomes_in(statuses, state):
        labels, tasks = groups[outcome.reason]
        labels[status.label] = tasks[task] = None
    for reason, (labels, tasks) in list(groups.items())[:_MOST_REASONS]:
        line = f"{state}: {some_of(labels, 8)} ({some_of(tasks)})"
        out.print(f"{line}: {reason}" if reason else line, style=_COLOURS.get(state))
    if len(groups) > _MOST_REASONS:
        out.print(f"{state}: {len(groups) - _MOST_REASONS} more reasons are in status.csv")


def _print_unknown_arguments(out: Console, table: MetricTable) -> None:
    if names := table.config.group_by:
        known = {"run"}.union(*table.arguments.values())
        for name in names:
            if name not in known:
                problem = f'group_by: no run has the argument "{name}"; {did_you_mean(name, known)}'
                out.print(f"warning: {problem}", style="yellow")
