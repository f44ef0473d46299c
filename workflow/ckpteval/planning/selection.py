"""Choosing among a run's checkpoints."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping

from ckpteval.core.settings import LogSpaced, Select

_FUZZ = 1e-6  # epochs such as 2.9999999 are meant as 3


def select(
    rule: Select | None, epochs: Mapping[int, float | None], present: Collection[int]
) -> set[int]:
    """The chosen steps. `epochs` has every known step, so that a deletion shifts no choice."""
    if rule is None:
        return set(epochs)
    placed = ((step if rule.by == "step" else epoch, step) for step, epoch in epochs.items())
    ranked = sorted((position, step) for position, step in placed if position is not None)
    if not ranked:
        return set()
    positions, steps = [position for position, _ in ranked], [step for _, step in ranked]
    places: Iterable[int] = range(len(steps))
    if rule.steps is not None or rule.every or rule.log_spaced:
        places = sorted(_marked(rule, positions))
    low, high = rule.min or 0, math.inf if rule.max is None else rule.max
    chosen = [steps[i] for i in places if low - _FUZZ <= positions[i] <= high + _FUZZ]
    return set(
        [step for step in chosen if step in present][-rule.latest :] if rule.latest else chosen
    )


def _marked(rule: Select, positions: list[float]) -> set[int]:
    places = set()
    for wanted in rule.steps or ():
        first = bisect_left(positions, wanted - _FUZZ)
        places |= set(range(first, bisect_left(positions, wanted + _FUZZ)))
    if rule.every:
        marks_passed = [math.floor((position + _FUZZ) / rule.every) for position in positions]
        before = [0 if positions[0] > 0 else -1, *marks_passed]
        places |= {i for i, passed in enumerate(marks_passed) if passed > before[i]}
    if rule.log_spaced:
        marks = _log_marks(rule.log_spaced, rule.min or 1, rule.max or positions[-1])
        places |= {bisect_left(positions, mark - _FUZZ) for mark in marks}
    return places - {len(positions)}


def _log_marks(spacing: LogSpaced, first: float, default_last: float) -> list[float]:
    last = spacing.max or default_last
    inner = (first * (last / first) ** (i / (spacing.count - 1)) for i in range(spacing.count - 1))
    return [*inner, last]
