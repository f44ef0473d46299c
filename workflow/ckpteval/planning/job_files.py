"""Describing a pending checkpoint in a job's file: its tasks, and where its files can be read."""

import os
from collections.abc import Iterable, Mapping

from ckpteval.checkpoints.catalog import Checkpoint, Key, Run
from ckpteval.checkpoints.hold import HeldCopy
from ckpteval.checkpoints.model_files import FILES_OF, NAMED_TEMPLATE
from ckpteval.checkpoints.parts import RunArgs
from ckpteval.checkpoints.start import BASE
from ckpteval.core.records import Job, Location, PlannedCheckpoint
from ckpteval.core.settings import ModelSettings
from ckpteval.layouts.sizes import main_dtype_in
from ckpteval.layouts.unknown import UNKNOWN
from ckpteval.planning.status import CheckpointStatus, State


def planned_checkpoint(
    status: CheckpointStatus, held: Mapping[Key, HeldCopy], race: str | None = None
) -> PlannedCheckpoint:
    pending = {task: status.outcomes[task].work for task in status.tasks_in(State.PENDING)}
    work = {
        "state": status.run.failure_state(status.checkpoint),
        "tasks": [task for task, work in pending.items() if work != "hash"],
        "hash_for": [task for task, work in pending.items() if work == "hash"],
        "reads_weights": set(pending.values()) != {"read"},
        "outdated": list(status.stored.corrected),
        "race": race,
        "dtype_on_gpu": _trained_dtype(status.run) if status.checkpoint.is_start else None,
    }
    return _without_work(status.checkpoint, held).model_copy(update=work)


def _trained_dtype(run: Run) -> str | None:
    """The first result fixes a run's dtype, so its start must not bring one of its own."""
    own = [c for c in run.checkpoints.values() if c.is_readable and not c.is_start]
    if run.dtype or not own:
        return None
    if base := own[-1].base:
        return main_dtype_in(list(base.weights), None)
    record = own[-1].record
    folder = record.folder if own[-1].is_present else own[-1].held_in
    return main_dtype_in([f"{folder}/{name}" for name in record.weights], run.model.weights_key)


def arguments_for(statuses: Iterable[CheckpointStatus]) -> dict[str, RunArgs]:
    """The trainers' arguments that these checkpoints need, by their digests."""
    keys = ((s.run, c.inputs.get("run_args")) for s in statuses for c in s.checkpoint.read_from)
    return {key: run.arguments_by_digest.get(key, {}) for run, key in keys if key}


def _without_work(checkpoint: Checkpoint, held: Mapping[Key, HeldCopy]) -> PlannedCheckpoint:
    record, model, inputs = checkpoint.record, checkpoint.model, dict(checkpoint.inputs)
    members, newest = [_without_work(m, held) for m in checkpoint.members], checkpoint.read_from[-1]
    if any(each.record.held_weights == "unproved" for each in checkpoint.read_from):
        inputs.pop("weights", None)  # the job then hashes what it reads
    return PlannedCheckpoint(
        run=checkpoint.run,
        step=checkpoint.step,
        epoch=record.epoch,
        checkpoint=record.path,
        model_type=model.type if model else record.contents.model_type,
        model=model.settings if model else ModelSettings(),
        base=model.base if model else None,
        locations=members[-1].locations if members else _locations(checkpoint, held),
        weights_stamp=checkpoint.weights_stamp,
        inputs=inputs,
        state="",
        logged=record.contents.logged,
        only_trainable=newest.record.contents.only_trainable,
        tasks=[],
        is_base=bool(checkpoint.tokenizer_from)
        and any(s.start == BASE for s in checkpoint.sources),
        is_unknown_format=newest.record.layout == UNKNOWN,
        members=members,
    )


def checkpoints_in(jobs: Iterable[Job]) -> list[Key]:
    """Each checkpoint of these jobs once, although several may share it."""
    return list(dict.fromkeys((each.run, each.step) for job in jobs for each in job.checkpoints))


def _locations(checkpoint: Checkpoint, held: Mapping[Key, HeldCopy]) -> list[Location]:
    locations = [_location(checkpoint, checkpoint.record.folder, checkpoint.run_dir)]
    if kept := held.get(checkpoint.key):
        copy = _location(checkpoint, kept.folder, kept.run_dir)
        stamps = {path: kept.stamps.get((path, each), each) for path, each in copy.stamps.items()}
        locations.insert(0, copy.model_copy(update={"stamps": stamps}))
        if checkpoint.is_remote:
            del locations[-1]
    if lender := checkpoint.tokenizer_from:
        return [_with_tokenizer_of(each, locations[-1]) for each in _locations(lender, held)]
    return locations


def _with_tokenizer_of(lender: Location, own: Location) -> Location:
    folder = lender.parts["tokenizer"]
    names = {path: os.path.relpath(path, folder) for path in lender.stamps}
    stamps = {
        path: lender.stamps[path]
        for path, name in names.items()
        if name in FILES_OF["tokenizer"] or NAMED_TEMPLATE.fullmatch(name)
    }
    return own.model_copy(
        update={"parts": own.parts | {"tokenizer": folder}, "stamps": own.stamps | stamps}
    )


def _location(checkpoint: Checkpoint, folder: str, run_dir: str) -> Location:
    """The checkpoint's paths when its files are in `folder`, and its run's are in `run_dir`."""
    record, model = checkpoint.record, checkpoint.model
    # The paths are absolute, since users' code may change the working directory.
    folder, run_dir = os.path.abspath(folder), os.path.abspath(run_dir)
    weights = {f"{folder}/{name}": stamp for name, stamp in record.weights.items()}
    stamps, parts = weights | (model.code if model else {}), {}
    for name, supplier in model.parts.items() if model else ():
        elsewhere = run_dir if supplier.folder == checkpoint.run_dir else supplier.folder
        if supplier is record.own or supplier is record.inner:
            elsewhere = os.path.join(folder, os.path.relpath(supplier.folder, record.folder))
        there = supplier.at(os.path.abspath(elsewhere))
        parts[name] = there.path
        stamps |= there.stamps(FILES_OF[name])
    if base := checkpoint.base:
        stamps |= base.weights
    return Location(
        path=checkpoint.path_in(folder),
        run_dir=run_dir,
        weights=list(weights),
        parts=parts,
        stamps=stamps,
    )
