"""The settings that name checkpoints and fixed reference models."""

import contextlib
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ckpteval.core.settings import (
    ModelSettings,
    Regex,
    Resources,
    Seconds,
    Select,
    Settings,
    Strings,
)
from ckpteval.trackers.naming import is_constant, valid_template


def _count_or_template(value: Any) -> int | str:
    """YAML reads 5e5 as text, and 5.0e+5 as a float."""
    if isinstance(value, str) and not is_constant(value):
        return valid_template(value)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and float(value).is_integer() and float(value) > 0:
            return int(float(value))
    raise ValueError(
        'it must be a whole number above 0, or a template such as "{{ batch * 1024 }}"'
    )


TokensPerStep = Annotated[int | str, BeforeValidator(_count_or_template)]


class Average(Settings):
    last: Annotated[int, Field(ge=2, le=1000)]
    """How many checkpoints each average has: that step's, and those just before it."""


class Source(Settings):
    """A set of checkpoints, and how to treat them."""

    path: Annotated[str, Field(min_length=1)]
    """A glob of checkpoint folders or of their weight files, or a folder to search."""
    exclude: Strings = Field(default=[])
    """Globs of paths or run names to leave out."""
    name: str | None = None
    """A prefix for the run names."""
    run: Annotated[str, Field(min_length=1)] | None = None
    """Joins all the folders that this source finds into one run of this name."""
    step: Regex | None = None
    """A regular expression whose group captures the step in a checkpoint's path."""
    tokens_per_step: TokensPerStep | None = None
    """A number or a template over the run's arguments, if the trainer does not count tokens."""
    start: Annotated[str, Field(min_length=1)] | None = None
    """The model at step 0 of each run: a folder, a file, a Hub id, or `base` for an adapter's."""
    average: Average | None = None
    """Adds the run RUN-avgK, whose weights are the mean of the last K checkpoints."""
    settle: Seconds = 20
    """Seconds that a checkpoint must stay unchanged, if its files cannot show that it is whole."""
    select: Select | None = None
    """Which checkpoints to evaluate. Default: all."""
    tasks: Strings | None = None
    """The tasks to run on this source. Default: all."""
    resources: Resources | None = None
    """Overrides the top-level resources for this source."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """How to load the checkpoints. What is left out is detected."""
    results_in_run: bool = False
    """Also copy each checkpoint's results to <run folder>/eval-results-<step>."""
    detect_restarts: bool = True
    """Whether file times may show that a run started over. Set false if copying changed them."""

    def run_name(self, folder_name: str) -> str:
        """Name the run of the checkpoints in a folder that has this name below `path`."""
        return "/".join(filter(None, (self.name, self.run or folder_name)))


class Reference(Source):
    """One fixed model. Of these keys, it takes `path`, `model`, `tasks` and `resources`."""


def _source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


AnySource = Annotated[Source, BeforeValidator(_source, json_schema_input_type=Source | str)]
AnyReference = Annotated[
    Reference, BeforeValidator(_source, json_schema_input_type=Reference | str)
]


def _by_name(value: Any) -> Any:
    """Turn a list of references into a mapping, by `name` or else by the path's last part."""
    if not isinstance(value, list | str):
        return value
    named: dict[str, Any] = {}
    for each in map(_source, [value] if isinstance(value, str) else value):
        given = each if isinstance(each, dict) else {}
        name = str(given.get("name") or PurePath(str(given.get("path"))).name)
        if named.setdefault(name, each) is not each:
            raise ValueError(f'two references would be called "{name}"; give one a `name`')
    return named


def _named(references: dict[str, Reference]) -> dict[str, Reference]:
    for name, each in references.items():
        if unused := each.model_fields_set - {"path", "name", "model", "tasks", "resources"}:
            raise ValueError(f'"{name}" is one fixed model, so it takes no `{min(unused)}`')
    return {name: each.model_copy(update={"name": name}) for name, each in references.items()}


References = Annotated[
    dict[str, AnyReference],
    BeforeValidator(
        _by_name, json_schema_input_type=dict[str, Reference | str] | list[Reference | str] | str
    ),
    AfterValidator(_named),
]
