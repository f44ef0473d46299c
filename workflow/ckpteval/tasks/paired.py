"""Whether two checkpoints differ on the same examples. docs/statistics.md gives the methods.

SciPy is imported where it is used: it is slow to load, and only a race's jobs need to have it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpteval.core.definitions import Component
from ckpteval.tasks.base import Sample
from ckpteval.tasks.categories import places_of
from ckpteval.tasks.estimates import FORMULAS, Terms

_GROUPS = 200
_DRAWS = 200_000


@dataclass(frozen=True)
class Contributions:
    """Numbers whose mean is a metric, and whose spread gives its error.

    Two checkpoints' contributions pair up, so that one t-test serves every kind of metric.
    """

    values: NDArray[np.float64]
    right_or_wrong: bool = False
    logarithmic: bool = False
    """Whether their mean is the metric's logarithm, as a loss is of a perplexity."""
    strata: tuple[int, ...] = ()
    """Where a composite's further sets of examples start in `values`. The sets' means add up."""
    group_of: NDArray[np.int64] | None = None
    """Each example's place in `values`, where those are not simply one for each example."""
    places: NDArray[np.int64] | None = None
    """For a category: each value's place among the examples of the whole task."""

    @classmethod
    def of(cls, formula: str, terms: Terms) -> "Contributions":
        inner, group_of = formula.removeprefix("exp_"), None
        if inner in ("proportion", "mean"):
            values = terms[:, 0]
        elif inner == "ratio":  # the delta method
            ratio = FORMULAS[inner](terms)
            values = ratio + (terms[:, 0] - ratio * terms[:, 1]) / terms[:, 1].mean()
        else:
            # The groups depend only on the number of rows, so that two checkpoints' pair up.
            group_of = np.random.default_rng(0).permutation(len(terms)) % _GROUPS
            values = _jackknife(inner, terms, group_of)
        return cls(values, inner == "proportion", inner != formula, group_of=group_of)

    def as_part(self, part: Component, samples: Callable[[], Sequence[Sample]]) -> "Contributions":
        """Line a category up with a composite's other parts. Raises ValueError if that fails."""
        if part.category is None:
            return self
        places = np.array(places_of(*part.category, samples()), int)
        if len(places) != len(self.values if self.group_of is None else self.group_of):
            raise ValueError("the samples do not tell the category's examples")
        if self.group_of is not None:  # a group's first example stands for it
            places = places[np.unique(self.group_of, return_index=True)[1]]
        return replace(self, group_of=None, places=places)

    @cached_property
    def mean(self) -> float:
        return sum(float(each.mean()) for each in np.split(self.values, self.strata))


def combined(parts: Iterable[tuple[Component, Contributions]]) -> Contributions:
    """The contributions to a weighted sum of metrics."""
    sharing = defaultdict(list)
    for part, contributions in parts:
        sharing[part.examples].append((part.factor, contributions))
    strata = list(map(_sum_by_example, sharing.values()))
    starts = np.cumsum([len(each) for each in strata[:-1]], dtype=int)
    return Contributions(np.concatenate(strata), strata=tuple(starts.tolist()))


def _sum_by_example(parts: list[tuple[float, Contributions]]) -> NDArray[np.float64]:
    """Add up parts that share examples. One with a lower `limit` has the others' first rows."""
    groups = next((each.group_of for _, each in parts if each.group_of is not None), None)
    value, deviations = 0.0, []
    for factor, each in parts:
        own = np.exp(each.mean) if each.logarithmic else each.mean
        slope = own if each.logarithmic else 1  # the delta method
        deviation = factor * slope * (each.values - each.mean) / len(each.values)
        if each.places is not None:
            deviation = np.bincount(each.places, deviation).astype(float)
        if groups is not None and each.group_of is None:
            deviation = np.bincount(np.resize(groups, len(deviation)), deviation).astype(float)
        value += factor * own
        deviations.append(deviation)
    size = max(map(len, deviations))
    total = sum(np.pad(each, (0, size - len(each))) for each in deviations)
    return np.asarray(value + size * total)


