"""`ckpteval clean`: removing the results that were replaced, and the caches."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from ckpteval.config.project import Project
from ckpteval.control.look import Snapshot, look
from ckpteval.control.requests import Holder
from ckpteval.core.console import console
from ckpteval.core.errors import UserError, count
from ckpteval.core.files import names_in, remove_folder
from ckpteval.core.records import Result
from ckpteval.planning.status import CheckpointStatus


def clean(project: Project, *, dry_run: bool) -> None:
    """The hold is left alone, since it releases each checkpoint as soon as nothing needs it."""
    out, store = console(), project.store
    if not store.work.exists() and not store.stored_runs():
        out.print(f"Nothing to remove: {store.output} has no results.")
        return
    lock = store.controller_lock()
    if not dry_run and not lock.acquire(patience=1):
        raise UserError(
            f"{store.output} is in use by {Holder.of(store) or 'another command'}",
            "clean it once that has ended; --dry-run works meanwhile",
        )
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        snapshot = look(project)
        folders = {
            store.result_file(result).parent: f"an earlier {result.task} of {status.label}"
            for status in snapshot.statuses
            for result in _replaced(snapshot, status)
        }
        if (caches := store.cache_file("")).exists():
            folders[caches] = "caches, which are made again"
        sizes = {folder: _size_of(folder) for folder in folders}
        for folder, what in folders.items():
            out.print(f"{decimal(sizes[folder]):>9}  {folder}: {what}")
        for folder in () if dry_run else folders:
            remove_folder(folder)
    total = f"{count(len(folders), 'folder')}, {decimal(sum(sizes.values()))}"
    done = f"Would remove {total}." if dry_run else f"Removed {total}."
    out.print(done if folders else "Nothing to remove.")


def _replaced(snapshot: Snapshot, status: CheckpointStatus) -> Iterator[Result]:
    """The earlier results of the tasks that are done here.

    A result stays if a table shows it, now or under this config, or if the config lacks its task.
    All stay while the checkpoint has work left, since one may be rescored or prove to be current.
    """
    if status.has_work or status.stored.damaged_files:
        return
    tasks, keys = snapshot.project.tasks, snapshot.catalog.task_names.keys
    shown = {each.result.key for each in status.outcomes.values() if each.result}
    store, done = snapshot.project.store, status.results()
    folder = store.results_dir(*status.key)
    shown |= {(folder / name).resolve().name for name in names_in(folder)}
    for result in status.stored.results:
        is_replaced = any(result.task == name or result.task_key in keys[name] for name in done)
        # Another task's outputs may be all that is left of a checkpoint that is gone.
        is_of_use = any(
            task.outputs_among([result], status.checkpoint.inputs)
            for name, task in tasks.items()
            if name not in done
        )
        if is_replaced and result.key not in shown and not is_of_use:
            yield result


def _size_of(folder: Path) -> int:
    files = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return sum(os.lstat(file).st_size for file in files)
