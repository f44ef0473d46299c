"""Starts a worker's process, and makes sure that nothing it starts outlives it."""

import contextlib
import ctypes
import faulthandler
import os
import select
import signal
import time
from collections.abc import Callable
from functools import partial

import psutil

from ckpteval.core.locks import keep_locks_from_forks
from ckpteval.tasks.user_code import exit_now

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PRINT_STACK_AND_END = signal.SIGUSR2

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.02
_SECONDS_BETWEEN_LISTINGS = 2.0
_SECONDS_TO_CLEAN_UP = 1.0
_SECONDS_TO_DIE = 30.0  # freeing a large model's memory takes a while


class WorkerProcess:
    """Runs `work` in a child. Leaving the context ends the child and all that it has started."""

    def __init__(self, work: Callable[[], int]) -> None:
        # Processes whose parents die become children of this one, and so can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.pid = _fork(lambda: _as_worker(work))
        pipe, self._lifeline = os.pipe()
        _fork(partial(self._outlast_supervisor, psutil.Process(), pipe))
        os.close(pipe)

    def __enter__(self) -> "WorkerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        patience = _SECONDS_TO_CLEAN_UP
        # Repeat until none is left, since a process may fork meanwhile.
        while alive := list(filter(_is_alive, psutil.Process().children(recursive=True))):
            if end_processes(alive, patience):
                break
            patience = 0
        os.close(self._lifeline)

    def wait(self, must_end: Callable[[], bool]) -> int | None:
        """Return the exit status or minus a signal's number, or None once `must_end` is true."""
        while not must_end():
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == self.pid:
                return os.waitstatus_to_exitcode(status)
            if pid == 0:
                time.sleep(_POLL)
        return None

    def end(self, number: signal.Signals, patience: float) -> int | None:
        """Signal the worker, and return its status. If it takes too long, kill it, with None."""
        os.kill(self.pid, number)
        deadline = time.monotonic() + patience
        if (status := self.wait(lambda: time.monotonic() > deadline)) is None:
            os.kill(self.pid, signal.SIGKILL)
        return status

    def _outlast_supervisor(self, supervisor: psutil.Process, pipe: int) -> int:
        """End the worker if the supervisor is killed, so that a retry does not run beside it."""
        os.setpgid(0, 0)
        os.close(self._lifeline)
        worker, children = psutil.Process(self.pid), set[psutil.Process]()
        # The supervisor adopts daemons, and they cannot be traced once it is gone.
        while not select.select([pipe], [], [], _SECONDS_BETWEEN_LISTINGS)[0]:
            with contextlib.suppress(psutil.Error):
                listed = {*children, *supervisor.children()} - {worker, psutil.Process()}
                children = set(filter(_is_alive, listed))
        for child in (worker, *children):
            with contextlib.suppress(psutil.Error):
                end_processes([child, *child.children(recursive=True)], 0)
        os.killpg(self.pid, signal.SIGKILL)
        return 0


def _as_worker(work: Callable[[], int]) -> int:
    # The worker has its own process group, so users' code cannot signal the supervisor by it.
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    keep_locks_from_forks()
    faulthandler.enable()
    faulthandler.register(PRINT_STACK_AND_END, chain=True)
    return work()


def _fork(main: Callable[[], int]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        status = main()
    finally:
        exit_now(status)


def end_processes(processes: list[psutil.Process], patience: float) -> list[psutil.Process]:
    """Send SIGTERM, then SIGKILL. Return the survivors, such as those in a hung file system."""
    for number, seconds in ((signal.SIGTERM, patience), (signal.SIGKILL, _SECONDS_TO_DIE)):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + seconds
        while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(_POLL / 4)
    return processes


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(process.pid, os.WNOHANG)
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def ending(status: int | None) -> str:
    if status is None:
        return "was ended"
    if status < 0:
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        return f"was killed by {name}"
    return f"exited with status {status}"
