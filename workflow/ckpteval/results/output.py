"""Writing the CSV tables and the report. Both can always be rebuilt from the stored results."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ckpteval import __version__
from ckpteval.config.composites import composites_in
from ckpteval.config.project import Project
from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest
from ckpteval.core.files import stamp, write_if_changed
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.results.analysis.ranking import Ranking
from ckpteval.results.analysis.signal import Signal
from ckpteval.results.csv_file import write_csv
from ckpteval.results.report import page
from ckpteval.results.table import Arguments, MetricRow, MetricTable, grouped, identity

METRIC_COLUMNS = (
    *("run", "step", "epoch", "task", "metric", "value"),
    *("stderr", "ci_low", "ci_high", "n", "dtype", "checkpoint"),
)
STATUS_COLUMNS = ("run", "step", "task", "state", "reason", "checkpoint")
BEST_COLUMNS = ("run", "task", "metric", "step", "value", "tied_steps", "checkpoint")
SIGNAL_COLUMNS = ("run", "task", "metric", *Signal._fields)
LEADERBOARD_COLUMNS = (
    *("rank", "run", "step", "task", "metric", "value", "stderr", "ci_low", "ci_high", "n"),
    *("setting", "seeds", "mean", "std", "checkpoint"),
)

Row = tuple[Any, ...]


def write_tables(project: Project, table: MetricTable) -> None:
    store = project.store
    write_csv(store.table_file("runs"), *_runs(table.arguments))
    metrics = METRIC_COLUMNS, _metric_rows(table, table.trained)
    write_csv(store.table_file("metrics"), *_with_tokens(table, *metrics))
    write_csv(store.table_file("summary"), *_with_tokens(table, *_summary(table)))
    write_csv(store.table_file("status"), STATUS_COLUMNS, status_rows(table.statuses))
    _write_if_any(store, "stale", (*METRIC_COLUMNS, "reason"), _stale_rows(table))
    _write_if_any(store, "references", METRIC_COLUMNS, _metric_rows(table, table.references))
    _write_rankings(project, table)
    table.composite_metrics.save()


def status_rows(statuses: list[CheckpointStatus]) -> Iterator[Row]:
    for status in statuses:
        for task, outcome in status.outcomes.items():
            reason = "; ".join(filter(None, map(str.strip, outcome.reason.splitlines())))
            yield status.run.name, status.step, task, outcome.state.value, reason, status.path


def _write_rankings(project: Project, table: MetricTable) -> None:
    """Write the tables that rank, and the report, unless they and their inputs are the same."""
    store, inputs = project.store, [_digest_of(table), page.inputs_key(project, table)]
    files = (*map(store.table_file, ("best", "leaderboard", "signal")), store.report_file())

    def key() -> str:
        return digest([inputs, list(map(stamp, files))])

    written = Cache(store.cache_file("findings"))
    if written.get(key()):
        return
    ranking = Ranking(store, table)
    write_csv(store.table_file("best"), *_with_tokens(table, BEST_COLUMNS, _best_rows(ranking)))
    _write_if_any(store, "leaderboard", LEADERBOARD_COLUMNS, _leaderboard_rows(ranking))
    write_csv(store.table_file("signal"), SIGNAL_COLUMNS, _signal_rows(ranking))
    write_if_changed(store.report_file(), page.render(project, ranking))
    written.put(key(), True)
    written.save()


def _digest_of(table: MetricTable) -> str:
    config, waiting = table.config, (State.PENDING, State.RUNNING)
    paths = table.current_paths
    outcomes = [
        (
            *(status.label, status.run.is_reference, status.epoch, task),
            status.checkpoint.position(config.x_axis),
            paths[status.key],
            "pending" if each.state in waiting else f"{each.state} {each.reason}",
            (shown := each.result or each.unjudged) and identity(shown),
        )
        for status in table.statuses
        for task, each in status.outcomes.items()
    ]
    settings = config.model_dump(include={"output", "primary", "group_by", "report", "x_axis"})
    settings["for_best"] = sorted(config.tasks_for_best())
    settings["composites"] = {name: t.model_dump() for name, t in composites_in(config).items()}
    directions = [task.higher_is_better for task in config.tasks.values()]
    return digest([__version__, settings, directions, table.arguments, outcomes])


def _with_tokens(
    table: MetricTable, columns: Sequence[str], rows: Iterable[Row]
) -> tuple[Sequence[str], Iterable[Row]]:
    """Under `x_axis: tokens`, add a last column to a table that has `run` and `step`."""
    if table.config.x_axis != "tokens":
        return columns, rows
    run, step = columns.index("run"), columns.index("step")
    return (*columns, "tokens"), ((*row, table.position(row[run], row[step])) for row in rows)


def _metric_rows(table: MetricTable, statuses: list[CheckpointStatus]) -> Iterator[Row]:
    return (_metric_row(status, row) for status in statuses for row in table.rows(status))


def _stale_rows(table: MetricTable) -> Iterator[Row]:
    for status in table.statuses:
        for row in table.stale_rows(status):
            yield *_metric_row(status, row), status.outcomes[row.stored_as[0]].reason


def _metric_row(status: CheckpointStatus, row: MetricRow) -> Row:
    where = status.run.name, row.step, row.epoch
    return *where, *_measurement(row), row.result.inputs.get("dtype"), status.path


def _measurement(row: MetricRow) -> Row:
    each = row.metric
    return row.task, row.metric_name, each.value, each.stderr, each.ci_low, each.ci_high, each.n


def _best_rows(ranking: Ranking) -> Iterator[Row]:
    for curve in ranking.table.curves:
        if best := curve.best:
            tied = " ".join(map(str, ranking.significance[curve].tied))
            path = ranking.table.current_paths[curve.run, best.step]
            yield curve.run, curve.task, curve.metric, best.step, best.value, tied, path


def _leaderboard_rows(ranking: Ranking) -> Iterator[Row]:
    for rank, curve, best, setting, spread in ranking.runs_by(ranking.table.config.primary):
        path = ranking.table.current_paths[curve.run, best.step]
        yield rank, curve.run, best.step, *_measurement(best), setting, *spread, path


def _signal_rows(ranking: Ranking) -> Iterator[Row]:
    """Each run's metrics, from the clearest to the noisiest, and then those that are too short."""
    for run, curves in grouped(ranking.table.curves, lambda curve: curve.run).items():
        signals = [(curve, ranking.signals[curve]) for curve in curves]
        signals.sort(key=lambda each: 1 if each[1].snr is None else -each[1].snr)
        yield from ((run, curve.task, curve.metric, *signal) for curve, signal in signals)


def _summary(table: MetricTable) -> tuple[Sequence[str], list[Row]]:
    filled = [(status, values) for status in table.trained if (values := table.values(status))]
    # Columns are sorted by task, so that a task which starts late does not move them.
    names = sorted(
        dict.fromkeys(name for _, values in filled for name in values),
        key=lambda name: name.partition("/")[0],
    )
    rows = [(s.run.name, s.step, s.epoch, *map(values.get, names)) for s, values in filled]
    return ("run", "step", "epoch", *names), rows


def _runs(arguments: Arguments) -> tuple[Sequence[str], list[Row]]:
    names = sorted(set[str]().union(*arguments.values()))
    rows = [(run, *map(each.get, names)) for run, each in arguments.items()]
    return ("run", *("args.run" if name == "run" else name for name in names)), rows


def _write_if_any(store: Store, name: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    if listed := list(rows):
        write_csv(store.table_file(name), columns, listed)
    else:
        store.table_file(name).unlink(missing_ok=True)
