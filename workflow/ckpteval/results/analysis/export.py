"""`ckpteval export`: one metric's scores, with a row per checkpoint and a column per example."""

import io
from pathlib import Path

import numpy as np

from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.files import write_atomically
from ckpteval.results.analysis.lookup import Lookup
from ckpteval.results.analysis.pairing import TermReader
from ckpteval.tasks.estimates import FORMULAS, per_example


def export(lookup: Lookup, run: str, name: str, file: Path) -> str:
    if file.suffix != ".npz":
        raise UserError(f"{file}: the export is a NumPy archive, so its name must end in .npz")
    curve, reader = lookup.curves_named(name, [run])[0], TermReader(lookup.project.store)
    terms, values = [], []
    for point in curve.points:
        found, formula = reader.terms(point), point.metric.formula
        if found is None or formula is None or formula not in FORMULAS:
            raise UserError(
                f"{name} has no per-example scores at {run}@{point.step}",
                "a `python` task has them where it returns a list, with a number for each example",
            )
        terms.append(found)
        values.append(per_example(formula, found))
    if len(sizes := sorted({len(row) for row in values})) > 1:
        raise UserError(
            f"{name} has {some_of(sizes)} examples at different steps of {run}",
            "a matrix needs the same examples at every step; `ckpteval.read_samples` does not",
        )
    content = io.BytesIO()
    np.savez_compressed(
        content,
        steps=np.array([point.step for point in curve.points]),
        epochs=np.array([point.epoch for point in curve.points], float),
        values=np.stack(values),
        terms=np.stack(terms),
    )
    write_atomically(file, content.getvalue())
    return f"{count(len(values), 'checkpoint')} by {count(sizes[0], 'example')}"
