"""Describing a pending checkpoint in a job's file: its tasks, and where its files can be read."""

import os
from collections.abc import Iterable

from ckpteval.checkpoints.catalog import Key
from ckpteval.checkpoints.hold import HeldCopy
from ckpteval.checkpoints.model_files import FILES_OF
from ckpteval.core.records import Job, Location, PlannedCheckpoint
from ckpteval.planning.status import CheckpointStatus, State


def planned_checkpoint(
    status: CheckpointStatus, held: HeldCopy | None, race: str | None = None
) -> PlannedCheckpoint:
    run, checkpoint = status.run, status.checkpoint
    record, model = checkpoint.record, checkpoint.model
    pending = {task: status.outcomes[task].work for task in status.tasks_in(State.PENDING)}
    locations = [_location(status, record.folder, checkpoint.run_dir)]
    if held:
        copy = _location(status, held.folder, held.run_dir)
        stamps = {path: held.stamps.get((path, each), each) for path, each in copy.stamps.items()}
        locations.insert(0, copy.model_copy(update={"stamps": stamps}))
    inputs = dict(checkpoint.inputs)
    if record.held_weights == "unproved":  # the job then hashes what it reads
        inputs.pop("weights", None)
    return PlannedCheckpoint(
        run=run.name,
        step=checkpoint.step,
        epoch=record.epoch,
        checkpoint=record.path,
        model_type=model.type if model else record.contents.model_type,
        model=run.model,
        base=model.base if model else None,
        locations=locations,
        weights_stamp=checkpoint.weights_stamp,
        inputs=inputs,
        state=run.failure_state(checkpoint),
        logged=record.contents.logged,
        only_trainable=record.contents.only_trainable,
        tasks=[task for task, work in pending.items() if work != "hash"],
        hash_for=[task for task, work in pending.items() if work == "hash"],
        outdated=list(status.stored.corrected),
        race=race,
    )


def checkpoints_in(jobs: Iterable[Job]) -> list[Key]:
    """Each checkpoint of these jobs once, although several may share it."""
    return list(dict.fromkeys((each.run, each.step) for job in jobs for each in job.checkpoints))


def _location(status: CheckpointStatus, folder: str, run_dir: str) -> Location:
    """The checkpoint's paths when its files are in `folder`, and its run's are in `run_dir`."""
    record, model = status.checkpoint.record, status.checkpoint.model
    # The paths are absolute, since users' code may change the working directory.
    folder, run_dir = os.path.abspath(folder), os.path.abspath(run_dir)
    weights = {f"{folder}/{name}": stamp for name, stamp in record.weights.items()}
    stamps, parts = weights | (model.code if model else {}), {}
    for name, supplier in model.parts.items() if model else ():
        elsewhere = run_dir if supplier.folder == status.checkpoint.run_dir else supplier.folder
        if supplier is record.own or supplier is record.inner:
            elsewhere = os.path.join(folder, os.path.relpath(supplier.folder, record.folder))
        there = supplier.at(os.path.abspath(elsewhere))
        parts[name] = there.path
        stamps |= there.stamps(FILES_OF[name])
    if base := status.checkpoint.base:
        stamps |= base.weights
    is_file = record.path != record.folder
    return Location(
        path=os.path.join(folder, os.path.basename(record.path)) if is_file else folder,
        run_dir=run_dir,
        weights=list(weights),
        parts=parts,
        stamps=stamps,
    )
