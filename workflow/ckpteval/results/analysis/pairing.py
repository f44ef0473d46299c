"""Which stored results can be compared example by example, and reading their scores."""

import math
from functools import partial

import numpy as np

from ckpteval.core.store import Store
from ckpteval.results.table import MetricRow
from ckpteval.tasks.estimates import FORMULAS, Terms
from ckpteval.tasks.paired import Contributions, combined

_FILES_KEPT = 2


def why_unpaired(a: MetricRow, b: MetricRow) -> str | None:
    if a.parts:
        pairs = zip(a.stored_rows, b.stored_rows, strict=True)
        return next(filter(None, (why_unpaired(*pair) for pair in pairs)), None)
    if a.metric.formula not in FORMULAS or b.metric.formula not in FORMULAS:
        return "no per-example scores"
    # A row that a scorer leaves out is not in `n`, but keeps its place in the terms of a ratio.
    is_as_long = a.metric.n == b.metric.n or "ratio" in (a.metric.formula, b.metric.formula)
    keys = {(r.unjudged_key or r.task_key, r.examples_key) for r in (a.result, b.result)}
    if len(keys) > 1 or not is_as_long:
        return "not the same examples"
    return "only one example" if 1 in (a.metric.n, b.metric.n) else None


class TermReader:
    """Reads per-example scores. It keeps the last few files, as each serves several metrics."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: dict[int, dict[str, list[list[float]]]] = {}

    def terms(self, point: MetricRow) -> Terms | None:
        """Return None if the metric has no per-example scores, or their file is damaged."""
        stored = self._recent.pop(id(point.result), None)
        try:
            stored = self._store.terms(point.result) if stored is None else stored
        except ValueError:
            return None
        self._recent = dict([*self._recent.items(), (id(point.result), stored)][-_FILES_KEPT:])
        rows = stored.get(point.stored_as[1])
        return np.array(rows, float) if rows else None

    def contributions(self, point: MetricRow) -> Contributions | None:
        """Return None unless the metric, or each part of a composite, has finite scores."""
        if point.parts:
            try:
                parts = [
                    (part, own.as_part(part, partial(self._store.samples, row.result)))
                    for part, row in point.parts
                    if (own := self.contributions(row))
                ]
            except (FileNotFoundError, ValueError):
                return None
            is_whole = len(parts) == len(point.parts) and math.isfinite(point.value)
            return combined(parts) if is_whole else None
        terms, formula = self.terms(point), point.metric.formula
        if terms is None or formula is None or not np.isfinite(terms).all():
            return None
        return Contributions.of(formula, terms)
