"""The user's own evaluation function."""

import contextlib
import copy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, JsonValue

from ckpteval.tasks.base import CheckpointReader, Example, Scores
from ckpteval.tasks.own_code import CodeTask, scores_from
from ckpteval.tasks.user_code import UserFunction


class Context:
    """What `evaluate(ctx)` is given. The costly attributes are loaded on first use."""

    def __init__(self, checkpoint: CheckpointReader, options: dict[str, Any]) -> None:
        self._reader = checkpoint
        self.run = checkpoint.planned.run
        self.run_dir = checkpoint.run_dir()
        self.step = checkpoint.planned.step
        self.epoch = checkpoint.planned.epoch
        self.options = copy.deepcopy(options)

    @cached_property
    def checkpoint(self) -> Path:
        return self._reader.path()

    @cached_property
    def output_dir(self) -> Path:
        """Files left here are kept with the result."""
        self._reader.output_dir.mkdir(exist_ok=True)
        return self._reader.output_dir

    @cached_property
    def run_args(self) -> dict[str, Any]:
        return self._reader.run_args()

    @cached_property
    def device(self) -> str:
        return self._reader.device()

    @cached_property
    def state_dict(self) -> dict[str, Any]:
        """The saved tensors, on the CPU, without the prefixes that wrappers add."""
        return self._reader.state_dict()

    @cached_property
    def model(self) -> Any:
        return self._reader.model()

    @cached_property
    def tokenizer(self) -> Any:
        return self._reader.tokenizer()


class PythonTask(CodeTask):
    """Calls `evaluate(ctx)`, which returns a number, or one per example, for each metric."""

    NOT_IN_KEY: ClassVar = CodeTask.NOT_IN_KEY | {"function"}

    type: Literal["python"]
    function: str
    """file.py:evaluate or module:evaluate."""
    options: dict[str, JsonValue] = Field(default={})
    """Passed on as `ctx.options`."""

    def sources(self) -> list[Path]:
        return list(UserFunction.find(self.function).sources())

    def describe(self) -> Example:
        function = UserFunction.find(self.function)
        function.check()
        return {"function": function.name, "_uses_torch": function.imports("torch")}

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"calls": self.function} | super().preview(examples)

    def call(self, example: Example, checkpoint: CheckpointReader) -> Scores:
        checkpoint.seed(with_torch=example["_uses_torch"])
        # chdir(".") restores the working directory afterwards, in case the function changes it.
        with contextlib.chdir("."), UserFunction.find(self.function).load() as function:
            # Seed again, since the import may draw numbers, and only the first checkpoint imports.
            checkpoint.seed(with_torch=False)
            returned = function(Context(checkpoint, self.options))
        return scores_from(returned, self.function)
