"""Takes a loaded checkpoint through a race's rounds, so that no round has to load it again."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial

import numpy as np

from ckpteval.core.definitions import Component
from ckpteval.core.races import Lead, Race, RaceFolder
from ckpteval.core.records import Metric
from ckpteval.core.store import Store
from ckpteval.tasks.estimates import FORMULAS
from ckpteval.tasks.paired import Contributions, combined
from ckpteval.tasks.racing import Leaders, sample_of, sample_sizes
from ckpteval.worker.computation import Computation, Compute
from ckpteval.worker.entrants import Entrant, Finished, entrant_of

log = logging.getLogger(__name__)

_FEWEST_EXAMPLES = 16  # of a category or subtask in a sample; a test on fewer is not to be trusted


def dropped_tasks(
    racer: "Racer | None",
    step: int,
    computation: Computation,
    attempt: Callable[[str, Compute], None],
    generating: Collection[str],
) -> Collection[str]:
    """Race a checkpoint. Return the race's tasks if it is dropped, and none if it stays in."""
    if racer is None:
        return ()
    parts, tasks = racer.race.definition.parts, dict[str, Entrant]()
    generates = any(name in generating for name in racer.race.task_keys)
    for name in racer.race.task_keys:
        metrics = [part.metric for part in parts if part.task == name]
        own = partial(attempt, name)
        entrant = entrant_of(racer.store, computation, own, metrics, race_generates=generates)
        if entrant is None:
            return ()
        tasks[name] = entrant
    is_finished = all(isinstance(each, Finished) for each in tasks.values())
    return tasks.keys() if not is_finished and racer.drops(step, tasks) else ()


class Racer:
    """A job has one for each race. The race's jobs learn of each other's leads from its folder."""

    def __init__(self, store: Store, race: Race) -> None:
        self.race, self.store, self._folder = race, store, RaceFolder.of(store, race.id)
        self._leaders: Leaders | None = None
        self._seen: set[str] = set()
        self._sample_of: Callable[[int, int], list[int]] = cache(sample_of)

    @classmethod
    def of(cls, store: Store, race_id: str | None) -> "Racer | None":
        race = RaceFolder.of(store, race_id).race() if race_id else None
        return cls(store, race) if race else None

    def drops(self, step: int, tasks: Mapping[str, Entrant]) -> bool:
        """Score ever larger samples, and return True once one shows the checkpoint to be worse."""
        totals, own = {name: each.total for name, each in tasks.items()}, {}
        for size in sample_sizes(max(totals.values())):
            if not (found := self._scores(tasks, size)):
                continue
            own[size], sign = found
            leaders = self._leaders or self._start(sign, totals)
            for lead in self._folder.new_leads(self._seen):
                leaders.enter(lead.step, lead.sample, _contributions_in(lead))
            if leaders.enter(step, size, own[size]):
                self._folder.add_lead(_lead(step, size, own[size]))
            if drop := leaders.drop(step, own):
                scored = sum(each.scored for each in tasks.values())
                counted = drop.model_copy(update={"scored": scored, "totals": totals})
                self._folder.add_drop(step, counted)
                log.info("dropped: worse than step %d on %d examples", drop.leader, drop.sample)
                return True
        return False

    def _start(self, sign: int, totals: dict[str, int]) -> Leaders:
        """The best of the checkpoints that were finished before the race is its first leader."""
        sizes = sample_sizes(max(totals.values()))
        self._leaders = Leaders(sign, self.race.states, sizes)
        if self.race.leader:
            step, keys = self.race.leader
            stored = {result.key: result for result in self.store.results(self.race.run, step)}
            finished = partial(Finished, self.store)
            tasks = {
                t: finished(stored[key], totals[t]) for t, key in keys.items() if key in stored
            }
            for size in sizes if len(tasks) == len(keys) else ():
                if found := self._scores(tasks, size):
                    self._leaders.enter(step, size, found[0])
        return self._leaders

    def _scores(self, tasks: Mapping[str, Entrant], size: int) -> tuple[Contributions, int] | None:
        """The raced metric on one sample, with the sign of its direction."""
        parts, scores = self.race.definition.parts, {}
        ahead = [s for s in sample_sizes(max(t.total for t in tasks.values())) if s >= size]
        for name, task in tasks.items():
            if (own := task.scores([self._sample(tasks, name, s) for s in ahead])) is None:
                return None
            scores[name] = own
        found: list[tuple[Component, Contributions]] = []
        for part in parts:
            is_whole = size >= tasks[part.task].total
            metric = scores[part.task].metrics.get(part.metric)
            if not (each := _contributions_to(metric, 2 if is_whole else _FEWEST_EXAMPLES)):
                return None
            try:
                found.append((part, each.as_part(part, scores[part.task].samples.copy)))
            except ValueError:  # a finished task gives its terms, but no samples
                return None
        reported = scores[parts[0].task].higher_is_better.get(parts[0].metric)
        if not (sign := self.race.sign or (reported is not None and (1 if reported else -1))):
            return None
        if len(parts) == 1:  # alone, a part keeps its exact test or its logarithm
            return found[0][1], sign if parts[0].factor > 0 else -sign
        total = combined(found)
        return (total, sign) if np.isfinite(total.values).all() else None

    def _sample(self, tasks: Mapping[str, Entrant], name: str, size: int) -> list[int]:
        """Tasks that read the same rows get the same ones, as far as each has them."""
        parts = self.race.definition.parts
        examples = {part.examples for part in parts if part.task == name}
        longest = max(tasks[part.task].total for part in parts if part.examples in examples)
        return [index for index in self._sample_of(size, longest) if index < tasks[name].total]


def _contributions_to(metric: Metric | None, fewest: int) -> Contributions | None:
    if metric is None or metric.formula not in FORMULAS or len(metric.terms or ()) < fewest:
        return None
    with np.errstate(all="ignore"):
        found = Contributions.of(metric.formula, np.array(metric.terms, float))
    return found if np.isfinite(found.values).all() else None


def _lead(step: int, size: int, scores: Contributions) -> Lead:
    return Lead(
        step=step,
        sample=size,
        values=scores.values.tolist(),
        right_or_wrong=scores.right_or_wrong,
        logarithmic=scores.logarithmic,
        strata=scores.strata,
    )


def _contributions_in(lead: Lead) -> Contributions:
    return Contributions(np.array(lead.values), lead.right_or_wrong, lead.logarithmic, lead.strata)
