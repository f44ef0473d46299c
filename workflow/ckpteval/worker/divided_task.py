"""Scores a task's examples on one checkpoint piece by piece, and stores them as parts meanwhile."""

import logging
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

from ckpteval.core import parts
from ckpteval.core.errors import InputsChanged
from ckpteval.core.parts import Part
from ckpteval.core.records import PlannedTask, Provenance
from ckpteval.core.store import Store
from ckpteval.tasks.base import Example, Sample, Task
from ckpteval.worker import pace as pacing
from ckpteval.worker.cursor import Cursor
from ckpteval.worker.evaluation import TaskRequests
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.pace import Pace, Stopwatch, TooLong
from ckpteval.worker.processes import STOP_SIGNALS

log = logging.getLogger(__name__)

_MOST_STRIPS = 8
_SHORTEST_STRETCH = 64  # examples; each stretch computes its shared prefix again


@dataclass(frozen=True)
class JobContext:
    """What a divided task needs of its job, and what it leaves for the next checkpoint."""

    store: Store
    cursor: Cursor
    clock: Callable[[], float]
    """Seconds, without those in which libraries were imported."""
    provenance: Callable[[PlannedTask, float], Provenance]
    storing_part: Callable[[], AbstractContextManager[None]]
    requests: dict[str, TaskRequests] = field(default_factory=dict)
    """By the task's name."""
    paces: dict[tuple[str, bool], Pace] = field(default_factory=lambda: defaultdict(Pace))
    """By the task's key, and by whether the examples generate text."""


