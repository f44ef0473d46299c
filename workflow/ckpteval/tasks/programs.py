"""A program of the user's, given as a list of words: checking it, and running it with no shell."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ckpteval.core.errors import UserError
from ckpteval.core.text import what_is_near
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render_template
from ckpteval.tasks.user_code import UserFunction

_SCRIPTS = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb")
_LINES_KEPT = 200
_PR_SET_PDEATHSIG = 1


class CommandFailed(UserError):
    def __init__(self, problem: str, output: str, shown: int = 1) -> None:
        super().__init__(problem, *(line[:300] for line in output.strip().splitlines()[-shown:]))
        self.details = output


@dataclass(frozen=True)
class Program:
    templates: Sequence[str]
    """The program and its arguments."""
    setting: str
    """The config's key for them, which errors name."""
    lines_shown: int = 1

    def sources(self) -> list[Path]:
        """The scripts among its words, and the files beside them that they import."""
        found = []
        for script in filter(_is_script, map(_path, self.templates)):
            found.append(script)
            if script.suffix == ".py":
                with contextlib.suppress(UserError):  # the script may need another Python
                    found += list(UserFunction.find(f"{script}:main").sources())[1:]
        return found

    def check(self, fields: Iterable[str]) -> None:
        program = self.words(dict.fromkeys(fields, "0"))[0]
        if "/" in program and "{{" not in self.templates[0] and not shutil.which(program):
            problem = f"{self.setting}: {program} is not an executable file"
            raise UserError(problem, what_is_near(Path(program)))
        for word in self.templates[1:2]:
            if word.endswith(".py") and "{{" not in word and not os.path.exists(_path(word)):
                raise UserError(f"{self.setting}: {word} does not exist", what_is_near(Path(word)))

    def without_scripts(self) -> list[str | None]:
        """A script counts by its content, so that moving it reruns nothing."""
        return [None if _is_script(_path(word)) else word for word in self.templates]

    def words(self, fields: dict[str, Any]) -> list[str]:
        row = Row(fields, "a checkpoint")
        return [os.path.expanduser(render_template(w, row, self.setting)) for w in self.templates]

    def run(self, words: list[str], env: Mapping[str, str], timeout: float | None = None) -> str:
        """Run the command, copy its output to the job's log, and return the last lines."""
        print(f"$ {shlex.join(words)}", file=sys.stderr, flush=True)
        # The script may lie in a run's folder, where nothing must be written.
        added = {"PYTHONDONTWRITEBYTECODE": "1", **env}
        set_signal = ctypes.CDLL(None).prctl
        try:
            process = subprocess.Popen(
                words,
                env=os.environ | added,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
                preexec_fn=lambda: set_signal(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            why = f"{self.setting}: {words[0]} cannot be started: {error.strerror}"
            raise UserError(why) from None
        lines = deque[str](maxlen=_LINES_KEPT)
        relay = threading.Thread(target=_relay, args=[process.stdout, lines], daemon=True)
        relay.start()
        try:
            status = process.wait(timeout)
            problem = f"{words[0]} exited with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"{words[0]} was ended after its timeout of {timeout:g} s"
        with contextlib.suppress(ProcessLookupError):  # also end what it has left running
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        relay.join(5)
        if problem:
            raise CommandFailed(problem, "".join(lines), self.lines_shown)
        return "".join(lines)


def _relay(output: IO[bytes], lines: deque[str]) -> None:
    with output:
        while line := output.readline(1 << 16):
            lines.append(line.decode(errors="replace"))
            with contextlib.suppress(OSError, ValueError):  # a log that is full must not stop it
                print(lines[-1], end="", file=sys.stderr, flush=True)


def _path(word: str) -> Path:
    return Path(os.path.expanduser(word))


def _is_script(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in _SCRIPTS or file.read(2) == b"#!"
