"""The base of `python` and `command` tasks: when they rerun, and what they may return."""

import glob
import math
import numbers
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ckpteval.core.digest import digest_files
from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import changed_files, stamp
from ckpteval.core.records import Metric
from ckpteval.core.settings import Seconds, Strings
from ckpteval.core.text import what_is_near
from ckpteval.tasks import estimates
from ckpteval.tasks.base import CheckpointReader, Example, Scores, WholeTask


class CodeTask(WholeTask):
    NOT_IN_KEY: ClassVar = WholeTask.NOT_IN_KEY | {"depends_on", "timeout"}
    RUNS_USER_CODE: ClassVar = True

    depends_on: Strings = Field(default=[])
    """Files, folders or globs that the code reads: a change to them reruns it."""
    version: str | None = None
    """Stands in for the source code: the task then reruns only when this changes."""
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """Seconds, or a duration such as "30m", after which the code is ended and its result fails."""

    @abstractmethod
    def sources(self) -> list[Path]: ...

    @abstractmethod
    def describe(self) -> Example:
        """Check the code without running it, and say what is run, without paths in the key."""

    @abstractmethod
    def call(self, example: Example, checkpoint: CheckpointReader) -> Scores: ...

    def files(self) -> list[Path]:
        return [*([] if self.version is not None else self.sources()), *self._data_files()]

    def prepare(self) -> list[Example]:
        described = self.describe()
        stamps = {str(file): stamp(file) for file in self.files()}
        code = self.sources() if self.version is None else []
        source = sorted(digest_files([file]) for file in code)
        data = digest_files(self._data_files())
        return [described | {"source": source, "depends_on": data, "_stamps": stamps}]

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"reruns on a change to": ", ".join(examples[0]["_stamps"]) or "its settings"}

    def evaluate(self, examples: list[Example], checkpoint: CheckpointReader) -> Scores:
        self._require_unchanged(examples)
        scores = self.call(examples[0], checkpoint)
        self._require_unchanged(examples)
        return scores

    def _data_files(self) -> list[Path]:
        return [file for pattern in self.depends_on for file in files_matching(pattern)]

    def _require_unchanged(self, planned: list[Example]) -> None:
        """Raise if the code or data has changed, since the result would get the wrong key."""
        stamps = {path: (size, time) for path, (size, time) in planned[0]["_stamps"].items()}
        try:
            added = any(str(file) not in stamps for file in self._data_files())
            suspect = added or changed_files(stamps)
            same = not suspect or self.key(self.prepare()) == self.key(planned)
        except UserError:
            same = False
        if not same:
            raise InputsChanged("the task's code, or a file that it depends on, has changed")


def files_matching(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not matches:
        raise UserError(f'depends_on: nothing matches "{pattern}"', what_is_near(path))
    found = (file for match in matches for file in (match, *sorted(match.rglob("*"))))
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]


def scores_from(returned: object, source: str) -> Scores:
    if not isinstance(returned, dict) or not returned:
        raise UserError(
            f"{source} returned {returned!r:.100}",
            'it must return a dict of metrics, like {"loss": 1.5, "acc": [1, 0, 1]}',
        )
    metrics, samples = {}, list[dict[str, Any]]()
    for name, given in returned.items():
        value = given.tolist() if hasattr(given, "tolist") else given  # tensors and arrays
        if not isinstance(value, list | tuple | range):
            metrics[str(name)] = Metric(value=_number(value, name, source))
            continue
        values = [_number(item, name, source) for item in value]
        if not values:
            raise UserError(f'{source} returned no examples for "{name}"')
        metrics[str(name)] = estimates.of_scores(values)
        samples += [{} for _ in range(len(values) - len(samples))]
        for sample, item in zip(samples, values, strict=False):
            sample[str(name)] = item
    return Scores(metrics, samples)


def _number(given: Any, name: object, source: str) -> float:
    value = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(value, numbers.Real):
        raise UserError(
            f'{source} returned {value!r:.100} for "{name}"',
            "a metric must be a number, or a flat sequence with one number per example",
        )
    if not math.isfinite(value):
        kind = "NaN" if math.isnan(value) else "infinite"
        raise UserError(f'{source} returned a value for "{name}" that is {kind}')
    return float(value)
