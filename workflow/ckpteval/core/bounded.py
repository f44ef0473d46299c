"""Limits on the CPU time and memory of users' templates and regular expressions."""

import contextlib
import json
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from ckpteval.core.errors import UserError, abridged

SECONDS = 3.0
"""The CPU time allowed for one use."""
SECONDS_ON_AVERAGE = 0.05
MEMORY = 512 << 20

_TICK = 0.1

T = TypeVar("T")


class PastLimit(Exception):
    """A limit was exceeded. The message says which."""


class _Interrupt(BaseException):
    """A BaseException, so that `except Exception` in the interrupted code does not catch it."""


class Allowance:
    """The CPU time allowed for one template or pattern, both per use and on average."""

    def __init__(self) -> None:
        self._left = SECONDS

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` within the limit. Outside the main thread it is checked only afterwards."""
        allowed, started = min(SECONDS, self._left + SECONDS_ON_AVERAGE), time.thread_time()
        try:
            result = _until(started + allowed, work) if _is_main_thread() else work()
            self._left = allowed - (time.thread_time() - started)
            if self._left < 0:  # it ended between two ticks
                raise _Interrupt
        except _Interrupt:
            self._left = SECONDS
            raise PastLimit(
                f"it takes longer than the limit of {SECONDS:g} s, "
                f"or of {SECONDS_ON_AVERAGE:g} s on average"
            ) from None
        except MemoryError:
            raise PastLimit(f"it needs more memory than the limit of {MEMORY >> 20} MiB") from None
        return result


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _until(deadline: float, work: Callable[[], T]) -> T:
    def check(*_: object) -> None:
        nonlocal deadline
        if time.thread_time() > deadline:  # the timer counts the other threads' time too
            deadline = float("inf")
            raise _Interrupt

    # The handler stays, since a last tick may still be on its way when the timer is stopped.
    signal.signal(signal.SIGVTALRM, check)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
        return work()
    finally:
        deadline = float("inf")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextlib.contextmanager
def capped_memory() -> Iterator[None]:
    """Let the process grow by at most `MEMORY`. This needs /proc, so it works only on Linux."""
    before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as sizes:
        cap = int(sizes.read(64).split()[0]) * resource.getpagesize() + MEMORY
        if soft == resource.RLIM_INFINITY or cap < soft:
            resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@lru_cache(maxsize=1 << 16)
def step_in(pattern: str, name: str) -> str | None:
    """Apply a source's `step` pattern. It is cached, since a watcher sees the same names often."""
    return first_match(pattern, name, "step")


def first_match(pattern: str, text: str, setting: str) -> str | None:
    """Search with a user's pattern. Return the first non-empty group, or else the whole match."""
    try:
        if _is_main_thread():
            return _allowance_of(pattern).run(partial(_first_match, pattern, text))
        return _first_match_in_a_process(pattern, text)
    except PastLimit as error:
        raise UserError(
            f"`{setting}` cannot be searched for in {abridged(text, 120)!r}: {error}",
            r"a repeat within a repeat, such as (\w+\s?)+, can take for ever; write [\w\s]+",
        ) from None


@lru_cache(maxsize=256)
def _allowance_of(pattern: str) -> Allowance:
    return Allowance()


def _first_match(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return next(filter(None, match.groups() or [match[0]]), "") if match else None


def _first_match_in_a_process(pattern: str, text: str) -> str | None:
    """Search in a subprocess. In a thread, `re` holds the GIL and cannot be interrupted."""
    package = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({package!r}); import {__name__} as m; m._answer()"
    question = json.dumps([pattern, text]).encode()
    done = subprocess.run([sys.executable, "-ISc", code], input=question, capture_output=True)
    if done.returncode:
        raise PastLimit(done.stderr.decode(errors="replace").strip())
    found: str | None = json.loads(done.stdout)
    return found


def _answer() -> None:
    try:
        print(json.dumps(Allowance().run(partial(_first_match, *json.load(sys.stdin)))))
    except PastLimit as error:
        sys.exit(str(error))
