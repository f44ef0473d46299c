"""Keeping what evaluation needs of a checkpoint, so that the trainer is free to delete it."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic import Field

from ckpteval.controller.checkpoints.history import History
from ckpteval.controller.checkpoints.model_files import MODEL_FILES
from ckpteval.controller.checkpoints.parts import PART_FILES, arguments_of
from ckpteval.controller.checkpoints.search import list_folder
from ckpteval.controller.layouts.base import is_for_resuming
from ckpteval.controller.layouts.naming import WEIGHT_SUFFIXES, is_step_folder
from ckpteval.core.files import Stamp, changed_files, partial_path, stamp
from ckpteval.core.names import run_folder, safe_name
from ckpteval.core.records import Record
from ckpteval.core.store import Store, read_record
from ckpteval.formats.arguments import TEXT_SUFFIXES

_MARKER = ".held.json"
_FICLONE = 0x40049409
_COPY_AGAIN_AFTER = 1800.0
_SMALL_FILE = 1 << 20
_MOST_SMALL_FILES = 50

Key = tuple[str, int]
"""A run's name and a step."""


class Entry(Record):
    """Lies in the held folder, so that the two appear in one rename."""

    run: str
    step: int
    files: dict[str, Stamp]
    """By their paths within the checkpoint's folder."""
    beside: list[str] = Field(default=[])
    """The run's files that lay beside a loose file, which here has a folder to itself."""

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())


@dataclass(frozen=True)
class _Held:
    entry: Entry
    folder: Path
    copying: "Future[None] | None" = None


class Hold:
    """Mirrors `<run>/<checkpoint>/`. Which checkpoints to keep is decided in `retention`."""

    def __init__(self, store: Store) -> None:
        self.root = store.hold_dir()
        self._held: dict[Key, _Held] = {}
        # Apart, so that a checkpoint that has just been saved never waits behind a backlog.
        self._copiers = {"backlog": ThreadPoolExecutor(1), "new": ThreadPoolExecutor(4)}
        self._copy_failed_at: dict[Key, float] = {}
        self._elsewhere: str | None = None
        self._leftovers = []
        for folder, subfolders, names in os.walk(self.root):
            self._leftovers += [Path(folder, n) for n in subfolders if n.startswith(".partial-")]
            subfolders[:] = [] if _MARKER in names else [n for n in subfolders if n[0] != "."]
            if _MARKER in names and (entry := read_record(f"{folder}/{_MARKER}", Entry)):
                self._held[entry.run, entry.step] = _Held(entry, Path(folder))

    def keys(self) -> set[Key]:
        return set(self._held)

    def run_dir(self, run: str) -> Path:
        return self.root / run_folder(run)

    def folder(self, key: Key) -> Path:
        return self._held[key].folder

    def size(self, key: Key) -> int:
        return self._held[key].entry.size

    def has(self, history: History, step: int) -> bool:
        """Whether the step is held as it was last seen, or is being copied."""
        held = self._held.get((history.run, step))
        if held is None:
            return False
        needed = history.steps[step].needed_files
        return all(held.entry.files.get(name) == needed[name] for name in needed)

    def is_copying(self, key: Key) -> bool:
        copying = self._held[key].copying if key in self._held else None
        return copying is not None and not copying.done()

    def copies(self) -> int:
        """How many are under way or waiting."""
        return sum(map(self.is_copying, self._held))

    def is_intact(self, key: Key) -> bool:
        """A hard link follows its file, should the trainer write to that after all."""
        held = self._held[key]
        stamps = {f"{held.folder}/{name}": each for name, each in held.entry.files.items()}
        return self.is_copying(key) or not changed_files(stamps)

    def prepare(self, elsewhere: str | None) -> None:
        """Clear away interrupted copies. `elsewhere` takes effect once the hold is empty."""
        while self._leftovers:
            shutil.rmtree(self._leftovers.pop(), ignore_errors=True)
        self._elsewhere = elsewhere
        if not self._held:
            if self.root.is_symlink():
                with contextlib.suppress(OSError):
                    self.root.resolve().rmdir()
                self.root.unlink()
            shutil.rmtree(self.root, ignore_errors=True)

    def link(self, history: History, step: int) -> None:
        """Raises OSError where links are not to be had, as between file systems."""
        entry, source, folder = self._describe(history, step)
        with _building(folder, entry) as draft:
            for name in entry.files:
                os.link(os.path.realpath(f"{source}/{name}"), _made_for(draft / name))
        self._held[history.run, step] = _Held(entry, folder)

    def copy(self, history: History, step: int, *, is_new: bool) -> None:
        """In the background. `failed_copies` reports the outcome."""
        entry, source, folder = self._describe(history, step)
        copying = self._copiers["new" if is_new else "backlog"].submit(
            _copy_checkpoint, source, folder, entry
        )
        self._held[history.run, step] = _Held(entry, folder, copying)

    def await_copies(self, patience: float | None) -> None:
        wait([held.copying for held in self._held.values() if held.copying], patience)

    def failed_copies(self) -> dict[Key, str]:
        """Forgets them, and says why each failed."""
        done = {key: h.copying for key, h in self._held.items() if h.copying and h.copying.done()}
        failed = {
            key: str(copying.exception()) for key, copying in done.items() if copying.exception()
        }
        for key in failed:
            self.release(key)
            self._copy_failed_at[key] = time.monotonic()
        return failed

    def copy_has_just_failed(self, key: Key) -> bool:
        """If so, the checkpoint is evaluated from its original, and the disk is left in peace."""
        return time.monotonic() - self._copy_failed_at.get(key, -math.inf) < _COPY_AGAIN_AFTER

    def mirror_run_files(self, history: History) -> None:
        """The run's tokenizer, arguments and other small files, for code that looks beside it."""
        with contextlib.suppress(OSError):  # the run may be gone, or a log may be growing
            for name, modified in _run_files(history).items():
                target = self.run_dir(history.run) / name
                if (stamp(target) or (0, 0))[1] != modified:
                    partial = _made_for(partial_path(target))
                    _copy_without_secrets(f"{history.run_dir}/{name}", partial)
                    os.utime(partial, ns=(modified,) * 2)
                    os.replace(partial, target)

    def release(self, key: Key) -> None:
        held = self._held[key]
        if held.copying and not held.copying.cancel() and not held.copying.done():
            return  # next time
        del self._held[key]
        _remove(held.folder)
        with contextlib.suppress(OSError):
            for parent in held.folder.parents:
                if self.run_dir(key[0]) not in parent.parents:
                    break
                parent.rmdir()

    def forget_empty_runs(self, runs: set[str]) -> None:
        """Remove the small files of those of these runs that have nothing held any more."""
        for run in sorted(runs - {run for run, _ in self._held}, reverse=True):
            folder = self.run_dir(run)
            with contextlib.suppress(OSError):
                for entry in folder.iterdir():
                    if entry.is_file():
                        entry.unlink()
                while folder != self.root:
                    folder.rmdir()
                    folder = folder.parent

    def _describe(self, history: History, step: int) -> tuple[Entry, str, Path]:
        sighting = history.steps[step]
        if self._elsewhere is not None and not self.root.exists():
            # A folder of its own, since outputs may share one; hidden, so that no search finds it.
            target = (
                Path(self._elsewhere).expanduser().resolve() / f".ckpteval-{uuid.uuid4().hex[:8]}"
            )
            target.mkdir(parents=True)
            _made_for(self.root).symlink_to(target)
        in_step_folder = os.path.abspath(sighting.folder) != os.path.abspath(history.run_dir) and (
            is_step_folder(os.path.basename(sighting.folder))
        )
        place = Path(
            os.path.relpath(sighting.folder if in_step_folder else sighting.path, history.run_dir)
        )
        # A path that is written again and again needs a name for each step.
        name = place.name if str(step) in str(place) else f"{place.stem}-{step}"
        folder = self.run_dir(history.run) / place.parent / safe_name(name)
        files = sighting.needed_files | _nested_files(history, step)
        beside = list(_run_files(history)) if sighting.folder == history.run_dir else []
        return (
            Entry(run=history.run, step=step, files=files, beside=beside),
            sighting.folder,
            folder,
        )