class Uncertainty(NamedTuple):
    stderr: float
    freedom: float

    @classmethod
    def of(cls, variances: Sequence[float], sizes: Sequence[int]) -> "Uncertainty":
        """For a sum of independent means, with Welch and Satterthwaite's degrees of freedom."""
        if not (total := sum(variances)):
            return cls(0.0, sum(sizes) - 1)
        shares = ((each / total) ** 2 / (n - 1) for each, n in zip(variances, sizes, strict=True))
        return cls(math.sqrt(total), 1 / sum(shares))

    @property
    def half_width(self) -> float:
        """Half of the 95% interval."""
        from scipy import special

        return float(special.stdtrit(self.freedom, 0.975)) * self.stderr


def p_value(a: Contributions, b: Contributions) -> float:
    """Two-sided: McNemar's exact test for right-or-wrong scores, else Student's paired test."""
    from scipy import special

    if a.right_or_wrong and b.right_or_wrong:
        gained, lost = _flips(a, b)
        return min(1.0, 2 * float(special.bdtr(min(gained, lost), gained + lost, 0.5)))
    mean, (error, freedom) = _difference(a, b)
    if error == 0:
        return float(mean == 0)
    return 2 * float(special.stdtr(freedom, -abs(mean) / error))


def interval(a: Contributions, b: Contributions) -> tuple[float, float]:
    if a.right_or_wrong and b.right_or_wrong:
        gained, lost = _flips(a, b)
        return -_tango_limit(lost, gained, len(a.values)), _tango_limit(gained, lost, len(a.values))
    if a.logarithmic:
        return _interval_of_exponentials(a, b)
    mean, uncertainty = _difference(a, b)
    return mean - uncertainty.half_width, mean + uncertainty.half_width


def _flips(a: Contributions, b: Contributions) -> tuple[int, int]:
    return int(np.sum(b.values > a.values)), int(np.sum(b.values < a.values))


def _difference(a: Contributions, b: Contributions) -> tuple[float, Uncertainty]:
    strata = np.split(b.values - a.values, a.strata)
    variances = [float(each.var(ddof=1)) / len(each) for each in strata]
    mean = sum(float(each.mean()) for each in strata)
    return mean, Uncertainty.of(variances, list(map(len, strata)))


def _jackknife(formula: str, terms: Terms, group_of: NDArray[np.int64]) -> NDArray[np.float64]:
    """Leave out one group of examples at a time."""
    score, groups = FORMULAS[formula], min(len(terms), _GROUPS)
    without = np.array([score(terms[group_of != group]) for group in range(groups)])
    return np.asarray(score(terms) + (groups - 1) * (without.mean() - without))


def _tango_limit(gained: int, lost: int, n: int) -> float:
    """The upper end of Tango's score interval, which is sound even where few examples flip."""
    from scipy import special
    from scipy.optimize import brentq

    def excess(difference: float) -> float:
        linear = (2 * n - gained + lost) * difference - gained - lost
        square = linear**2 + 8 * n * lost * difference * (1 - difference)
        share_lost = (math.sqrt(max(0, square)) - linear) / (4 * n)
        variance = n * (2 * share_lost + difference * (1 - difference))
        return float(
            n * difference - (gained - lost) - special.ndtri(0.975) * math.sqrt(max(0, variance))
        )

    # The search starts just above the estimate, which is itself a root if nothing flipped.
    return 1.0 if gained == n else float(brentq(excess, (gained - lost) / n + 1e-9, 1))


def _interval_of_exponentials(a: Contributions, b: Contributions) -> tuple[float, float]:
    """Sample both logarithms from their joint t distribution, to agree with the p-value."""
    both, generator = np.stack([a.values, b.values - a.values]), np.random.default_rng(0)
    n = both.shape[1]
    noise = generator.multivariate_normal([0, 0], np.cov(both) / n, _DRAWS, check_valid="ignore")
    start, change = (
        both.mean(1) + noise / np.sqrt(generator.chisquare(n - 1, (_DRAWS, 1)) / (n - 1))
    ).T
    with np.errstate(over="ignore", invalid="ignore"):
        differences = np.where(change == 0, 0, np.exp(start) * np.expm1(change))
        low, high = np.percentile(differences, [2.5, 97.5], method="nearest")
    return float(low), float(high)
