"""The CSV tables. They are a view of the result files, and can always be built again."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from ckpteval import __version__
from ckpteval.checkpoints.scan import Scan
from ckpteval.config.schema import Config
from ckpteval.core.digest import digest
from ckpteval.core.files import read_if_present, stamp, write_if_changed
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.results.analysis.curves import identity
from ckpteval.results.analysis.findings import BEST_COLUMNS, LEADERBOARD_COLUMNS, Findings
from ckpteval.results.analysis.seeds import Arguments, settings_of
from ckpteval.results.analysis.verdicts import judge
from ckpteval.results.report import page
from ckpteval.results.values import (
    curves_of,
    metrics_of,
    run_arguments,
    trained_and_references,
    values_of,
)

METRIC_COLUMNS = (
    *("run", "step", "epoch", "task", "metric", "value"),
    *("stderr", "ci_low", "ci_high", "n", "dtype", "checkpoint"),
)
STATUS_COLUMNS = ("run", "step", "task", "state", "reason", "checkpoint")
FORMULA = re.compile(r"'*(?:[\t\r\n]|[\s\0]*[=+\-@])")
"""A text that starts so gets an apostrophe before it. One more shows that it had its own."""

Row = tuple[Any, ...]


def write_tables(scan: Scan, statuses: list[CheckpointStatus]) -> None:
    """Every table, and the report."""
    store, arguments = scan.project.store, run_arguments(scan)
    scan.project.correction_log.save()
    trained, references = trained_and_references(statuses)
    _write(store, "runs", *_runs(arguments))
    _write(store, "metrics", METRIC_COLUMNS, _metric_rows(trained, State.DONE))
    _write(store, "summary", *_summary(trained))
    _write(store, "status", STATUS_COLUMNS, status_rows(statuses))
    _write_if_any(store, "stale", (*METRIC_COLUMNS, "reason"), _metric_rows(statuses, State.STALE))
    _write_if_any(store, "references", METRIC_COLUMNS, _metric_rows(references, State.DONE))
    _write_findings(scan, statuses, arguments)


def status_rows(statuses: list[CheckpointStatus]) -> Iterator[Row]:
    for status in statuses:
        for task, outcome in status.outcomes.items():
            reason = "; ".join(filter(None, map(str.strip, outcome.reason.splitlines())))
            yield status.run.name, status.step, task, outcome.state.value, reason, status.path


def _write_findings(scan: Scan, statuses: list[CheckpointStatus], arguments: Arguments) -> None:
    """Nothing is worked out again while the files and all that they depend on are unchanged."""
    store, config = scan.project.store, scan.project.config
    files = (store.table_file("best"), store.table_file("leaderboard"), store.report_file())
    basis, note = _basis(config, statuses, arguments), store.cache_file("findings")

    def seal() -> bytes:
        return digest([basis, list(map(stamp, files))]).encode()

    if read_if_present(note) == seal():
        return
    curves, references = (curves_of(config, each) for each in trained_and_references(statuses))
    settings = settings_of(arguments, config.group_by)
    findings = Findings(curves, references, judge(store, curves), arguments, settings)
    _write(store, "best", BEST_COLUMNS, findings.best_rows())
    _write_if_any(
        store, "leaderboard", LEADERBOARD_COLUMNS, findings.leaderboard_rows(config.primary)
    )
    write_if_changed(store.report_file(), page.render(scan.project, statuses, findings))
    write_if_changed(note, seal())


def _basis(config: Config, statuses: list[CheckpointStatus], arguments: Arguments) -> str:
    outcomes = [
        (
            *(status.label, status.run.is_reference, status.epoch, task),
            "owed" if each.work else f"{each.state} {each.reason}",
            each.result and identity(each.result),
        )
        for status in statuses
        for task, each in status.outcomes.items()
    ]
    settings = config.model_dump(include={"output", "primary", "group_by", "report"})
    settings["for_best"] = sorted(config.tasks_for_best())
    directions = [task.higher_is_better for task in config.tasks.values()]
    return digest([__version__, page.assets(), settings, directions, arguments, outcomes])


def _metric_rows(statuses: list[CheckpointStatus], state: State) -> Iterator[Row]:
    for status in statuses:
        for task, name, metric, result in metrics_of(status, state):
            row: Row = (
                *(status.run.name, status.step, status.epoch, task, name, metric.value),
                *(metric.stderr, metric.ci_low, metric.ci_high, metric.n),
                *(result.inputs.get("dtype"), status.path),
            )
            if state == State.STALE:
                row += (next(o.reason for o in status.outcomes.values() if o.result is result),)
            yield row


def _summary(statuses: list[CheckpointStatus]) -> tuple[Sequence[str], list[Row]]:
    filled = [(status, values) for status in statuses if (values := values_of(status))]
    # By task, so that a task which starts late does not move the columns.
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
        _write(store, name, columns, listed)
    else:
        store.table_file(name).unlink(missing_ok=True)


def _write(store: Store, name: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    lines: list[str] = []
    # The writer quotes a cell with "\r" only if that is a part of its line end.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    writer.writerows(map(_cells, (columns, *rows)))
    text = "".join(f"{line[:-2]}\n" for line in lines)
    write_if_changed(store.table_file(name), text.encode(errors="backslashreplace"))


def _cells(values: Sequence[Any]) -> list[Any]:
    """A spreadsheet must not run a text as a formula. NaN is written as an empty cell."""
    return [
        f"'{v}" if isinstance(v, str) and FORMULA.match(v) else v if v == v else None
        for v in values
    ]