class DividedTask:
    """A task's samples on one checkpoint: those in stored parts, and those that this job adds."""

    def __init__(
        self,
        planned: PlannedTask,
        task: Task,
        prepared: list[Example],
        checkpoint: LoadedCheckpoint,
        job: JobContext,
    ) -> None:
        self._planned, self._task, self._checkpoint, self._job = planned, task, checkpoint, job
        self._share, self._unsaved_since = checkpoint.planned.share, job.clock()
        examples, known = task.examples_for(prepared, checkpoint), job.requests.get(planned.name)
        self._requests = known.for_examples(examples) if known else TaskRequests(task, examples)
        job.requests[planned.name], self.total = self._requests, len(examples)
        self.samples: dict[int, Sample] = {}
        self.parts: list[Part] = []
        self._unsaved: dict[int, Sample] = {}
        self._scoring_seconds, self._is_saving = 0.0, False
        self._stop_signal: int | None = None
        self._read_parts()
        if self.parts:
            log.info(
                "%s: %d of %d examples are stored", planned.name, len(self.samples), self.total
            )

    def all_samples(self) -> list[Sample] | None:
        """Do this job's share. Return every example's sample, or None if other jobs have some."""
        self.score(self._own_indices())
        if self.parts or self._share:
            self.save()
        if self._share:
            # Each job looks only after it has saved, so the last one to finish sees all the parts.
            self._read_parts()
        if len(self.samples) < self.total:
            return None
        return [self.samples[index] for index in range(self.total)]

    def score(self, indices: Iterable[int]) -> dict[int, Sample]:
        """Return these examples' samples, and compute those that are missing.

        Those of the last few seconds are stored only by `save`, so a short task writes no part.
        """
        wanted, announce = list(indices), self._checkpoint.progress
        missing = {index for index in wanted if index not in self.samples}
        whole, left = self._requests.size_of(wanted), self._requests.size_of(missing)

        def report(size: float) -> None:
            announce(1 - (left - size) / whole)

        try:
            with self._saving_on_stop():
                for generates, todo in self._requests.in_order(missing).items():
                    for size in self._score_in_pieces(todo, generates, report):
                        left -= size
        finally:
            self._checkpoint.progress = announce
        return {index: self.samples[index] for index in wanted}

    def score_all_but_generation(self) -> None:
        self.score(self._requests.in_order(range(self.total)).get(False, ()))

    def smallest_piece(self, indices: Iterable[int]) -> int:
        """Return how many examples are worth scoring at once, if any of these generate text."""
        if not self._requests.in_order(set(indices) - self.samples.keys()).get(True):
            return 1
        return self._requests.batch_size(
            self._requests.in_order(range(self.total))[True], self._checkpoint
        )

    def save(self) -> None:
        """Store the samples that no part has yet."""
        self._is_saving = True
        try:
            if self._unsaved:
                with self._job.storing_part():
                    self.parts.append(self._write_part())
                self._unsaved, self._scoring_seconds = {}, 0.0
                self._unsaved_since = self._job.clock()
                self._job.cursor.saves_on_stop.value = False
        finally:
            self._is_saving = False
            if self._stop_signal is not None:  # even after an error, which is not the task's
                _die_of(self._stop_signal)

    def seconds(self) -> float:
        """Return the time that all jobs together have spent on the samples."""
        stored = sum(each.provenance.seconds for each in self.parts)
        return stored + self._job.clock() - self._unsaved_since

    def _read_parts(self) -> None:
        store, run = self._job.store, self._checkpoint.planned.run
        known = {each.path for each in self.parts}
        found = store.parts(run, self._checkpoint.planned.step, afresh=True)
        found = [p for p in found if p.has_outputs_for(self._planned) and p.path not in known]
        if not found:
            return  # without waiting for the weights' hash
        # Another job may have fixed the run's dtype since this one came to the checkpoint.
        inputs = {"dtype": store.fixed_dtype(run, afresh=True) or ""} | self._checkpoint.inputs()
        for part in parts.usable(found, self._planned, inputs):
            if part.total == self.total and (samples := parts.samples_in([part])):
                if part.task_key != self._planned.key:
                    again, examples = self._task.score_again, self._requests.examples
                    samples = {i: again(examples[i], sample) for i, sample in samples.items()}
                self.parts.append(part)
                self.samples.update(samples)

    def _own_indices(self) -> list[int]:
        """The jobs divide what was left when they were planned, so they need not confer.

        Examples that lie side by side are alike, and sizes are only estimates. So the examples are
        cut into a few strips, and each job takes its stretch of every strip.
        """
        if (share := self._share) is None:
            return list(range(self.total))
        earlier = parts.scored(each for each in self.parts if each.group != share.group)
        own, sizes = [], self._requests.sizes
        for left in self._requests.in_order(set(range(self.total)) - earlier).values():
            whole, before = self._requests.size_of(left), 0
            strips = min(_MOST_STRIPS, len(left) // (share.count * _SHORTEST_STRETCH)) or 1
            for index in left:
                if share.start <= strips * (before + sizes[index] / 2) / whole % 1 < share.end:
                    own.append(index)
                before += sizes[index]
        return own

    def _score_in_pieces(
        self, todo: list[int], generates: bool, report: Callable[[float], None]
    ) -> Iterator[int]:
        """Yield the size of each piece that is done. `report` hears of the one under way."""
        checkpoint, pace = self._checkpoint, self._job.paces[self._planned.key, generates]
        requests, clock = self._requests, self._job.clock
        requests.load_model(todo[0], checkpoint)
        batch = requests.batch_size(sorted(todo), checkpoint) if generates else None
        if not generates:
            pace.start_like([each for (_, writes), each in self._job.paces.items() if not writes])
        began = clock()
        while todo:
            piece = pace.next_piece(todo, requests.sizes, batch)
            size = requests.size_of(piece)
            if self._scoring_seconds + pace.seconds_for(size) > pacing.PIECE_SECONDS:
                self.save()
            stopwatch = pace.stopwatch() if len(piece) > 1 and not generates else None
            checkpoint.progress = partial(_follow, report, size, stopwatch)
            report(0)
            started = clock()
            try:
                samples = requests.score(sorted(piece), checkpoint)
            except TooLong as dropped:
                pace.note_dropped(piece, size, dropped.seconds)
                continue
            seconds = clock() - started
            pace.note_done(piece, size, seconds, batch)
            self._scoring_seconds += seconds
            self.samples.update(samples)
            self._unsaved.update(samples)
            self._job.cursor.saves_on_stop.value = True
            todo = todo[len(piece) :]
            yield size
        pace.note_end(clock() - began)

    def _write_part(self) -> Part:
        checkpoint, store, planned = self._checkpoint, self._job.store, self._checkpoint.planned
        inputs = checkpoint.inputs_read()
        if dtype := inputs.get("dtype"):
            store.fix_dtype(planned.run, dtype)
            if dtype != (planned.inputs.get("dtype") or store.fixed_dtype(planned.run)):
                raise InputsChanged("another job has fixed a different dtype for the run")
        part = Part(
            task=self._planned.name,
            task_key=self._planned.key,
            outputs_key=self._planned.outputs_key,
            inputs=inputs,
            vocabulary=checkpoint.vocabulary(),
            indices=list(self._unsaved),
            total=self.total,
            scoring_seconds=self._scoring_seconds,
            group=self._share.group if self._share else None,
            provenance=self._job.provenance(self._planned, self._job.clock() - self._unsaved_since),
        )
        folder = store.parts_dir(planned.run, planned.step)
        stored = parts.write_part(folder, part, list(self._unsaved.values()))
        log.info("%s: saved %d more of its %d examples", part.task, len(part.indices), self.total)
        return stored

    @contextmanager
    def _saving_on_stop(self) -> Iterator[None]:
        """On a signal to stop, store the finished examples and then die of that signal."""
        worker = os.getpid()

        def stop(number: int, frame: object) -> None:
            if os.getpid() != worker:  # a process that a scorer has forked
                _die_of(number)
            self._stop_signal = number
            if not self._is_saving:
                self.save()

        fatal = [each for each in STOP_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
        for number in fatal:
            signal.signal(number, stop)
        try:
            yield
        finally:
            self._job.cursor.saves_on_stop.value = False
            for number in fatal:
                signal.signal(number, signal.SIG_DFL)


def _follow(
    report: Callable[[float], None], size: int, stopwatch: Stopwatch | None, done: float
) -> None:
    report(done * size)
    if stopwatch:
        stopwatch.check(done)


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
