"""Keeps a worker's current task in shared memory, so its supervisor can read it after a crash."""

import json
import math
import multiprocessing.sharedctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Work(NamedTuple):
    checkpoint: int
    task: str


class Cursor:
    def __init__(self) -> None:
        shared = multiprocessing.sharedctypes
        self._text = shared.RawArray("c", 1 << 14)
        self.deadline = shared.RawValue("d", math.inf)
        """When the current task's `timeout` is up, by `time.monotonic`."""
        self.finished = shared.RawValue("b", False)
        self.has_stray_threads = shared.RawValue("b", False)
        """Whether an earlier task has left threads running, which may crash the worker later."""
        self.saves_on_stop = shared.RawValue("b", False)
        """Whether the worker has finished examples that it would store on SIGTERM."""
        self.made_progress = shared.RawValue("b", False)
        """Whether the worker has stored a part of its current task."""

    @contextmanager
    def at(self, work: Work | None) -> Iterator[None]:
        before = self._text.value
        self._text.value = json.dumps(work).encode() if work else b""
        yield
        self._text.value = before

    def take(self) -> Work | None:
        text, self._text.value = self._text.value, b""
        return Work(*json.loads(text)) if text else None

    @contextmanager
    def time_limit(self, seconds: float | None) -> Iterator[None]:
        self.deadline.value = time.monotonic() + (seconds or math.inf)
        try:
            yield
        finally:
            self.deadline.value = math.inf

    @contextmanager
    def time_limit_paused(self) -> Iterator[None]:
        left, self.deadline.value = self.deadline.value - time.monotonic(), math.inf
        try:
            yield
        finally:
            self.deadline.value = time.monotonic() + left
