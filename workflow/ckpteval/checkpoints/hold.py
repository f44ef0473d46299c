"""The hold: links to checkpoints, or copies, that last until they have been evaluated.

The trainer is thus free to delete its own files at any time.
"""

import contextlib
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ckpteval.checkpoints.catalog import Checkpoint, Key
from ckpteval.checkpoints.downloads import Download, Downloads
from ckpteval.checkpoints.held_copies import (
    copy_checkpoint,
    download_checkpoint,
    link_checkpoint,
    made_for,
)
from ckpteval.checkpoints.held_folders import MARKER, Entry, list_hold, list_link
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.mirror import mirrored_stamps, run_files, set_time
from ckpteval.checkpoints.model_files import TEMPLATES_FOLDER
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.core.errors import UserError
from ckpteval.core.files import (
    Stamp,
    changed_files,
    partial_path,
    remove_folder,
    stamp,
    write_atomically,
)
from ckpteval.core.names import run_folder, safe_name
from ckpteval.core.store import Store
from ckpteval.layouts.naming import is_step_folder
from ckpteval.layouts.unknown import UNKNOWN

_COPY_AGAIN_AFTER = 1800.0


@dataclass(frozen=True)
class HeldCopy:
    folder: str
    run_dir: str
    stamps: dict[tuple[str, Stamp], Stamp]
    """The stamp of each copied file, by its absolute path and the stamp of its original."""


@dataclass(frozen=True)
class _Held:
    entry: Entry
    folder: Path
    copying: "Future[Entry] | None" = None
    download: Download | None = None

    @property
    def actual(self) -> Entry:
        """Until a copy is made, its stamps can only be foreseen."""
        is_made = self.copying and self.copying.done() and not self.copying.exception()
        return self.copying.result() if self.copying and is_made else self.entry


