"""Describing a pending checkpoint to a job."""

import os
from typing import Any

from ckpteval.controller.hold import Hold
from ckpteval.controller.parts import CONFIG_FILES, TOKENIZER_FILES
from ckpteval.controller.project import Project
from ckpteval.controller.runs import Run
from ckpteval.controller.status import CheckpointStatus, State, failure_state
from ckpteval.core.records import Location, Member


def member_for(project: Project, hold: Hold, status: CheckpointStatus) -> Member:
    run, step = status.run, status.step
    sighting = run.history.steps[step]
    owed = {task: o.work for task, o in status.outcomes.items() if o.state == State.PENDING}
    places = [(sighting.folder, run.history.run_dir)]
    if step in run.held:
        places.insert(0, (str(hold.folder((run.name, step))), str(hold.run_dir(run.name))))
    runs_user_code = any(project.config.tasks[task].RUNS_USER_CODE for task in owed)
    return Member(
        run=run.name,
        step=step,
        epoch=sighting.epoch,
        checkpoint=sighting.path,
        model_type=run.model.type or sighting.contents.model_type,
        fast=run.model.fast,
        locations=[_location(run, step, folder, run_dir) for folder, run_dir in places],
        weights_stamp=run.history.weights_stamp(step),
        inputs=run.inputs(step),
        state=failure_state(run, step),
        run_args=_run_args(run, step, places[0][0]) if runs_user_code else {},
        tasks=[task for task, work in owed.items() if work != "hash"],
        hash_for=[task for task, work in owed.items() if work == "hash"],
    )


def _location(run: Run, step: int, folder: str, run_dir: str) -> Location:
    """The checkpoint as it is found when its files are in `folder`, and its run's in `run_dir`."""
    sighting, parts = run.history.steps[step], run.parts.get(step, {})
    # Absolute, since users' code may change the working directory.
    folder, run_dir = os.path.abspath(folder), os.path.abspath(run_dir)
    weights = {f"{folder}/{name}": stamp for name, stamp in sighting.weights.items()}
    stamps, folders = dict(weights), {}
    for name, files in (("config", CONFIG_FILES), ("tokenizer", TOKENIZER_FILES)):
        if supplier := parts.get(name):
            elsewhere = run_dir if supplier.folder == run.history.run_dir else supplier.folder
            folders[name] = folder if supplier is sighting.own else os.path.abspath(elsewhere)
            stamps |= supplier.at(folders[name]).stamps(files)
    is_file = sighting.path != sighting.folder
    return Location(
        path=os.path.join(folder, os.path.basename(sighting.path)) if is_file else folder,
        run_dir=run_dir,
        weights=list(weights),
        config=folders.get("config"),
        tokenizer=folders.get("tokenizer"),
        stamps=stamps,
    )


def _run_args(run: Run, step: int, folder: str) -> dict[str, Any] | str:
    supplier = run.parts.get(step, {}).get("run_args")
    if supplier is None:
        return {}
    if supplier is run.history.steps[step].own and os.path.isdir(folder):
        supplier = supplier.at(folder)
    try:
        return supplier.run_args()
    except ValueError as error:
        return str(error)
