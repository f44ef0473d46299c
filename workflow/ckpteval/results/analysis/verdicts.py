"""Within each curve: the steps that are as good as the best, and the drops that are real."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ckpteval.core.store import Store
from ckpteval.results.analysis.curves import Curve, Point, by_run, identity
from ckpteval.results.analysis.memo import Memo
from ckpteval.results.analysis.pairing import TermReader, why_unpaired

_LEVEL = 0.05
_TOPIC = "p-values-1"  # a change to the tests needs a new name

Pair = tuple[Point, Point]


class Drop(NamedTuple):
    before: Point
    after: Point
    p_value: float


@dataclass(frozen=True)
class Verdict:
    tied: list[int]
    """The steps that are not measurably worse than the best, which is one of them.

    Empty where no test can be made.
    """
    drops: list[Drop]


def judge(store: Store, curves: list[Curve]) -> dict[Curve, Verdict]:
    """Of the curves that have a best point. Only pairs that are new are read and tested."""
    verdicts = {}
    for run, own in by_run(curve for curve in curves if curve.best).items():
        scored = [curve for curve in own if curve.best and curve.best.metric.formula]
        pairs = {pair: c for c in scored for pair in (*_against_best(c), *_worsening(c))}
        p_values = _p_values(store, run, pairs) if pairs else {}
        neighbours = sum(len(curve.points) - 1 for curve in scored)
        for curve in own:
            falls = (Drop(*pair, p_values[pair]) for pair in _worsening(curve) if pair in p_values)
            drops = [drop for drop in falls if drop.p_value * neighbours < _LEVEL]
            verdicts[curve] = Verdict(_tied(curve, p_values), drops)
    return verdicts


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
    memo = Memo(store, _TOPIC, run)
    keys = {
        (a, b): f"{identity(a.result)} {identity(b.result)} {curve.name}"
        for (a, b), curve in pairs.items()
        if not why_unpaired(a, b)
    }
    found = {pair: memo.known[key] for pair, key in keys.items() if key in memo.known}
    if new := [pair for pair in keys if pair not in found]:
        found |= _test(store, new, curves=len(set(pairs.values())))
    memo.replace({keys[pair]: p_value for pair, p_value in found.items()})
    return found


def _test(store: Store, pairs: list[Pair], curves: int) -> dict[Pair, float]:
    """Step by step, so that memory holds just each curve's best point and the last two."""
    from ckpteval.results.analysis.paired import p_value

    read, found = lru_cache(4 * curves)(TermReader(store).contributions), {}
    for a, b in sorted(pairs, key=lambda pair: (pair[1].result.task_key, pair[1].step)):
        if (first := read(a)) and (second := read(b)):
            found[a, b] = p_value(first, second)
    return found
