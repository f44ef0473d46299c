"""The outcome of `ckpteval race`: the best step, its ties, the rounds and the work saved."""

import json
from collections import Counter

from ckpteval.config.project import Project
from ckpteval.core.console import console, new_table
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.races import Drop
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.analysis.pairing import TermReader, why_unpaired
from ckpteval.results.table import MetricRow, MetricTable
from ckpteval.tasks.racing import sample_sizes, tied_with

_MOST_NAMED = 20


class RaceResult:
    """Every figure here is from a full result. A drop counts only while there is none."""

    def __init__(
        self,
        project: Project,
        metric: str,
        entrants: list[CheckpointStatus],
        drops: dict[int, Drop],
    ) -> None:
        self._project, self._metric, self._run = project, metric, entrants[0].run.name
        curves = MetricTable(project.config, []).curves_of(entrants)
        curve = next((each for each in curves if each.name == metric), None)
        if curve is None or curve.direction is None:
            raise UserError(
                f"the checkpoints of {self._run} cannot be ranked by {metric}",
                "set `higher_is_better` on its task" if curve else "`ckpteval status` says why",
            )
        self._finished = {point.step: point for point in curve.points}
        self._drops = {s.step: drops[s.step] for s in entrants if s.step not in self._finished}
        self.best = curve.direction.ranked(curve.points, lambda point: point.value)[0]
        self._entered = len(entrants)
        self.tied = self._tied()
        self._totals = next(iter(drops.values())).totals if drops else self._totals_of_best()
        total = sum(self._totals.values())
        self.in_all = total * self._entered
        self.scored = total * len(self._finished) + sum(d.scored for d in self._drops.values())

    def _tied(self) -> list[int]:
        """Without per-example scores there is no test, and only equal values tie."""
        reader, best = TermReader(self._project.store), self.best
        if (scores := reader.contributions(best)) is None:
            return [step for step, point in self._finished.items() if point.value == best.value]
        paired = (p for p in self._finished.values() if not why_unpaired(best, p))
        others = {p.step: own for p in paired if (own := reader.contributions(p))}
        worse = others.keys() - tied_with(scores, others, self._entered)
        return [step for step in self._finished if step not in worse]

    def _totals_of_best(self) -> dict[str, int]:
        return {row.stored_as[0]: _examples_in(row) for row in self.best.stored_rows}

    def to_json(self) -> str:
        answer = {"run": self._run, "metric": self._metric, "best": self.best.step}
        work = {"examples_scored": self.scored, "examples_in_all": self.in_all}
        return json.dumps(answer | {"tied": self.tied} | work)

    def print(self) -> None:
        out, left = console(), self._entered
        dropped, total = Counter(d.sample for d in self._drops.values()), max(self._totals.values())
        table = new_table("round", "examples", "checkpoints", "dropped")
        for number, size in enumerate(sample_sizes(total) if dropped else (), 1):
            table.add_row(str(number), f"{size:,}", f"{left:,}", f"{dropped[size]:,}")
            left -= dropped[size]
        table.add_row("final", f"{total:,}", f"{left:,}", f"{left - len(self.tied):,}")
        out.print(table)
        out.print(f"\nBest {self._metric}: {self.best.value:.6g} at {self._run}@{self.best.step}")
        if others := [step for step in self.tied if step != self.best.step]:
            out.print(f"Not measurably worse: {some_of(others, _MOST_NAMED)}")
        saved = 1 - self.scored / self.in_all
        work = f"{self.scored:,} of {count(self.in_all, 'example')}"
        out.print(f"The race scored {work}, which saves {saved:.0%}.")


def _examples_in(row: MetricRow) -> int:
    """A task that gives bare numbers counts as one example."""
    return max(metric.n or 1 for metric in row.result.metrics.values())
