"""Gathering the results that wait for a judge into one job for each judge."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from ckpteval.config.project import Project
from ckpteval.core.records import Job, Location, PlannedCheckpoint
from ckpteval.layouts.sizes import count_values
from ckpteval.planning.job_files import planned_checkpoint
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import Weights, mem_mb_for
from ckpteval.planning.packing import newest_first
from ckpteval.planning.status import CheckpointStatus
from ckpteval.tasks.judge import judge_of

_NO_FILES = Location(path="", run_dir="", weights=[], parts={}, stamps={})


def for_next_job(project: Project, status: CheckpointStatus) -> CheckpointStatus:
    """Keep the work that a job may take next: all but judging, or else one local judge's."""
    if not (waiting := status.unjudged()):
        return status
    rest = status.only(lambda _, name: name not in waiting)
    local = {n: j.replies_key for n in waiting if (j := project.tasks[n].judge) and j.model}
    if rest.has_work or not local:
        return rest
    return status.only(lambda _, name: local.get(name) == min(local.values()))


def by_judge(
    project: Project, statuses: Iterable[CheckpointStatus], *, is_local: bool
) -> dict[str, list[PlannedCheckpoint]]:
    """Group the work of the local judges, or of the others, by `PlannedJudge.replies_key`."""
    groups = defaultdict(list)
    for status in newest_first([each for each in statuses if each.unjudged()]):
        own, inputs = defaultdict[str, dict[str, str]](dict), dict[str, str]()
        for name, result in status.unjudged().items():
            if (judge := project.tasks[name].judge) and bool(judge.model) == is_local:
                own[judge.replies_key][name] = result.key
                inputs |= result.inputs
        for key, to_judge in own.items():
            # The job reads only stored text, so it must not mind what becomes of the weights.
            files = {"locations": [_NO_FILES], "base": None, "members": [], "inputs": inputs}
            update = {**files, "tasks": list(to_judge), "hash_for": [], "to_judge": to_judge}
            groups[key].append(planned_checkpoint(status, {}).model_copy(update=update))
    return groups


def pack_for_judges(
    project: Project,
    machine: Machine,
    statuses: Iterable[CheckpointStatus],
    active: Iterable[Job],
    new_id: Callable[[], str],
) -> list[Job]:
    """Make a job for each local judge that has none, so that it is loaded once."""
    busy = {job.replies_key for job in active}
    groups = by_judge(project, statuses, is_local=True)
    return [judge_job(project, machine, groups[key], new_id()) for key in groups if key not in busy]


def judge_job(
    project: Project, machine: Machine, checkpoints: list[PlannedCheckpoint], job_id: str
) -> Job:
    name, resources = checkpoints[0].tasks[0], project.config.resources
    planned, judge = project.tasks[name].judge, judge_of(project.config.tasks[name])
    assert planned and judge
    if planned.model:
        own = judge.resources.model_dump(exclude_unset=True) if judge.resources else {}
        resources = resources.model_copy(update=own)
        needed = _weights_of(planned.model).host_memory(on_gpu=machine.gives_gpu(resources))
        threads = machine.threads(resources, machine.slots(resources, needed), 1)
        update = {"threads": threads, "mem_mb": mem_mb_for(resources, needed)}
        resources = resources.model_copy(update=update)
    return Job(
        id=job_id,
        output=str(project.store.output.absolute()),
        rank=0,
        resources=resources,
        needs_weights=planned.model is not None,
        on_cluster=planned.model is not None and machine.cluster_jobs is not None,
        shared_gpus=machine.gpus,
        tasks={name: task.judged for name, task in project.tasks.items()},
        key_variables=project.config.key_variables(),
        checkpoints=checkpoints,
        arguments={},
    )


def _weights_of(model: PlannedCheckpoint) -> Weights:
    location = model.locations[0]
    stamps = {path: location.stamps[path] for path in location.weights}
    by_width = count_values(model.weights_stamp, stamps, None)
    return Weights.of(by_width, model.model.dtype, built_on_host=False)
