"""Metrics from per-example scores, each with its standard error and 95% interval."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ckpteval.core.records import Metric

_Z = 1.959963984540054
_RESAMPLES = 500


def proportion(hits: Sequence[float]) -> Metric:
    """The share of right answers, with Wilson's interval."""
    metric, n = mean(hits), len(hits)
    share, weight = metric.value, _Z**2 / n
    centre = (share + weight / 2) / (1 + weight)
    half = _Z * math.sqrt(share * (1 - share) / n + weight / (4 * n)) / (1 + weight)
    low, high = (0.0 if share == 0 else centre - half), (1.0 if share == 1 else centre + half)
    return metric.model_copy(update={"ci_low": low, "ci_high": high})


def mean(values: Sequence[float]) -> Metric:
    return ratio(values, [1.0] * len(values))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Metric:
    """One sum over another, with the delta method's error."""
    n, total = len(numerators), math.fsum(denominators)
    value = math.fsum(numerators) / total
    if n < 2:
        return Metric(value=value, n=n)
    residuals = np.asarray(numerators, float) - value * np.asarray(denominators, float)
    return _normal(value, math.hypot(*residuals) * math.sqrt(n / (n - 1)) / total, n)


def exponential(metric: Metric) -> Metric:
    """e to a metric, as a perplexity is of a loss. An overflow gives inf."""
    value = _exp(metric.value)
    if metric.stderr is None or metric.ci_low is None or metric.ci_high is None:
        return Metric(value=value, n=metric.n)
    stderr = value * metric.stderr if math.isfinite(value) else None
    low, high = _exp(metric.ci_low), _exp(metric.ci_high)
    return Metric(value=value, stderr=stderr, ci_low=low, ci_high=high, n=metric.n)


def corpus(counts: Sequence[Sequence[float]], score: Callable[[list[float]], float]) -> Metric:
    """A score of counts summed over the examples, such as BLEU, with a seeded bootstrap."""
    table: NDArray[np.float64] = np.asarray(counts, float)
    n, value = len(table), score(table.sum(0).tolist())
    if n < 2:
        return Metric(value=value, n=n)
    generator = np.random.default_rng(0)
    draws = (table[generator.integers(n, size=n)].sum(0).tolist() for _ in range(_RESAMPLES))
    scores = np.array([score(draw) for draw in draws])
    low, high = np.percentile(scores, [2.5, 97.5])
    return Metric(value=value, stderr=scores.std(ddof=1), ci_low=low, ci_high=high, n=n)


def _normal(value: float, stderr: float, n: int) -> Metric:
    half = _student(n - 1) * stderr
    return Metric(value=value, stderr=stderr, ci_low=value - half, ci_high=value + half, n=n)


def _student(freedom: int) -> float:
    """Student's t at 97.5%, to three figures. Importing SciPy would cost each job a second."""
    if freedom <= 3:
        return (12.706, 4.303, 3.182)[freedom - 1]
    return _Z + 2.372272 / freedom + 2.822499 / freedom**2 + 2.55585 / freedom**3 + 1.6 / freedom**4


def _exp(value: float) -> float:
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf
