"""The results as DataFrames, for notebooks. They need the output folder only, not the config."""

import csv
import io
import os
from pathlib import Path

import pandas as pd

from ckpteval.core.errors import UserError, did_you_mean, some_of
from ckpteval.core.files import read_json_object, read_whole
from ckpteval.core.records import Result
from ckpteval.core.store import Store
from ckpteval.results.csv_file import FORMULA

_DECIMALS = ("epoch", "value", "stderr", "ci_low", "ci_high")
_KEYS = ("run", "step", "example")


def read_metrics(output: str | os.PathLike[str]) -> pd.DataFrame:
    """Read metrics.csv. Names stay text, even for a run that is called "007" or "NA"."""
    file = _store(output).table_file("metrics")
    # pandas' own reader ends a text at a NUL.
    columns, *rows = csv.reader(io.StringIO(read_whole(file).decode(), newline=""))
    frame = pd.DataFrame([list(map(_restored, row)) for row in rows], columns=columns, dtype=str)
    return frame.astype({"step": "int64", "n": "Int64"} | dict.fromkeys(_DECIMALS, "float64"))


def _restored(cell: str) -> str | float:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell or float("nan")


def read_samples(
    output: str | os.PathLike[str], run: str, task: str, step: int | None = None
) -> pd.DataFrame:
    """A row per checkpoint and example: `run`, `step`, `example` and the fields of samples.jsonl.

    Without `step`, it has all of the run's steps at which the task has a current result.
    """
    store = _store(output)
    runs = store.stored_runs()
    if run not in runs:
        raise UserError(f'{store.output} has no run "{run}"', did_you_mean(run, runs))
    current = {each: _current_results(store, run, each) for each in runs[run]}
    results = {each: found[task] for each, found in current.items() if task in found}
    if not results:
        tasks = set[str]().union(*current.values())
        raise UserError(f'{run} has no result of a task "{task}"', did_you_mean(task, tasks))
    if step is not None and step not in results:
        raise UserError(
            f"{run}@{step} has no result of {task}", f"these do: {some_of(results, 20)}"
        )
    chosen = results.values() if step is None else [results[step]]
    return pd.concat([_samples(store, result) for result in chosen], ignore_index=True)


def _store(output: str | os.PathLike[str]) -> Store:
    store = Store(Path(output).expanduser())
    if not store.table_file("metrics").exists():
        raise UserError(
            f"{store.table_file('metrics')} does not exist",
            "name the folder that the config has as `output`, once the workflow has run",
        )
    return store


def _current_results(store: Store, run: str, step: int) -> dict[str, Result]:
    """Return the current results by task. Without the config, only metrics.json names them."""
    view = read_json_object(store.metrics_file(run, step))
    stored = {
        store.result_link(result): result for result in store.results(run, step, damaged_too=True)
    }
    folders = {task: each["folder"] for task, each in view.get("provenance", {}).items()}
    return {task: stored[folder] for task, folder in folders.items() if folder in stored}


def _samples(store: Store, result: Result) -> pd.DataFrame:
    try:
        fields = pd.DataFrame(store.samples(result))
    except FileNotFoundError:
        raise UserError(
            f"{result.task} has no per-example scores at {result.run}@{result.step}"
        ) from None
    keys = pd.DataFrame({"run": result.run, "step": result.step, "example": fields.index})
    return keys.join(fields.rename(columns={name: f"sample.{name}" for name in _KEYS}))
