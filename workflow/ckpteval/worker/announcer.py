"""Tells `ckpteval status` how far a task is, through the checkpoint's lock."""

import time

from ckpteval.core.activity import Activity
from ckpteval.core.locks import Lock
from ckpteval.core.records import Share

_SECONDS_TO_ESTIMATE = 3.0


class Announcer:
    def __init__(self, lock: Lock, task: str, share: Share | None) -> None:
        self._lock, self._last = lock, time.monotonic()
        self._activity = Activity(task=task, share=share)
        self._first: tuple[float, float] | None = None
        self._done = 0.0
        lock.announce(self._activity.model_dump_json())

    def __call__(self, done: float) -> None:
        now = time.monotonic()
        if self._first is None or done < self._done:  # the engine has started over
            self._first = now, done
        self._done = done
        since, done_then = self._first
        if now - self._last > 1:
            self._last, left = now, None
            if now - since >= _SECONDS_TO_ESTIMATE and done_then < done < 1:
                left = (now - since) * (1 - done) / (done - done_then)
            activity = self._activity.model_copy(update={"done": done, "seconds_left": left})
            self._lock.announce(activity.model_dump_json())
