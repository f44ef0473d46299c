"""Runs a pack in a child process, and starts another where a checkpoint or a task kills it."""

import contextlib
import faulthandler
import logging
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from ckpteval.core.errors import count
from ckpteval.core.files import changed_files, read_whole, write_atomically
from ckpteval.core.records import MAX_DEATHS, Failure, Pack
from ckpteval.core.store import Store
from ckpteval.worker import environment
from ckpteval.worker.devices import JobError
from ckpteval.worker.pack import Cursor, PackRunner, Work, receipt_for

log = logging.getLogger(__name__)

_NEARLY = 0.75  # of the time limit, whose clock starts before this process does


def supervise(plan_file: Path, minutes: float = math.inf) -> int:
    """Returns 0 once every result is stored or has failed. Anything else asks for a retry."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", stream=sys.stderr)
    logging.getLogger("ckpteval").setLevel(logging.INFO)
    pack = Pack.model_validate_json(read_whole(plan_file))
    store = Store(pack.output)
    members = count(len(pack.members), "checkpoint")
    log.info("job %s on %s: %s", pack.id, socket.gethostname(), members)
    with store.job_lock(pack.id), contextlib.ExitStack() as stack:
        environment.prepare(pack, stack)
        if not _Supervisor(pack, store, minutes).run():
            return 1
        write_atomically(store.receipt_of(pack), receipt_for(pack, store).to_json())
    return 0


class _Supervisor:
    def __init__(self, pack: Pack, store: Store, minutes: float) -> None:
        self._pack, self._store = pack, store
        self._deadline = time.monotonic() + minutes * 60 * _NEARLY
        self._cursor = Cursor()
        self._child: multiprocessing.process.BaseProcess | None = None
        self._told_to_stop = False

    def run(self) -> bool:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._stop)
        passed_over: set[Work] = set()
        worth_retrying = False
        while True:
            status = self._run_child(passed_over)
            if self._cursor.finished:  # not the status: user code may exit with 0
                return not worth_retrying
            work = self._cursor.take()
            if self._told_to_stop or status in (-signal.SIGTERM, -signal.SIGINT):
                self._note_stop(work)
                return False
            if work is None:
                log.error("error: the worker %s before it reached a checkpoint", _ending(status))
                return False
            passed_over.add(work)
            worth_retrying |= self._note_death(work, status)

    def _run_child(self, passed_over: set[Work]) -> int:
        self._child = multiprocessing.get_context("fork").Process(
            target=self._work, args=[passed_over]
        )
        self._child.start()
        if self._told_to_stop:
            self._child.kill()
        self._child.join()
        return self._child.exitcode or 0

    def _work(self, passed_over: set[Work]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        faulthandler.enable()
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
        try:
            PackRunner(self._pack, self._store, self._cursor, passed_over).run()
            status = 0
        except BaseException as error:
            self._cursor.take()  # tasks' errors are caught earlier, so this one is the job's
            log.error(
                "error: the job cannot go on: %s",
                error,
                exc_info=not isinstance(error, JobError | OSError),
            )
            status = 1
        # Not a normal exit: it would wait for threads that user code has left behind.
        sys.stdout.flush()
        sys.stderr.flush()
        self._cursor.finished = status == 0
        os._exit(status)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self._told_to_stop = True
        if self._child is not None and self._child.pid is not None:
            self._child.kill()

    def _note_death(self, work: Work, status: int) -> bool:
        """Returns whether another attempt, with more memory, may succeed."""
        member, task = self._pack.members[work.member], self._pack.tasks[work.task]
        before = self._store.failures(member.run, member.step).get(task.key)
        if before and before.deaths == 0:  # it has reported its own failure
            return False
        reason = f"the worker {_ending(status)}"
        log.error("%s@%s %s: %s", member.run, member.step, task.name, reason)
        # A mapped file that is cut short ends a process.
        if self._pack.needs_weights and changed_files(member.location().stamps):
            self._store.set_failure(member.run, member.step, task.key, None)
            return False
        deaths = 0
        if status == -signal.SIGKILL:
            deaths = before.deaths if before else 1
            reason += ", probably for using too much memory; raise resources.mem_mb"
        details = f"The job's log is {self._store.log_file(self._pack.id)}"
        failure = Failure(state=member.state, reason=reason, details=details, deaths=deaths)
        self._store.set_failure(member.run, member.step, task.key, failure)
        return 0 < deaths < MAX_DEATHS

    def _note_stop(self, work: Work | None) -> None:
        """A checkpoint is not to blame for a cancellation, but may be for the time limit."""
        log.error("the job was told to stop")
        if work is None:
            return
        member, task = self._pack.members[work.member], self._pack.tasks[work.task]
        failure = self._store.failures(member.run, member.step).get(task.key)
        if failure is None or failure.deaths == 0:
            return
        if self._pack.on_cluster and time.monotonic() > self._deadline:
            reason = "the job reached its time limit; raise resources.runtime"
            failure = failure.model_copy(update={"reason": reason})
        else:
            deaths = failure.deaths - 1
            failure = failure.model_copy(update={"deaths": deaths}) if deaths else None
        self._store.set_failure(member.run, member.step, task.key, failure)


def _exit_with_parent(parent: int) -> None:
    """A retry must not find the child of the killed attempt still at work."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
