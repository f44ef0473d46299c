"""Reads command lines from stdin and from a control file, without ever blocking."""

import contextlib
import os
import select
import time
from pathlib import Path
from typing import BinaryIO

_LOOK_EVERY = 0.5  # seconds; a cluster's file system is slow to ask
_STDIN = 0


class Inbox:
    def __init__(self, control_file: Path, *, stdin: bool) -> None:
        self._control_file, self._next_look = control_file, 0.0
        self._taken: BinaryIO | None = None
        self._typed = b""
        self._stdin = select.poll() if stdin else None
        if self._stdin:
            self._stdin.register(_STDIN, select.POLLIN)

    def lines(self) -> list[str]:
        content = self._from_stdin() + self._from_file()
        return [line for line in content.decode(errors="replace").splitlines() if line.strip()]

    def _from_stdin(self) -> bytes:
        if not (self._stdin and self._stdin.poll(0)):
            return b""
        try:
            # A background job that reads its terminal is stopped by the kernel.
            if os.isatty(_STDIN) and os.tcgetpgrp(_STDIN) != os.getpgrp():
                return b""
            more = os.read(_STDIN, 1 << 16)
        except OSError:
            more = b""
        if not more:
            self._stdin = None
        whole, end, self._typed = (self._typed + (more or b"\n")).rpartition(b"\n")
        return whole + end

    def _from_file(self) -> bytes:
        """Read the control file and delete it, so that a restarted loop does not run it again."""
        if (now := time.monotonic()) < self._next_look:
            return b""
        self._next_look, content = now + _LOOK_EVERY, b""
        if self._taken:  # a writer may have opened it just before we deleted it
            with self._taken as file:
                content, self._taken = file.read() + b"\n", None
        with contextlib.suppress(OSError):
            self._taken = self._control_file.open("rb")
            self._control_file.unlink()
            content += self._taken.read() + b"\n"
        return content
