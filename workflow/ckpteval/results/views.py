"""Writing a checkpoint's eval-results folder: metrics.json, and a link to each task's result."""

import contextlib
import os
import shutil
from pathlib import Path

from ckpteval.core.console import warn_once
from ckpteval.core.files import (
    names_in,
    read_if_present,
    read_json_object,
    write_if_changed,
)
from ckpteval.core.names import RESULTS_PREFIX, safe_name
from ckpteval.core.records import FORMAT, indented_json
from ckpteval.core.store import METRICS, PROBLEMS, Store
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.results.table import MetricTable


def update_view(
    store: Store, table: MetricTable, status: CheckpointStatus, *, even_if_empty: bool = False
) -> None:
    folder = store.results_dir(status.run.name, status.step)
    results = status.scored()
    _update_problems(f"{folder}/{PROBLEMS}", status)
    if any(source.results_in_run for source in status.run.sources):
        try:
            _update_view_in_run(store, table, status)
        except OSError as error:
            run_dir = status.checkpoint.run_dir
            warn_once(f"results_in_run: cannot write in {run_dir}: {error.strerror}")
    links = {safe_name(task): store.result_link(result) for task, result in results.items()}
    if results or even_if_empty:
        has_changed = write_if_changed(folder / METRICS, _metrics_json(store, table, status))
        if has_changed or not _has_links(folder, links):
            _update_links(store, folder, status)
    else:
        (folder / METRICS).unlink(missing_ok=True)
        _update_links(store, folder, status)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _update_view_in_run(store: Store, table: MetricTable, status: CheckpointStatus) -> None:
    """Copy the results into the run's folder, so that it can be archived or moved with them."""
    run_dir, results = Path(status.checkpoint.run_dir), status.scored()
    folder = run_dir / f"{RESULTS_PREFIX}{status.step}"
    own = store.results_dir(status.run.name, status.step)
    content = _metrics_json(store, table, status) if results else None
    before = read_if_present(folder / METRICS)
    if content == before or not run_dir.is_dir() or folder.resolve() == own.resolve():
        return
    # A trainer's own evaluation may use the same folder.
    tasks_before = read_json_object(folder / METRICS).get("provenance")
    if before is not None and not (tasks_before and isinstance(tasks_before, dict)):
        warn_once(f"results_in_run: {run_dir} has {RESULTS_PREFIX}* folders of its own, which stay")
        return
    for task in tasks_before or ():
        shutil.rmtree(folder / safe_name(task), ignore_errors=True)
    for task, result in results.items():
        source = store.result_file(result).parent
        shutil.copytree(source, folder / safe_name(task), dirs_exist_ok=True)
    if content is not None:
        write_if_changed(folder / METRICS, content)
    else:
        (folder / METRICS).unlink()


def _update_problems(log: str, status: CheckpointStatus) -> None:
    failures = [(task, status.outcomes[task]) for task in status.tasks_in(State.FAILED)]
    if failures:
        text = "\n".join(f"{task}: {each.reason}\n{each.details}" for task, each in failures)
        write_if_changed(Path(log), text.encode(errors="backslashreplace"))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(log)


def _metrics_json(store: Store, table: MetricTable, status: CheckpointStatus) -> bytes:
    results = status.scored()
    content = {
        "format": FORMAT,
        "run": status.run.name,
        "step": status.step,
        "epoch": status.epoch,
        "checkpoint": status.path,
        "metrics": table.values(status),
        "provenance": {
            task: {
                "folder": store.result_link(result),
                "inputs": result.inputs,
                "truncated": result.truncated,
                **vars(result.provenance),
            }
            for task, result in results.items()
        },
        "missing": {
            task: f"failed: {outcome.reason}" if outcome.state == State.FAILED else outcome.state
            for task, outcome in status.outcomes.items()
            if outcome.state != State.DONE
        },
    }
    return f"{indented_json(content)}\n".encode()


def _has_links(folder: Path, links: dict[str, str]) -> bool:
    try:
        return all(os.readlink(f"{folder}/{name}") == target for name, target in links.items())
    except OSError:
        return False


def _update_links(store: Store, folder: Path, status: CheckpointStatus) -> None:
    """A job links each result that it stores. That link stays until a look has seen the result."""
    results = status.scored()
    seen = set(map(store.result_link, status.stored.results))
    for name in set(names_in(folder)) - set(map(safe_name, results)):
        path = folder / name
        if store.is_result_link(path) and (os.readlink(path) in seen or not status.has_work):
            path.unlink()
    for task, result in results.items():
        store.link_task(task, result)
