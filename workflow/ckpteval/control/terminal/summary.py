"""The end of a run: the newest results, what went wrong, and where the tables are."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from rich.console import Console

from ckpteval.checkpoints.catalog import Key
from ckpteval.checkpoints.hold import Hold
from ckpteval.config.directions import Direction
from ckpteval.config.file import ConfigSource
from ckpteval.config.schema import Config
from ckpteval.control.look import Snapshot
from ckpteval.control.retention import best_checkpoints
from ckpteval.control.terminal.states import print_problems, totals
from ckpteval.core.console import console, new_table
from ckpteval.core.errors import abridged, count, did_you_mean, some_of
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.table import MetricTable, grouped
from ckpteval.tasks.generation import DECIDING, Generation, outputs_in
from ckpteval.tasks.grading import UNFINISHED
from ckpteval.tasks.judge import GRADE
from ckpteval.tasks.logged import Logged

_TABLES = ("summary", "metrics", "best", "leaderboard", "references", "status", "stale")
_COLUMNS = 4
_MOST_ROWS = 6
_MOST_REFERENCES = 2


def print_summary(
    snapshot: Snapshot, hold: Hold, warnings: Iterable[str] = (), asked: set[Key] | None = None
) -> None:
    """The table has the newest checkpoints, or those that the command was `asked` for."""
    out, table = console(stderr=True), snapshot.table
    store, config = snapshot.project.store, snapshot.project.config
    statuses = table.statuses
    if newest := _newest([s for s in table.trained if not asked or s.key in asked]):
        out.print()
        _print_results(out, table, newest)
        _print_unmatched(out, store, newest[-1])
    _print_best(out, table, snapshot.project.source)
    _print_references(out, table)
    _print_directions(out, table)
    if kept := sorted(best_checkpoints(config, statuses) & hold.keys()):
        out.print(f"Kept as best: {some_of(map(hold.folder, kept))}")
    out.print()
    print_problems(out, snapshot)
    for text in warnings:
        out.print(f"warning: {text}", style="yellow")
    out.print(f"Results: {totals(statuses)}.")
    tables = map(store.table_file, _TABLES)
    out.print(f"Tables: {', '.join(str(file) for file in tables if file.exists())}")
    if store.report_file().exists():
        out.print(f"Report: {store.report_file()}")


def _newest(statuses: list[CheckpointStatus]) -> list[CheckpointStatus]:
    by_run = grouped((status for status in statuses if status.scored()), lambda s: s.run.name)

    def last_finished(run: str) -> str:
        return max(result.provenance.finished for result in by_run[run][-1].scored().values())

    runs = sorted(sorted(by_run, key=last_finished)[-_COLUMNS:])
    return [status for run in runs for status in by_run[run][-(_COLUMNS // len(runs)) :]]


def _print_results(out: Console, metrics: MetricTable, statuses: list[CheckpointStatus]) -> None:
    """The primary metric comes first. Of many metrics, only one of each task is shown."""
    references = [status for status in metrics.references if status.scored()][:_MOST_REFERENCES]
    columns = {status.label: metrics.overall_values(status) for status in statuses}
    columns |= {status.run.name: metrics.overall_values(status) for status in references}
    names = dict.fromkeys(name for values in columns.values() for name in values)
    primary = metrics.config.primary
    shown = sorted(names, key=lambda name: name != primary)
    if len(shown) > _MOST_ROWS:
        by_task = grouped(shown, lambda name: name.partition("/")[0])
        shown = [_headline(metrics.config, own) for own in by_task.values()][:_MOST_ROWS]
    table = new_table("newest results", *columns)
    for name in shown:
        cells = (f"{values[name]:.4g}" if name in values else "" for values in columns.values())
        table.add_row(name, *cells, style="bold" if name == primary else None)
    out.print(table)
    if others := len(names) - len(shown):
        out.print(f"and {count(others, 'more metric')} in summary.csv", style="dim")


def _headline(config: Config, names: list[str]) -> str:
    """Choose among one task's metrics. A generation task has some that nobody has asked for."""
    task = config.tasks.get(names[0].partition("/")[0])
    if names[0] == config.primary or not isinstance(task, Generation):
        return names[0]
    return next((name for name in names if task.asks_for(name.partition("/")[2])), names[0])


