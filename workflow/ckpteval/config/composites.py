"""Checking a config's composites, and resolving a task/metric into the stored metrics behind it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Protocol

from ckpteval.config.directions import Direction
from ckpteval.core.definitions import Component, Definition
from ckpteval.tasks.base import Task
from ckpteval.tasks.composite import Composite


class Names(Protocol):
    """What this module needs of a `Config`."""

    @property
    def tasks(self) -> Mapping[str, Task]: ...
    def stored_as(self, task: str, metric: str) -> tuple[str, str]: ...
    def direction(self, task: str, metric: str) -> Direction | None: ...
    def why_no_metric(self, name: str) -> str | None: ...


def composites_in(config: Names) -> dict[str, Composite]:
    return {name: task for name, task in config.tasks.items() if isinstance(task, Composite)}


def with_parts(config: Names, names: Iterable[str]) -> list[str]:
    """These tasks, followed by those that the composites among them need."""
    named, composites = list(names), composites_in(config)
    needed = (definition_of(config, f"{name}/score").tasks for name in named if name in composites)
    return list(dict.fromkeys(chain(named, *needed)))


def definition_of(config: Names, name: str) -> Definition:
    """`name` is a task/metric as in the tables. A composite's part may be a composite too."""
    found = _expanded(config, name)
    fields = defaultdict(set)
    for part in found.parts:
        fields[part.examples].add(part.category and part.category[0])
    # The categories of one `by` have examples of their own, unless another part cuts across them.
    parts = (
        replace(part, examples=json.dumps([part.examples, part.category]), category=None)
        if len(fields[part.examples]) == 1
        else part
        for part in found.parts
    )
    return replace(found, parts=tuple(parts))


def _expanded(config: Names, name: str) -> Definition:
    shown, _, metric = name.partition("/")
    owner, stored = config.stored_as(shown, metric)
    task = config.tasks[owner]
    if not isinstance(task, Composite):
        return Definition((_component(config, owner, shown, stored),))
    parts, offset = list[Component](), 0.0
    for each, factor in task.factors().items():
        inner = _expanded(config, each)
        direction = config.direction(*each.partition("/")[::2])
        if direction is None or direction.inferred:
            inner = Definition((replace(inner.parts[0], needs_direction=True),))
        parts += (replace(part, factor=factor * part.factor) for part in inner.parts)
        offset += factor * (inner.offset - task.of[each].chance)
    return Definition(tuple(parts), offset)


def _component(config: Names, owner: str, shown: str, stored: str) -> Component:
    """Two tasks share their examples if they read the same rows, or run the same subtask."""
    task = config.tasks[owner]
    rows = task.model_dump(mode="json", include={"data", "where"}, exclude_none=True)
    examples = json.dumps(rows or shown.removeprefix(owner) or owner)
    value = task.split_metric(stored)[1]
    category = None if value is None else (str(getattr(task, "by", "")), value)
    return Component(owner, stored, examples=examples, category=category)


def mistakes_in_composites(config: Names) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each mistake with its place in the config."""
    for name, composite in composites_in(config).items():
        if composite.select:
            yield (
                ("tasks", name, "select"),
                "a composite takes no `select`; set it on the tasks in `of`",
            )
        for part, weighting in composite.of.items():
            if problem := config.why_no_metric(part):
                yield ("tasks", name, "of", part), problem
            elif name in _reached_from(config, part, set()):
                yield ("tasks", name, "of", part), f'"{name}" would be a part of itself'
            elif problem := disagreement(
                config.direction(*part.partition("/")[::2]), weighting.weight
            ):
                yield ("tasks", name, "of", part), problem


def disagreement(direction: Direction | None, weight: float) -> str | None:
    """Explain a weight under which a better part would make a worse score."""
    if direction is None or direction.sign * weight > 0:
        return None
    guess = ", or set `higher_is_better` on its task" if direction.inferred else ""
    return (
        f"{direction} for this metric, so its weight must be "
        f"{'positive' if direction.sign > 0 else 'negative'}; "
        f"write {{weight: {-weight:g}}} for it{guess}"
    )


def _reached_from(config: Names, part: str, seen: set[str]) -> set[str]:
    """Add to `seen` the composites that this part is made of, at any depth."""
    name = part.partition("/")[0]
    if name not in seen and isinstance(task := config.tasks.get(name), Composite):
        seen.add(name)
        for each in task.of:
            _reached_from(config, each, seen)
    return seen
