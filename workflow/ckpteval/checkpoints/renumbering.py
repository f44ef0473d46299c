"""Reading a run's names together, and noticing the known steps that the names no longer give.

That happens when further names show which number rises, when the `step` key changes, and to the
histories of releases that read names less well.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckpteval.checkpoints.discovery import Found
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.checkpoints.search import AN_AVERAGE, is_unasked_average
from ckpteval.config.sources import Reference, Source
from ckpteval.core.paths import restored
from ckpteval.core.s3 import is_remote
from ckpteval.core.store import Store
from ckpteval.layouts import LAYOUTS, RANK_FOLDER, layout_of_file, layout_of_folder
from ckpteval.layouts.base import Contents
from ckpteval.layouts.naming import is_step_folder
from ckpteval.layouts.steps import ParsedName, parse_name, parse_names


class Misread(NamedTuple):
    """A step in the history that is not its checkpoint's."""

    reason: str
    step: int | None = None


def epoch_of(reading: ParsedName, contents: Contents) -> float | None:
    return contents.epoch if reading.epoch is None else reading.epoch


def step_of(reading: ParsedName, contents: Contents, counts: str | None = "step") -> int | None:
    """The checkpoint's place on the curve of a run that `counts` steps or epochs."""
    epoch, named = epoch_of(reading, contents), reading.step
    if counts == "epoch":
        return None if epoch is None or epoch < 0 else round(epoch)
    if reading.may_be_size and named is not None and contents.step is not None:
        # Trainers differ by one in how they count.
        agrees = (abs(named - own) <= 1 for own in (contents.step, epoch) if own is not None)
        named = named if any(agrees) else None
    guess = reading.guess if epoch is None else None
    return next((n for n in (named, contents.step, guess) if n is not None), None)


def reread(
    history: History, found: list[Found], sources: Sequence[Source]
) -> tuple[list[Found], dict[int, Misread]]:
    """Read the run's names together. Returns what was found, and the history's wrong steps.

    The names of deleted checkpoints count too, so that a deletion changes no reading.
    """
    if not sources or isinstance(sources[0], Reference):
        return found, {}
    names = {step: _named_by(r, history.folder_of(r)) for step, r in history.steps.items()}
    known = {step: name for step, name in names.items() if name is not None}
    times = {item.candidate.named_by: item.candidate.last_change for item in found}
    times |= {name: history.steps[step].version.saved_at for step, name in known.items()}
    patterns = {source.step for source in sources}
    readings = parse_names(times)
    if patterns != {None}:
        # Of a checkpoint that is gone, it is not known which source named it.
        readings = {n: parse_name(n, *patterns) for n in times} if len(patterns) == 1 else {}
        readings |= {item.candidate.named_by: item.reading for item in found}
    found = [
        Found(i.candidate, i.run, i.run_dir, readings[i.candidate.named_by], i.sources)
        for i in found
    ]
    return found, _misread(history, {s: readings[n] for s, n in known.items() if n in readings})


def renumber(
    history: History, found: list[Found], misread: dict[int, Misread], store: Store, hold: Hold
) -> dict[int, Misread]:
    """Give each misread checkpoint the step that it has now. Returns the steps that stay wrong.

    Its results stay at the old step, as stale ones, since a task may have read the step.
    """
    before, on_disk = dict(history.steps), {item.candidate.path for item in found}
    hold.reclaim(history)
    moves: dict[int, int] = {}
    for old, (_, new) in misread.items():
        is_free = new not in moves.values() and (new not in before or new in misread)
        has_weights = before[old].path in on_disk or hold.has((history.run, old), before[old])
        if new is not None and is_free and (has_weights or not store.readings(history.run, old)):
            moves[old], history.steps[new] = new, before[old]
    hold.renumber(history.run, moves)
    return {step: misread[step] for step in misread.keys() - moves.values()}


def moved_to_other_runs(
    history: History, sources: Sequence[Source], runs: Mapping[str, list[Found]]
) -> dict[int, Misread]:
    """The history remembers them, or they would come back when the trainer deletes them."""
    folder, name = os.path.split(next((each.path for each in history.steps.values()), ""))
    # Earlier releases took Megatron's mp_rank_00/ and LitGPT's final/ for runs.
    is_rank = RANK_FOLDER.fullmatch(os.path.basename(folder))
    was_no_run = is_rank or (layout_of_file(name) == "litgpt" and history.run not in runs)
    is_step = is_step_folder(os.path.basename(history.run_dir))
    may_have_moved = is_step or was_no_run or history.folders
    if not (may_have_moved or history.moved or any(source.run for source in sources)):
        return {}
    ours, steps = set(map(id, sources)), {each.path: s for s, each in history.steps.items()}
    if is_rank and history.run not in runs:
        steps = {os.path.dirname(os.path.dirname(path)): step for path, step in steps.items()}
    for item in runs.get(history.run, ()):
        steps.pop(item.candidate.path, None)
    elsewhere = (item for name in sorted(runs, reverse=True) if steps for item in runs[name])
    history.moved = {path: run for path, run in history.moved.items() if path in steps} | {
        path: item.run
        for item in elsewhere
        if (path := item.candidate.path) in steps and not ours.isdisjoint(map(id, item.sources))
    }
    moved = history.moved.items()
    return {steps[path]: Misread(f"{path} now belongs to the run {run}") for path, run in moved}


def averages_taken_for_steps(history: History, sources: Sequence[Source]) -> dict[int, Misread]:
    """Earlier releases evaluated OLMo-core's step100-merged as the step 100."""
    found, is_average = {}, LAYOUTS["olmo_core"].is_average
    for step, record in history.steps.items():
        if sources and record.layout == "distributed" and is_average(record.path):
            layout = layout_of_folder(name := os.path.basename(record.path), record.files)
            if all(is_unasked_average(source, layout, name) for source in sources):
                found[step] = Misread(f"{record.path} is {AN_AVERAGE}")
    return found


def _misread(history: History, readings: dict[int, ParsedName]) -> dict[int, Misread]:
    records = history.steps
    if readings and history.counts == "epoch":
        if all(reading.step is not None for reading in readings.values()):
            history.counts = "step"
    elif any(reading.epoch is not None for reading in readings.values()) and all(
        records[step].layout and step_of(reading, records[step].contents) is None
        for step, reading in readings.items()
    ):
        history.counts = "epoch"
    misread = {}
    for step, reading in readings.items():
        record = records[step]
        now = step_of(reading, record.contents, history.counts)
        # Where only results tell of a checkpoint, its file may have had a step of its own.
        is_sure = record.layout or (reading.step is not None and not reading.may_be_size)
        if now != step and is_sure:
            gives = "no step" if now is None else f"step {now}"
            misread[step] = Misread(f"the name of {record.path} now gives {gives}", now)
    return misread


def _named_by(record: CheckpointRecord, run_dir: str) -> str | None:
    """The part of its path that lies directly in the run. None if the run has moved since."""
    run = os.path.normpath(run_dir)
    if os.path.dirname(record.path) == run != ".":  # most are, and making Paths is slow
        return record.path
    path = Path(record.path)
    for each in (path, *path.parents):
        if str(each.parent) in (run, os.path.normpath(f"{run}/checkpoints")):
            return restored(each) if is_remote(record.path) else str(each)
    return None
