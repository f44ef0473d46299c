"""Counting the tokens that training had seen at each of a run's checkpoints."""

import contextlib
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.checkpoints.discovery import covers
from ckpteval.checkpoints.parts import RunArgs
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.config.schema import Config
from ckpteval.core.errors import UserError, some_of
from ckpteval.formats.arguments import flattened
from ckpteval.layouts import LAYOUTS
from ckpteval.layouts.base import Candidate, Incomplete, NotACheckpoint
from ckpteval.layouts.tensor_files import tokens_among
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render

_REMEDY = (
    "set `tokens_per_step` on its source: the global batch size times the sequence length, "
    "as a number or a template over the run's arguments"
)


def with_recorded_tokens(record: CheckpointRecord, folder: str | None) -> CheckpointRecord:
    """Complete a record from a release that read no tokens. `folder` has its files, if any does."""
    tokens = tokens_among(record.contents.logged)
    if folder is not None and record.layout in LAYOUTS:
        is_held, within = folder != record.folder, os.path.relpath(record.path, record.folder)
        files = record.needed_files if is_held else record.files
        path = os.path.normpath(os.path.join(folder, within))
        with contextlib.suppress(Incomplete, NotACheckpoint, OSError):
            candidate = Candidate(path, record.layout, folder, files, path)
            tokens = LAYOUTS[record.layout].inspect(candidate, None).tokens
    contents = record.contents.model_copy(update={"tokens": tokens})
    return record.updated(contents=contents, tokens_read=True)


def with_tokens(run: Run) -> Run:
    """Give each checkpoint its tokens: the trainer's own count, or else by `tokens_per_step`."""
    if run.is_reference:
        return run
    problems: dict[str, None] = {}
    rates = _rates(run, problems)
    recorded = {step: each.record.contents.tokens for step, each in run.checkpoints.items()}
    superseded = {step for step, each in run.checkpoints.items() if each.superseded}
    tokens = _counted(recorded, rates, superseded)
    on_curve = [(step, n) for step, n in tokens.items() if step not in superseded]
    if fall := next((b for a, b in pairwise(on_curve) if b[1] <= a[1]), None):
        # The trainer's count began anew at a resume, or is not a total at all.
        problems[f"the trainer's count does not rise at step {fall[0]}, so it is not used"] = None
        tokens = _counted(dict.fromkeys(recorded), rates, superseded)
    checkpoints = {
        step: replace(each, tokens=tokens[step]) if step in tokens else each
        for step, each in run.checkpoints.items()
    }
    return replace(run, checkpoints=checkpoints, why_no_tokens=next(iter(problems), None))


def _counted(
    recorded: Mapping[int, int | None], rates: Mapping[int, float], superseded: Collection[int]
) -> dict[int, int]:
    """A rate counts from the previous checkpoint on, since a resume may change the batch size."""
    tokens, last_step, so_far = {}, 0, 0.0
    for step, own in recorded.items():
        if own is not None or step == 0:
            count = float(own or 0)
        elif step in rates:
            count = so_far + (step - last_step) * rates[step]
        else:
            continue
        tokens[step] = round(count) if own is None else own
        if step not in superseded:
            last_step, so_far = step, count
    return tokens


def _rates(run: Run, problems: dict[str, None]) -> dict[int, float]:
    """`tokens_per_step` at each step that has it. What is wrong with it is added to `problems`."""
    stated = {source.tokens_per_step for source in run.sources}
    if not any(stated):
        return {}

    @cache
    def value_of(setting: int | str, arguments: str) -> float | None:
        try:
            return _evaluated(setting, run.name, run.arguments_by_digest.get(arguments, {}))
        except UserError as error:
            problems[str(error)] = None
            return None

    def rate_of(each: Checkpoint) -> float | None:
        own = (s for s in run.sources if len(stated) == 1 or covers(s, each.record.path))
        setting = next(filter(None, (source.tokens_per_step for source in own)), None)
        return value_of(setting, each.inputs.get("run_args", "")) if setting else None

    whole = (each for each in run.checkpoints.values() if each.record.versions)
    return {each.step: rate for each in whole if (rate := rate_of(each))}


def _evaluated(setting: int | str, run: str, arguments: RunArgs) -> float:
    if isinstance(setting, int):
        return setting
    if isinstance(arguments, str):
        raise UserError(f"tokens_per_step needs the run's arguments, but {arguments}")
    known: dict[str, Any] = flattened(arguments) | arguments
    row = Row(known | {"run": run, "run_args": known}, f'the run "{run}"')
    text = render(setting, row, "tokens_per_step").strip()
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UserError(f'tokens_per_step gives "{text:.60}" for {row.place}, not a positive number')


def missing_positions(run: Run, config: Config, passed_over: Mapping[str, set[int]]) -> list[str]:
    """Warn of checkpoints that lack what `x_axis` or `select` goes by.

    `passed_over` has the steps that `select` could not place, by what it goes by.
    """
    warnings = []
    whole = [each for each in run.checkpoints.values() if each.record.versions]
    unplaced = {c.step for c in whole if not c.superseded and c.position(config.x_axis) is None}
    needs = [(f"`select` counts in {axis}", axis, steps) for axis, steps in passed_over.items()]
    if not run.is_reference:
        needs.append((f"x_axis is {config.x_axis}", config.x_axis, unplaced))
    for need, axis, steps in needs:
        if steps:
            problem = f"{need}, and {run.name} has none at step {some_of(sorted(steps))}"
            if need.startswith("x_axis"):
                problem += ", so charts and trackers leave that out"
            hints = [run.why_no_tokens or "", _REMEDY] if axis == "tokens" else []
            warnings.append(str(UserError(problem, *filter(None, hints))))
    return warnings
