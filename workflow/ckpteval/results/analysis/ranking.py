"""Ranking the runs by their best checkpoints, for best.csv, leaderboard.csv and the report."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ckpteval.core.store import Store
from ckpteval.results.analysis.seeds import settings_of
from ckpteval.results.analysis.signal import signal_of
from ckpteval.results.analysis.significance import significance_of
from ckpteval.results.table import Curve, MetricRow, MetricTable, grouped


class Spread(NamedTuple):
    seeds: int
    mean: float
    std: float | None
    """The sample standard deviation. It is None for one seed, or if a value is infinite."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        defined = len(values) > 1 and all(map(math.isfinite, values))
        std = statistics.stdev(values) if defined else None
        return cls(len(values), sum(values) / len(values), std)


class RankedRun(NamedTuple):
    rank: int
    curve: Curve
    best: MetricRow
    setting: str
    spread: Spread


class Ranking:
    def __init__(self, store: Store, table: MetricTable) -> None:
        self.table = table
        self.significance = significance_of(store, table.curves)
        self.settings = settings_of(table.arguments, table.config.group_by)
        self.signals = {curve: signal_of(curve) for curve in table.curves}

    def runs_by(self, name: str | None) -> list[RankedRun]:
        """The runs by their best value of this task/metric. Equal values share a rank."""
        scored = [
            (-curve.direction.sign * curve.best.value, curve, curve.best)
            for curve in self.table.curves
            if curve.name == name and curve.direction and curve.best
        ]
        by_setting = grouped(scored, lambda each: self.settings[each[1].run])
        spreads = {
            key: Spread.of([best.value for *_, best in own]) for key, own in by_setting.items()
        }
        ranked, ranks = [], dict[float, int]()
        for place, (score, curve, best) in enumerate(sorted(scored, key=lambda x: x[0]), 1):
            rank, setting = ranks.setdefault(score, place), self.settings[curve.run]
            ranked.append(RankedRun(rank, curve, best, setting, spreads[setting]))
        return ranked
