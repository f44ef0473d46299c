"""Describing a pending checkpoint to a job."""

import os

from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.model_files import FILES_OF
from ckpteval.checkpoints.runs import Run
from ckpteval.core.records import Location, PlannedCheckpoint
from ckpteval.planning.status import CheckpointStatus, State, failure_state


def member_for(hold: Hold, status: CheckpointStatus) -> PlannedCheckpoint:
    run, step = status.run, status.step
    sighting = run.history.steps[step]
    owed = {task: o.work for task, o in status.outcomes.items() if o.state == State.PENDING}
    locations = [_location(run, step, sighting.folder, run.history.run_dir)]
    if step in run.held:
        held = _location(run, step, str(hold.folder(status.key)), str(hold.run_dir(run.name)))
        stamps = hold.as_held(status.key, held.stamps)
        locations.insert(0, held.model_copy(update={"stamps": stamps}))
    inputs = run.inputs(step)
    if sighting.held_weights == "unproved":  # the job then hashes what it reads
        inputs.pop("weights", None)
    recipe = run.recipes.get(step)  # a run that the config no longer names is only scored again
    return PlannedCheckpoint(
        run=run.name,
        step=step,
        epoch=sighting.epoch,
        checkpoint=sighting.path,
        model_type=recipe.model_type if recipe else sighting.contents.model_type,
        model=run.model,
        base=recipe.base if recipe else None,
        locations=locations,
        weights_stamp=run.history.weights_stamp(step),
        inputs=inputs,
        state=failure_state(run, step),
        logged=sighting.contents.logged,
        only_trainable=sighting.contents.only_trainable,
        tasks=[task for task, work in owed.items() if work != "hash"],
        hash_for=[task for task, work in owed.items() if work == "hash"],
        outdated=list(status.outdated),
    )


def _location(run: Run, step: int, folder: str, run_dir: str) -> Location:
    """The checkpoint as it is found when its files are in `folder`, and its run's in `run_dir`."""
    sighting, recipe = run.history.steps[step], run.recipes.get(step)
    # Absolute, since users' code may change the working directory.
    folder, run_dir = os.path.abspath(folder), os.path.abspath(run_dir)
    weights = {f"{folder}/{name}": stamp for name, stamp in sighting.weights.items()}
    stamps, parts = weights | (recipe.code if recipe else {}), {}
    for name, supplier in recipe.suppliers.items() if recipe else ():
        elsewhere = run_dir if supplier.folder == run.history.run_dir else supplier.folder
        if supplier is sighting.own or supplier is sighting.inner:
            elsewhere = os.path.join(folder, os.path.relpath(supplier.folder, sighting.folder))
        there = supplier.at(os.path.abspath(elsewhere))
        parts[name] = there.path
        stamps |= there.stamps(FILES_OF[name])
    if base := run.base(step):
        stamps |= base.weights
    is_file = sighting.path != sighting.folder
    return Location(
        path=os.path.join(folder, os.path.basename(sighting.path)) if is_file else folder,
        run_dir=run_dir,
        weights=list(weights),
        parts=parts,
        stamps=stamps,
    )
