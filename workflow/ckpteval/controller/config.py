"""The config's schema."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    Tag,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ckpteval.controller.sources import AnySource, Source
from ckpteval.controller.trackers.settings import TrackerSettings
from ckpteval.core.errors import did_you_mean
from ckpteval.core.settings import (
    Resources,
    Seconds,
    Settings,
)
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.base import Task

_LOWER_IS_BETTER = re.compile(
    r"(^|[\W_])(loss|perplexity|ppl|nll|bits_per_byte|bpb|wer|cer|error|err|r?mse|mae)($|[\W_])"
)
_HIGHER_IS_BETTER = re.compile(
    r"(^|[\W_])(acc|accuracy|exact_match|f1|rouge\w*|bleu|chrf|recall|precision|auc)($|[\W_])"
)


class HoldSettings(Settings):
    """Keeping checkpoints from the trainer's rotation until they are evaluated."""

    mode: Literal["auto", "copy", "none"] = "auto"
    """`auto` links where it can, and otherwise copies from runs that are still saving."""
    max_gb: NonNegativeFloat = 200
    keep_best: NonNegativeInt = 0
    """Also keep each run's best few by `primary`."""
    dir: str | None = None
    """A folder on another disk. Jobs must be able to read it."""


class WatchSettings(Settings):
    poll: Annotated[Seconds, Field(gt=0)] = 10
    """Seconds between looks at the runs. Keep it under half the time between two saves."""


def _sources(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _known_type(value: Any) -> Any:
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(value, Task) and not (isinstance(kind, str) and kind in TASK_TYPES):
        problem = "a task needs a type" if kind is None else f'unknown task type "{kind}"'
        context = {"key": "type", "hint": f"{problem}; {did_you_mean(kind or '', TASK_TYPES)}"}
        raise PydanticCustomError("unknown_type", "{hint}", context)
    return value


def _type_tag(value: Any) -> str:
    return f"<{value['type'] if isinstance(value, dict) else value.type}>"


if TYPE_CHECKING:
    AnyTask = Task
else:
    AnyTask = Annotated[
        Union[tuple(Annotated[kind, Tag(f"<{name}>")] for name, kind in TASK_TYPES.items())],  # noqa: UP007
        Discriminator(_type_tag),
        BeforeValidator(_known_type),
    ]


class Config(TrackerSettings):
    """A ckpteval config. Relative paths start at the working directory."""

    output: Annotated[str, Field(min_length=1)] = "results"
    """The folder for results and tables."""
    checkpoints: Annotated[
        list[AnySource],
        Field(min_length=1),
        BeforeValidator(_sources, json_schema_input_type=list[Source | str] | Source | str),
    ]
    tasks: Annotated[dict[str, AnyTask], Field(min_length=1)]
    primary: str | None = None
    """The task/metric by which a checkpoint is the best."""
    resources: Resources = Field(default_factory=Resources)
    hold: HoldSettings = Field(default_factory=HoldSettings)
    watch: WatchSettings = Field(default_factory=WatchSettings)

    @field_validator("output")
    @classmethod
    def _no_wildcards(cls, output: str) -> str:
        if re.search(r"[{}]", output):
            raise ValueError("Snakemake takes braces for wildcards; choose a path without them")
        return output

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name in self.tasks:
            if "/" in name or not name.strip():
                raise _at(("tasks", name), 'a task\'s name must not be empty or contain "/"')
        for index, source in enumerate(self.checkpoints):
            for name in source.tasks or ():
                self._require_task(name, ("checkpoints", index, "tasks"))
        if self.primary is not None:
            task, _, metric = self.primary.partition("/")
            self._require_task(task, ("primary",))
            known = self.tasks[task].metric_names()
            if not metric or (known is not None and metric not in known):
                hint = did_you_mean(metric, known) if known else "write it as task/metric"
                raise _at(("primary",), f'task "{task}" has no metric "{metric}"; {hint}')
        if self.hold.keep_best and self.primary_sign() is None:
            needs = "`higher_is_better` on the primary task" if self.primary else "`primary`"
            raise _at(("hold", "keep_best"), f"to tell which is best, it needs {needs}")
        return self

    def _require_task(self, name: str, place: tuple[str | int, ...]) -> None:
        if name not in self.tasks:
            raise _at(place, f'there is no task "{name}"; {did_you_mean(name, self.tasks)}')

    def resources_for(self, source: Source) -> Resources:
        overrides = source.resources.model_dump(exclude_unset=True) if source.resources else {}
        return self.resources.model_copy(update=overrides)

    def resource_keys(self) -> set[str]:
        """The resources that the config sets anywhere."""
        return set().union(*(self.resources_for(s).model_fields_set for s in self.checkpoints))

    def primary_sign(self) -> int | None:
        """+1 where a higher `primary` is better, -1 where a lower one is; None if unknown."""
        if self.primary is None:
            return None
        task, _, metric = self.primary.partition("/")
        stated = self.tasks[task].higher_is_better
        if (stated := stated.get(metric) if isinstance(stated, dict) else stated) is not None:
            return 1 if stated else -1
        lower, higher = (p.search(metric.lower()) for p in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
        return None if bool(lower) == bool(higher) else 1 if higher else -1


def _at(place: tuple[str | int, ...], problem: str) -> PydanticCustomError:
    return PydanticCustomError("reference", "{problem}", {"place": place, "problem": problem})
