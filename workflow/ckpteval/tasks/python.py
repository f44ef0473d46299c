"""The user's own evaluation function."""

import contextlib
import copy
import glob
import math
import numbers
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, JsonValue

from ckpteval.core.digest import digest_files
from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import changed_files, stamp
from ckpteval.core.records import Metric
from ckpteval.core.settings import Strings
from ckpteval.core.text import what_is_near
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Scores, Subject, Task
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


class PythonTask(Task):
    """Calls `evaluate(ctx)`, which returns a number, or one per example, for each metric."""

    NOT_IN_KEY: ClassVar = Task.NOT_IN_KEY | {"function", "depends_on"}
    RUNS_USER_CODE: ClassVar = True

    type: Literal["python"]
    function: str
    """file.py:evaluate or module:evaluate."""
    options: dict[str, JsonValue] = Field(default={})
    """Passed on as `ctx.options`."""
    depends_on: Strings = Field(default=[])
    """Files, folders or globs that the function reads: a change to them reruns it."""
    version: str | None = None
    """Stands in for the source code: the task then reruns only when this changes."""

    def files(self) -> list[Path]:
        code = [] if self.version is not None else UserFunction.find(self.function).sources()
        return [*code, *self._data_files()]

    def _data_files(self) -> list[Path]:
        return [file for pattern in self.depends_on for file in _files(pattern)]

    def prepare(self) -> list[Example]:
        function = UserFunction.find(self.function)
        function.check()
        stamps = {str(file): stamp(file) for file in self.files()}
        content = {
            "function": function.name,
            "source": function.digest() if self.version is None else None,
            "depends_on": digest_files(self._data_files()),
        }
        return [{"content": content, "stamps": stamps, "uses_torch": function.imports("torch")}]

    def key(self, examples: list[Example]) -> str:
        return self._key(examples[0]["content"], leave_out=self.NOT_IN_KEY)

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"calls": self.function, "reruns on a change to": ", ".join(examples[0]["stamps"])}

    def evaluate(self, examples: list[Example], subject: Subject) -> Scores:
        self._require_unchanged(examples[0])
        subject.seed(with_torch=examples[0]["uses_torch"])
        # The working directory is put back afterwards, in case the function changes it.
        with contextlib.chdir("."), UserFunction.find(self.function).load() as function:
            # Again, so that the checkpoint whose turn imports the code is treated like the rest.
            subject.seed(with_torch=False)
            returned = function(Context(subject, self.options))
        self._require_unchanged(examples[0])
        return _scores(returned, self.function)

    def _require_unchanged(self, planned: Example) -> None:
        """A result must not be stored under the key of other code or data than it used."""
        stamps = {path: (size, time) for path, (size, time) in planned["stamps"].items()}
        try:
            added = any(str(file) not in stamps for file in self._data_files())
            suspect = added or changed_files(stamps)
            same = not suspect or self.prepare()[0]["content"] == planned["content"]
        except UserError:
            same = False
        if not same:
            raise InputsChanged(f"{self.function} or a file that it depends on has changed")


def _files(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not matches:
        raise UserError(f'depends_on: nothing matches "{pattern}"', what_is_near(path))
    found = (file for match in matches for file in (match, *sorted(match.rglob("*"))))
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]


def _scores(returned: object, function: str) -> Scores:
    if not isinstance(returned, dict) or not returned:
        raise UserError(
            f"{function} returned {returned!r:.100}",
            'it must return a dict of metrics, like {"loss": 1.5, "acc": [1, 0, 1]}',
        )
    metrics, samples = {}, list[dict[str, Any]]()
    for name, given in returned.items():
        value = given.tolist() if hasattr(given, "tolist") else given  # tensors and arrays
        if not isinstance(value, list | tuple | range):
            metrics[str(name)] = Metric(value=_number(value, name, function))
            continue
        values = [_number(item, name, function) for item in value]
        if not values:
            raise UserError(f'{function} returned no examples for "{name}"')
        summarise = estimates.proportion if set(values) <= {0, 1} else estimates.mean
        metrics[str(name)] = summarise(values)
        samples += [{} for _ in range(len(values) - len(samples))]
        for sample, item in zip(samples, values, strict=False):
            sample[str(name)] = item
    return Scores(metrics, samples)


def _number(given: Any, name: object, function: str) -> float:
    value = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(value, numbers.Real):
        raise UserError(
            f'{function} returned {value!r:.100} for "{name}"',
            "a metric must be a number, or a flat sequence with one number per example",
        )
    if not math.isfinite(value):
        kind = "NaN" if math.isnan(value) else "infinite"
        raise UserError(f'{function} returned a value for "{name}" that is {kind}')
    return float(value)
