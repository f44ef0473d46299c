"""Downloading a checkpoint's files from a bucket, so that an interrupted download goes on later."""

import atexit
import contextlib
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from ckpteval.checkpoints.catalog import Checkpoint
from ckpteval.checkpoints.mirror import set_time
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.core import paths, s3
from ckpteval.core.buckets import Range
from ckpteval.core.digest import digest
from ckpteval.core.files import Stamp, names_in, stamp
from ckpteval.formats.containers import optimizer_extents
from ckpteval.formats.dcp import Index

T = TypeVar("T")

RANGE = 8 << 20
_UNFINISHED = ".unfinished"
_LONGEST_PAUSE = 300


class Download:
    """Fetches these very versions of the files, whatever later looks find in the bucket.

    Shards become sparse files, with holes where the optimizer state is, so their index still fits.
    """

    def __init__(self, record: CheckpointRecord, files: Mapping[str, Stamp]) -> None:
        self._stopped = threading.Event()
        self._objects: dict[str, tuple[str, str, s3.Object]] = {}
        for name, expected in files.items():
            place = paths.in_bucket(f"{record.folder}/{name}")
            listed = place[0].file(place[1]) if place else None
            if not (place and listed) or (listed.size, listed.modified) != expected:
                raise FileNotFoundError(f"{record.folder}/{name} has been deleted or replaced")
            self._objects[name] = place[0].name, place[1], listed
        self._index_name = record.contents.weights[0] if record.skipped_bytes else None

    def stop(self) -> None:
        self._stopped.set()

    def into(self, folder: Path) -> dict[str, Stamp]:
        """Fetch what the folder lacks of these versions. Return the stamps of the copies."""
        holes = defaultdict[Path, list[Range]](list)
        if self._index_name in self._objects:
            self._complete(folder, self._index_name, [])
            for path, start, size, _ in optimizer_extents(Index(str(folder / self._index_name))):
                holes[Path(path)].append((start, start + size))
        return {name: self._complete(folder, name, holes[folder / name]) for name in self._objects}

    def _complete(self, folder: Path, name: str, holes: list[Range]) -> Stamp:
        target, (bucket, key, listed) = folder / name, self._objects[name]
        if (stamp(target) or (None,))[0] != listed.size:
            target.parent.mkdir(parents=True, exist_ok=True)
            unfinished = target.with_name(f".{target.name}{_UNFINISHED}")
            read = partial(s3.read_object, bucket, key, listed)
            self._fetch(read, _ranges_around(holes, listed.size), unfinished)
            os.truncate(unfinished, listed.size)
            set_time(unfinished, listed.modified)
            unfinished.rename(target)
        return paths.size_and_time(target)

    def _fetch(self, read: Callable[[int, int], bytes], ranges: list[Range], target: Path) -> None:
        batches = [ranges[at : at + s3.CONNECTIONS] for at in range(0, len(ranges), s3.CONNECTIONS)]
        with open(target, "ab") as file:
            # Each batch is flushed before the next, so only the last may have been left damaged.
            written = file.tell()
            begun = sum(batch[0][0] < written for batch in batches)
            for batch in batches[max(0, begun - 1) :]:
                if self._stopped.is_set():
                    raise InterruptedError("it was stopped")
                contents = _pool(s3.CONNECTIONS).starmap(read, batch)
                for (start, _), content in zip(batch, contents, strict=True):
                    file.truncate(start)  # cuts off a damaged end, or leaves a hole
                    file.write(content)
                file.flush()
                os.fsync(file.fileno())


def _ranges_around(holes: list[Range], size: int) -> list[Range]:
    """Divide a file, except for its holes, into ranges of at most `RANGE` bytes."""
    ranges, start = list[Range](), 0
    for end, after in sorted([*holes, (size, size)]):
        ranges += [(at, min(end, at + RANGE)) for at in range(start, end, RANGE)]
        start = after
    return ranges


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
        record = checkpoint.record
        return self._folder / digest([checkpoint.key, record.needed_files, record.skipped_bytes])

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
        for each in others if unwanted else ():
            if (draft := self.draft_of(each)) in unwanted:
                size = min(_size_with_holes(draft), each.record.needed_size)
                if size <= room:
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


def _size_with_holes(folder: Path) -> int:
    files = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sum(found[0] for found in map(stamp, files) if found)
