"""The user's own evaluation script, run as a process of its own."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ckpteval.core.errors import UserError
from ckpteval.core.files import read_if_present
from ckpteval.tasks.base import CheckpointReader, Example, Scores
from ckpteval.tasks.own_code import CodeTask, scores_from
from ckpteval.tasks.programs import CommandFailed, Program

_FIELDS = ("checkpoint", "run", "run_dir", "step", "epoch", "metrics_file", "output_dir")


class CommandTask(CodeTask):
    """Runs a program, which writes a JSON object of metrics to `metrics_file`."""

    NOT_IN_KEY: ClassVar = CodeTask.NOT_IN_KEY | {"command"}

    type: Literal["command"]
    command: Annotated[list[str], Field(min_length=1)]
    """The program and its arguments, each a template. No shell reads them."""
    env: dict[str, str] = Field(default={})
    """Environment variables to add."""

    @property
    def _program(self) -> Program:
        return Program(self.command, "command")

    def sources(self) -> list[Path]:
        return self._program.sources()

    def describe(self) -> Example:
        self._program.check(_FIELDS)
        return {"command": self._program.without_scripts()}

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
        words = self._program.words(fields | ({"epoch": ""} if planned.epoch is None else {}))
        env = {"CKPTEVAL_METRICS_FILE": str(metrics_file)} | self.env
        output = self._program.run(words, env, self.timeout)
        if (content := read_if_present(metrics_file)) is None:
            raise CommandFailed(f"{words[0]} wrote nothing to {{{{ metrics_file }}}}", output)
        try:
            returned = json.loads(content)
        except (ValueError, RecursionError) as error:
            problem = f"the command's metrics file is not JSON: {error}"
            raise CommandFailed(problem, output) from None
        return scores_from(returned, "the command")
