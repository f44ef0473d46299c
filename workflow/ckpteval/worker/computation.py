"""Computes one result and stores it: from stored outputs, from parts, or with the model."""

import errno
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ckpteval.core.errors import UserError
from ckpteval.core.parts import remove_parts
from ckpteval.core.records import REVISION, Job, PlannedCheckpoint, PlannedTask, Provenance, Result
from ckpteval.core.replies import Replies
from ckpteval.core.store import Store
from ckpteval.tasks.base import Example, Scores, Task, WholeTask
from ckpteval.tasks.judge import judge_of
from ckpteval.tasks.python import PythonTask
from ckpteval.worker.cursor import Cursor
from ckpteval.worker.devices import JobError
from ckpteval.worker.divided_task import DividedTask, JobContext
from ckpteval.worker.judge.results import judged_result
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.runtime import Runtime, library_versions

if TYPE_CHECKING:
    from ckpteval.worker.judge.local import LocalJudge

log = logging.getLogger(__name__)

Compute = Callable[[PlannedTask, Task, list[Example], LoadedCheckpoint], None]


@dataclass(frozen=True)
class _Computed:
    scores: Scores
    inputs: dict[str, str]
    vocabulary: str | None
    made_by: Provenance | None = None
    """The job that ran the model, if this one has used stored outputs."""
    seconds: float | None = None
    """The time of all the jobs that took part, if there may be others."""


