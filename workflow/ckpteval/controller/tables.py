"""The CSV tables. They are a view of the result files, and can always be built again."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckpteval.controller.run_args import flattened
from ckpteval.controller.scan import Scan
from ckpteval.controller.status import CheckpointStatus, State
from ckpteval.core.files import write_if_changed
from ckpteval.core.store import Store

METRIC_COLUMNS = (
    *("run", "step", "epoch", "task", "metric", "value"),
    *("stderr", "ci_low", "ci_high", "n", "dtype", "checkpoint"),
)
STATUS_COLUMNS = ("run", "step", "task", "state", "reason", "checkpoint")

Row = tuple[Any, ...]


def write_tables(scan: Scan, statuses: list[CheckpointStatus]) -> None:
    store = scan.project.store
    _write(store, "runs", *_runs(scan))
    _write(store, "metrics", METRIC_COLUMNS, list(_metric_rows(statuses, State.DONE)))
    _write(store, "summary", *_summary(statuses))
    _write(store, "status", STATUS_COLUMNS, list(status_rows(statuses)))
    if stale := list(_metric_rows(statuses, State.STALE)):
        _write(store, "stale", (*METRIC_COLUMNS, "reason"), stale)
    else:
        store.table_file("stale").unlink(missing_ok=True)


def status_rows(statuses: list[CheckpointStatus]) -> Iterator[Row]:
    for status in statuses:
        for task, outcome in status.outcomes.items():
            reason = " ".join(line.strip() for line in outcome.reason.splitlines())
            yield status.run.name, status.step, task, outcome.state.value, reason, status.path


def _metric_rows(statuses: list[CheckpointStatus], state: State) -> Iterator[Row]:
    for status in statuses:
        for task, result in status.results(state).items():
            reason = (status.outcomes[task].reason,) if state == State.STALE else ()
            for name, metric in result.metrics.items():
                yield (
                    *(status.run.name, status.step, status.epoch, task, name, metric.value),
                    *(metric.stderr, metric.ci_low, metric.ci_high, metric.n),
                    *(result.inputs.get("dtype"), status.path, *reason),
                )


def values_of(status: CheckpointStatus) -> dict[str, float]:
    """The checkpoint's current metrics, as task/metric."""
    results = status.results().items()
    return {f"{t}/{name}": m.value for t, result in results for name, m in result.metrics.items()}


def _summary(statuses: list[CheckpointStatus]) -> tuple[Sequence[str], list[Row]]:
    filled = [(status, values) for status in statuses if (values := values_of(status))]
    # By task, so that a task which starts late does not move the columns.
    names = sorted(
        dict.fromkeys(name for _, values in filled for name in values),
        key=lambda name: name.partition("/")[0],
    )
    rows = [(s.run.name, s.step, s.epoch, *map(values.get, names)) for s, values in filled]
    return ("run", "step", "epoch", *names), rows


def _runs(scan: Scan) -> tuple[Sequence[str], list[Row]]:
    arguments = {name: flattened(run.arguments) for name, run in scan.runs.items() if run.steps()}
    names = sorted(set[str]().union(*arguments.values()))
    rows = [(run, *map(each.get, names)) for run, each in arguments.items()]
    rows = [(run, *(_defuse(v) if isinstance(v, str) else v for v in rest)) for run, *rest in rows]
    return ("run", *("args.run" if name == "run" else name for name in names)), rows


def _write(store: Store, name: str, columns: Sequence[str], rows: list[Row]) -> None:
    import pandas as pd  # slow to import, and jobs parse the Snakefile too

    table = pd.DataFrame(rows, columns=list(map(_defuse, columns)), dtype=object)
    for column in {"run", "task", "metric", "reason", "checkpoint"}.intersection(columns):
        table[column] = table[column].map(_defuse)
    write_if_changed(
        store.table_file(name), table.to_csv(index=False, lineterminator="\n").encode()
    )


def _defuse(text: str) -> str:
    """Keep a spreadsheet from running the text as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