def size_to_hold(history: History, step: int) -> int:
    return sum(size for size, _ in history.steps[step].needed_files.values())


def _run_files(history: History) -> dict[str, int]:
    """The small ones, with their times."""
    try:
        files = list_folder(history.run_dir)[0]
    except OSError:
        return {}
    others = [name for name in sorted(files) if not name.endswith(WEIGHT_SUFFIXES)]
    small = [name for name in others if files[name][0] < _SMALL_FILE][:_MOST_SMALL_FILES]
    return {name: files[name][1] for name in others if name in PART_FILES or name in small}


def _nested_files(history: History, step: int) -> dict[str, Stamp]:
    """Those in subfolders, which only users' code reads."""
    sighting, found = history.steps[step], {}
    for folder, subfolders, names in os.walk(sighting.path):
        subfolders[:] = [n for n in subfolders if not is_for_resuming(n) and n[0] != "."]
        for name in names if folder != sighting.path else ():
            if not is_for_resuming(name) and (each := stamp(f"{folder}/{name}")):
                found[os.path.relpath(f"{folder}/{name}", sighting.path)] = each
    return found


def _copy_without_secrets(source: str, target: Path) -> None:
    holds_settings = source.endswith(TEXT_SUFFIXES) and os.path.basename(source) not in MODEL_FILES
    arguments, has_secrets = arguments_of(source) if holds_settings else ({}, False)
    if has_secrets:
        write = json.dumps if source.endswith(".json") else yaml.safe_dump
        target.write_text(write(arguments))
    else:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def _building(folder: Path, entry: Entry) -> Iterator[Path]:
    draft = partial_path(folder)
    try:
        yield draft
        if changed := changed_files(
            {f"{draft}/{name}": each for name, each in entry.files.items()}
        ):
            raise OSError(f"{os.path.basename(next(iter(changed)))} changed meanwhile")
        for name in entry.beside:
            (draft / name).symlink_to(f"../{name}")
        (draft / _MARKER).write_bytes(entry.to_json())
        _remove(folder)
        os.rename(draft, folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _copy_checkpoint(source: str, folder: Path, entry: Entry) -> None:
    with contextlib.ExitStack() as stack, _building(folder, entry) as draft:
        # All are opened first: an open file can be read to its end even after its deletion.
        opened = {name: stack.enter_context(open(f"{source}/{name}", "rb")) for name in entry.files}
        for name, original in opened.items():
            with open(_made_for(draft / name), "wb") as copy:
                try:
                    fcntl.ioctl(copy, _FICLONE, original.fileno())
                except OSError:
                    shutil.copyfileobj(original, copy, 1 << 22)
                copy.flush()
                os.fsync(copy.fileno())
            # The time as it is after the copy: if it has moved, the copy may mix two versions.
            os.utime(draft / name, ns=(os.fstat(original.fileno()).st_mtime_ns,) * 2)


def _remove(folder: Path) -> None:
    """Renamed first, so that a job never finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(partial_path(folder)), ignore_errors=True)


def _made_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