class Computation:
    """A job has one, for all its results."""

    def __init__(self, job: Job, store: Store, cursor: Cursor, runtime: Runtime) -> None:
        self._job, self._store, self._cursor, self._runtime = job, store, cursor, runtime
        self.on_part: Callable[[], None] = lambda: None
        """Called whenever a part has been stored."""
        self._local_judge: LocalJudge | None = None
        self._note_progress = cache(partial(store.note_progress, job.id))
        self._context = JobContext(store, cursor, self._clock, self._provenance, self._storing_part)

    def run(
        self,
        planned_task: PlannedTask,
        task: Task,
        examples: list[Example],
        checkpoint: LoadedCheckpoint,
    ) -> None:
        planned, started = checkpoint.planned, self._clock()
        results = self._store.results(planned.run, planned.step)
        stored = [result for result in results if result.key not in planned.outdated]
        # With no result to compare, the weights are hashed while torch is imported. Users' code
        # waits, since it may succeed on a checkpoint that is then deleted.
        waits_for_hash = stored or planned_task.name in planned.hash_for or task.RUNS_USER_CODE
        inputs = checkpoint.inputs() if waits_for_hash else {}
        if current := planned_task.result_among(stored, inputs):
            self._store.link_task(planned_task.name, current)
        if current or planned_task.name in planned.hash_for:
            log.info("%s: nothing to compute", planned_task.name)
            return
        if planned.to_judge:
            self._judge(planned_task, task, examples, checkpoint)
            return
        parts = self._store.parts_dir(planned.run, planned.step)
        with self._store.draft(self._job.id) as draft:
            checkpoint.output_dir = draft / "files"
            if earlier := planned_task.outputs_among(stored, inputs):
                scores = task.rescore(examples, self._store.samples(earlier), earlier)
                computed = _Computed(scores, earlier.inputs, earlier.vocabulary, earlier.provenance)
            elif evaluated := self._evaluate(planned_task, task, examples, checkpoint):
                computed, scores = evaluated, evaluated.scores
            else:
                log.info("%s: this job's share is done", planned_task.name)
                return
            seconds = computed.seconds or self._clock() - started
            result = Result(
                run=planned.run,
                step=planned.step,
                epoch=planned.epoch,
                checkpoint=planned.checkpoint,
                task=planned_task.name,
                task_key=planned_task.key,
                outputs_key=planned_task.outputs_key,
                inputs=computed.inputs,
                metrics=scores.metrics,
                truncated=scores.truncated,
                higher_is_better=scores.higher_is_better,
                examples_key=scores.examples_key,
                provenance=self._provenance(planned_task, seconds, computed.made_by),
                revision=REVISION,
                vocabulary=computed.vocabulary,
            )
            try:
                scores = task.finish(examples, scores)
            except Exception:
                if not earlier:  # once the scorer is mended, it must need no weights
                    self._commit(draft, result.unscored(), scores, planned)
                    remove_parts(parts, planned_task)
                raise
            result = result.model_copy(update={"metrics": scores.metrics})
            self._commit(draft, result, scores, planned)
        remove_parts(parts, planned_task)
        brief = ", ".join(f"{name} {metric.value:.4g}" for name, metric in result.metrics.items())
        log.info("%s: %s (%.1f s)", planned_task.name, brief, seconds)

    def _judge(
        self,
        planned_task: PlannedTask,
        task: Task,
        examples: list[Example],
        checkpoint: LoadedCheckpoint,
    ) -> None:
        assert self._runtime.device  # sets torch up, where a failure is the job's
        from ckpteval.worker.judge.local import LocalJudge

        settings, named, planned = judge_of(task), planned_task.judge, checkpoint.planned
        assert settings and named and named.model
        if (judge := self._local_judge) is None:
            replies = Replies(self._store.replies_dir(named.replies_key))
            judge = self._local_judge = LocalJudge(settings, named.model, replies, self._runtime)
        ask = partial(judge.ask, checkpoint.progress)
        result, scores = judged_result(
            self._store, self._job.id, planned, (planned_task, task, examples), judge.replies, ask
        )
        with self._store.draft(self._job.id) as draft:
            self._commit(draft, result, scores, planned)

    def _commit(
        self, draft: Path, result: Result, scores: Scores, planned: PlannedCheckpoint
    ) -> None:
        with self._storing():
            if "dtype" in result.inputs:
                self._store.fix_dtype(result.run, result.inputs["dtype"])
            result = result.beside(planned.outdated)
            # The link comes first, so that it is there as soon as `status` finds the result.
            self._store.link_task(result.task, result)
            self._store.commit(draft, result, scores.samples)
            self._note_progress("results")

    def divided(
        self,
        planned: PlannedTask,
        task: Task,
        examples: list[Example],
        checkpoint: LoadedCheckpoint,
    ) -> DividedTask:
        return DividedTask(planned, task, examples, checkpoint, self._context)

    def _evaluate(
        self,
        planned: PlannedTask,
        task: Task,
        examples: list[Example],
        checkpoint: LoadedCheckpoint,
    ) -> _Computed | None:
        """Return None if other jobs have yet to score some of the examples."""
        with self._runtime.own_precision(planned.key), self._watching(task):
            if isinstance(task, WholeTask):
                scores, divided = task.evaluate(examples, checkpoint), None
            else:
                divided = self.divided(planned, task, examples, checkpoint)
                if (samples := divided.all_samples()) is None:
                    return None
                scores = task.summarize(examples, samples)
        read, vocabulary = checkpoint.inputs_read(), checkpoint.vocabulary()
        if divided is None or not divided.parts:
            return _Computed(scores, read, vocabulary)
        for part in divided.parts:  # this job may have needed no model for the rest
            read, vocabulary = part.inputs | read, vocabulary or part.vocabulary
        made_by = divided.parts[-1].provenance
        return _Computed(scores, dict(sorted(read.items())), vocabulary, made_by, divided.seconds())

    @contextmanager
    def _watching(self, task: Task) -> Iterator[None]:
        """Have the supervisor time a `python` task, and tell it of threads left running."""
        if not isinstance(task, PythonTask):
            yield
            return
        before = set(threading.enumerate())
        try:
            with self._cursor.time_limit(task.timeout):
                yield
        finally:
            if set(threading.enumerate()) - before:
                self._cursor.has_stray_threads.value = True

    def _clock(self) -> float:
        return time.monotonic() - self._runtime.setup_seconds

    def _provenance(
        self, task: PlannedTask, seconds: float, made_by: Provenance | None = None
    ) -> Provenance:
        return Provenance(
            # A command's environment may hold secrets.
            definition={k: v for k, v in task.settings.items() if k != "env"},
            device=made_by.device if made_by else self._runtime.device_name(),
            versions=(made_by.versions if made_by else {}) | library_versions(),
            seconds=round(seconds, 3),
            finished=datetime.now(UTC).isoformat(timespec="milliseconds"),
            host=socket.gethostname(),
            job=self._job.id,
        )

    @contextmanager
    def _storing_part(self) -> Iterator[None]:
        with self._storing():
            yield
            self._note_progress("parts")
            self.on_part()

    @contextmanager
    def _storing(self) -> Iterator[None]:
        """Tell a fault of this result from a fault of the disk, which ends the job."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise UserError(
                    f"the result is larger than a file under {self._store.output} may be",
                    "raise `ulimit -f`, or give the task a `limit`",
                ) from None
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise JobError(f"cannot store a result under {self._store.output}: {error}") from None
