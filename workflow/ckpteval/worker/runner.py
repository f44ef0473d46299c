"""Going through a pack: each result is computed, stored or failed on its own."""

import errno
import json
import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

from ckpteval.core.errors import InputsChanged, Unsuited, UserError, abridged
from ckpteval.core.files import read_whole, write_durably
from ckpteval.core.locks import Lock
from ckpteval.core.records import (
    REVISION,
    Base,
    Failure,
    Job,
    PlannedCheckpoint,
    PlannedTask,
    Provenance,
    Receipt,
    Result,
)
from ckpteval.core.store import Store
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.base import Example, Scores, Task
from ckpteval.tasks.python import PythonTask
from ckpteval.worker import evaluation
from ckpteval.worker.cursor import Cursor, Work
from ckpteval.worker.devices import JobError, gpu_error, is_gpu_fault
from ckpteval.worker.hasher import Hasher
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.runtime import Runtime, library_versions

log = logging.getLogger(__name__)

_LONGEST_DETAILS = 20_000
_ROOM_FOR_A_RESULT = 1 << 20


class JobRunner:
    def __init__(self, pack: Job, store: Store, cursor: Cursor, passed_over: set[Work]) -> None:
        self._pack, self._store, self._cursor = pack, store, cursor
        self._passed_over = passed_over
        self._runtime = Runtime(pack.resources, setting_up=self._setting_up)
        self._hasher = Hasher(store)
        self._blame: Callable[[bool], None] = lambda guilty: None
        self._task = cache(self._load_task)

    def run(self) -> None:
        members = self._pack.checkpoints
        # A checkpoint at which an earlier attempt died goes last, in case it does that again.
        order = sorted(range(len(members)), key=lambda index: self._deaths(members[index]))
        while order and not self._store.give_way_file(self._pack.id).exists():
            if requested := set(self._store.request_files()):
                order.sort(
                    key=lambda i: (
                        self._store.request_file(members[i].run, members[i].step) not in requested
                    )
                )
            for upcoming in order[:2]:
                self._hasher.start(members[upcoming])
            index = order.pop(0)
            member = members[index]
            log.info(
                "[%d/%d] %s@%s", len(members) - len(order), len(members), member.run, member.step
            )
            following = [members[upcoming] for upcoming in order[:1]]
            self._runtime.read_ahead = partial(self._hasher.read_ahead, following)
            with self._store.checkpoint_lock(member.run, member.step) as lock:
                checkpoint = LoadedCheckpoint(
                    member, self._pack, self._runtime, self._hasher, self._store
                )
                for name in sorted([*member.tasks, *member.hash_for], key=self._turn):
                    if (work := Work(index, name)) not in self._passed_over:
                        self._attempt(work, checkpoint, lock)
                checkpoint.close()

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Should the job die while it imports torch, the checkpoint at hand is not the cause."""
        self._blame(False)
        with self._cursor.at(None), self._cursor.time_limit_paused():
            yield
        self._blame(True)

    def _turn(self, name: str) -> tuple[bool, int]:
        """Users' code goes last: the model has to be loaded again after it."""
        return self._task(name)[0].RUNS_USER_CODE, list(self._pack.tasks).index(name)

    def _load_task(self, name: str) -> tuple[Task, list[Example]]:
        planned = self._pack.tasks[name]
        task = TASK_TYPES[planned.settings["type"]].model_validate(planned.settings)
        return task, json.loads(read_whole(self._store.examples_file(planned.key)))

    def _failures(self, member: PlannedCheckpoint) -> dict[str, Failure]:
        failures = self._store.failures(member.run, member.step)
        return {key: each for key, each in failures.items() if each.state == member.state}

    def _deaths(self, member: PlannedCheckpoint) -> int:
        return max((failure.deaths for failure in self._failures(member).values()), default=0)

    def _attempt(self, work: Work, checkpoint: LoadedCheckpoint, lock: Lock) -> None:
        member, planned = checkpoint.planned, self._pack.tasks[work.task]
        failure = planned.failure_among(self._failures(member), member.state)
        if failure and failure.final:
            return
        killed = Failure(
            state=member.state,
            reason="the job was killed while it computed this; it may need more memory or time",
            deaths=1 + (failure.deaths if failure else 0),
        )
        earlier = failure
        self._blame = lambda guilty: self._store.set_failure(
            member.run, member.step, planned.key, killed if guilty else earlier
        )
        self._blame(True)
        checkpoint.progress = _Announcer(lock, planned.name)
        try:
            with self._cursor.at(work):
                self._compute(planned, checkpoint)
            failure = None
        except BaseException as error:  # SystemExit from user code too
            self._cursor.take()
            if job_error := self._as_job_error(error):
                raise job_error from error
            change = checkpoint.changed() if self._pack.needs_weights else None
            if isinstance(error, InputsChanged) or change:
                log.warning("%s: left for the next run: %s", planned.name, change or error)
            else:
                failure = _failure_from(error, member, planned)
                log.error(
                    "%s failed: %s", planned.name, f"{failure.reason}\n{failure.details}".strip()
                )
        finally:
            self._store.set_failure(member.run, member.step, planned.key, failure)
        if failure and self._runtime.cuda_is_broken():
            with self._cursor.at(work):
                os._exit(1)  # the supervisor goes on in a new process
        checkpoint.end_task()

    def _as_job_error(self, error: BaseException) -> JobError | None:
        """The error as the job's own, if the node caused it and not the checkpoint or the task."""
        if is_gpu_fault(error):
            return gpu_error(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            try:  # if there is room now, this result alone was too large, or filled another disk
                with self._store.draft(self._pack.id) as draft:
                    write_durably(draft / "room", os.urandom(_ROOM_FOR_A_RESULT))
            except OSError as again:
                return JobError(f"cannot store a result under {self._store.output}: {again}")
        return error if isinstance(error, JobError) else None

    @contextmanager
    def _watching(self, task: Task) -> Iterator[None]:
        """The supervisor times a `python` task, and learns of threads that it leaves running."""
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

    def _compute(self, planned: PlannedTask, checkpoint: LoadedCheckpoint) -> None:
        member, started = checkpoint.planned, time.monotonic() - self._runtime.setup_seconds
        results = self._store.results(member.run, member.step)
        stored = [result for result in results if result.key not in member.outdated]
        task, examples = self._task(planned.name)
        # With no result to compare, the weights are hashed while torch is imported. Users' code
        # waits, since it may succeed on a checkpoint that is then deleted.
        waits_for_hash = stored or planned.name in member.hash_for or task.RUNS_USER_CODE
        inputs = checkpoint.inputs() if waits_for_hash else {}
        if planned.name in member.hash_for or planned.result_among(stored, inputs):
            log.info("%s: nothing to compute", planned.name)
            return
        with self._store.draft(self._pack.id) as draft:
            checkpoint.output_dir = draft / "files"
            if earlier := planned.outputs_among(stored, inputs):
                scores = evaluation.rescore(task, examples, self._store.samples(earlier))
                read, device = earlier.inputs, earlier.provenance.device
                vocabulary = earlier.vocabulary
            else:
                with self._runtime.own_precision(planned.key), self._watching(task):
                    scores = evaluation.evaluate(task, examples, checkpoint)
                read, device = checkpoint.inputs_read(), checkpoint.device_name()
                vocabulary = checkpoint.vocabulary()
            seconds = time.monotonic() - self._runtime.setup_seconds - started
            result = self._result(planned, member, scores, read, device, seconds)
            result = result.model_copy(update={"revision": REVISION, "vocabulary": vocabulary})
            self._commit(draft, result.beside(member.outdated), scores)
        log.info("%s: %s (%.1f s)", planned.name, _brief(result), seconds)

    def _commit(self, draft: Path, result: Result, scores: Scores) -> None:
        try:
            if "dtype" in result.inputs:
                self._store.fix_dtype(result.run, result.inputs["dtype"])
            self._store.commit(draft, result, scores.samples)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise UserError(
                    f"the result is larger than a file under {self._store.output} may be",
                    "raise `ulimit -f`, or give the task a `limit`",
                ) from None
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise JobError(f"cannot store a result under {self._store.output}: {error}") from None

    def _result(
        self,
        planned: PlannedTask,
        member: PlannedCheckpoint,
        scores: Scores,
        inputs: dict[str, str],
        device: str,
        seconds: float,
    ) -> Result:
        return Result(
            run=member.run,
            step=member.step,
            epoch=member.epoch,
            checkpoint=member.checkpoint,
            task=planned.name,
            task_key=planned.key,
            outputs_key=planned.outputs_key,
            inputs=inputs,
            metrics=scores.metrics,
            truncated=scores.truncated,
            higher_is_better=scores.higher_is_better,
            examples_key=scores.examples_key,
            provenance=Provenance(
                # A command's environment may hold secrets.
                definition={k: v for k, v in planned.settings.items() if k != "env"},
                device=device,
                versions=library_versions(),
                seconds=round(seconds, 3),
                finished=datetime.now(UTC).isoformat(timespec="milliseconds"),
                host=socket.gethostname(),
                job=self._pack.id,
            ),
        )


class _Announcer:
    """Tells `ckpteval status` how far a task is, through the checkpoint's lock."""

    def __init__(self, lock: Lock, task: str) -> None:
        self._lock, self._task, self._last = lock, task, time.monotonic()
        lock.announce(task)

    def __call__(self, share: float) -> None:
        if time.monotonic() - self._last > 1:
            self._last = time.monotonic()
            self._lock.announce(f"{self._task} {share:.0%}")


def receipt_for(pack: Job, store: Store) -> Receipt:
    files, hashes = set[Path](), {}
    for member in pack.checkpoints:
        results = (r for r in store.results(member.run, member.step) if r.provenance.job == pack.id)
        notes = (store.failures_file(member.run, member.step), store.dtype_file(member.run))
        files |= {*map(store.result_file, results), *filter(Path.exists, notes)}
        base = [member.base.stamp] if isinstance(member.base, Base) else []
        for stamp in (member.weights_stamp, *base):
            if known := store.weights_digest(stamp):
                hashes[stamp] = known
    return Receipt(files=sorted(map(str, files)), hashes=hashes)


def _failure_from(error: BaseException, member: PlannedCheckpoint, task: PlannedTask) -> Failure:
    if isinstance(error, UserError):
        named = f'the {task.settings["type"]} task "{task.name}" ' * isinstance(error, Unsuited)
        reason, details, limits = f"{named}{error}", error.details, task.limits
    else:
        reason, limits = f"{type(error).__name__}: {error}"[:1000], None
        details = "".join(traceback.format_exception(error))
    # Bounded, and without half of a surrogate pair, so that storing the failure cannot fail.
    reason, details = (
        abridged(text, _LONGEST_DETAILS).encode(errors="backslashreplace").decode()
        for text in (reason, details)
    )
    return Failure(state=member.state, reason=reason, details=details, limits=limits)


def _brief(result: Result) -> str:
    return ", ".join(f"{name} {metric.value:.4g}" for name, metric in result.metrics.items())
