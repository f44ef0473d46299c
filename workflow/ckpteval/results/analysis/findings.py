"""What best.csv, leaderboard.csv and the report all tell."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpteval.results.analysis.curves import Curve, Point
from ckpteval.results.analysis.seeds import Arguments
from ckpteval.results.analysis.verdicts import Verdict

BEST_COLUMNS = ("run", "task", "metric", "step", "value", "tied_steps")
LEADERBOARD_COLUMNS = (
    *("rank", "run", "step", "task", "metric", "value", "stderr", "ci_low", "ci_high", "n"),
    *("setting", "seeds", "mean", "std"),
)


class Spread(NamedTuple):
    seeds: int
    mean: float
    std: float | None
    """The sample's standard deviation. None for one seed, or with an infinite value."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        defined = len(values) > 1 and all(map(math.isfinite, values))
        std = statistics.stdev(values) if defined else None
        return cls(len(values), sum(values) / len(values), std)


class Standing(NamedTuple):
    rank: int
    curve: Curve
    best: Point
    setting: str
    spread: Spread
    """Of the best values of the setting's runs."""


@dataclass(frozen=True)
class Findings:
    curves: list[Curve]
    references: list[Curve]
    verdicts: dict[Curve, Verdict]
    arguments: Arguments
    settings: dict[str, str]

    def best_rows(self) -> Iterator[tuple[Any, ...]]:
        for curve in self.curves:
            if best := curve.best:
                tied = " ".join(map(str, self.verdicts[curve].tied))
                yield curve.run, curve.task, curve.metric, best.step, best.value, tied

    def standings(self, name: str | None) -> list[Standing]:
        """The runs by their best value of this task/metric. Equal values share a rank."""
        scored = [
            (-curve.direction.sign * curve.best.value, curve, curve.best)
            for curve in self.curves
            if curve.name == name and curve.direction and curve.best
        ]
        values, ranks = defaultdict(list), dict[float, int]()
        for _, curve, best in scored:
            values[self.settings[curve.run]].append(best.value)
        spreads = {setting: Spread.of(each) for setting, each in values.items()}
        standings = []
        for place, (score, curve, best) in enumerate(sorted(scored, key=lambda x: x[0]), 1):
            rank, setting = ranks.setdefault(score, place), self.settings[curve.run]
            standings.append(Standing(rank, curve, best, setting, spreads[setting]))
        return standings

    def leaderboard_rows(self, primary: str | None) -> Iterator[tuple[Any, ...]]:
        for rank, curve, best, setting, spread in self.standings(primary):
            yield (
                *(rank, curve.run, best.step, curve.task, curve.metric, best.value),
                *(best.metric.stderr, best.metric.ci_low, best.metric.ci_high, best.metric.n),
                *(setting, *spread),
            )
