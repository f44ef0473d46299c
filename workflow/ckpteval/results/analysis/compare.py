"""`ckpteval compare`: two checkpoints, metric by metric and example by example."""

import json
import math
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from ckpteval.config.project import Project
from ckpteval.core.console import console, new_table, say
from ckpteval.core.errors import UserError, did_you_mean, printable, some_of
from ckpteval.core.records import Result, indented_json
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.analysis.flips import Flip, flips_between, print_flips
from ckpteval.results.analysis.lookup import Lookup
from ckpteval.results.analysis.pairing import TermReader, why_unpaired
from ckpteval.results.table import Curve, MetricRow
from ckpteval.tasks import paired

_LEVEL = 0.05
_WIDTH_FOR_WORDS = 100


@dataclass
class Comparison:
    curve: Curve
    a: MetricRow
    b: MetricRow
    unpaired: str | None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    flips: list[Flip] | None = None

    @property
    def difference(self) -> float:
        return self.b.value - self.a.value

    def conclusion(self) -> Text:
        if self.p_value is None:
            return Text(self.unpaired or "", style="dim")
        if self.p_value >= _LEVEL:
            return Text("no measurable difference", style="dim")
        if math.isnan(self.difference):
            return Text("different")
        if (direction := self.curve.direction) is None:
            return Text("b is higher" if self.difference > 0 else "b is lower")
        better = direction.sign * self.difference > 0
        return Text("b is better", style="green") if better else Text("b is worse", style="red")


def compare(
    lookup: Lookup, labels: tuple[str, str], tasks: list[str], *, as_json: bool, flips: int
) -> None:
    """`flips` is the most examples to show that a metric gained, and the most that it lost."""
    a, b = map(lookup.checkpoint, labels)
    project, config = lookup.project, lookup.project.config
    first, second = ({c.name: c for c in lookup.table.curves_of([status])} for status in (a, b))
    tasks_of = {name: {c.task, c.points[0].stored_as[0]} for name, c in (first | second).items()}
    known = set[str]().union(*tasks_of.values())
    for task in set(tasks) - known:
        raise UserError(f'neither has a result of a task "{task}"', did_you_mean(task, known))
    chosen = [name for name, own in tasks_of.items() if not tasks or own.intersection(tasks)]
    # A task may have 100 categories, of which some would differ by chance alone.
    of_category = {n for n, c in (first | second).items() if lookup.table.category_of(c.points[0])}
    of_category.discard(config.primary or "")
    left_out = set() if tasks or as_json else of_category
    chosen = [name for name in chosen if name not in left_out]
    reader, repeated = TermReader(project.store), set() if as_json else of_category
    comparisons = [
        _compare(project, reader, first[n], second[n].points[0], 0 if n in repeated else flips)
        for n in chosen
        if n in first and n in second
    ]
    if not comparisons:
        raise UserError(
            f"{a.label} and {b.label} have no result of the same task",
            "`ckpteval eval` gives a checkpoint all its tasks",
        )
    if as_json:
        print(_to_json(comparisons, with_flips=bool(flips)))
    else:
        _print(console(), a, b, comparisons, with_flips=bool(flips))
    if alone := [name for name in chosen if (name in first) != (name in second)]:
        say(f"note: only one of the two has {some_of(alone)}")
    if left_out:
        named = some_of(sorted({(first | second)[name].task for name in left_out}))
        say(f"note: to compare each category of {named}, name the task with --task")
    for note in _caveats(project.store, comparisons, labels, config.primary):
        say(f"note: {note}")


def _compare(
    project: Project, reader: TermReader, curve: Curve, b: MetricRow, flips: int
) -> Comparison:
    a = curve.points[0]
    if reason := why_unpaired(a, b):
        return Comparison(curve, a, b, reason)
    first, second = reader.contributions(a), reader.contributions(b)
    if first is None or second is None:
        return Comparison(curve, a, b, "no usable per-example scores")
    found = Comparison(
        curve, a, b, None, paired.interval(first, second), paired.p_value(first, second)
    )
    if flips and first.right_or_wrong and second.right_or_wrong:
        found.flips = flips_between(project, (a, b), (first.values, second.values), flips)
    return found


