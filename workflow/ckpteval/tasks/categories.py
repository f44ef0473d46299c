"""`by` and `keep`: metrics for each value of a field, and rows' fields in samples.jsonl."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.records import Metric
from ckpteval.tasks.base import Example, Sample, Task
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import is_template, render_template

MOST_CATEGORIES = 100


def categories_of(rows: list[Row], by: str) -> list[str]:
    """Name each row's category. `by` is a field or a template."""
    names = [_category(row, by) for row in rows]
    if len(distinct := dict.fromkeys(names)) > MOST_CATEGORIES:
        raise UserError(
            f"`by: {by}` has {len(distinct):,} values, which is more than the limit of "
            f"{MOST_CATEGORIES}: {some_of(f'{name:.40}' for name in distinct)}",
            "name a field with fewer values, or join some with a template",
            "to find a field in samples.jsonl, list it under `keep`",
        )
    return names


def _category(row: Row, by: str) -> str:
    value = render_template(by, row, "by") if is_template(by) else row.get(by, "by")
    if isinstance(value, dict | list) or value != value or not str(value).strip():
        raise UserError(
            f"{row.place}: `by: {by}` gives {value!r:.100}, which names no category",
            "each row needs one text or number there; leave the others out with `where`",
        )
    return _name_of(value)


def _name_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # pandas and Excel write 3 as 3.0
        value = int(value)
    return " ".join(str(value).split())


def places_of(by: str, category: str, samples: Sequence[Sample]) -> list[int]:
    """Find a category's examples among a result's samples, which keep the field of `by`."""
    (name,) = kept_names((), by)
    values = (sample.get(f"row.{name}", sample.get(name)) for sample in samples)
    return [index for index, value in enumerate(values) if _name_of(value) == category]


def indices_by_category(examples: Sequence[Example]) -> dict[str, list[int]]:
    """List each category's examples. The dict is empty for a task without `by`."""
    indices = defaultdict(list)
    for index, example in enumerate(examples):
        if "category" in example:
            indices[example["category"]].append(index)
    return dict(sorted(indices.items()))


def metrics_by_category(
    task: Task, examples: list[Example], samples: list[Sample]
) -> dict[str, Metric]:
    """Compute the task's metrics on each category's rows, and name them `metric.category`."""
    found = defaultdict[str, dict[str, Metric]](dict)
    for category, indices in indices_by_category(examples).items():
        with contextlib.suppress(ZeroDivisionError):  # all of this category's documents are empty
            own = task.summarize([examples[i] for i in indices], [samples[i] for i in indices])
            for name, metric in own.metrics.items():
                found[name][f"{name}.{category}"] = metric
    return {name: metric for group in found.values() for name, metric in group.items()}


def with_kept(sample: Sample, example: Example, reserved: Set[str]) -> Sample:
    """Add the row's kept fields. One whose name is taken, such as `answer`, is `row.answer`."""
    kept, taken = example["kept"].items(), sample.keys() | reserved
    return sample | {f"row.{name}" if name in taken else name: value for name, value in kept}


def without_kept(sample: Sample, names: Iterable[str]) -> Sample:
    """Undo `with_kept`."""
    added = {f"row.{name}" if f"row.{name}" in sample else name for name in names}
    return {name: value for name, value in sample.items() if name not in added}


def kept_names(keep: Sequence[str], by: str | None) -> list[str]:
    """List the fields that samples.jsonl gets. A `by` that is a template is kept as `category`."""
    own = [] if by is None else ["category" if is_template(by) else by]
    return list(dict.fromkeys([*keep, *own]))
