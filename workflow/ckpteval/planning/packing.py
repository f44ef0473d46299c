"""Dividing the pending checkpoints among jobs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ckpteval.checkpoints.catalog import Key
from ckpteval.checkpoints.hold import HeldCopy
from ckpteval.config.project import Project
from ckpteval.config.schema import Config
from ckpteval.config.sources import Source
from ckpteval.core.records import Job, PlannedCheckpoint
from ckpteval.core.settings import Resources
from ckpteval.planning.job_files import arguments_for, planned_checkpoint
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import Weights, mem_mb_for, most_needed
from ckpteval.planning.sharing import divide
from ckpteval.planning.status import CheckpointStatus
from ckpteval.planning.timings import Timings

_USABLE_SHARE = 0.7  # of the time limit: the rest is for start-up and for slower checkpoints
_UNMEASURED_SECONDS = 300.0  # for a checkpoint, until one like it has been timed
_LOCAL_TURN = 600.0  # seconds; a watcher's backlog must not keep new checkpoints waiting
_MOST_CHECKPOINTS = 1000


@dataclass(frozen=True)
class Pending:
    """The checkpoints that need a job, with what was measured of them beforehand."""

    statuses: list[CheckpointStatus]
    weights: Mapping[Key, Weights]
    held: Mapping[Key, HeldCopy]
    timings: Timings
    may_share: bool = True
    """False where jobs that were planned before may have taken the job slots."""
    races: Mapping[Key, str] = field(default_factory=dict)
    """The race's id for each checkpoint that is in one, in the order in which they are to start."""


def pack(
    project: Project,
    machine: Machine,
    pending: Pending,
    new_id: Callable[[], str],
    most: int | None = None,
) -> list[Job]:
    """Divide the checkpoints among jobs, the most urgent first, and return at most `most`."""
    jobs: list[Job] = []
    extra = 0  # the job slots that sharing has taken
    for resources, needs_weights, statuses in _alike(
        project.config, newest_first(pending.statuses, pending.races)
    ):
        on_gpu = machine.gives_gpu(resources)
        largest = most_needed((pending.weights[s.key] for s in statuses), on_gpu=on_gpu)
        slots = machine.slots(resources, largest) if needs_weights else 1
        free = slots if most is None else min(slots, most)
        if resources.checkpoints_per_job == "auto":
            size = _most_per_job(statuses, resources, machine, pending.timings)
            number = min(len(statuses), free * math.ceil(len(statuses) / free / size))
        else:
            number = math.ceil(len(statuses) / resources.checkpoints_per_job)
        spare = min(slots, most or slots) - len(pending.statuses) - extra
        divided = {}
        if spare > 0 and number == len(statuses) and pending.may_share:
            unraced = [status for status in statuses if status.key not in pending.races]
            divided = divide(
                project, machine, resources, unraced, pending.weights, pending.timings, spare
            )
        plans: list[tuple[list[CheckpointStatus], list[PlannedCheckpoint]]] = []
        for hand in _deal(statuses, number, free)[: most and most - len(jobs)]:
            planned = [planned_checkpoint(s, pending.held, pending.races.get(s.key)) for s in hand]
            if hand[0].key in divided:
                load, count = divided[hand[0].key]
                shares = load.shares(planned[0], new_id(), count)
                plans += [(hand, [share]) for share in shares]
                number, extra = number + count - 1, extra + count - 1
            else:
                plans.append((hand, planned))
        threads = machine.threads(resources, slots, number)
        for hand, planned in plans:
            weights = (pending.weights[s.key] for s in hand if needs_weights)
            mem_mb = mem_mb_for(resources, most_needed(weights, on_gpu=on_gpu))
            job = Job(
                id=new_id(),
                output=str(project.store.output.absolute()),
                rank=len(jobs),
                resources=resources.model_copy(update={"threads": threads, "mem_mb": mem_mb}),
                needs_weights=needs_weights,
                on_cluster=needs_weights and machine.cluster_jobs is not None,
                shared_gpus=machine.gpus,
                tasks=project.tasks,
                key_variables=project.config.key_variables(),
                checkpoints=planned,
                arguments=arguments_for(hand),
            )
            jobs.append(job)
    return jobs


def _alike(
    config: Config, statuses: list[CheckpointStatus]
) -> Iterable[tuple[Resources, bool, list[CheckpointStatus]]]:
    """Group the checkpoints by their job's resources, and by whether it reads weights."""
    asked = {id(source): config.resources_for(source) for source in config.sources()}
    keys = {
        source: f"{resources.model_dump_json()} {'mem_mb' in resources.model_fields_set}"
        for source, resources in asked.items()
    }
    groups: dict[tuple[str, bool], tuple[Resources, bool, list[CheckpointStatus]]] = {}
    for status in statuses:
        needs_weights = status.needs_weights
        source = id(source_of(config, status))
        group = groups.setdefault((keys[source], needs_weights), (asked[source], needs_weights, []))
        group[2].append(status)
    return groups.values()


def source_of(config: Config, status: CheckpointStatus) -> Source:
    return (status.checkpoint.sources or status.run.sources or config.checkpoints)[0]


def newest_first(
    statuses: list[CheckpointStatus], raced: Iterable[Key] = ()
) -> list[CheckpointStatus]:
    """Requested checkpoints, then every run's newest, every run's second newest, and so on.

    Within a run, the `raced` checkpoints come first, in the order given.
    """
    places = {key: place for place, key in enumerate(raced)}
    seen: Counter[str] = Counter()
    ranked = []
    for status in sorted(statuses, key=lambda s: (places.get(s.key, math.inf), -s.step)):
        ranked.append((-1 if status.is_requested else seen[status.run.name], status))
        seen[status.run.name] += 1
    return [status for _, status in sorted(ranked, key=lambda pair: pair[0])]


def _most_per_job(
    statuses: list[CheckpointStatus], resources: Resources, machine: Machine, timings: Timings
) -> int:
    if machine.cluster_jobs is not None:
        seconds = resources.runtime * 60 * _USABLE_SHARE
    elif machine.open_ended:
        seconds = _LOCAL_TURN
    else:
        return _MOST_CHECKPOINTS
    estimates = (timings.seconds(status) for status in statuses)
    slowest = max(_UNMEASURED_SECONDS if each is None else each for each in estimates)
    return max(1, min(_MOST_CHECKPOINTS, int(seconds / (slowest + 1))))


def _deal(statuses: list[CheckpointStatus], jobs: int, slots: int) -> list[list[CheckpointStatus]]:
    """Give them out in turn to the jobs that run together, so that each starts on a recent one."""
    shares: list[list[CheckpointStatus]] = []
    for first in range(0, jobs, slots):
        together = min(slots, jobs - first)
        start, end = (math.ceil(len(statuses) * job / jobs) for job in (first, first + together))
        shares += [statuses[start + hand : end : together] for hand in range(together)]
    return shares
