"""Keeping what evaluation needs of a checkpoint, so that the trainer is free to delete it."""

import contextlib
import fcntl
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import Field

from ckpteval.controller.checkpoints.history import History
from ckpteval.controller.checkpoints.mirror import mirror, mirrored_stamps, run_files, set_time
from ckpteval.controller.layouts.naming import is_step_folder
from ckpteval.core.files import Stamp, changed_files, partial_path, write_atomically
from ckpteval.core.names import run_folder, safe_name
from ckpteval.core.records import Record
from ckpteval.core.store import Store, read_record

_MARKER = ".held.json"
_FICLONE = 0x40049409
_COPY_AGAIN_AFTER = 1800.0

Key = tuple[str, int]
"""A run's name and a step."""


class Entry(Record):
    """Lies in the held folder, so that the two appear in one rename."""

    run: str
    step: int
    files: dict[str, Stamp]
    """The originals' stamps, by their paths within the checkpoint's folder."""
    copies: dict[str, Stamp] = Field(default={})
    """The stamps that copies have on the hold's file system. A link has its original's."""
    beside: list[str] = Field(default=[])
    """The run's files that lay beside a loose file, which here has a folder to itself."""

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())

    def stamps_in(self, folder: Path) -> dict[str, Stamp]:
        return {f"{folder}/{name}": each for name, each in (self.files | self.copies).items()}


@dataclass(frozen=True)
class _Held:
    entry: Entry
    folder: Path
    copying: "Future[Entry] | None" = None

    @property
    def actual(self) -> Entry:
        """Until a copy is made, its stamps can only be foreseen."""
        is_made = self.copying and self.copying.done() and not self.copying.exception()
        return self.copying.result() if self.copying and is_made else self.entry