class Hold:
    """Has a folder `<run>/<checkpoint>/` for each. control/retention.py decides which to keep."""

    def __init__(self, store: Store) -> None:
        self.root = store.hold_dir()
        self._held: dict[Key, _Held] = {}
        # Two pools, so that a checkpoint that has just been saved never waits behind a backlog.
        self._copiers = {"backlog": ThreadPoolExecutor(1), "new": ThreadPoolExecutor(4)}
        self._failed: dict[Key, tuple[float, dict[str, Stamp]]] = {}
        self.downloads = Downloads(self.root)
        self._elsewhere: str | None = None
        self._revised: set[Key] = set()
        """The checkpoints whose entries `save` has yet to write."""
        if self.root.is_symlink() and not self.root.resolve().parent.exists():
            raise UserError(
                f"the hold, {os.readlink(self.root)}, cannot be found",
                f"mount its disk; or delete the link {self.root} to go on without what it holds",
            )
        entries, self._leftovers, self.strays = list_hold(self.root)
        for folder, entry in entries.items():
            if (entry.run, entry.step) in self._held:
                self.strays.add(folder)
            else:
                self._held[entry.run, entry.step] = _Held(entry, folder)
        self._owners = {held.folder: key for key, held in self._held.items()}

    def keys(self) -> set[Key]:
        return set(self._held)

    def run_dir(self, run: str) -> Path:
        return self.root / run_folder(run)

    def mirror_of(self, key: Key) -> Path:
        """The folder with the copies of the small files that lay in the checkpoint's run folder."""
        return self.run_dir(key[0]) / (self._held[key].entry.within if key in self._held else "")

    def mirrors(self) -> dict[Path, Key]:
        """Each such folder, with one of the checkpoints that need it."""
        return {self.mirror_of(key): key for key in sorted(self._held)}

    def folder(self, key: Key) -> Path:
        return self._held[key].folder

    def entry(self, key: Key) -> Entry:
        return self._held[key].actual

    def size(self, key: Key) -> int:
        return self._held[key].entry.size

    def has(self, key: Key, record: CheckpointRecord) -> bool:
        held = self._held.get(key)
        if held is None or held.entry.skipped_bytes > record.skipped_bytes:
            return False
        needed = record.needed_files
        return bool(needed) and needed.items() <= held.entry.files.items()

    def is_copying(self, key: Key) -> bool:
        copying = self._held[key].copying if key in self._held else None
        return copying is not None and not copying.done()

    def copies(self) -> int:
        return sum(map(self.is_copying, self._held))

    def changed_files(self, key: Key) -> list[str]:
        """A hard link follows its file, should the trainer write to that after all."""
        held = self._held[key]
        stamps = {} if self.is_copying(key) else held.actual.stamps_in(held.folder)
        return list(changed_files(stamps))

    def accept_new_times(self, key: Key, record: CheckpointRecord) -> bool:
        """Whether the held files seem to have the same content, as after `cp -r` of the output."""
        folder, entry = self.folder(key), self.entry(key)
        now = {name: stamp(folder / name) for name in entry.files}
        copies = {n: each for n, each in now.items() if each and each[0] == entry.files[n][0]}
        is_sparse = entry.skipped_bytes > 0
        if len(copies) < len(now) or not record.seems_copied_to(str(folder), is_sparse=is_sparse):
            return False
        self._revise(key, copies=copies)
        return True

    def mark_best(self, key: Key, best: Key) -> None:
        """`best` is the checkpoint itself, or an average that has it."""
        if key not in self._held or self.is_copying(key):
            return
        entry = self.entry(key)
        if best == key and not entry.was_best:
            self._revise(key, was_best=True)
        elif best not in (key, *entry.in_best):
            self._revise(key, in_best=[*entry.in_best, best])

    def mark_average(self, key: Key, run: str | None) -> None:
        if self.entry(key).for_average != run and not self.is_copying(key):
            self._revise(key, for_average=run)

    def _revise(self, key: Key, **changes: object) -> None:
        self._held[key] = _Held(self.entry(key).model_copy(update=changes), self.folder(key))
        self._revised.add(key)

    def reclaim(self, history: History) -> None:
        """Give entries to the run's folders that have lost theirs. Their files are checked next."""
        for step, record in history.steps.items() if self.strays else ():
            key, run_dir = (history.run, step), history.folder_of(record)
            folder = self._folder_for(key, record, run_dir)
            within = {each for each in self.strays if each.is_relative_to(folder)}
            if within and record.layout and key not in self._held:
                self.strays -= within
                self._held[key] = _Held(_entry(key, record, run_dir), folder)
                self._owners[folder] = key
                self._revise(key, was_best=None)

    def copy_of(self, key: Key) -> HeldCopy:
        held, stamps = self._held[key], mirrored_stamps(self.mirror_of(key))
        for name, copy in held.actual.copies.items():
            stamps[os.path.abspath(held.folder / name), held.entry.files[name]] = copy
        return HeldCopy(str(held.folder), str(self.mirror_of(key)), stamps)

    def renumber(self, run: str, moves: dict[int, int]) -> None:
        """Give held checkpoints their new steps. `prepare` writes that down."""
        movable = [old for old in moves if (run, old) in self._held]
        taken = {
            moves[old]: self._held.pop((run, old))
            for old in movable
            if not self.is_copying((run, old))
        }
        for step, held in taken.items():
            if displaced := self._held.get((run, step)):
                self.strays.add(displaced.folder)
            self._held[run, step] = _Held(
                held.actual.model_copy(update={"step": step}), held.folder
            )
            self._owners[held.folder] = run, step
            self._revised.add((run, step))

    def prepare(self, elsewhere: str | None) -> None:
        """Clear away interrupted copies. `elsewhere` takes effect once the hold is empty."""
        while self._leftovers:
            shutil.rmtree(self._leftovers.pop(), ignore_errors=True)
        self.save()
        self.strays = {folder for folder in self.strays if folder.exists()}
        self._elsewhere = elsewhere
        if not (self._held or self.strays or self.downloads.drafts()):
            if self.root.is_symlink():
                with contextlib.suppress(OSError):
                    self.root.resolve().rmdir()
                self.root.unlink()
            shutil.rmtree(self.root, ignore_errors=True)

    def save(self) -> None:
        for key in self._revised & self.keys():
            if self.folder(key).exists():
                write_atomically(self.folder(key) / MARKER, self.entry(key).to_json())
        self._revised.clear()
        list_link(self.root, is_in_use=bool(self._held or self.strays))

    def link(self, checkpoint: Checkpoint, run_dir: str, tasks: list[str]) -> None:
        """Hard-link its files. Raises OSError where that is impossible, as between disks."""
        entry, source, folder = self._describe(checkpoint, run_dir, tasks)
        link_checkpoint(source, folder, entry)
        self._held[checkpoint.key] = _Held(entry, folder)

    def copy(self, checkpoint: Checkpoint, run_dir: str, tasks: list[str], *, is_new: bool) -> None:
        entry, source, folder = self._describe(checkpoint, run_dir, tasks)
        copying = self._copiers["new" if is_new else "backlog"].submit(
            copy_checkpoint, source, folder, entry
        )
        tick = self._tick
        foreseen = {name: (size, at - at % tick) for name, (size, at) in entry.files.items()}
        entry = entry.model_copy(update={"copies": foreseen})
        self._held[checkpoint.key] = _Held(entry, folder, copying)

    def download(self, checkpoint: Checkpoint, run_dir: str, tasks: list[str]) -> None:
        entry, _, folder = self._describe(checkpoint, run_dir, tasks)
        download = Download(checkpoint.record, entry.files)
        finish = partial(download_checkpoint, download, folder, entry)
        copying = self.downloads.start(checkpoint, finish)
        self._held[checkpoint.key] = _Held(entry, folder, copying, download)

    def arriving(self) -> set[Key]:
        """The checkpoints whose download is under way, or has failed since the last look."""
        downloads = ((key, h.copying) for key, h in self._held.items() if h.download and h.copying)
        return {key for key, each in downloads if not each.done() or each.exception()}

    def stop_downloads(self) -> None:
        for key in self.arriving():
            self.release(key)

    @cached_property
    def _tick(self) -> int:
        """The nanoseconds to which the hold's file system rounds times down."""
        probe, even_second = partial_path(self.root / "probe"), 1_600_000_000 * 10**9
        with contextlib.suppress(OSError):
            made_for(probe).write_bytes(b"")
            set_time(probe, even_second - 1)
            kept = probe.stat().st_mtime_ns
            probe.unlink()
            return max(1, even_second - kept)
        return 1

    def await_copies(self, patience: float | None) -> None:
        """Without a limit, it does not wait for downloads: the next command goes on with them."""
        awaited = (held for held in self._held.values() if patience or not held.download)
        wait([held.copying for held in awaited if held.copying], patience)

    def failed_copies(self) -> dict[Key, str]:
        done = {key: h.copying for key, h in self._held.items() if h.copying and h.copying.done()}
        failed = {
            key: str(copying.exception()) for key, copying in done.items() if copying.exception()
        }
        for key in failed:
            if not self._held[key].download:
                self._failed[key] = time.monotonic(), self._held[key].entry.files
            self.release(key)
        return failed

    def copy_has_just_failed(self, checkpoint: Checkpoint) -> bool:
        """If so, the files are evaluated where they are, and copying is not tried for a while."""
        when, files = self._failed.get(checkpoint.key, (-math.inf, {}))
        is_recent = time.monotonic() - when < _COPY_AGAIN_AFTER
        return is_recent and files == checkpoint.record.needed_files

    def release(self, key: Key) -> None:
        held = self._held[key]
        if held.download:
            held.download.stop()
        if held.copying and not held.copying.cancel() and not held.copying.done():
            return  # next time
        del self._held[key]
        remove_folder(held.folder)
        with contextlib.suppress(OSError):
            for parent in held.folder.parents:
                if self.run_dir(key[0]) not in parent.parents:
                    break
                parent.rmdir()

    def forget_unused(self, mirrors: Collection[Path]) -> None:
        """Remove the small files in those of these folders that no held checkpoint needs."""
        for folder in sorted(set(mirrors) - self.mirrors().keys(), reverse=True):
            if any(each.is_relative_to(folder) for each in self.strays):
                continue
            with contextlib.suppress(OSError):
                for entry in folder.iterdir():
                    if entry.is_file():
                        entry.unlink()
                shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)
                while folder != self.root:
                    folder.rmdir()
                    folder = folder.parent

    def _is_anothers(self, folder: Path, key: Key) -> bool:
        owner = self._owners.get(folder, key)
        return owner != key and owner in self._held and self._held[owner].folder == folder

    def _describe(
        self, checkpoint: Checkpoint, run_dir: str, tasks: list[str]
    ) -> tuple[Entry, str, Path]:
        if self._elsewhere is not None and not self.root.exists():
            # A folder of its own, since outputs may share one; hidden, so that no search finds it.
            target = (
                Path(self._elsewhere).expanduser().resolve() / f".ckpteval-{uuid.uuid4().hex[:8]}"
            )
            target.mkdir(parents=True)
            made_for(self.root).symlink_to(target)
        key, record = checkpoint.key, checkpoint.record
        folder = self._folder_for(key, record, run_dir)
        self._owners[folder] = key
        entry = _entry(key, record, run_dir).model_copy(update={"tasks": tasks, "was_best": False})
        return entry, record.folder, folder

    def _folder_for(self, key: Key, record: CheckpointRecord, run_dir: str) -> Path:
        run, step = key
        in_step_folder = os.path.abspath(record.folder) != os.path.abspath(run_dir) and (
            is_step_folder(os.path.basename(record.folder))
        )
        place = Path(os.path.relpath(record.folder if in_step_folder else record.path, run_dir))
        # A path that is written again and again needs a name for each step.
        has_step = step in map(int, re.findall(r"\d+", str(place)))
        # A small file of an unknown format is also copied with the run's own, under its name.
        has_step = has_step and not (record.layout == UNKNOWN and record.path != record.folder)
        name = place.name if has_step else f"{place.stem}-{step}"
        parent = self.run_dir(run) / _within(record) / place.parent
        while self._is_anothers(folder := parent / safe_name(name), key):
            name = f"{name}-{step}"
        return folder


def _entry(key: Key, record: CheckpointRecord, run_dir: str) -> Entry:
    beside = list(run_files(run_dir)) if record.folder == run_dir else []
    return Entry(
        run=key[0],
        step=key[1],
        files=record.needed_files,
        skipped_bytes=record.skipped_bytes,
        beside=beside,
        within=_within(record),
    )


def _within(record: CheckpointRecord) -> str:
    """A run's folders may have different tokenizers or arguments, so the hold keeps them apart."""
    return record.job_dir and safe_name(f"{record.job_dir}/")
