"""How the results stand, and what went wrong."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Table

from ckpteval.control.look import Snapshot
from ckpteval.control.notices import notices
from ckpteval.core.console import new_table
from ckpteval.core.errors import count, did_you_mean, some_of
from ckpteval.core.store import PROBLEMS
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.results.table import grouped

_COLOURS = {State.FAILED: "red", State.LOST: "yellow", State.STALE: "yellow", State.DONE: "green"}
_MOST_REASONS = 8
_REMEDIES = {
    State.INCOMPLETE: "Run again when the trainer has finished saving, or delete what it left.",
    State.LOST: "To lose no more, keep `ckpteval watch` running during training.",
}


def totals(statuses: Iterable[CheckpointStatus]) -> str:
    counts = tally(statuses)
    return ", ".join(f"{counts[s]:,} {s}" for s in State if counts[s]) or "nothing is selected"


def activity(statuses: list[CheckpointStatus]) -> str:
    running = outcomes_in(statuses, State.RUNNING)
    return some_of(dict.fromkeys(f"{s.label} {outcome.reason}" for s, _, outcome in running), 4)


def runs_table(statuses: list[CheckpointStatus], most: int | None = None) -> Table:
    by_run = grouped(statuses, lambda status: status.run.name)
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
    for text in (*snapshot.warnings, *notices(snapshot), *_unknown_arguments(snapshot)):
        out.print(f"warning: {text}", style="yellow")
    for state in (State.INCOMPLETE, State.LOST, State.STALE, State.FAILED):
        print_grouped(out, statuses, state)
        if state in _REMEDIES and next(outcomes_in(statuses, state), None):
            out.print(f"  {_REMEDIES[state]}")
    cut = ((task, r) for s in statuses for task, r in s.scored().items() if r.truncated)
    for task, pairs in grouped(cut, lambda pair: pair[0]).items():
        most = count(max(result.truncated for _, result in pairs), "input")
        where = f"to fit the window, in {count(len(pairs), 'checkpoint')}"
        out.print(f"warning: {task}: {most} truncated {where}", style="yellow")
    if stale := tally(statuses)[State.STALE]:
        out.print(f"{count(stale, 'stale result')}: see {store.table_file('stale')}")
    if first := next(outcomes_in(statuses, State.FAILED), None):
        log = store.results_dir(first[0].run.name, first[0].step) / PROBLEMS
        retry = snapshot.project.source.command("retry")
        out.print(f"Details: {log}. To try the failed results again: {retry}")


def print_grouped(out: Console, statuses: list[CheckpointStatus], state: State) -> None:
    groups = grouped(outcomes_in(statuses, state), lambda each: each[2].reason)
    for reason, outcomes in list(groups.items())[:_MOST_REASONS]:
        labels = dict.fromkeys(status.label for status, _, _ in outcomes)
        tasks = dict.fromkeys(task for _, task, _ in outcomes)
        line = f"{state}: {some_of(labels, 8)} ({some_of(tasks)})"
        out.print(f"{line}: {reason}" if reason else line, style=_COLOURS.get(state))
    if len(groups) > _MOST_REASONS:
        out.print(f"{state}: {len(groups) - _MOST_REASONS} more reasons are in status.csv")


def _unknown_arguments(snapshot: Snapshot) -> Iterator[str]:
    for name in snapshot.project.config.group_by or ():
        if name not in (known := {"run"}.union(*snapshot.table.arguments.values())):
            yield f'group_by: no run has the argument "{name}"; {did_you_mean(name, known)}'
