"""Choosing the tasks for each of a run's checkpoints, by the config's `select` rules."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from ckpteval.checkpoints.catalog import Checkpoint, Key, Run
from ckpteval.config.schema import Config
from ckpteval.config.sources import Source
from ckpteval.core.settings import LogSpaced, Select

_FUZZ = 1e-6  # epochs such as 2.9999999 are meant as 3


@dataclass(frozen=True)
class Selection:
    tasks: Mapping[int, set[str]]
    candidates_for_best: Mapping[str, set[int]]
    """For each task with `select: {best}`, the steps among which the best are chosen."""
    requested: Collection[int] = ()
    passed_over: Mapping[str, set[int]] = field(default_factory=dict)
    """The steps that lack the epoch, or the tokens, that a selection goes by."""


def select(
    run: Run, config: Config, requests: Collection[Key], extra: Mapping[Key, set[str]]
) -> Selection:
    """A requested checkpoint gets all the run's tasks, and one in `extra` gets those too."""
    requested, all_tasks = {step for name, step in requests if name == run.name}, run.tasks(config)
    if run.is_reference:
        return Selection({0: all_tasks}, {}, requested)
    tasks, candidates = defaultdict[int, set[str]](set), defaultdict[str, set[int]](set)
    for_best, passed_over = config.tasks_for_best(), defaultdict[str, set[int]](set)
    for source in run.sources:
        steps = _Steps(run, source)
        for name in config.tasks_of(source):
            rules = [rule for rule in (source.select, config.tasks[name].select) if rule]
            for axis in {rule.by for rule in rules if rule.by != "step"}:
                present = (steps.whole[step] for step in steps.available & steps.whole.keys())
                passed_over[axis] |= {each.step for each in present if each.position(axis) is None}
            if name in for_best:
                candidates[name] |= steps.chosen_by(rules)
            else:
                for step in steps.chosen_by(rules):
                    tasks[step].add(name)
    for step, checkpoint in run.checkpoints.items():
        if step in requested:
            tasks[step] = set(all_tasks)
        elif checkpoint.asks_for_evaluation:
            tasks[step] = all_tasks - for_best.keys()
        if checkpoint.key in extra:
            tasks[step] |= extra[checkpoint.key]
    return Selection(dict(tasks), dict(candidates), requested, dict(passed_over))


class _Steps:
    """The steps of a run among which one source's rules choose."""

    def __init__(self, run: Run, source: Source) -> None:
        self.available, self.whole = set[int](), dict[int, Checkpoint]()
        self.incomplete: dict[int, Checkpoint] = {}
        for step, each in run.checkpoints.items():
            if any(x is source for x in each.sources) or (each.is_held and each.is_only_in_hold):
                self.available.add(step)
            if (step in self.available or each.is_gone) and not each.superseded:
                self.whole[step] = each
            if each.incomplete:
                self.incomplete[step] = each

    def chosen_by(self, rules: list[Select]) -> set[int]:
        """An incomplete checkpoint may never be finished, so it displaces no whole one."""
        chosen, incomplete = _apply(rules, self.whole, self.available), self.incomplete.keys()
        if not incomplete or any(rule.by != "step" for rule in rules):
            return chosen | incomplete  # their epochs and tokens are not known yet
        if_finished = _apply(rules, self.whole | self.incomplete, self.available | incomplete)
        return chosen | (if_finished & incomplete)


def _apply(rules: list[Select], known: Mapping[int, Checkpoint], present: set[int]) -> set[int]:
    for rule in rules:
        positions = {step: each.position(rule.by) for step, each in known.items()}
        known = {step: known[step] for step in steps_matching(rule, positions, present)}
    return set(known)


def steps_matching(
    rule: Select, known: Mapping[int, float | None], present: Collection[int]
) -> set[int]:
    """The chosen steps. `known` places deleted steps too, so a deletion shifts no choice."""
    placed = ((step if rule.by == "step" else position, step) for step, position in known.items())
    ranked = sorted((position, step) for position, step in placed if position is not None)
    if not ranked:
        return set()
    positions, steps = [position for position, _ in ranked], [step for _, step in ranked]
    places: Iterable[int] = range(len(steps))
    if rule.steps is not None or rule.every or rule.log_spaced:
        places = sorted(_matching_places(rule, positions))
    low, high = rule.min or 0, math.inf if rule.max is None else rule.max
    chosen = [steps[i] for i in places if low - _FUZZ <= positions[i] <= high + _FUZZ]
    return set(
        [step for step in chosen if step in present][-rule.latest :] if rule.latest else chosen
    )


def _matching_places(rule: Select, positions: list[float]) -> set[int]:
    places = set()
    for wanted in rule.steps or ():
        first = bisect_left(positions, wanted - _FUZZ)
        places |= set(range(first, bisect_right(positions, wanted + _FUZZ)))
    if rule.every:
        intervals = [math.floor((position + _FUZZ) / rule.every) for position in positions]
        before = [0 if positions[0] > 0 else -1, *intervals]
        places |= {i for i, interval in enumerate(intervals) if interval > before[i]}
    if rule.log_spaced:
        # A series from one token would spend most of its marks before the first checkpoint.
        start = next(filter(None, positions), 1) if rule.by == "tokens" else 1
        targets = _log_spaced(rule.log_spaced, rule.min or start, rule.max or positions[-1])
        places |= {bisect_left(positions, target - _FUZZ) for target in targets}
    return places - {len(positions)}


def _log_spaced(spacing: LogSpaced, first: float, default_last: float) -> list[float]:
    last = spacing.max or default_last
    inner = (first * (last / first) ** (i / (spacing.count - 1)) for i in range(spacing.count - 1))
    return [*inner, last]
