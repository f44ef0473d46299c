"""Dividing the pending checkpoints among jobs."""

import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from statistics import fmean

from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.parts import RunArgs
from ckpteval.checkpoints.scan import Scan
from ckpteval.config.schema import Config
from ckpteval.config.sources import Source
from ckpteval.core.records import Job
from ckpteval.core.settings import Resources
from ckpteval.planning.machine import Machine
from ckpteval.planning.members import member_for
from ckpteval.planning.memory import mem_mb_for, most_needed
from ckpteval.planning.status import CheckpointStatus

_USABLE_SHARE = 0.7  # of the time limit: the rest is for start-up and for slower checkpoints
_UNMEASURED_SECONDS = 300.0  # for a checkpoint, until one like it has been timed
_LOCAL_TURN = 600.0  # seconds; a watcher's backlog must not keep new checkpoints waiting
_MOST_MEMBERS = 1000


class Timings:
    """How long a checkpoint will take, going by the results that there are."""

    def __init__(self, statuses: Iterable[CheckpointStatus]) -> None:
        seconds = defaultdict(list)
        for status in statuses:
            for task, result in status.results().items():
                seconds[status.run.name, task].append(result.provenance.seconds)
        self._by_run = {key: fmean(values[-10:]) for key, values in seconds.items()}
        self._slowest: dict[str, float] = {}
        for (_, task), mean in self._by_run.items():
            self._slowest[task] = max(mean, self._slowest.get(task, 0))

    def seconds(self, status: CheckpointStatus) -> float | None:
        owed = [task for task, outcome in status.outcomes.items() if outcome.work == "evaluate"]
        if not all(task in self._slowest for task in owed):
            return None
        return sum(self._by_run.get((status.run.name, t), self._slowest[t]) for t in owed)


def make_packs(
    scan: Scan,
    hold: Hold,
    machine: Machine,
    pending: list[CheckpointStatus],
    timings: Timings,
    most: int | None,
) -> list[Job]:
    """At most that many packs, the most urgent first."""
    project, packs = scan.project, list[Job]()
    for resources, needs_weights, statuses in _alike(project.config, newest_first(pending)):
        needed = partial(most_needed, hold, on_gpu=machine.gives_gpu(resources))
        slots = machine.slots(resources, needed(statuses)) if needs_weights else 1
        free = slots if most is None else min(slots, most)
        if resources.checkpoints_per_job == "auto":
            size = _most_per_job(statuses, resources, machine, timings)
            jobs = min(len(statuses), free * math.ceil(len(statuses) / free / size))
        else:
            jobs = math.ceil(len(statuses) / resources.checkpoints_per_job)
        threads = machine.threads(resources, slots, jobs)
        for share in _deal(statuses, jobs, free)[: most and most - len(packs)]:
            mem_mb = mem_mb_for(resources, needed(share) if needs_weights else 0)
            pack = Job(
                id=new_job_id(),
                output=str(project.store.output.absolute()),
                rank=len(packs),
                resources=resources.model_copy(update={"threads": threads, "mem_mb": mem_mb}),
                needs_weights=needs_weights,
                on_cluster=needs_weights and machine.cluster_jobs is not None,
                shared_gpus=machine.gpus,
                tasks=project.tasks,
                checkpoints=[member_for(hold, status) for status in share],
                arguments=_arguments(share),
            )
            packs.append(pack)
    return packs


def new_job_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


def _arguments(statuses: list[CheckpointStatus]) -> dict[str, RunArgs]:
    histories = ((status.run.history, status.step) for status in statuses)
    keys = ((history, history.steps[step].inputs.get("run_args")) for history, step in histories)
    return {key: history.arguments.get(key, {}) for history, key in keys if key}


def _alike(
    config: Config, statuses: list[CheckpointStatus]
) -> Iterable[tuple[Resources, bool, list[CheckpointStatus]]]:
    """The checkpoints that can share a job: what it asks for, and whether it reads weights."""
    asked = {id(source): config.resources_for(source) for source in config.sources()}
    keys = {
        source: f"{resources.model_dump_json()} {'mem_mb' in resources.model_fields_set}"
        for source, resources in asked.items()
    }
    groups: dict[tuple[str, bool], tuple[Resources, bool, list[CheckpointStatus]]] = {}
    for status in statuses:
        needs_weights = any(o.work in ("evaluate", "hash") for o in status.outcomes.values())
        source = id(source_of(config, status))
        group = groups.setdefault((keys[source], needs_weights), (asked[source], needs_weights, []))
        group[2].append(status)
    return groups.values()


def source_of(config: Config, status: CheckpointStatus) -> Source:
    """The one whose resources the checkpoint's job asks for."""
    return (status.run.present.get(status.step) or status.run.sources or config.checkpoints)[0]


def newest_first(statuses: list[CheckpointStatus]) -> list[CheckpointStatus]:
    """After any that were requested: every run's newest, every run's second newest, and so on."""
    seen: Counter[str] = Counter()
    ranked = []
    for status in sorted(statuses, key=lambda status: -status.step):
        ranked.append(
            (-1 if status.step in status.run.requested else seen[status.run.name], status)
        )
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
        return _MOST_MEMBERS
    estimates = (timings.seconds(status) for status in statuses)
    slowest = max(_UNMEASURED_SECONDS if each is None else each for each in estimates)
    return max(1, min(_MOST_MEMBERS, int(seconds / (slowest + 1))))


def _deal(statuses: list[CheckpointStatus], jobs: int, slots: int) -> list[list[CheckpointStatus]]:
    """Deal like cards to the jobs that run together, so that each starts on a new checkpoint."""
    shares: list[list[CheckpointStatus]] = []
    for first in range(0, jobs, slots):
        together = min(slots, jobs - first)
        start, end = (math.ceil(len(statuses) * job / jobs) for job in (first, first + together))
        shares += [statuses[start + hand : end : together] for hand in range(together)]
    return shares
