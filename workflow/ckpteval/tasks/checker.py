"""Calls a function in a child process, so that a call that hangs or crashes can be ended.

As a program, it is that child: it reads each call's arguments from a line of JSON, and writes a
line with the reply.
"""

import contextlib
import json
import os
import random
import select
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from ckpteval.core.errors import UserError, abridged
from ckpteval.tasks.user_code import UserFunction, exit_now

_SECONDS_TO_IMPORT = 600.0
_SECONDS_TO_EXIT = 5.0
_PACKAGES = str(Path(__file__).parents[2])


class CallFailed(UserError):
    """The message says what the function did, as in "raised KeyError: 'id'"."""


class CallTimedOut(CallFailed):
    pass


class ProcessEnded(CallFailed):
    pass


class Checker:
    """The child starts at the first call, and again after a call that has ended it."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._child: subprocess.Popen[bytes] | None = None

    def call(self, arguments: list[Any], seconds: float) -> Any:
        if self._child is None:
            code = f"import sys; sys.path.append({_PACKAGES!r}); import {__name__} as m; m.main()"
            command = [sys.executable, "-Pc", code, self._function]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._reply(_SECONDS_TO_IMPORT)
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # `_reply` says how the child ended
            _send(self._child.stdin, arguments)
        return self._reply(seconds)

    def close(self) -> None:
        """End the child and all that it has started."""
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(psutil.Error, BrokenPipeError), child:
                started = [] if child.poll() is not None else _descendants(child.pid)
                child.kill()
                for process in started:
                    with contextlib.suppress(psutil.Error):
                        process.kill()

    def _reply(self, seconds: float) -> Any:
        child = self._child
        assert child and child.stdout
        waiting = select.poll()
        waiting.register(child.stdout)
        if not waiting.poll(seconds * 1000):
            self.close()
            raise CallTimedOut(f"took longer than {seconds:g} s")
        if not (line := child.stdout.readline()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_EXIT)
            self.close()
            raise ProcessEnded(f"ended its process with the status {child.returncode}")
        reply = json.loads(line)
        if "error" in reply:
            self.close()
            error = CallFailed(f"raised {abridged(reply['error'], 500)}")
            error.details = reply["traceback"]
            raise error
        return reply["value"]


def _descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return list(psutil.Process(pid).children(recursive=True))
    return []


def _send(pipe: IO[bytes], value: object) -> None:
    pipe.write(json.dumps(value, default=_as_json).encode() + b"\n")
    pipe.flush()


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)  # tensors and arrays


@contextlib.contextmanager
def _reporting(reply: Callable[[object], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # SystemExit too
        what = f"{type(error).__name__}: {error}".removesuffix(": ")
        reply({"error": what, "traceback": traceback.format_exc()})


def main() -> None:
    # The function gets no input, and what it prints goes to the job's log.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    reply = partial(_send, replies)
    with _reporting(reply), UserFunction.find(sys.argv[1]).load() as function:
        reply({"value": None})
        for line in calls:
            random.seed(0)  # a row's score must not depend on the rows before it
            value = function(*json.loads(line))
            sys.stdout.flush()
            reply({"value": value})
    exit_now(0)
