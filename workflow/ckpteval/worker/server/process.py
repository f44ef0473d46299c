"""A server's processes: starting them on a free port, watching them, and always ending them."""

import contextlib
import errno
import ipaddress
import logging
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator

import psutil

from ckpteval.core.errors import UserError, abridged
from ckpteval.worker.processes import end_processes, ending
from ckpteval.worker.server.command import HOST, ServerCommand

log = logging.getLogger(__name__)

_POLL = 0.1
_SECONDS_TO_CLEAN_UP = 5.0
_LINES_SHOWN, _BYTES_KEPT = 12, 16_000
# `read` returns when the pipe closes, which the kernel sees to however this process dies.
_GUARD = 'trap "" TERM INT HUP; read -r _; kill -s KILL -- "-$0"'


class ServerProcess:
    def __init__(self, command: ServerCommand) -> None:
        self._log = command.scratch / "server.log"
        self._guard: subprocess.Popen[bytes] | None = None
        with contextlib.ExitStack() as stack:
            self.port = stack.enter_context(_free_port())
            self._words = command.words(self.port)
            log.info("starting the server: %s", shlex.join(self._words))
            try:
                with self._log.open("wb") as output:
                    self._process = subprocess.Popen(
                        self._words,
                        env=command.environment(),
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        process_group=0,
                    )
            except OSError as error:
                raise UserError(
                    f"model.server: {self._words[0]} cannot be run: {error.strerror}",
                    "a script needs a first line such as #!/bin/sh, naming a program that exists",
                ) from None
            stack.callback(self._end)
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(self._process.pid)],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            self._stack = stack.pop_all()

    def await_ready(self, is_ready: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_ready():
            self.require_alive("before it was ready")
            if time.monotonic() > deadline:
                raise self.error(
                    f"the server was not ready on port {self.port} after {seconds:g} s",
                    "if it needs longer, raise model.server.start_timeout",
                )
            time.sleep(_POLL)
        if exposed := [each for each in self._addresses() if not _is_loopback(each)]:
            raise self.error(
                f"the server listens on {exposed[0]}, where other machines can reach it",
                f"bind it to loopback, as with --host {HOST}",
            )

    def require_alive(self, when: str, patience: float = 0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(patience)
            hint = "a script must not leave the server in the background: end it with `exec`"
            raise self.error(f"the server {ending(status)} {when}", hint * (status == 0))

    def error(self, problem: str, *hints: str) -> UserError:
        """Make an error that shows the end of the server's log."""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _BYTES_KEPT))
            text = file.read().decode(errors="replace").strip()
        lines = [f"| {abridged(line, 300)}" for line in text.splitlines() if line.strip()]
        heading = "its log ends:" if lines else "its log is empty"
        error = UserError(problem, *hints, heading, *lines[-_LINES_SHOWN:])
        error.details = f"The server's command: {shlex.join(self._words)}\nIts log ends:\n{text}"
        return error

    def stop(self) -> None:
        """Return once the server's processes are gone, and their GPU memory with them."""
        self._stack.close()

    def _end(self) -> None:
        end_processes(self._members(), _SECONDS_TO_CLEAN_UP)
        with contextlib.suppress(ProcessLookupError):  # any that were started meanwhile
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.poll()
        if self._guard:
            self._guard.kill()
            self._guard.communicate()

    def _members(self) -> list[psutil.Process]:
        """List the server's process group, and the descendants that have left it."""
        members = set()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) == self._process.pid:
                    members |= {process, *process.children(recursive=True)}
        return list(members)

    def _addresses(self) -> Iterator[str]:
        for process in self._members():
            with contextlib.suppress(psutil.Error):
                for each in process.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.laddr.port == self.port:
                        yield each.laddr.ip


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@contextlib.contextmanager
def _free_port() -> Iterator[int]:
    """Choose a port, and keep this node's other jobs from choosing it too.

    A server may take minutes to open its port, and a job must never talk to another job's model.
    The claim is the name of an abstract socket, which is no file and goes with its process.
    """
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0ckpteval-port-{port}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            yield port
            return
