"""A composite's standard error and interval, from those of its parts."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from ckpteval.core.cache import Cache
from ckpteval.core.definitions import Component, Definition
from ckpteval.core.digest import digest
from ckpteval.core.records import Metric, Result
from ckpteval.core.store import Store
from ckpteval.tasks.estimates import FORMULAS
from ckpteval.tasks.paired import Contributions, Uncertainty, combined

COMPOSITE = "composite"
"""The `formula` of a composite whose parts all have per-example scores."""

_CACHE = "composites-1"  # rename this whenever the method changes


class CompositeMetrics:
    """Estimates composites. The errors are cached, since they may need the per-example scores."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._caches: dict[str, Cache] = {}

    def metric(
        self, definition: Definition, value: float, results: Mapping[str, Result], key: str
    ) -> Metric:
        """`results` has every part, by task. `key` changes whenever one of them does."""
        metrics = {part: results[part.task].metrics[part.metric] for part in definition.parts}
        groups = defaultdict(list)
        for part in definition.parts:
            groups[part.examples].append(part)
        sizes = [max(metrics[part].n or 0 for part in group) for group in groups.values()]
        has_terms = all(each.formula in FORMULAS for each in metrics.values())
        metric = Metric(
            value=value,
            n=sum(sizes) if all(sizes) else None,
            formula=COMPOSITE if has_terms else None,
        )
        has_errors = min(sizes) > 1 and all(each.stderr is not None for each in metrics.values())
        if not (math.isfinite(value) and has_errors):
            return metric
        cache = self._cache(results[definition.tasks[0]].run)
        if cache.get(key) is None:
            variances = [self._variance(group, results) for group in groups.values()]
            if not all(map(math.isfinite, variances)):
                return metric
            uncertainty = Uncertainty.of(variances, sizes)
            cache.put(key, [uncertainty.stderr, uncertainty.half_width])
        stderr, half = cache.get(key)
        interval = {"stderr": stderr, "ci_low": value - half, "ci_high": value + half}
        return metric.model_copy(update=interval)

    def save(self) -> None:
        for cache in self._caches.values():
            cache.save()

    def _cache(self, run: str) -> Cache:
        if run not in self._caches:
            self._caches[run] = Cache(self._store.cache_file(f"{_CACHE}/{digest(run)}.json"))
        return self._caches[run]

    def _variance(self, group: list[Component], results: Mapping[str, Result]) -> float:
        """The variance of the sum of parts that share their examples. It is NaN if unknown."""
        metrics = [results[part.task].metrics[part.metric] for part in group]
        if len(group) == 1:
            stderr = group[0].factor * (metrics[0].stderr or 0)
            return stderr * stderr
        try:
            terms = {task: self._store.terms(results[task]) for task in {p.task for p in group}}
            parts = []
            for part, metric in zip(group, metrics, strict=True):
                own = Contributions.of(str(metric.formula), np.array(terms[part.task][part.metric]))
                samples = partial(self._store.samples, results[part.task])
                parts.append((part, own.as_part(part, samples)))
        except (
            KeyError,
            ValueError,
            FileNotFoundError,
        ):  # the file of per-example scores is missing or damaged
            return math.nan
        values = combined(parts).values
        return float(values.var(ddof=1)) / len(values)
