"""Downloading a checkpoint's files from a bucket, so that an interrupted download goes on later."""

import atexit
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from ckpteval.checkpoints.catalog import Checkpoint
from ckpteval.checkpoints.mirror import set_time
from ckpteval.core import paths, s3
from ckpteval.core.digest import digest
from ckpteval.core.files import Stamp, names_in, stamp

T = TypeVar("T")

RANGE = 8 << 20
_UNFINISHED = ".unfinished"
_LONGEST_PAUSE = 300


class Download:
    """Fetches these very versions of the files, whatever later looks find in the bucket."""

    def __init__(self, source: str, files: Mapping[str, Stamp]) -> None:
        self._stopped = threading.Event()
        self._objects: dict[str, tuple[str, str, s3.Object]] = {}
        for name, expected in files.items():
            place = paths.in_bucket(f"{source}/{name}")
            listed = place[0].file(place[1]) if place else None
            if not (place and listed) or (listed.size, listed.modified) != expected:
                raise FileNotFoundError(f"{source}/{name} has been deleted or replaced")
            self._objects[name] = place[0].name, place[1], listed

    def stop(self) -> None:
        self._stopped.set()

    def into(self, folder: Path) -> dict[str, Stamp]:
        """Fetch what the folder lacks of these versions. Return the stamps of the copies."""
        copies = {}
        for name, (bucket, key, listed) in self._objects.items():
            target = folder / name
            if (stamp(target) or (None,))[0] != listed.size:
                target.parent.mkdir(parents=True, exist_ok=True)
                unfinished = target.with_name(f".{target.name}{_UNFINISHED}")
                self._fetch(partial(s3.read_object, bucket, key, listed), listed.size, unfinished)
                set_time(unfinished, listed.modified)
                unfinished.rename(target)
            copies[name] = paths.size_and_time(target)
        return copies

    def _fetch(self, read: Callable[[int, int], bytes], size: int, target: Path) -> None:
        window = RANGE * s3.CONNECTIONS
        with open(target, "ab") as file:
            # Each window is flushed before the next, so only the last may have been left damaged.
            done = max(0, min(file.tell(), size) - 1) // window * window
            file.truncate(done)
            for start in range(done, size, window):
                if self._stopped.is_set():
                    raise InterruptedError("it was stopped")
                end = min(size, start + window)
                ranges = [(at, min(end, at + RANGE)) for at in range(start, end, RANGE)]
                file.writelines(_pool(s3.CONNECTIONS).starmap(read, ranges))
                file.flush()
                os.fsync(file.fileno())


class Downloads:
    """Runs the hold's downloads one at a time, so that the first job starts as soon as it can.

    Each has a draft: a folder that is named after the files' versions, and outlives the command.
    """

    def __init__(self, hold: Path) -> None:
        self._folder = hold / ".downloads"
        self._failures: dict[Path, tuple[int, float]] = {}
        self._active: Path | None = None
        self.ended = 0
        """How many downloads have ended, in any way."""

    def draft_of(self, checkpoint: Checkpoint) -> Path:
        return self._folder / digest([checkpoint.key, checkpoint.record.needed_files])

    def drafts(self) -> set[Path]:
        return {self._folder / name for name in names_in(self._folder)}

    def may_start(self, checkpoint: Checkpoint) -> bool:
        """A failed download is repeated at once, and then after longer and longer pauses."""
        place = paths.in_bucket(checkpoint.record.folder)
        if place is None or place[0].outage:
            return False
        if not self._failures:
            return True
        count, at = self._failures.get(self.draft_of(checkpoint), (0, 0))
        return count < 2 or time.monotonic() - at > min(_LONGEST_PAUSE, 4 * 2**count)

    def start(self, checkpoint: Checkpoint, fill: Callable[[Path], T]) -> "Future[T]":
        future, draft = Future[T](), self.draft_of(checkpoint)

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            self._active = draft
            try:
                future.set_result(fill(draft))
            except Exception as error:  # the next look reports it
                count = self._failures.get(draft, (0, 0))[0] + 1
                self._failures[draft] = count, time.monotonic()
                future.set_exception(error)
            self._active, self.ended = None, self.ended + 1

        _pool(1).apply_async(run)
        return future

    def tidy(self, chosen: Iterable[Checkpoint], others: Iterable[Checkpoint], room: float) -> None:
        """Keep the drafts of the chosen checkpoints, and of the others as far as there is room."""
        kept = {self.draft_of(each) for each in chosen if each.is_remote}
        unwanted = self.drafts() - {self._active, *kept}
        for draft in unwanted.intersection(map(self.draft_of, others)) if unwanted else ():
            if (size := _size_on_disk(draft)) <= room:
                room -= size
                unwanted.remove(draft)
        for draft in unwanted:
            shutil.rmtree(draft, ignore_errors=True)
        if not kept:
            with contextlib.suppress(OSError):
                self._folder.rmdir()


@cache
def _pool(threads: int) -> ThreadPool:
    """Unlike a ThreadPoolExecutor, it lets a command end without waiting for its threads."""
    pool = ThreadPool(threads)
    atexit.register(pool.close)
    return pool


def _size_on_disk(folder: Path) -> int:
    files = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sum(found[0] for found in map(stamp, files) if found)
