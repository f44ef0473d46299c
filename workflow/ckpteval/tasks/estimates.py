"""Metrics from per-example scores, each with its standard error and 95% interval."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpteval.core.records import Metric

Terms = NDArray[np.float64]
"""The numbers that a metric is computed from, in a row for each example."""

_Z = 1.959963984540054
_RESAMPLES = 500


def proportion(hits: Sequence[float]) -> Metric:
    metric, n = mean(hits), len(hits)
    share, weight = metric.value, _Z**2 / n
    centre = (share + weight / 2) / (1 + weight)
    half = _Z * math.sqrt(share * (1 - share) / n + weight / (4 * n)) / (1 + weight)
    low, high = (0.0 if share == 0 else centre - half), (1.0 if share == 1 else centre + half)
    return metric.model_copy(update={"ci_low": low, "ci_high": high, "formula": "proportion"})


def mean(values: Sequence[float]) -> Metric:
    basis = {"formula": "mean", "terms": [[value] for value in values]}
    return ratio(values, [1.0] * len(values)).model_copy(update=basis)


def of_scores(values: Sequence[float]) -> Metric:
    """Average the scores, as a proportion if they are all 0 or 1."""
    return proportion(values) if set(values) <= {0, 1} else mean(values)


def of_rows(values: Sequence[float | None]) -> Metric:
    """Average the scores, leaving out the rows that have None.

    Those rows keep their places in the terms, so that paired tests compare like with like.
    """
    metric = of_scores([value for value in values if value is not None])
    if metric.n == len(values):
        return metric
    terms = [[0.0, 0.0] if value is None else [value, 1.0] for value in values]
    return metric.model_copy(update={"formula": "ratio", "terms": terms})


def as_share(metric: Metric) -> Metric:
    """Cut the interval of a mean that must lie between 0 and 1. Few rows can give a wider one."""
    if metric.ci_low is None or metric.ci_high is None:
        return metric
    cut = {"ci_low": max(0.0, metric.ci_low), "ci_high": min(1.0, metric.ci_high)}
    return metric.model_copy(update=cut)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Metric:
    """Divide one sum by another, and estimate the error by the delta method."""
    n, total = len(numerators), math.fsum(denominators)
    metric = Metric(value=math.fsum(numerators) / total, n=n)
    if n > 1:
        residuals = np.asarray(numerators, float) - metric.value * np.asarray(denominators, float)
        metric = _normal(metric.value, math.hypot(*residuals) * math.sqrt(n / (n - 1)) / total, n)
    terms = [list(pair) for pair in zip(numerators, denominators, strict=True)]
    return metric.model_copy(update={"formula": "ratio", "terms": terms})


def exponential(metric: Metric) -> Metric:
    """Exponentiate a mean or a ratio, as from a loss to a perplexity. An overflow gives inf."""
    value = _exp(metric.value)
    update: dict[str, Any] = {"value": value, "formula": f"exp_{metric.formula}"}
    if metric.stderr is not None and metric.ci_low is not None and metric.ci_high is not None:
        update["stderr"] = value * metric.stderr if math.isfinite(value) else None
        update |= {"ci_low": _exp(metric.ci_low), "ci_high": _exp(metric.ci_high)}
    return metric.model_copy(update=update)


def corpus(formula: str, terms: Sequence[Sequence[float]]) -> Metric:
    """Compute a score of all the examples together, such as BLEU, with a seeded bootstrap."""
    table: Terms = np.asarray(terms, float)
    score, n = FORMULAS[formula], len(table)
    metric = Metric(value=score(table), n=n, formula=formula, terms=table.tolist())
    if n < 2:
        return metric
    generator = np.random.default_rng(0)
    scores = np.array([score(table[generator.integers(n, size=n)]) for _ in range(_RESAMPLES)])
    low, high = np.percentile(scores, [2.5, 97.5]).tolist()
    spread = {"stderr": float(scores.std(ddof=1)), "ci_low": low, "ci_high": high}
    return metric.model_copy(update=spread)


@cache
def sacrebleu_metric(name: str) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name.upper())()


def _sacrebleu(name: str, counts: Terms) -> float:
    return float(sacrebleu_metric(name)._compute_score_from_stats(counts.sum(0).tolist()).score)


def _macro_f1(pairs: Terms) -> float:
    """Average F1 over the classes that occur in these (label, prediction) pairs."""
    labels, predictions = pairs.astype(int).T
    occurrences = np.bincount(np.concatenate([labels, predictions]))
    hits = np.bincount(labels[labels == predictions], minlength=len(occurrences))
    return float(np.mean(2 * hits[occurrences > 0] / occurrences[occurrences > 0]))


def _mean(terms: Terms) -> float:
    return float(terms[:, 0].mean())


def _ratio(terms: Terms) -> float:
    return float(terms[:, 0].sum() / terms[:, 1].sum())


FORMULAS: dict[str, Callable[[Terms], float]] = {
    "proportion": _mean,
    "mean": _mean,
    "ratio": _ratio,
    "exp_mean": lambda terms: _exp(_mean(terms)),
    "exp_ratio": lambda terms: _exp(_ratio(terms)),
    "bleu": partial(_sacrebleu, "bleu"),
    "chrf": partial(_sacrebleu, "chrf"),
    "macro_f1": _macro_f1,
}
"""Stored results name these, so the names must not change."""


def per_example(formula: str, terms: Terms) -> NDArray[np.float64]:
    """Compute the metric of each example alone. It is NaN where that divides 0 by 0."""
    inner = formula.removeprefix("exp_")
    with np.errstate(all="ignore"):
        if inner in ("proportion", "mean", "ratio"):
            values = terms[:, 0] / terms[:, 1] if inner == "ratio" else terms[:, 0]
        else:
            values = np.array([FORMULAS[inner](row[None]) for row in terms])
        return values if inner == formula else np.exp(values)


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
