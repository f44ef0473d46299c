"""Which stored results can be compared example by example, and reading their scores."""

from typing import TYPE_CHECKING

import numpy as np

from ckpteval.core.records import Result
from ckpteval.core.store import Store
from ckpteval.results.table import MetricRow
from ckpteval.tasks.estimates import FORMULAS, Terms

if TYPE_CHECKING:
    from ckpteval.results.analysis.paired import Contributions

_TERMS_KEPT = 2


def why_unpaired(a: MetricRow, b: MetricRow) -> str | None:
    """None where a paired test can be made."""
    if a.metric.formula not in FORMULAS or b.metric.formula not in FORMULAS:
        return "no per-example scores"
    if a.metric.n != b.metric.n or _examples_of(a.result) != _examples_of(b.result):
        return "not the same examples"
    return "only one example" if a.metric.n == 1 else None


def _examples_of(result: Result) -> tuple[str, str | None]:
    return result.task_key, result.examples_key


class TermReader:
    """One file holds all of a result's metrics, so the last few files are kept at hand."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: dict[int, dict[str, list[list[float]]]] = {}

    def terms(self, point: MetricRow) -> Terms | None:
        """None where there are none, or their file is damaged."""
        stored = self._recent.pop(id(point.result), None)
        try:
            stored = self._store.terms(point.result) if stored is None else stored
        except ValueError:
            return None
        self._recent = dict([*self._recent.items(), (id(point.result), stored)][-_TERMS_KEPT:])
        rows = stored.get(point.stored_as[1])
        return np.array(rows, float) if rows else None

    def contributions(self, point: MetricRow) -> "Contributions | None":
        from ckpteval.results.analysis.paired import Contributions  # SciPy is slow to import

        terms, formula = self.terms(point), point.metric.formula
        if terms is None or formula is None or not np.isfinite(terms).all():
            return None
        return Contributions.of(formula, terms)
