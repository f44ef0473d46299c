"""Paired tests within a curve: which steps tie with the best, and which drops are real."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest
from ckpteval.core.store import Store
from ckpteval.results.analysis.pairing import TermReader, why_unpaired
from ckpteval.results.table import Curve, MetricRow, grouped
from ckpteval.tasks.paired import p_value

_LEVEL = 0.05
_CACHE = "p-values-1"  # rename this whenever the statistical tests change

Pair = tuple[MetricRow, MetricRow]


class Drop(NamedTuple):
    before: MetricRow
    after: MetricRow
    p_value: float


class Significance(NamedTuple):
    tied: list[int]
    """The best step and those not measurably worse. It is empty if no test can be made."""
    drops: list[Drop]


def significance_of(store: Store, curves: list[Curve]) -> dict[Curve, Significance]:
    """Test the curves that have a best point. Pairs that were tested before are not read again."""
    found = {}
    for run, own in grouped((c for c in curves if c.best), lambda c: c.run).items():
        scored = [curve for curve in own if curve.best and curve.best.metric.formula]
        pairs = {pair: c for c in scored for pair in (*_against_best(c), *_worsening(c))}
        p_values = _p_values(store, run, pairs) if pairs else {}
        neighbours = sum(len(curve.points) - 1 for curve in scored)
        for curve in own:
            falls = (Drop(*pair, p_values[pair]) for pair in _worsening(curve) if pair in p_values)
            drops = [drop for drop in falls if drop.p_value * neighbours < _LEVEL]
            found[curve] = Significance(_tied(curve, p_values), drops)
    return found


def _against_best(curve: Curve) -> Iterator[Pair]:
    others = () if curve.chosen_by else (p for p in curve.points if p is not curve.best)
    return ((curve.best, point) for point in others if curve.best)


def _worsening(curve: Curve) -> Iterator[Pair]:
    sign = curve.direction.sign if curve.direction else 0
    return ((a, b) for a, b in pairwise(curve.points) if sign * b.value < sign * a.value)


def _tied(curve: Curve, p_values: dict[Pair, float]) -> list[int]:
    tested = {pair[1]: p_values[pair] for pair in _against_best(curve) if pair in p_values}
    if not tested:
        return [p.step for p in curve.points if len(curve.points) == 1 and p.metric.formula]
    # The scores themselves chose the best, so any two steps could have been the pair under test.
    comparisons = math.comb(len(curve.points), 2)
    return [
        p.step for p in curve.points if p is curve.best or tested.get(p, 0) * comparisons >= _LEVEL
    ]


def _p_values(store: Store, run: str, pairs: dict[Pair, Curve]) -> dict[Pair, float]:
    cache = Cache(store.cache_file(f"{_CACHE}/{digest(run)}.json"))
    keys = {
        (a, b): f"{a.identity} {b.identity} {curve.name}"
        for (a, b), curve in pairs.items()
        if not why_unpaired(a, b)
    }
    if new := [pair for pair, key in keys.items() if cache.get(key) is None]:
        for pair, p in _test(store, new, curves=len(set(pairs.values()))).items():
            cache.put(keys[pair], p)
        cache.save()
    return {pair: p for pair, key in keys.items() if (p := cache.get(key)) is not None}


def _test(store: Store, pairs: list[Pair], curves: int) -> dict[Pair, float]:
    """Test in step order, so that memory holds only each curve's best point and the last two."""
    read, found = lru_cache(4 * curves)(TermReader(store).contributions), {}
    for a, b in sorted(pairs, key=lambda pair: (pair[1].result.task_key, pair[1].step)):
        if (first := read(a)) and (second := read(b)):
            found[a, b] = p_value(first, second)
    return found
