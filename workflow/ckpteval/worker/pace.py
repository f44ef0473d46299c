"""Cuts a task into pieces that are short enough to save often, and long enough to batch well."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

PIECE_SECONDS = 12.0
WHOLE_SECONDS = 20.0
"""Work that takes less than this goes to the model in one piece."""
LONGEST_SECONDS = 30.0
"""The most work that a kill may cost."""

_FIRST_PIECE = 4_000_000  # characters: a piece is tokenised before its speed shows
_SECONDS_TO_JUDGE = 1.0
_LEAST_SPEED = 0.85  # of a full batch's, for a smaller batch that can be saved sooner


class TooLong(BaseException):
    """Drops a piece. It is no `Exception`, which the engine would take for a fast path's fault."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Stopwatch:
    """Follows the engine's progress, and raises `TooLong` early in a piece that will take long.

    So a task can be tried whole at first. That costs a short one nothing, and a long one a second
    or two batches, whichever takes longer.
    """

    def __init__(self, limit: float) -> None:
        self._limit, self._since, self._first, self._last = limit, 0.0, 0.0, math.inf

    def check(self, done: float) -> None:
        now = time.monotonic()
        if done < self._last:  # the first batch is over, or the engine has started another pass
            self._since, self._first = now, done
        self._last = done
        if now - self._since >= _SECONDS_TO_JUDGE and self._first < done < 0.5:
            seconds = (now - self._since) / (done - self._first)
            if seconds > self._limit:
                raise TooLong(seconds)


class Pace:
    """The speed of one kind of a task's examples. A job keeps it for its later checkpoints."""

    def __init__(self) -> None:
        self._speed: float | None = None
        self._seconds = PIECE_SECONDS
        # The engine tokenises each new piece, so later checkpoints get the same ones.
        self._pieces: dict[int, list[int]] = {}
        self._largest_batch: int | None = None
        self._speed_of_full_batch = 0.0
        self._may_halve = True
        self._was_dropped = False

    def start_like(self, others: Sequence["Pace"]) -> None:
        """Once a task was too long to try whole, new ones start at the job's lowest speed."""
        if self._speed is None and any(each._was_dropped for each in others):
            self._speed = min(each._speed for each in others if each._speed)

    def next_piece(self, todo: list[int], sizes: Sequence[int], batch: int | None) -> list[int]:
        """Return the first few of `todo`. Text is generated in whole batches of `batch` examples.

        A batch that is being generated cannot be dropped without a large loss.
        """
        if (known := self._pieces.get(todo[0])) and known == todo[: len(known)]:
            return known
        ends = list(accumulate(sizes[index] for index in todo))
        if self._speed is None:
            room = 0.0 if batch else _FIRST_PIECE
        elif ends[-1] <= self._speed * (PIECE_SECONDS + WHOLE_SECONDS) / 2:
            return todo
        else:
            room = self._speed * self._seconds
        if (fitting := bisect_right(ends, room)) == len(todo):
            return todo
        step = self._step(batch or 1)
        return todo[: max(step, fitting - fitting % step)]

    def seconds_for(self, size: int) -> float:
        return size / self._speed if self._speed else 0.0

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(LONGEST_SECONDS if self._speed else WHOLE_SECONDS)

    def note_done(self, piece: list[int], size: int, seconds: float, batch: int | None) -> None:
        self._speed, self._seconds = size / max(seconds, 1e-6), PIECE_SECONDS
        if seconds > WHOLE_SECONDS:
            self._pieces.pop(piece[0], None)
        else:
            self._pieces[piece[0]] = piece
        if batch and self._may_halve and len(piece) == self._step(batch):
            self._adapt_batch(len(piece), self._speed, seconds)

    def note_dropped(self, piece: list[int], size: int, seconds: float) -> None:
        """The estimate is rough, so the next piece is a short one."""
        self._speed, self._seconds = size / seconds, PIECE_SECONDS / 3
        self._was_dropped = True
        self._pieces.pop(piece[0], None)

    def note_end(self, seconds: float) -> None:
        """If all the pieces together were short, the next checkpoint gets them as one."""
        if seconds < PIECE_SECONDS:
            self._pieces.clear()

    def _step(self, batch: int) -> int:
        return min(batch, self._largest_batch or batch)

    def _adapt_batch(self, rows: int, speed: float, seconds: float) -> None:
        """Halve a batch that takes too long, unless that costs much speed, as it does on a GPU."""
        if speed < _LEAST_SPEED * self._speed_of_full_batch:
            self._largest_batch, self._may_halve = 2 * rows, False
            self._pieces.clear()
        elif seconds > LONGEST_SECONDS:
            self._speed_of_full_batch = self._speed_of_full_batch or speed
            self._largest_batch = math.ceil(rows / 2)
        elif self._largest_batch:
            self._may_halve = False