class Hold:
    """Mirrors `<run>/<checkpoint>/`. Which checkpoints to keep is decided in `retention`."""

    def __init__(self, store: Store) -> None:
        self.root = store.hold_dir()
        self._held: dict[Key, _Held] = {}
        # Apart, so that a checkpoint that has just been saved never waits behind a backlog.
        self._copiers = {"backlog": ThreadPoolExecutor(1), "new": ThreadPoolExecutor(4)}
        self._failed: dict[Key, tuple[float, dict[str, Stamp]]] = {}
        self._elsewhere: str | None = None
        self._renumbered: set[Key] = set()
        self._leftovers: list[Path] = []
        for folder, subfolders, names in os.walk(self.root, onerror=_raise_unless_gone):
            self._leftovers += [Path(folder, n) for n in subfolders if n.startswith(".partial-")]
            subfolders[:] = [] if _MARKER in names else [n for n in subfolders if n[0] != "."]
            if _MARKER in names and (entry := read_record(f"{folder}/{_MARKER}", Entry)):
                self._held[entry.run, entry.step] = _Held(entry, Path(folder))
        self._owners = {held.folder: key for key, held in self._held.items()}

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
        return self.is_copying(key) or not changed_files(held.actual.stamps_in(held.folder))

    def as_held(self, key: Key, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
        """The stamps that a job will find, given absolute paths and their originals' stamps."""
        held, known = self._held[key], mirrored_stamps(self.run_dir(key[0]))
        for name, copy in held.actual.copies.items():
            known[os.path.abspath(held.folder / name), held.entry.files[name]] = copy
        return {path: known.get((path, each), each) for path, each in stamps.items()}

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
                self._leftovers.append(displaced.folder)
            self._held[run, step] = _Held(
                held.actual.model_copy(update={"step": step}), held.folder
            )
            self._owners[held.folder] = run, step
            self._renumbered.add((run, step))

    def prepare(self, elsewhere: str | None) -> None:
        """Clear away interrupted copies. `elsewhere` takes effect once the hold is empty."""
        while self._leftovers:
            shutil.rmtree(self._leftovers.pop(), ignore_errors=True)
        for held in map(self._held.__getitem__, self._renumbered & self.keys()):
            write_atomically(held.folder / _MARKER, held.entry.to_json())
        self._renumbered.clear()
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
            _require_unchanged(changed_files(entry.stamps_in(draft)))
            (draft / _MARKER).write_bytes(entry.to_json())
        self._held[history.run, step] = _Held(entry, folder)

    def copy(self, history: History, step: int, *, is_new: bool) -> None:
        """In the background. `failed_copies` reports the outcome."""
        entry, source, folder = self._describe(history, step)
        copying = self._copiers["new" if is_new else "backlog"].submit(
            _copy_checkpoint, source, folder, entry
        )
        tick = self._tick
        foreseen = {name: (size, at - at % tick) for name, (size, at) in entry.files.items()}
        entry = entry.model_copy(update={"copies": foreseen})
        self._held[history.run, step] = _Held(entry, folder, copying)

    @cached_property
    def _tick(self) -> int:
        """The nanoseconds to which the hold's file system rounds times down."""
        probe, even_second = partial_path(self.root / "probe"), 1_600_000_000 * 10**9
        with contextlib.suppress(OSError):
            _made_for(probe).write_bytes(b"")
            set_time(probe, even_second - 1)
            kept = probe.stat().st_mtime_ns
            probe.unlink()
            return max(1, even_second - kept)
        return 1

    def await_copies(self, patience: float | None) -> None:
        wait([held.copying for held in self._held.values() if held.copying], patience)

    def failed_copies(self) -> dict[Key, str]:
        """Forgets them, and says why each failed."""
        done = {key: h.copying for key, h in self._held.items() if h.copying and h.copying.done()}
        failed = {
            key: str(copying.exception()) for key, copying in done.items() if copying.exception()
        }
        for key in failed:
            self._failed[key] = time.monotonic(), self._held[key].entry.files
            self.release(key)
        return failed

    def copy_has_just_failed(self, history: History, step: int) -> bool:
        """If so, these very files are evaluated where they are, and the disk is left in peace."""
        when, files = self._failed.get((history.run, step), (-math.inf, {}))
        is_recent = time.monotonic() - when < _COPY_AGAIN_AFTER
        return is_recent and files == history.steps[step].needed_files

    def mirror_run_files(self, history: History) -> None:
        """The run's tokenizer, arguments and other small files, for code that looks beside it."""
        mirror(history.run_dir, self.run_dir(history.run))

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

    def _is_anothers(self, folder: Path, key: Key) -> bool:
        owner = self._owners.get(folder, key)
        return owner != key and owner in self._held and self._held[owner].folder == folder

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
        has_step = step in map(int, re.findall(r"\d+", str(place)))
        name = place.name if has_step else f"{place.stem}-{step}"
        parent = self.run_dir(history.run) / place.parent
        while self._is_anothers(folder := parent / safe_name(name), (history.run, step)):
            name = f"{name}-{step}"
        self._owners[folder] = history.run, step
        files = sighting.needed_files
        beside = list(run_files(history.run_dir)) if sighting.folder == history.run_dir else []
        return (
            Entry(run=history.run, step=step, files=files, beside=beside),
            sighting.folder,
            folder,
        )


def size_to_hold(history: History, step: int) -> int:
    return sum(size for size, _ in history.steps[step].needed_files.values())


def _raise_unless_gone(error: OSError) -> None:
    """A hold that cannot be read for the moment must not pass for empty, and be cleared."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _require_unchanged(changed: Collection[str]) -> None:
    if changed:
        raise OSError(f"{os.path.basename(min(changed))} changed meanwhile")


@contextlib.contextmanager
def _building(folder: Path, entry: Entry) -> Iterator[Path]:
    draft = partial_path(folder)
    try:
        yield draft
        for name in entry.beside:
            (draft / name).symlink_to(f"../{name}")
        _remove(folder)
        os.rename(draft, folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _copy_checkpoint(source: str, folder: Path, entry: Entry) -> Entry:
    """Returns the entry with the stamps that the copies have."""
    copies = {}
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
            # If the original has changed by now, the copy may mix two versions.
            status = os.fstat(original.fileno())
            if (status.st_size, status.st_mtime_ns) != entry.files[name]:
                _require_unchanged([name])
            set_time(draft / name, status.st_mtime_ns)
            copies[name] = status.st_size, (draft / name).stat().st_mtime_ns
        entry = entry.model_copy(update={"copies": copies})
        (draft / _MARKER).write_bytes(entry.to_json())
    return entry


def _remove(folder: Path) -> None:
    """Renamed first, so that a job never finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(partial_path(folder)), ignore_errors=True)


def _made_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
