"""Goes through a job's checkpoints and tasks. Each result is stored, or fails, on its own."""

import errno
import json
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path

from ckpteval.core.errors import InputsChanged, Unsuited, UserError, abridged
from ckpteval.core.files import read_whole, write_durably
from ckpteval.core.locks import Lock
from ckpteval.core.races import RaceFolder
from ckpteval.core.records import Base, Failure, Job, PlannedCheckpoint, PlannedTask, Receipt
from ckpteval.core.store import Store
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.base import Example, Task, WholeTask
from ckpteval.worker.announcer import Announcer
from ckpteval.worker.computation import Computation, Compute
from ckpteval.worker.cursor import Cursor, Work
from ckpteval.worker.devices import JobError, gpu_error, is_gpu_fault
from ckpteval.worker.hasher import Hasher
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.racer import Racer, dropped_tasks
from ckpteval.worker.runtime import Runtime

log = logging.getLogger(__name__)

_LONGEST_DETAILS = 20_000
_ROOM_FOR_A_RESULT = 1 << 20


class JobRunner:
    def __init__(self, job: Job, store: Store, cursor: Cursor, skipped: set[Work]) -> None:
        self._job, self._store, self._cursor = job, store, cursor
        self._skipped = skipped
        self._runtime = Runtime(job.resources, setting_up=self._setting_up)
        self._hasher = Hasher(store)
        self._blame: Callable[[bool], None] = lambda guilty: None
        self._task = cache(partial(load_task, job, store))
        self._computation = Computation(job, store, cursor, self._runtime)
        self._racer = cache(partial(Racer.of, store))

    def run(self) -> None:
        checkpoints = self._job.checkpoints
        # A checkpoint at which an earlier attempt died goes last, in case it does that again.
        order = sorted(range(len(checkpoints)), key=lambda index: self._deaths(checkpoints[index]))
        while order and not self._store.give_way_file(self._job.id).exists():
            if requested := set(self._store.request_files()):  # a user is waiting for these
                files = [self._store.request_file(each.run, each.step) for each in checkpoints]
                order.sort(key=lambda index: files[index] not in requested)
            index = order.pop(0)
            planned, following = checkpoints[index], [checkpoints[i] for i in order[:1]]
            for each in (planned, *following):
                self._hasher.start(each)
            number = len(checkpoints) - len(order)
            log.info("[%d/%d] %s@%s", number, len(checkpoints), planned.run, planned.step)
            self._runtime.read_ahead = partial(self._hasher.read_ahead, following)
            with self._runtime.scratch_space(partial(self._store.draft, self._job.id)):
                self._run_tasks(index, planned)

    def _run_tasks(self, index: int, planned: PlannedCheckpoint) -> None:
        with self._store.checkpoint_lock(planned.run, planned.step, planned.share) as lock:
            loaded = LoadedCheckpoint(planned, self._job, self._runtime, self._hasher, self._store)

            def attempt(name: str, step: Compute | None = None) -> None:
                if (work := Work(index, name)) not in self._skipped:
                    self._attempt(work, loaded, lock, step)

            with closing(loaded), ExitStack() as stack:
                racer, names = self._racer(planned.race), [*planned.tasks, *planned.hash_for]
                for name in racer.race.task_keys if racer else ():
                    stack.enter_context(self._task(name)[0].finishing_often())
                generating = [name for name in planned.tasks if self._job.tasks[name].generates]
                dropped = dropped_tasks(racer, planned.step, self._computation, attempt, generating)
                for name in sorted(names, key=partial(self._task_order, planned)):
                    if name not in dropped:
                        attempt(name)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Do not blame the current checkpoint if the job dies while it imports torch."""
        self._blame(False)
        with self._cursor.at(None), self._cursor.time_limit_paused():
            yield
        self._blame(True)

    def _task_order(self, planned: PlannedCheckpoint, name: str) -> tuple[bool, bool, int]:
        """The model must be loaded again after users' code and after a server, so those go last."""
        is_served = planned.model.server is not None and self._job.tasks[name].generates
        return self._task(name)[0].RUNS_USER_CODE, is_served, list(self._job.tasks).index(name)

    def _deaths(self, planned: PlannedCheckpoint) -> int:
        failures = self._store.failures(planned.run, planned.step).values()
        return max((each.deaths for each in failures if each.state == planned.state), default=0)

    def _attempt(
        self, work: Work, checkpoint: LoadedCheckpoint, lock: Lock, step: Compute | None
    ) -> None:
        """Compute the result, or only take this `step` towards it, which clears no failure."""
        planned, task = checkpoint.planned, self._job.tasks[work.task]
        failures = self._store.failures(planned.run, planned.step, planned.share)
        failure = earlier = task.failure_among(failures, planned.state)
        if failure and failure.final:
            return
        # A killed job can write nothing, so we store this failure now and take it back afterwards.
        killed = Failure(
            state=planned.state,
            reason="the job was killed while it computed this; it may need more memory or time",
            deaths=1 + (failure.deaths if failure else 0),
        )
        set_failure = partial(
            self._store.set_failure, planned.run, planned.step, task.key, share=planned.share
        )
        self._cursor.made_progress.value = False
        self._blame = lambda guilty: set_failure(killed if guilty else earlier)
        self._blame(True)

        def forgive() -> None:
            """A death after a part was stored is not counted, and the count starts again."""
            nonlocal failure
            if not self._cursor.made_progress.value:
                self._cursor.made_progress.value = True
                self._blame, failure = lambda guilty: None, None
                set_failure(None)

        self._computation.on_part = forgive
        is_whole = planned.share is None or isinstance(self._task(task.name)[0], WholeTask)
        checkpoint.begin_task(task)
        checkpoint.progress = Announcer(lock, task.name, None if is_whole else planned.share)
        try:
            with self._cursor.at(work):
                if step:
                    with self._runtime.own_precision(task.key):
                        step(task, *self._task(task.name), checkpoint)
                else:
                    self._computation.run(task, *self._task(task.name), checkpoint)
                    failure = None
        except BaseException as error:  # SystemExit from user code too
            self._cursor.take()
            if job_error := self._as_job_error(error):
                raise job_error from error
            change = checkpoint.changed() if self._job.needs_weights else None
            if isinstance(error, InputsChanged) or change:
                log.warning("%s: left for the next run: %s", task.name, change or error)
            else:
                failure = failure_from(error, planned, task)
                message = f"{failure.reason}\n{failure.details}".strip()
                log.error("%s failed: %s", task.name, message)
        finally:
            set_failure(failure)
        if failure and self._runtime.cuda_is_broken():
            with self._cursor.at(work):
                os._exit(1)  # the supervisor goes on in a new process
        checkpoint.end_task()

    def _as_job_error(self, error: BaseException) -> JobError | None:
        """Return a `JobError` if the node caused this error, and not the checkpoint or task."""
        if is_gpu_fault(error):
            return gpu_error(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            try:  # if there is room now, this result alone was too large, or filled another disk
                with self._store.draft(self._job.id) as draft:
                    write_durably(draft / "room", os.urandom(_ROOM_FOR_A_RESULT))
            except OSError as again:
                return JobError(f"cannot store a result under {self._store.output}: {again}")
        return error if isinstance(error, JobError) else None


def load_task(job: Job, store: Store, name: str) -> tuple[Task, list[Example]]:
    planned = job.tasks[name]
    task = TASK_TYPES[planned.settings["type"]].model_validate(planned.settings)
    return task, json.loads(read_whole(store.examples_file(planned.examples_key)))


def receipt_for(job: Job, store: Store) -> Receipt:
    files, hashes = set[Path](), {}
    for planned in job.checkpoints:
        results = (
            r for r in store.results(planned.run, planned.step) if r.provenance.job == job.id
        )
        notes = [store.dtype_file(planned.run)]
        failures = store.failures(planned.run, planned.step).values()
        # While other jobs share the checkpoint, they may yet remove the file.
        if planned.share is None or any(each.deaths == 0 for each in failures):
            notes.append(store.failures_file(planned.run, planned.step))
        if planned.race:
            notes.append(RaceFolder.of(store, planned.race).drop_file(planned.step))
        files |= {*map(store.result_file, results), *filter(Path.exists, notes)}
        bases = (each.base.stamp for each in planned.read_from if isinstance(each.base, Base))
        for stamp in (*(each.weights_stamp for each in planned.read_from), *bases):
            if known := store.weights_digest(stamp):
                hashes[stamp] = known
    return Receipt(files=sorted(map(str, files)), hashes=hashes)


def failure_from(error: BaseException, planned: PlannedCheckpoint, task: PlannedTask) -> Failure:
    if isinstance(error, UserError):
        named = f'the {task.settings["type"]} task "{task.name}" ' * isinstance(error, Unsuited)
        reason, details, limits = f"{named}{error}", error.details, task.limits
    else:
        reason, limits = f"{type(error).__name__}: {error}"[:1000], None
        details = "".join(traceback.format_exception(error))
    # Shorten the texts and escape lone surrogates, so that the failure can always be stored.
    reason, details = (
        abridged(text, _LONGEST_DETAILS).encode(errors="backslashreplace").decode()
        for text in (reason, details)
    )
    return Failure(state=planned.state, reason=reason, details=details, limits=limits)