def _print_unmatched(out: Console, store: Store, status: CheckpointStatus) -> None:
    """No match at all is often a right answer that runs on, and one example shows it."""
    for task, result in status.scored().items():
        is_generation = result.provenance.definition.get("type") == "generation"
        matches = [result.metrics[n].value for n in DECIDING if n in result.metrics]
        is_by_target = "exact_match" in result.metrics and GRADE not in result.metrics
        unfinished = result.metrics.get(UNFINISHED)
        if is_generation and unfinished and unfinished.value == 1:
            out.print(
                f"\n{task}: no output at {status.label} finished its thinking, so none has an "
                "answer; raise `max_new_tokens`, or check the text in `thinking`"
            )
        elif is_generation and is_by_target and not any(matches):
            with contextlib.suppress(OSError, ValueError, IndexError):  # it may have no targets
                sample = store.samples(result)[0]
                wrote, target = (
                    abridged(t[0], 80) for t in (outputs_in(sample), sample["targets"])
                )
                out.print(
                    f"{task}: nothing matched at {status.label}, which wrote {wrote!r} for "
                    f"{target!r}; see `stop`, `extract` and `normalize`"
                )
                return  # an untrained model matches nothing in any task


def _print_best(out: Console, table: MetricTable, source: ConfigSource) -> None:
    config, curves = table.config, table.curves
    primary = [curve for curve in curves if curve.name == config.primary]
    ranked = [(c.direction.sign, c.best, c.run) for c in primary if c.direction and c.best]
    if ranked:
        _, best, run = max(ranked, key=lambda each: each[0] * each[1].value)
        out.print(f"\nBest {config.primary}: {best.value:.4g} at {run}@{best.step}", style="bold")
        status = next(each for each in table.trained if each.key == (run, best.step))
        out.print(f"  {_where(status, source)}")
    elif primary:
        out.print(f"\nSet `higher_is_better` on its task to rank checkpoints by {config.primary}.")
    elif config.primary and curves:
        # Only a task that has results can show that the metric's name is a mistake.
        task = config.primary.partition("/")[0]
        own = {c.name for c in curves if f"{task}.".startswith(f"{c.points[0].stored_as[0]}.")}
        hint = f"; {did_you_mean(config.primary, own)}" if own else "."
        out.print(f"\nNo checkpoint has the primary metric {config.primary} yet{hint}")


def _where(status: CheckpointStatus, source: ConfigSource) -> str:
    if path := status.checkpoint.current_path:
        return path
    if not status.run.sources:
        return f"{status.path} (the config no longer names its run)"
    if status.checkpoint.is_readable:
        return f"write it as a folder with: {source.command('save', status.label, 'DIR')}"
    return "its weights are gone; set hold.keep_best to keep the best checkpoints from deletion"


def _print_references(out: Console, table: MetricTable) -> None:
    """The table of newest results has room for only a few."""
    primary = (curve for curve in table.reference_curves if curve.name == table.config.primary)
    if values := [f"{curve.run} {curve.points[0].value:.4g}" for curve in primary]:
        out.print(f"Reference models: {some_of(values)}")


def _print_directions(out: Console, table: MetricTable) -> None:
    """What best.csv took for granted, and what it had to leave out."""
    names: dict[Direction | None, dict[str, None]] = defaultdict(dict)
    for curve in table.curves:
        row = curve.points[0]
        # Trainers log much that is neither good nor bad, such as the learning rate.
        is_logged = isinstance(table.config.tasks[row.stored_as[0]], Logged)
        if curve.chosen_by or table.category_of(row) or (is_logged and not curve.direction):
            continue
        names[curve.direction][curve.name] = None
    if guessed := [f"{d} for {some_of(each)}" for d, each in names.items() if d and d.inferred]:
        out.print(f"Guessed from the name: {'; '.join(guessed)}")
    if unknown := names.get(None):
        out.print(f"Not in best.csv until `higher_is_better` is set: {some_of(unknown)}")
