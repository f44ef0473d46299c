"""Whether two checkpoints differ on the same examples. docs/statistics.md gives the methods."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ckpteval.results.analysis.pairing import TermReader
from ckpteval.results.table import MetricRow
from ckpteval.tasks.estimates import FORMULAS, Terms

_GROUPS = 200
_DRAWS = 200_000


@dataclass(frozen=True)
class Contributions:
    """Numbers whose mean is a metric, and whose spread gives its error.

    Two checkpoints' contributions pair up, so that one t-test serves every kind of metric.
    """

    values: NDArray[np.float64]
    right_or_wrong: bool
    logarithmic: bool
    """Whether their mean is the metric's logarithm, as a loss is of a perplexity."""

    @classmethod
    def of(cls, formula: str, terms: Terms) -> "Contributions":
        inner = formula.removeprefix("exp_")
        if inner in ("proportion", "mean"):
            values = terms[:, 0]
        elif inner == "ratio":  # the delta method
            ratio = FORMULAS[inner](terms)
            values = ratio + (terms[:, 0] - ratio * terms[:, 1]) / terms[:, 1].mean()
        else:
            values = _jackknife(inner, terms)
        return cls(values, right_or_wrong=inner == "proportion", logarithmic=inner != formula)


def contributions(reader: TermReader, point: MetricRow) -> Contributions | None:
    terms, formula = reader.terms(point), point.metric.formula
    if terms is None or formula is None or not np.isfinite(terms).all():
        return None
    return Contributions.of(formula, terms)


def p_value(a: Contributions, b: Contributions) -> float:
    """Two-sided: McNemar's exact test for right-or-wrong scores, else Student's paired test."""
    if a.right_or_wrong and b.right_or_wrong:
        gained, lost = _flips(a, b)
        return min(1.0, 2 * float(special.bdtr(min(gained, lost), gained + lost, 0.5)))
    mean, error = _mean_and_error(b.values - a.values)
    if error == 0:
        return float(mean == 0)
    return 2 * float(special.stdtr(len(a.values) - 1, -abs(mean) / error))


def interval(a: Contributions, b: Contributions) -> tuple[float, float]:
    if a.right_or_wrong and b.right_or_wrong:
        gained, lost = _flips(a, b)
        return -_tango_limit(lost, gained, len(a.values)), _tango_limit(gained, lost, len(a.values))
    if a.logarithmic:
        return _interval_of_exponentials(a, b)
    mean, error = _mean_and_error(b.values - a.values)
    half = float(special.stdtrit(len(a.values) - 1, 0.975)) * error
    return mean - half, mean + half


def _flips(a: Contributions, b: Contributions) -> tuple[int, int]:
    return int(np.sum(b.values > a.values)), int(np.sum(b.values < a.values))


def _mean_and_error(values: NDArray[np.float64]) -> tuple[float, float]:
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values))


def _jackknife(formula: str, terms: Terms) -> NDArray[np.float64]:
    """Leave out one group of examples at a time. The groups depend only on the number of rows."""
    score, groups = FORMULAS[formula], min(len(terms), _GROUPS)
    group_of = np.random.default_rng(0).permutation(len(terms)) % groups
    without = np.array([score(terms[group_of != group]) for group in range(groups)])
    return np.asarray(score(terms) + (groups - 1) * (without.mean() - without))


def _tango_limit(gained: int, lost: int, n: int) -> float:
    """The upper end of Tango's score interval, which is sound even where few examples flip."""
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
