"""Runs a job in a child process, and starts another child if a checkpoint or task kills it."""

import contextlib
import itertools
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType

from ckpteval.core.errors import UserError, count
from ckpteval.core.files import changed_files, write_atomically
from ckpteval.core.record_files import read_record
from ckpteval.core.records import MAX_DEATHS, Failure, Job
from ckpteval.core.store import Store
from ckpteval.worker import environment
from ckpteval.worker.cursor import Cursor, Work
from ckpteval.worker.devices import JobError
from ckpteval.worker.processes import PRINT_STACK_AND_END, STOP_SIGNALS, WorkerProcess, ending
from ckpteval.worker.runner import JobRunner, receipt_for

log = logging.getLogger(__name__)

_NEARLY = 0.75  # a stop after this share of the time limit is put down to the limit
_SIGNAL_LAG = 2.0
_SECONDS_TO_PRINT_STACK = 5.0
_SECONDS_TO_SAVE = 10.0
# These signals may come from outside, so the next job tries the task again.
_KILLED = {-number for number in (signal.SIGKILL, *STOP_SIGNALS)}


def supervise(plan_file: Path, minutes: float = math.inf) -> int:
    """Run a job. Return 0 once every result is stored or has failed, or 1 to ask for a retry."""
    try:
        job = read_record(plan_file, Job)
        if job is None:
            raise UserError(f"the job file {plan_file} is missing or damaged")
    except UserError as error:
        log.error("error: %s", error)
        return 1
    store = Store(job.output)
    checkpoints = count(len(job.checkpoints), "checkpoint")
    log.info("job %s on %s: %s", job.id, socket.gethostname(), checkpoints)
    with store.job_lock(job.id), contextlib.ExitStack() as stack:
        kept_log = _keep_log(store, job)
        environment.prepare(job, stack)
        if not _Supervisor(job, store, minutes).run():
            return 1
        write_atomically(store.receipt_of(job), receipt_for(job, store).to_json())
        kept_log.unlink(missing_ok=True)
    return 0


