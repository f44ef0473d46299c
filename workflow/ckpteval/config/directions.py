"""Whether more or less of a metric is better, and how that is known."""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from ckpteval.tasks.base import Task

T = TypeVar("T")


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[\W_])({words})($|[\W_])", re.IGNORECASE)


_LOWER = _any_word("loss|perplexity|ppl|nll|bits_per_byte|bpb|wer|cer|error|err|r?mse|mae")
_HIGHER = _any_word(r"acc|accuracy|exact_match|f1|rouge\w*|bleu|chrf|recall|precision|auc")
# These words cancel the guess: loss_scale is not a loss, and acc_std is not an accuracy.
_NEITHER = _any_word(
    "std|stderr|var|variance|scale|weight|coef|steps?|epoch|count|time|seconds|gap|diff|delta"
)


class Direction(NamedTuple):
    sign: int
    """+1 where higher is better, -1 where lower is."""
    inferred: bool = False
    """True if the direction was guessed from the metric's name, which the user is told."""

    def ranked(self, items: Iterable[T], value: Callable[[T], float]) -> list[T]:
        """Sort from best to worst. Equal values keep their order, and NaN is left out."""
        numbers = (item for item in items if not math.isnan(value(item)))
        return sorted(numbers, key=lambda item: -self.sign * value(item))

    def __str__(self) -> str:
        return f"{'higher' if self.sign > 0 else 'lower'} is better"


def direction_of(task: Task, metric: str, reported: bool | None = None) -> Direction | None:
    """The config decides, then the result (`reported`), then the name. None means unknown."""
    stated = task.higher_is_better
    name = metric.split("/", 1)[-1] if task.HAS_SUBTASKS else task.split_metric(metric)[0]
    reported = task.direction(name) if reported is None else reported
    if isinstance(stated, dict):
        stated = stated.get(metric, stated.get(name))
    if (higher_is_better := reported if stated is None else stated) is not None:
        return Direction(1 if higher_is_better else -1)
    name = re.sub(r"^((?:train|val|test)\w+)_(epoch|step)$", r"\1", name)  # as Lightning logs them
    higher, lower = bool(_HIGHER.search(name)), bool(_LOWER.search(name))
    if higher == lower or _NEITHER.search(name):
        return None
    return Direction(1 if higher else -1, inferred=task.metric_names() is None)
