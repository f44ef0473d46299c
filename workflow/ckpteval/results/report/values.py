"""Numbers, lists of steps and JSON, in the form in which the page gets them."""

import json
import math
from collections.abc import Collection, Iterable
from decimal import ROUND_05UP, Context
from itertools import groupby
from typing import Any

from ckpteval.core.records import Metric

Json = dict[str, Any]

# ROUND_05UP never makes a tie out of a number that was none. So the page, which shows six digits at
# most, rounds the shortened number exactly as it would round the whole one.
_SHORTENED = Context(prec=7, rounding=ROUND_05UP)


def as_json(content: object) -> str:
    """Serialise as ASCII with no "<", so that no text of a user's can end the page's element."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def number(value: float | None) -> float | str | None:
    """Shorten a number for JSON. Infinity becomes a text that JavaScript converts back."""
    if value is None or math.isnan(value):
        return None
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return float(_SHORTENED.create_decimal(str(value)))


def estimate(metric: Metric) -> Json:
    return {
        "value": number(metric.value),
        "low": number(metric.ci_low),
        "high": number(metric.ci_high),
    }


def stretches(steps: Iterable[int], chosen: Collection[int]) -> list[list[int]]:
    """Group the chosen steps that are neighbours among `steps`."""
    groups = groupby(steps, key=chosen.__contains__)
    return [list(stretch) for is_chosen, stretch in groups if is_chosen]


def ranges(steps: Iterable[int], chosen: Collection[int]) -> list[str]:
    """Format the chosen steps. Three or more neighbours are written as a range."""
    texts: list[str] = []
    for each in stretches(steps, chosen):
        texts += [f"{each[0]}\N{EN DASH}{each[-1]}"] if each[2:] else map(str, each)
    return texts
