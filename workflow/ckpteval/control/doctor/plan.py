"""What the doctor's job asks for, and which paths it is to look for."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from huggingface_hub import constants

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.checkpoints.scan import Scanner
from ckpteval.config.project import Project
from ckpteval.config.schema import Config
from ckpteval.control.active_jobs import new_job_id
from ckpteval.core.diagnosis import DoctorJob, SharedPaths
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.s3 import is_remote
from ckpteval.core.store import Store
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import mem_mb_for, weights_of

_SAMPLE = 20


def make_job(project: Project, machine: Machine, scratch: Store) -> DoctorJob:
    """The job asks for the first source's resources, so that Slurm treats it like a real one."""
    config, newest = project.config, list(_newest_checkpoints(project))
    source = config.checkpoints[0]
    resources = config.resources_for(source)
    weights = (weights_of(run, each) for run, each in newest if source in run.sources)
    needed = [each.host_memory(on_gpu=machine.gives_gpu(resources)) for each in weights]
    sized = {
        "threads": machine.threads(resources, machine.slots(resources), 1),
        "mem_mb": mem_mb_for(resources, max(needed, default=0)),
    }
    return DoctorJob(
        id=new_job_id(),
        output=str(scratch.output.absolute()),
        rank=0,
        resources=resources.model_copy(update=sized),
        needs_weights=True,
        on_cluster=machine.cluster_jobs is not None,
        shared_gpus=machine.gpus,
        tasks={},
        key_variables=project.config.key_variables(),
        checkpoints=[],
        arguments={},
        shared=[_checkpoints(config, newest), _output(project), _model_cache(config, newest)],
        settle=max(each.settle for each in config.checkpoints),
    )


def _newest_checkpoints(project: Project) -> Iterator[tuple[Run, Checkpoint]]:
    """None where finding them needs a download, or has a problem that is for `check` to report."""
    constants.HF_HUB_OFFLINE = True  # for this process alone, so the job's environment is as usual
    try:
        runs = Scanner(project.store).scan(project).runs.values()
    except UserError:
        return
    for run in (run for run in runs if not run.average_of):
        yield from [(run, each) for each in run.checkpoints.values() if each.is_present][-1:]


def _checkpoints(config: Config, newest: list[tuple[Run, Checkpoint]]) -> SharedPaths:
    # Jobs read a bucket's checkpoints from the hold, which the check of the output covers.
    on_disk = (source.path for source in config.checkpoints if not is_remote(source.path))
    paths = (Path(path).expanduser().parts for path in on_disk)
    roots = [Path(*takewhile(lambda part: not glob.has_magic(part), each)) for each in paths]
    records = [each.record for _, each in newest if not each.is_remote][:_SAMPLE]
    files = [os.path.abspath(f"{s.folder}/{name}") for s in records for name in s.weights]
    folders = _listed([*roots, *(each.run_dir for each in records)])
    found = f"the node can read the newest checkpoint of {count(len(records), 'run')}"
    seen = f"the node sees {some_of(folders)}" if folders else "jobs read downloads in the hold"
    return SharedPaths(
        check="checkpoints",
        summary=found if files else f"none was tried; {seen}",
        remedy="save the checkpoints on a file system that the nodes mount under the same path",
        folders=folders,
        files=files,
    )


def _output(project: Project) -> SharedPaths:
    folders = _listed(filter(None, (project.store.output, project.config.hold.dir)))
    return SharedPaths(
        check="output",
        summary=f"the node sees {some_of(folders)}",
        remedy="put `output` and `hold.dir` on a file system that the nodes mount",
        folders=folders,
        files=[],
    )


def _model_cache(config: Config, newest: list[tuple[Run, Checkpoint]]) -> SharedPaths:
    """Also the local folders from which base models and tokenizers are taken."""
    models = (source.model for source in config.sources())
    named = [path for model in models for path in (model.base, model.tokenizer) if path]
    named += [reference.path for reference in config.references.values()]
    local = [path for path in map(os.path.expanduser, named) if os.path.exists(path)]
    bases = [each.base for _, each in newest[:_SAMPLE] if each.base]
    folders = _listed([constants.HF_HUB_CACHE, *local])
    return SharedPaths(
        check="model cache",
        summary=f"the node sees {some_of(folders)}",
        remedy="on the login node, set HF_HOME to a folder that the nodes mount, and keep base "
        "models and tokenizers on such a file system too",
        folders=folders,
        files=sorted({path for base in bases for path in base.weights}),
    )


def _listed(paths: Iterable[str | Path]) -> dict[str, list[str]]:
    """For a folder that does not exist yet, the one in which it will be made."""
    absolute = (Path(os.path.abspath(os.path.expanduser(path))) for path in paths)
    folders = (next(filter(os.path.isdir, (path, *path.parents))) for path in absolute)
    readable = (folder for folder in folders if os.access(folder, os.R_OK))
    return {str(folder): os.listdir(folder)[:_SAMPLE] for folder in readable}
