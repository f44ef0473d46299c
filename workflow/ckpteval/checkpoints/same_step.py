"""Choosing among a run's checkpoints that have one step, such as a model and its moving average."""

import os
import re
from collections.abc import Iterable, Iterator

from ckpteval.checkpoints.discovery import Found
from ckpteval.layouts.base import Candidate
from ckpteval.layouts.naming import is_alias, is_averaged, seed_in, series, version
from ckpteval.layouts.numbers import split_name

# The frozen or auxiliary models of preference tuning, reinforcement learning and distillation.
_AUXILIARY = re.compile(r"(?<![a-z])(ref|reference|critic|reward|teacher)(?![a-z])")


def series_of(candidate: Candidate) -> str:
    """Name the candidate's series, which tells it from others of the same run and step."""
    path, named_by = candidate.path, candidate.named_by
    if path == candidate.folder == named_by:
        return seed_in(path) + "-ema" * is_averaged(os.path.basename(path))
    between = os.path.dirname(path)[len(named_by) + 1 :]
    is_averaged_step = path != named_by and is_averaged(os.path.basename(named_by))
    return os.path.join(between, series(path)) + "-ema" * is_averaged_step


def outranked(ordered: Iterable[Found]) -> Iterator[str]:
    """Yield the series not to use, such as ema_0.pt beside model_0.pt, even once that is gone."""
    first: dict[tuple[int | None, float | None], str] = {}
    raw, averaged = set(), {}
    for item in ordered:
        name, numbers = series_of(item.candidate), (item.reading.step, item.reading.epoch)
        if numbers == (None, None) or is_alias(name):
            continue
        pattern = split_name(os.path.basename(item.candidate.named_by)).pattern
        if is_averaged(name):
            averaged[name] = pattern
        else:
            raw.add(pattern)
        # Lightning's callbacks save the same weights under several names.
        may_differ = name and (is_averaged(name) or not name.endswith(".ckpt"))
        if first.setdefault(numbers, name) != name and may_differ:
            yield name
    yield from (name for name, pattern in averaged.items() if pattern in raw)


def precedence(item: Found) -> tuple[object, ...]:
    """A sort key: by step, and within a step with the checkpoint to use first.

    Names count before modification times, so that a curve keeps to one series of files.
    """
    candidate, reading = item.candidate, item.reading
    name = series_of(candidate)
    lesser = (is_averaged(name), is_alias(name), bool(_AUXILIARY.search(name)))
    by_name = (*lesser, "model" not in name, name, -version(candidate.path))
    step = (reading.step is None, reading.step or reading.guess or 0)
    return (*step, reading.epoch is None, reading.epoch or 0, *by_name, -candidate.last_change)
