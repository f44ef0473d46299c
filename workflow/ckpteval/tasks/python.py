"""The user's own evaluation function."""

import contextlib
import copy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, JsonValue

from ckpteval.tasks.base import Example, Scores, Subject
from ckpteval.tasks.own_code import CodeTask, scores_from
from ckpteval.tasks.user_code import UserFunction


class Context:
    """What `evaluate(ctx)` is given. The costly attributes are loaded on first use."""

    def __init__(self, subject: Subject, options: dict[str, Any]) -> None:
        self._subject = subject
        self.run = subject.member.run
        self.run_dir = subject.run_dir()
        self.step = subject.member.step
        self.epoch = subject.member.epoch
        self.options = copy.deepcopy(options)

    @cached_property
    def checkpoint(self) -> Path:
        """The folder or file to read."""
        return self._subject.path()

    @cached_property
    def output_dir(self) -> Path:
        """Files left here are kept with the result."""
        self._subject.output_dir.mkdir(exist_ok=True)
        return self._subject.output_dir

    @cached_property
    def run_args(self) -> dict[str, Any]:
        return self._subject.run_args()

    @cached_property
    def device(self) -> str:
        return self._subject.device()

    @cached_property
    def state_dict(self) -> dict[str, Any]:
        """The saved tensors, on the CPU, without the prefixes that wrappers add."""
        return self._subject.state_dict()

    @cached_property
    def model(self) -> Any:
        """The model, on `device` and in evaluation mode."""
        return self._subject.model()

    @cached_property
    def tokenizer(self) -> Any:
        return self._subject.tokenizer()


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

    def call(self, example: Example, subject: Subject) -> Scores:
        subject.seed(with_torch=example["_uses_torch"])
        # The working directory is put back afterwards, in case the function changes it.
        with contextlib.chdir("."), UserFunction.find(self.function).load() as function:
            # Again, so that the checkpoint whose turn imports the code is treated like the rest.
            subject.seed(with_torch=False)
            returned = function(Context(subject, self.options))
        return scores_from(returned, self.function)
