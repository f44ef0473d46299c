"""The run that `average` adds: at each step, the mean of another run's last few checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.checkpoints.search import is_excluded
from ckpteval.config.sources import Source
from ckpteval.core.digest import digest
from ckpteval.core.records import digest_of_mean
from ckpteval.core.store import Store

MEAN_OF = "the mean of"
"""An average has no path, so its record describes it in words that start with these."""


def sizes_of_averages(run: Run) -> dict[str, int]:
    """The names of the runs that its sources add, each with its number of checkpoints."""
    sizes = (source.average.last for source in run.sources if source.average)
    return {f"{run.name}-avg{size}": size for size in sizes}


def averaged(run: Run, size: int, history: History, store: Store) -> Run:
    """Make the averaged run. Its history is kept, for when the config no longer asks for it."""
    name, series = history.run, members_among(run)
    history.dtype = run.model.dtype
    dtype = history.dtype or store.fixed_dtype(name) or run.dtype
    sources = tuple(s for s in run.sources if s.average and s.average.last == size)
    windows = (series[end - size : end] for end in range(size, len(series) + 1))
    checkpoints = {each[-1].step: mean_of(each, name, sources, dtype) for each in windows}
    history.steps |= {step: each.record for step, each in checkpoints.items()}
    for step in history.steps.keys() - checkpoints.keys():
        why = run.checkpoints[step].superseded if step in run.checkpoints else None
        record = history.steps[step]
        checkpoints[step] = Checkpoint(
            run=name,
            step=step,
            record=record,
            is_gone=True,
            superseded=why or f"{run.name} no longer has {size} checkpoints that end at this step",
            inputs=record.current_inputs(dtype, is_readable=False),
        )
    return replace(
        run,
        name=name,
        folder=str(store.run_dir(name)),  # nothing of it is written beside the trainer's files
        checkpoints=dict(sorted(checkpoints.items())),
        sources=sources,
        dtype=dtype,
        average_of=run,
        average_last=size,
    )


def members_among(run: Run) -> list[Checkpoint]:
    """The checkpoints that are averaged. A deleted one keeps its place, so no average shifts."""
    return [
        each
        for each in run.checkpoints.values()
        if each.record.versions and not (each.superseded or each.is_start)
        if each.is_present or not all(is_excluded(s, each.record.path) for s in run.sources)
    ]


def mean_of(
    members: Sequence[Checkpoint], run: str, sources: tuple[Source, ...], dtype: str | None
) -> Checkpoint:
    """It has the newest member's config and tokenizer, but none of its trainer's numbers."""
    newest, missing = members[-1], [each for each in members if not each.is_readable]
    sketches = [each.record.version.sketch for each in members]
    is_hashed = all(
        "weights" in m.inputs and (m.record.base_weights or not m.base) for m in members
    )
    weights = {
        "sketch": digest(sketches)[:16] if all(sketches) else "",
        "digest": digest_of_mean([each.inputs for each in members]) if is_hashed else None,
    }
    steps = " ".join(str(each.step) for each in members)
    record = CheckpointRecord.empty(f"{MEAN_OF} {newest.run} at steps {steps}", newest.record.epoch)
    record = record.updated(
        inputs={name: each for name, each in newest.record.inputs.items() if name != "logged"},
        contents=record.contents.model_copy(update={"tokens": newest.tokens}),
        tokens_read=True,
        base_weights=newest.record.base_weights,
        versions=[newest.record.version.model_copy(update=weights)],
    )
    is_gone = any(not each.incomplete for each in missing)
    reasons = (f"step {each.step}: {each.incomplete}" for each in missing if not is_gone)
    mixed = None if missing or not all(s.detect_restarts for s in sources) else _why_mixed(members)
    return Checkpoint(
        run=run,
        step=newest.step,
        record=record,
        sources=() if missing or mixed else sources,
        incomplete=next(reasons, mixed),
        is_gone=is_gone,
        asks_for_evaluation=newest.asks_for_evaluation,
        model=newest.model,
        inputs=record.current_inputs(dtype, is_readable=False),
        tokens=newest.tokens,
        run_dir=newest.run_dir,
        members=tuple(members),
    )


def _why_mixed(members: Sequence[Checkpoint]) -> str | None:
    """A training that starts over in the same folder replaces the old checkpoints one by one."""
    for lower, higher in pairwise(members):
        if len(lower.record.versions) > 1 and lower.record.version.follows(higher.record.version):
            return (
                f"step {lower.step} got new weights after step {higher.step} was saved, so they "
                "may be of two trainings; `detect_restarts: false` averages them all the same"
            )
    return None
