"""The end of a run: the newest results, what went wrong, and where the tables are."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

from ckpteval.checkpoints.hold import Hold
from ckpteval.config.directions import Direction
from ckpteval.config.schema import Config
from ckpteval.control.look import Snapshot
from ckpteval.control.retention import best_checkpoints
from ckpteval.control.terminal.states import print_problems, totals
from ckpteval.core.console import console, new_table
from ckpteval.core.errors import abridged, did_you_mean, some_of
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.table import Curve, MetricTable, grouped
from ckpteval.tasks.generation import DECIDING, outputs_in

_TABLES = ("summary", "metrics", "best", "leaderboard", "references", "status", "stale")
_COLUMNS = 4
_MOST_ROWS = 40


def print_summary(snapshot: Snapshot, hold: Hold, warnings: Iterable[str] = ()) -> None:
    out, table = console(stderr=True), snapshot.table
    store, config = snapshot.project.store, snapshot.project.config
    statuses, curves = table.statuses, table.curves
    if newest := _newest(table.trained):
        out.print()
        out.print(_results_table(table, newest))
        _print_unmatched(out, store, newest[-1])
    _print_best(out, config, curves)
    _print_directions(out, [c for c in curves if not table.category_of(c.points[0])])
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
    by_run = grouped((status for status in statuses if status.results()), lambda s: s.run.name)

    def last_finished(run: str) -> str:
        return max(result.provenance.finished for result in by_run[run][-1].results().values())

    runs = sorted(sorted(by_run, key=last_finished)[-_COLUMNS:])
    return [status for run in runs for status in by_run[run][-(_COLUMNS // len(runs)) :]]


def _results_table(metrics: MetricTable, statuses: list[CheckpointStatus]) -> Table:
    columns = [metrics.overall_values(status) for status in statuses]
    table = new_table("newest results", *(status.label for status in statuses))
    for name in list(dict.fromkeys(name for values in columns for name in values))[:_MOST_ROWS]:
        table.add_row(name, *(f"{v[name]:.4g}" if name in v else "" for v in columns))
    return table


def _print_unmatched(out: Console, store: Store, status: CheckpointStatus) -> None:
    """No match at all is often a right answer that runs on, and one example shows it."""
    for task, result in status.results().items():
        is_generation = result.provenance.definition.get("type") == "generation"
        matches = [result.metrics[n].value for n in DECIDING if n in result.metrics]
        if is_generation and "exact_match" in result.metrics and not any(matches):
            with contextlib.suppress(OSError, ValueError, IndexError):  # it may have no targets
                sample = store.samples(result)[0]
                wrote, target = (
                    abridged(t[0], 80) for t in (outputs_in(sample), sample["targets"])
                )
                out.print(
                    f"\n{task}: nothing matched at {status.label}, which wrote {wrote!r} for "
                    f"{target!r}; see `stop`, `extract` and `normalize`"
                )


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
    for curve in (curve for curve in curves if not curve.chosen_by):
        names[curve.direction][curve.name] = None
    for direction, each in names.items():
        if direction is None:
            out.print(f"Not in best.csv until `higher_is_better` is set: {some_of(each)}")
        elif direction.inferred:
            out.print(f"Going by the name, {direction} for {some_of(each)}")
