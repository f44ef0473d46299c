"""The examples that one checkpoint gets right and another wrong."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from ckpteval.config.project import Project
from ckpteval.core.errors import abridged, printable
from ckpteval.core.store import Row
from ckpteval.results.table import MetricRow, has_subtasks
from ckpteval.tasks.categories import indices_by_category
from ckpteval.tasks.multiple_choice import likeliest_per_character

_LONGEST = 600
_NO_TEXT = ("output", "task", "filter")


class Flip(NamedTuple):
    example: int
    """The example's index in the data, from 0."""
    a: int
    b: int
    text: dict[str, str]
    """The example, and what each checkpoint answered, as far as the task keeps them."""


def flips_between(
    project: Project,
    points: tuple[MetricRow, MetricRow],
    scores: tuple[NDArray[np.float64], NDArray[np.float64]],
    most: int,
) -> list[Flip]:
    """Return the first examples that went from 0 to 1, then the first that went from 1 to 0."""
    (before, after), name = scores, points[0].stored_as[0]
    examples, settings = project.examples[name], project.config.tasks[name]
    metric, category = settings.split_metric(points[0].stored_as[1])
    places = indices_by_category(examples).get(category or "") or list(range(len(before)))
    size = len(examples) if category else len(before)
    has_rows = len(examples) == size and not settings.RUNS_USER_CODE
    samples = [_samples(project, point) for point in points]
    per_character = metric == "acc_norm"
    flips = []
    for index in (*np.flatnonzero(after > before)[:most], *np.flatnonzero(after < before)[:most]):
        place = places[index]
        example = example_at(examples, place) if has_rows else {}
        text = settings.preview([example]) if has_rows else {}
        for side, rows in zip("ab", samples, strict=True):
            sample = rows[place] if len(rows) == size else {}
            if not has_rows:
                text |= {
                    k: v for k, v in sample.items() if isinstance(v, str) and k not in _NO_TEXT
                }
            if (answer := answer_in(example, sample, per_character)) is not None:
                text[f"{side} answered"] = str(answer)
        flips.append(Flip(place, int(before[index]), int(after[index]), text))
    return flips


def _samples(project: Project, point: MetricRow) -> list[Row]:
    try:
        return samples_behind(point, project.store.samples(point.result))
    except (FileNotFoundError, ValueError):  # the scores alone still tell which examples flipped
        return []


def samples_behind(point: MetricRow, rows: list[Row]) -> list[Row]:
    """The lines of a result's samples.jsonl from which this metric was computed."""
    if not has_subtasks(point.result):
        return rows
    task, _, metric = point.stored_as[1].partition("/")
    own = [row for row in rows if row["task"] == task]
    filtered = [row for row in own if metric.endswith(f".{row['filter']}")]
    return filtered or [row for row in own if row["filter"] == "none"]


def example_at(examples: list[Row], index: int) -> Row:
    """One example as `preview` takes it. Only the first has the names of a task's classes."""
    shared = {name: examples[0][name] for name in ("classes", "templates") if name in examples[0]}
    return shared | {name: value for name, value in examples[index].items() if name != "shots"}


def answer_in(example: Row, sample: Row, per_character: bool) -> Any:
    if per_character and "choices" in example:
        return example["choices"][likeliest_per_character(sample["logprobs"], example["choices"])]
    if "predictions" in sample:
        return " | ".join(sample["predictions"])
    answer = sample.get("output", sample.get("predicted"))
    names = example.get("choices") or example.get("classes")
    return names[answer] if isinstance(answer, int) and names else answer


def print_flips(out: Console, name: str, flips: list[Flip]) -> None:
    for flip in flips:
        out.print(f"\n{name}, example {flip.example}: {flip.a} at a, {flip.b} at b", style="bold")
        for label, text in flip.text.items():
            shown = printable(abridged(text, _LONGEST)).replace("\n", "\n    ")
            out.print(Text.assemble((f"  {label}: ", "dim"), shown))
