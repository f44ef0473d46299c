"""Dividing one checkpoint's work among several jobs, where job slots would otherwise be idle."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from ckpteval.checkpoints.catalog import Key
from ckpteval.config.project import Project
from ckpteval.core.parts import share_done
from ckpteval.core.records import PlannedCheckpoint, Share
from ckpteval.core.settings import Resources
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import Weights
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.planning.timings import Timings
from ckpteval.tasks import workload
from ckpteval.tasks.base import Task, WholeTask
from ckpteval.tasks.perplexity import Perplexity

_START_UP_HERE, _START_UP_ON_A_CLUSTER = 10.0, 30.0  # seconds, before the weights are read
_BYTES_PER_SECOND = 1e9
# These serve only until a task has been timed. A token costs two operations for each weight.
_OPERATIONS_PER_THREAD, _OPERATIONS_PER_GPU = 50e9, 100e12
_WEIGHTS_WORTH_OF_OVERHEAD = 500_000
_UNSEEN_EXAMPLES, _TOKENS_PER_UNSEEN_EXAMPLE = 1000, 200
_EXAMPLES_SAMPLED = 100


@dataclass(frozen=True)
class Load:
    """The seconds that each of a checkpoint's pending tasks would take in one job."""

    divisible: dict[str, float]
    whole: dict[str, float]

    def seconds(self) -> float:
        return sum(self.divisible.values()) + sum(self.whole.values())

    def longest_job(self, jobs: int) -> float:
        return max([self.seconds() / jobs, *self._deal_whole(jobs)[1]])

    def shares(self, planned: PlannedCheckpoint, group: str, jobs: int) -> list[PlannedCheckpoint]:
        """Deal out the whole tasks, and divide the examples so that the jobs end together."""
        names, seconds = self._deal_whole(jobs)
        level = min(
            (sum(self.divisible.values()) + sum(sorted(seconds)[:number])) / number
            for number in range(1, jobs + 1)
        )
        room = [max(0.0, level - each) for each in seconds]
        ends = [sum(room[:number]) / (sum(room) or 1) for number in range(jobs + 1)]
        shares = []
        for job, own in enumerate(names):
            own = [*own, *self.divisible] if room[job] else own
            share = Share(group=group, number=job, count=jobs, start=ends[job], end=ends[job + 1])
            tasks = {
                "tasks": [name for name in planned.tasks if name in own],
                "hash_for": [name for name in planned.hash_for if name in own],
            }
            shares.append(planned.model_copy(update={"share": share, **tasks}))
        return shares

    def _deal_whole(self, jobs: int) -> tuple[list[list[str]], list[float]]:
        names, seconds = [list[str]() for _ in range(jobs)], [0.0] * jobs
        for name in sorted(self.whole, key=lambda name: -self.whole[name]):
            job = seconds.index(min(seconds))
            names[job].append(name)
            seconds[job] += self.whole[name]
        return names, seconds


def divide(
    project: Project,
    machine: Machine,
    resources: Resources,
    statuses: list[CheckpointStatus],
    weights: Mapping[Key, Weights],
    timings: Timings,
    spare: int,
) -> dict[Key, tuple[Load, int]]:
    """Give spare job slots to the checkpoints that would end last. Return each one's job count."""
    on_gpu, tokens = machine.gives_gpu(resources), cache(partial(_tokens_in, project))
    slots, examples_in = len(statuses) + spare, partial(_examples_in, project)
    threads = machine.threads(resources, slots, slots)
    speed = _OPERATIONS_PER_GPU if on_gpu else _OPERATIONS_PER_THREAD * threads

    def load_of(status: CheckpointStatus) -> Load:
        load, size = Load({}, {}), weights[status.key].values + _WEIGHTS_WORTH_OF_OVERHEAD
        for name in status.tasks_in(State.PENDING):
            outcome, is_whole = status.outcomes[name], examples_in(name) < 2
            seconds = timings.of_task(status, name) if outcome.work == "evaluate" else 0.0
            if seconds is None:
                seconds = 2 * size * tokens(name) / speed
            can_divide = outcome.work == "evaluate" and share_done(outcome.parts) < 1
            # No task is free, so each job that gets only quick ones still gets some.
            (load.divisible if can_divide and not is_whole else load.whole)[name] = seconds + 1e-3
        return load

    def gains_by_another(key: Key) -> bool:
        load, more = loads[key], jobs[key] + 1
        if more > len(load.whole) + max(map(examples_in, load.divisible), default=0):
            return False
        if resources.jobs_per_checkpoint != "auto":
            return more <= resources.jobs_per_checkpoint
        # Each job must work for as long as it takes to start, and must shorten the wait.
        start_up = _START_UP_HERE if machine.cluster_jobs is None else _START_UP_ON_A_CLUSTER
        start_up += weights[key].loaded(on_gpu=on_gpu) / _BYTES_PER_SECOND
        is_sooner = load.longest_job(more) < 0.99 * load.longest_job(jobs[key])
        return is_sooner and load.seconds() / more >= start_up

    evaluated = (s for s in statuses if any(o.work == "evaluate" for o in s.outcomes.values()))
    loads = {status.key: load_of(status) for status in evaluated}
    jobs = dict.fromkeys(loads, 1)
    for _ in range(spare):
        if gaining := list(filter(gains_by_another, loads)):
            jobs[max(gaining, key=lambda key: loads[key].longest_job(jobs[key]))] += 1
    return {key: (loads[key], number) for key, number in jobs.items() if number > 1}


def _examples_in(project: Project, name: str) -> int:
    """Count the examples into which a task can be divided, or guess where only a job can."""
    task = project.config.tasks[name]
    if isinstance(task, WholeTask):
        return 1
    prepared = task.example_count(project.examples[name])
    if _is_listed(task) or prepared > 1:
        return prepared
    return getattr(task, "limit", 0) or _UNSEEN_EXAMPLES


def _is_listed(task: Task) -> bool:
    """Whether the controller has the task's examples. Otherwise only a job knows them."""
    # A job only cuts a perplexity task's token files into windows.
    return isinstance(task, Perplexity) or type(task).examples_for is Task.examples_for


def _tokens_in(project: Project, name: str) -> float:
    """Estimate a task's size from a few of its examples. A prefix that all share is free."""
    task, examples = project.config.tasks[name], project.examples[name]
    if isinstance(task, WholeTask):
        return 0.0
    if not _is_listed(task):
        return _examples_in(project, name) * _TOKENS_PER_UNSEEN_EXAMPLE
    sampled = list(map(task.requests, examples[:: max(1, len(examples) // _EXAMPLES_SAMPLED)]))
    shared = len(os.path.commonprefix(list(map(workload.opening, sampled))))  # noqa: RUF071
    mean = sum(map(workload.size_of, sampled)) / len(sampled) - shared
    return (shared + mean * len(examples)) / workload.CHARACTERS_PER_TOKEN