def _caveats(
    store: Store, comparisons: list[Comparison], labels: tuple[str, str], primary: str | None
) -> list[str]:
    rows = (zip(c.a.stored_rows, c.b.stored_rows, strict=True) for c in comparisons)
    results = [(a.result, b.result) for pairs in rows for a, b in pairs]

    def differs(name: str) -> bool:
        return any(a.inputs.get(name) != b.inputs.get(name) for a, b in results)

    notes = {
        "they have different tokenizers, so figures per token do not compare": any(
            _tokenizers_differ(store, a, b) for a, b in results
        ),
        "with few flips the exact test is more cautious than the interval; go by the test": any(
            c.interval and c.interval[0] * c.interval[1] > 0 and (c.p_value or 0) >= _LEVEL
            for c in comparisons
        ),
        "they were evaluated in different precisions": differs("dtype"),
        f"@best was chosen by {primary} on these same examples, so that score is optimistic": any(
            label.endswith("@best") for label in labels
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _tokenizers_differ(store: Store, a: Result, b: Result) -> bool:
    """Compare the tokens too, since versions of transformers save one tokenizer differently."""
    if a.inputs.get("tokenizer") == b.inputs.get("tokenizer"):
        return False
    try:
        first, second = ([row.get("tokens") for row in store.samples(each)] for each in (a, b))
    except (OSError, ValueError):
        first = second = []
    if a.vocabulary and b.vocabulary:
        return a.vocabulary != b.vocabulary or first != second
    return first != second  # results from an earlier release record no vocabulary


def _to_json(comparisons: list[Comparison], *, with_flips: bool) -> str:
    rows = []
    for each in comparisons:
        low, high = each.interval or (None, None)
        numbers = {"a": each.a.value, "b": each.b.value, "difference": each.difference}
        known = numbers | {"ci_low": low, "ci_high": high, "p_value": each.p_value}
        row: dict[str, Any] = {"task": each.curve.task, "metric": each.curve.metric}
        row |= {name: None if x is None or math.isnan(x) else x for name, x in known.items()}
        if with_flips:
            row["flips"] = each.flips and [flip._asdict() for flip in each.flips]
        rows.append(row)
    return "".join(c if printable(c) == c else json.dumps(c)[1:-1] for c in indented_json(rows))


def _print(
    out: Console,
    a: CheckpointStatus,
    b: CheckpointStatus,
    comparisons: list[Comparison],
    *,
    with_flips: bool,
) -> None:
    out.print(f"a: {a.label}\nb: {b.label}\n")
    table = new_table("metric", "a", "b", "b - a", "95% interval", "p", "")
    table.columns[-1].justify = "left"
    for column in table.columns[1:-1]:
        column.no_wrap = True
    for each in comparisons:
        table.add_row(
            each.curve.name,
            *(f"{each.a.value:.4g}", f"{each.b.value:.4g}"),
            Text(f"{each.difference:+.3g}", style=each.conclusion().style),
            "{:+.3g} to {:+.3g}".format(*each.interval) if each.interval else "",
            "" if each.p_value is None else f"{each.p_value:.2g}",
            each.conclusion(),
        )
    if is_narrow := out.width < _WIDTH_FOR_WORDS:
        table.columns.pop()
    out.print(table)
    for each in comparisons:
        if is_narrow and each.unpaired:
            out.print(f"{each.curve.name} is not tested: {each.unpaired}", style="dim")
    for each in comparisons:
        if each.flips:
            print_flips(out, each.curve.name, each.flips)
    if with_flips and not any(each.flips for each in comparisons):
        out.print("\nNo example flipped in a right-or-wrong metric.")
