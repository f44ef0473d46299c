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

from ckpteval.config.composites import definition_of, mistakes_in_composites, with_parts
from ckpteval.config.directions import Direction, direction_of
from ckpteval.config.sources import AnySource, References, Source
from ckpteval.core.definitions import Definition
from ckpteval.core.errors import UserError, did_you_mean
from ckpteval.core.settings import Axis, Resources, Seconds, Settings, Strings
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.base import Task
from ckpteval.tasks.judge import Judge, judge_of, require_distinct
from ckpteval.trackers.settings import TrackerSettings


class HoldSettings(Settings):
    """Keeping checkpoints from the trainer's rotation until they are evaluated."""

    mode: Literal["auto", "copy", "none"] = "auto"
    """`auto` links where it can, and otherwise copies from runs that are still saving."""
    max_gb: NonNegativeFloat = 200
    """The size of the hold, links included."""
    keep_best: NonNegativeInt = 0
    """Also keep this many of each run's best checkpoints by `primary`."""
    dir: str | None = None
    """Puts the hold in a folder on another disk. Jobs must be able to read it."""


class WatchSettings(Settings):
    poll: Annotated[Seconds, Field(gt=0)] = 10
    """Seconds between looks at the runs. Keep it under half the time between two saves."""


class ReportSettings(Settings):
    samples: bool = True
    """False keeps prompts, targets and generated text out of report.html."""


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

    include: Strings = Field(default=[])
    """Other config files, which are merged first. A path starts at this file's folder."""
    output: Annotated[str, Field(min_length=1)] = "results"
    """The folder for results and tables."""
    checkpoints: Annotated[
        list[AnySource],
        Field(min_length=1),
        BeforeValidator(_sources, json_schema_input_type=list[Source | str] | Source | str),
    ]
    """Where the checkpoints are: one source or a list. A source is a path or a mapping."""
    tasks: Annotated[dict[str, AnyTask], Field(min_length=1)]
    """What to measure, by name."""
    primary: str | None = None
    """The task/metric that decides which checkpoint is the best."""
    x_axis: Axis = "step"
    """What the report, plots and trackers draw against. `tokens` adds a column to the tables."""
    references: References = Field(default={})
    """Fixed models to compare with, by name: a Hub id, a folder, or a mapping with `path`."""
    group_by: Strings | None = None
    """Runs that agree on these columns of runs.csv are one setting. Default: all but the seed."""
    report: ReportSettings = Field(default_factory=ReportSettings)
    """What report.html includes."""
    resources: Resources = Field(default_factory=Resources)
    """What each job asks for."""
    hold: HoldSettings = Field(default_factory=HoldSettings)
    """How checkpoints are kept from deletion until they are evaluated."""
    watch: WatchSettings = Field(default_factory=WatchSettings)
    """How `ckpteval watch` looks for new checkpoints."""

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
        for place, source in self.placed_sources():
            for name in source.tasks or ():
                if name not in self.tasks:
                    raise _at((*place, "tasks"), self._no_such_task(name))
            if source.select and source.select.best:
                raise _at((*place, "select", "best"), "only a task's own `select` can have this")
        for name, task in self.tasks.items():
            stated = None if task.HAS_SUBTASKS else task.higher_is_better
            for metric in stated if isinstance(stated, dict) else ():
                if problem := self.why_no_metric(f"{name}/{metric}"):
                    raise _at(("tasks", name, "higher_is_better"), problem)
        for mistake in mistakes_in_composites(self):
            raise _at(*mistake)
        if self.primary is not None and (problem := self.why_no_metric(self.primary)):
            raise _at(("primary",), problem)
        return self

    @model_validator(mode="after")
    def _check_that_best_is_defined(self) -> Self:
        places: list[tuple[str | int, ...]] = [
            ("tasks", name, "select", "best") for name in self.tasks_for_best()
        ]
        shown, _, metric = (self.primary or "").partition("/")
        for place in (*places, *[("hold", "keep_best")] * bool(self.hold.keep_best)):
            if self.primary is None or not self._can_rank_by(shown, metric):
                needs = "`higher_is_better` on the primary task" if self.primary else "`primary`"
                raise _at(place, f"finding the best checkpoint needs {needs}")
            if place[0] == "tasks" and place[1] in self.definition(self.primary).tasks:
                raise _at(place, "the primary task decides the best, so it cannot run on only that")
        return self

    def _can_rank_by(self, task: str, metric: str) -> bool:
        """The results of a task with subtasks report their metrics' directions."""
        is_reported = self.tasks[self.task_behind(task)].HAS_SUBTASKS
        return is_reported or self.direction(task, metric) is not None

    def placed_sources(self) -> list[tuple[tuple[str | int, ...], Source]]:
        """Return the sources of checkpoints and references, each with its place in the config."""
        return [
            *((("checkpoints", index), source) for index, source in enumerate(self.checkpoints)),
            *((("references", name), source) for name, source in self.references.items()),
        ]

    def sources(self) -> list[Source]:
        return [source for _, source in self.placed_sources()]

    def tasks_for_best(self) -> dict[str, int]:
        rules = ((name, task.select) for name, task in self.tasks.items())
        return {name: rule.best for name, rule in rules if rule and rule.best}

    def _no_such_task(self, name: str) -> str:
        return f'there is no task "{name}"; {did_you_mean(name, self.tasks)}'

    def tasks_named(self, names: list[str]) -> set[str]:
        """The tasks that `--task` names, with a composite's parts; all, if it is not given."""
        for name in names:
            if name not in self.tasks:
                hint = did_you_mean(name, self.tasks)
                raise UserError(f'--task: there is no task "{name}"', hint)
        return set(with_parts(self, names or self.tasks))

    def tasks_of(self, source: Source) -> list[str]:
        """The tasks of a source's checkpoints, with a composite's parts."""
        return with_parts(self, self.tasks if source.tasks is None else source.tasks)

    def runs_user_code_on(self, source: Source) -> bool:
        """Whether a converter, a factory or a task of the user's own gets the source's files."""
        by_tasks = any(self.tasks[name].RUNS_USER_CODE for name in self.tasks_of(source))
        return bool(by_tasks or source.model.convert or source.model.factory)

    def definition(self, name: str) -> Definition:
        """The stored metrics behind a task/metric of the tables."""
        return definition_of(self, name)

    def resources_for(self, source: Source) -> Resources:
        overrides = source.resources.model_dump(exclude_unset=True) if source.resources else {}
        return self.resources.model_copy(update=overrides)

    @model_validator(mode="after")
    def _distinct_judges(self) -> Self:
        require_distinct(self.judges())
        return self

    def judges(self) -> dict[str, Judge]:
        return {name: judge for name, task in self.tasks.items() if (judge := judge_of(task))}

    def key_variables(self) -> list[str]:
        return sorted({judge.key_env for judge in self.judges().values() if judge.key_env})

    def resource_keys(self) -> set[str]:
        judges = self.judges().values()
        asked = [*map(self.resources_for, self.sources()), *(each.resources for each in judges)]
        return set().union(*(each.model_fields_set for each in asked if each))

    def task_behind(self, shown: str) -> str:
        """The config's name for a table's task: `h.arc_easy` is a subtask of `h`."""
        parents = (name for name, task in self.tasks.items() if task.HAS_SUBTASKS)
        owners = (name for name in parents if shown.startswith(f"{name}.") and shown != f"{name}.")
        return shown if shown in self.tasks else max(owners, key=len, default=shown)

    def direction(self, task: str, metric: str, reported: bool | None = None) -> Direction | None:
        """The names are as in the tables. `reported` is the direction that a result gives."""
        owner, stored = self.stored_as(task, metric)
        return direction_of(self.tasks[owner], stored, reported)

    def stored_as(self, task: str, metric: str) -> tuple[str, str]:
        """Turn a table's task and metric into the config's task and the result's metric."""
        owner = self.task_behind(task)
        return owner, metric if owner == task else f"{task[len(owner) + 1 :]}/{metric}"

    def why_no_metric(self, name: str) -> str | None:
        """Return the reason if the config shows that this task/metric can never exist."""
        task, _, metric = name.partition("/")
        owner = self.task_behind(task)
        if owner not in self.tasks:
            return self._no_such_task(task)
        if owner == task and self.tasks[task].HAS_SUBTASKS:
            return f"name one of the harness's tasks, as in {task}.arc_easy/acc"
        known = self.tasks[task].metric_names() if owner == task else None
        overall = self.tasks[owner].split_metric(metric)[0]
        if not metric or (known is not None and overall not in known):
            hint = did_you_mean(metric, known) if known else "write it as task/metric"
            return f'task "{task}" has no metric "{metric}"; {hint}'
        return None


def _at(place: tuple[str | int, ...], problem: str) -> PydanticCustomError:
    return PydanticCustomError("reference", "{problem}", {"place": place, "problem": problem})