def _keep_log(store: Store, job: Job) -> Path:
    """Give this attempt's log a second name, since Snakemake deletes the first before a retry."""
    names = (store.log_file(f"{job.id}-attempt{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    with contextlib.suppress(OSError):  # the job is run by hand, or there are no links here
        os.link(store.log_file(job.id), kept)
    return kept


class _Supervisor:
    def __init__(self, job: Job, store: Store, minutes: float) -> None:
        self._job, self._store = job, store
        self._deadline = time.monotonic() + minutes * 60 * _NEARLY
        self._told_to_stop = False

    def run(self) -> bool:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._stop)
        skipped: set[Work] = set()
        second_chances: set[Work | None] = set()
        has_rest = has_failed = False
        while True:
            cursor = Cursor()
            status = self._run_worker(cursor, skipped)
            if cursor.finished.value:  # status 0 is no proof: user code may call exit(0)
                if has_failed and self._store.take_progress(self._job.id):
                    # Whatever else was stored, the next attempt is to ask for more memory.
                    self._store.note_progress(self._job.id, "results")
                return not (has_rest or has_failed)
            work = cursor.take()
            if self._told_to_stop:
                self._note_stop(work)
                return False
            is_crash = status is not None and status not in _KILLED
            if is_crash and cursor.has_stray_threads.value and work not in second_chances:
                log.warning("the worker died, perhaps by a thread of an earlier task; trying again")
                second_chances.add(work)
                self._amend_death(work, _withdrawn)
            elif work is None:
                log.error("error: the worker %s before it reached a checkpoint", ending(status))
                return False
            else:
                skipped.add(work)
                if status in _KILLED and cursor.made_progress.value:
                    log.warning("the worker %s; the next job does the rest", ending(status))
                    has_rest = True
                else:
                    has_failed |= self._note_death(work, status)

    def _run_worker(self, cursor: Cursor, skipped: set[Work]) -> int | None:

        def must_end() -> bool:
            return self._told_to_stop or time.monotonic() > cursor.deadline.value

        with WorkerProcess(partial(self._work, cursor, skipped)) as worker:
            status = worker.wait(must_end)
            if status is None:
                if not self._told_to_stop:
                    worker.end(PRINT_STACK_AND_END, _SECONDS_TO_PRINT_STACK)
                elif cursor.saves_on_stop.value:
                    status = worker.end(signal.SIGTERM, _SECONDS_TO_SAVE)
                else:
                    os.kill(worker.pid, signal.SIGKILL)
        # Slurm signals all of a job's processes, and this one's turn may come second.
        patience = time.monotonic() + _SIGNAL_LAG * (status is not None and -status in STOP_SIGNALS)
        while not self._told_to_stop and time.monotonic() < patience:
            time.sleep(0.05)
        return status

    def _work(self, cursor: Cursor, skipped: set[Work]) -> int:
        try:
            JobRunner(self._job, self._store, cursor, skipped).run()
        except BaseException as error:
            cursor.take()  # tasks' errors are caught earlier, so this one is the job's
            cursor.has_stray_threads.value = False
            log.error(
                "error: the job cannot go on: %s",
                error,
                exc_info=not isinstance(error, JobError | OSError),
            )
            return 1
        cursor.finished.value = True
        return 0

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self._told_to_stop = True

    def _note_death(self, work: Work, status: int | None) -> bool:
        """Store the worker's death as a failure. Return whether a retry may succeed."""
        planned, task = self._job.checkpoints[work.checkpoint], self._job.tasks[work.task]
        before = self._failure(work)
        if before and before.deaths == 0:  # the worker stored an ordinary failure first
            return False
        reason, limits, deaths = f"the worker {ending(status)}", None, 0
        if status is None:
            reason = f"it was ended after its timeout of {task.settings.get('timeout', 0):g} s"
            limits = task.limits
        log.error("%s@%s %s: %s", planned.run, planned.step, task.name, reason)
        # Truncating a memory-mapped checkpoint kills its reader, and that is not a failure.
        stamps = (each.location().stamps for each in planned.read_from)
        if self._job.needs_weights and any(map(changed_files, stamps)):
            self._set_failure(work, None)
            return False
        if status in _KILLED:
            deaths = before.deaths if before else 1
        if status == -signal.SIGKILL:
            reason += ", probably for using too much memory; raise resources.mem_mb"
        details = f"The job's log is {self._store.log_file(self._job.id)}"
        failure = Failure(
            state=planned.state, reason=reason, details=details, limits=limits, deaths=deaths
        )
        self._set_failure(work, failure)
        return 0 < deaths < MAX_DEATHS

    def _note_stop(self, work: Work | None) -> None:
        """Count a stop at the time limit against the checkpoint, but not a cancellation."""
        log.error("the job was told to stop")
        if self._job.on_cluster and time.monotonic() > self._deadline:
            reason = "the job reached its time limit; raise resources.runtime"
            self._amend_death(work, lambda death: death.model_copy(update={"reason": reason}))
        else:
            self._amend_death(work, _withdrawn)

    def _amend_death(self, work: Work | None, amend: Callable[[Failure], Failure | None]) -> None:
        """Change the failure that the worker writes before each task in case it dies there."""
        if work and (failure := self._failure(work)) and failure.deaths:
            self._set_failure(work, amend(failure))

    def _failure(self, work: Work) -> Failure | None:
        planned, task = self._job.checkpoints[work.checkpoint], self._job.tasks[work.task]
        return self._store.failures(planned.run, planned.step, planned.share).get(task.key)

    def _set_failure(self, work: Work, failure: Failure | None) -> None:
        planned, task = self._job.checkpoints[work.checkpoint], self._job.tasks[work.task]
        self._store.set_failure(planned.run, planned.step, task.key, failure, planned.share)


def _withdrawn(death: Failure) -> Failure | None:
    return death.model_copy(update={"deaths": death.deaths - 1}) if death.deaths > 1 else None
