"""One task on one checkpoint, as a race sees it: it gives the metrics of a sample of examples."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from ckpteval.core.records import PlannedTask, Result
from ckpteval.core.store import Store
from ckpteval.tasks.base import Example, Scores, Task, WholeTask
from ckpteval.worker.computation import Computation, Compute
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint

log = logging.getLogger(__name__)

Attempt = Callable[[Compute], None]
"""Calls its argument as a job calls a task, so that an error becomes that task's failure."""


class Entrant(Protocol):
    total: int
    """How many examples the task has."""
    scored: int

    def scores(self, samples: list[list[int]]) -> Scores | None:
        """The metrics of the first of these samples. The others are those of the later rounds."""


class Finished:
    """A stored result. It serves the metrics that have a row of terms for every example."""

    def __init__(self, store: Store, result: Result, total: int) -> None:
        self.total = self.scored = total
        self._result = result
        try:
            self._terms = {name: t for name, t in store.terms(result).items() if len(t) == total}
        except ValueError:  # the file is damaged
            self._terms = {}

    def scores(self, samples: list[list[int]]) -> Scores:
        metrics = {
            name: metric.model_copy(update={"terms": [self._terms[name][i] for i in samples[0]]})
            for name, metric in self._result.metrics.items()
            if name in self._terms
        }
        return Scores(metrics, higher_is_better=self._result.higher_is_better)


@dataclass
class Unfinished:
    """A task that still needs the model. Each sample's scores are stored as a part."""

    computation: Computation
    attempt: Attempt
    metrics: Collection[str]
    total: int
    scored: int = 0

    def scores(self, samples: list[list[int]]) -> Scores | None:
        found: list[Scores] = []

        def score(
            planned: PlannedTask, task: Task, prepared: list[Example], checkpoint: LoadedCheckpoint
        ) -> None:
            divided = self.computation.divided(planned, task, prepared, checkpoint)
            # Generating text for less than a batch takes nearly as long as for a whole one.
            batch = divided.smallest_piece(samples[0])
            divided.score(next((s for s in samples if len(s) >= batch), range(self.total)))
            divided.save()
            self.scored, own = len(divided.samples), divided.score(samples[0])
            try:
                found.append(task.summarize_some(prepared, own, self.metrics))
            except Exception as error:  # a sample may lack what all the examples have
                log.warning("%d examples give no figure to race by: %s", len(own), error)

        self.attempt(score)
        return found[0] if found else None


def entrant_of(
    store: Store,
    computation: Computation,
    attempt: Attempt,
    metrics: Collection[str],
    *,
    race_generates: bool,
) -> Entrant | None:
    """Return None for a task that cannot be divided, that fails, or that needs no model."""
    found: list[Entrant] = []

    def enter(
        planned: PlannedTask, task: Task, prepared: list[Example], checkpoint: LoadedCheckpoint
    ) -> None:
        if isinstance(task, WholeTask):
            return
        results = store.results(checkpoint.planned.run, checkpoint.planned.step)
        stored = [result for result in results if result.key not in checkpoint.planned.outdated]
        inputs = checkpoint.inputs() if stored else {}
        total = len(task.examples_for(prepared, checkpoint))
        if result := planned.result_among(stored, inputs):
            found.append(Finished(store, result, total))
        elif not planned.outputs_among(stored, inputs):
            if race_generates and checkpoint.planned.model.server:
                # A server and our own model take turns on the device. Each is to start only once.
                divided = computation.divided(planned, task, prepared, checkpoint)
                divided.score_all_but_generation()
                divided.save()
            found.append(Unfinished(computation, attempt, metrics, total))

    attempt(enter)
    return found[0] if found else None
