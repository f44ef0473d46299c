"""The user's own evaluation script, run as a process of its own."""

import contextlib
import ctypes
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import IO, Annotated, Any, ClassVar, Literal

from pydantic import Field

from ckpteval.core.errors import UserError
from ckpteval.core.files import read_if_present
from ckpteval.core.text import what_is_near
from ckpteval.tasks.base import CheckpointReader, Example, Scores
from ckpteval.tasks.own_code import CodeTask, scores_from
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render_template
from ckpteval.tasks.user_code import UserFunction

_FIELDS = ("checkpoint", "run", "run_dir", "step", "epoch", "metrics_file", "output_dir")
_SCRIPTS = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb")
_LINES_KEPT = 200
_PR_SET_PDEATHSIG = 1


class CommandFailed(UserError):
    def __init__(self, problem: str, output: str) -> None:
        super().__init__(problem, "".join(output.strip().splitlines()[-1:])[:300])
        self.details = output


class CommandTask(CodeTask):
    """Runs a program, which writes a JSON object of metrics to `metrics_file`."""

    NOT_IN_KEY: ClassVar = CodeTask.NOT_IN_KEY | {"command"}

    type: Literal["command"]
    command: Annotated[list[str], Field(min_length=1)]
    """The program and its arguments, each a template. No shell reads them."""
    env: dict[str, str] = Field(default={})
    """Environment variables to add."""

    def sources(self) -> list[Path]:
        found = []
        for script in filter(_is_script, map(_path, self.command)):
            found.append(script)
            if script.suffix == ".py":
                with contextlib.suppress(UserError):  # the script may need another Python
                    found += list(UserFunction.find(f"{script}:main").sources())[1:]
        return found

    def describe(self) -> Example:
        program = self._words(dict.fromkeys(_FIELDS, "0"))[0]
        if "/" in program and "{{" not in self.command[0] and not shutil.which(program):
            raise UserError(
                f"command: {program} is not an executable file", what_is_near(Path(program))
            )
        for word in self.command[1:2]:
            if word.endswith(".py") and "{{" not in word and not os.path.exists(_path(word)):
                raise UserError(f"command: {word} does not exist", what_is_near(Path(word)))
        # A script counts by its content, so that moving it reruns nothing.
        return {"command": [None if _is_script(_path(word)) else word for word in self.command]}

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"runs": " ".join(self.command)} | super().preview(examples)

    def call(self, example: Example, checkpoint: CheckpointReader) -> Scores:
        checkpoint.unload()
        if any("run_dir" in word for word in self.command):
            with contextlib.suppress(UserError):
                checkpoint.run_args()  # record them as read, as the script may read them
        checkpoint.output_dir.mkdir(exist_ok=True)
        metrics_file, planned = checkpoint.output_dir / "metrics.json", checkpoint.planned
        values = (checkpoint.path(), planned.run, checkpoint.run_dir(), planned.step, planned.epoch)
        fields = dict(zip(_FIELDS, (*values, metrics_file, checkpoint.output_dir), strict=True))
        words = self._words(fields | ({"epoch": ""} if planned.epoch is None else {}))
        output = self._run(words, metrics_file)
        if (content := read_if_present(metrics_file)) is None:
            raise CommandFailed(f"{words[0]} wrote nothing to {{{{ metrics_file }}}}", output)
        try:
            returned = json.loads(content)
        except (ValueError, RecursionError) as error:
            problem = f"the command's metrics file is not JSON: {error}"
            raise CommandFailed(problem, output) from None
        return scores_from(returned, "the command")

    def _words(self, fields: dict[str, Any]) -> list[str]:
        row = Row(fields, "a checkpoint")
        return [os.path.expanduser(render_template(word, row, "command")) for word in self.command]

    def _run(self, words: list[str], metrics_file: Path) -> str:
        """Run the command, copy its output to the job's log, and return the last lines."""
        print(f"$ {shlex.join(words)}", file=sys.stderr, flush=True)
        # The script may lie in a run's folder, where nothing must be written.
        added = {"CKPTEVAL_METRICS_FILE": str(metrics_file), "PYTHONDONTWRITEBYTECODE": "1"}
        set_signal = ctypes.CDLL(None).prctl
        try:
            process = subprocess.Popen(
                words,
                env=os.environ | added | self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
                preexec_fn=lambda: set_signal(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            raise UserError(f"command: {words[0]} cannot be started: {error.strerror}") from None
        lines = deque[str](maxlen=_LINES_KEPT)
        relay = threading.Thread(target=_relay, args=[process.stdout, lines], daemon=True)
        relay.start()
        try:
            status = process.wait(self.timeout)
            problem = f"{words[0]} exited with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"{words[0]} was ended after its timeout of {self.timeout:g} s"
        with contextlib.suppress(ProcessLookupError):  # also end what it has left running
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        relay.join(5)
        if problem:
            raise CommandFailed(problem, "".join(lines))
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
