"""Finding the files of local judges. A judge's files are part of the key of what it grades."""

import os
from dataclasses import replace

from ckpteval.checkpoints.hub import local_folder
from ckpteval.checkpoints.listing import list_folder
from ckpteval.checkpoints.model_files import FILES_OF
from ckpteval.checkpoints.parts import parts_in
from ckpteval.config.project import Project
from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError
from ckpteval.core.files import Stamp
from ckpteval.core.records import ABSENT, Location, PlannedCheckpoint
from ckpteval.core.settings import ModelSettings
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.layouts.base import Candidate, Incomplete
from ckpteval.layouts.tensor_files import sample_digest
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG, weights_of
from ckpteval.tasks.judge import Judge, judge_of

# Reading all of a large judge would keep the hold waiting. So many samples of each file still
# reach every weight matrix that fine-tuning changes.
_SAMPLES = 512


def with_judges(project: Project) -> Project:
    """Return the project with `PlannedTask.judge` set for each task that has a judge."""
    tasks, stamps = dict(project.tasks), dict(project.stamps)
    for name, task in project.tasks.items():
        if task.judge is None and (judge := judge_of(project.config.tasks[name])):
            try:
                model = None if judge.url else _local_model(judge)
            except UserError as error:
                raise UserError(f"{project.source.locate(('tasks', name))}: {error}") from None
            stamps |= model.locations[0].stamps if model else {}
            tasks[name] = task.model_copy(update={"judge": judge.planned(task.key, model)})
    is_unchanged = all(tasks[name] is task for name, task in project.tasks.items())
    return project if is_unchanged else replace(project, tasks=tasks, stamps=stamps)


@cached_by_stamp(8)
def _digest_of(weights: dict[str, Stamp]) -> str:
    return sample_digest(weights, _SAMPLES)


def _local_model(judge: Judge) -> PlannedCheckpoint:
    folder = os.path.abspath(local_folder(judge.model, "judge.model", weights=True))
    remedy = "name a folder that `ckpteval save` or save_pretrained wrote, or give the API's `url`"
    found = parts_in(folder)
    if not (found and {"config", "tokenizer"} <= found.digests.keys()):
        raise UserError(f"judge.model: {judge.model} lacks a config.json or a tokenizer", remedy)
    if ADAPTER_CONFIG in found.files:
        raise UserError(f"judge.model: {judge.model} holds an adapter, not a whole model", remedy)
    try:
        files = list_folder(folder)[0]
        names = weights_of(Candidate(folder, "", folder, files, folder)).weights
        weights = {f"{folder}/{name}": files[name] for name in names}
        stamp, content = digest(["judge", weights]), _digest_of(weights)
    except (Incomplete, OSError) as error:
        raise UserError(f"judge.model: {judge.model} is unusable: {error}", remedy) from None
    location = Location(
        path=folder,
        run_dir=folder,
        weights=list(weights),
        parts={"config": folder, "tokenizer": folder},
        stamps=weights | found.stamps(FILES_OF["config"] | FILES_OF["tokenizer"]),
    )
    inputs = {n: found.digests.get(n, ABSENT) for n in ("config", "tokenizer", "chat_template")}
    return PlannedCheckpoint(
        run=judge.model,
        step=0,
        epoch=None,
        checkpoint=folder,
        model_type="hf",
        model=ModelSettings(dtype=judge.dtype),
        base=None,
        locations=[location],
        weights_stamp=stamp,
        inputs=inputs | {"weights": content},
        state=stamp,
        logged={},
        only_trainable=False,
        tasks=[],
    )
