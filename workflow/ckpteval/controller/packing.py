"""Dividing the pending checkpoints among jobs."""

import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from ckpteval.controller.machine import Machine
from ckpteval.controller.parts import CONFIG_FILES, TOKENIZER_FILES
from ckpteval.controller.project import Project
from ckpteval.controller.status import CheckpointStatus, State, failure_state
from ckpteval.core.records import Member, ModelFiles, Pack
from ckpteval.core.settings import Resources

_USABLE_SHARE = 0.7  # of the time limit: the rest is for start-up and for slower checkpoints
_UNMEASURED_SECONDS = 300.0  # for a checkpoint, until one like it has been timed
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
    project: Project, machine: Machine, pending: list[CheckpointStatus], timings: Timings
) -> list[Pack]:
    """Packs for these checkpoints, the most urgent first."""
    groups = defaultdict(list)
    resources_of: dict[str, Resources] = {}
    for status in newest_first(pending):
        needs_weights = any(o.work in ("evaluate", "hash") for o in status.outcomes.values())
        sources = status.run.present.get(status.step)
        config = project.config
        resources = config.resources_for(sources[0]) if sources else config.resources
        key = resources.model_dump_json()
        resources_of[key] = resources
        groups[key, needs_weights].append(status)
    packs = []
    for (key, needs_weights), statuses in groups.items():
        resources = resources_of[key]
        slots = machine.slots(resources) if needs_weights else 1
        if resources.checkpoints_per_job == "auto":
            waves = math.ceil(len(statuses) / slots / _most_per_job(statuses, resources, machine, timings))
            jobs = min(len(statuses), waves * slots)
        else:
            jobs = math.ceil(len(statuses) / resources.checkpoints_per_job)
        shares = _deal(statuses, jobs, slots)
        threads = machine.threads(resources, len(shares))
        packs += [
            Pack(
                id=f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}",
                output=str(project.store.output),
                rank=rank,
                resources=resources.model_copy(update={"threads": threads}),
                needs_weights=needs_weights,
                shared_gpus=machine.gpus,
                tasks=project.tasks,
                members=[_member(project, status) for status in share],
            )
            for rank, share in enumerate(shares)
        ]
    return packs


def newest_first(statuses: list[CheckpointStatus]) -> list[CheckpointStatus]:
    """Every run's newest checkpoint, then every run's second newest, and so on."""
    seen: Counter[str] = Counter()
    ranked = []
    for status in sorted(statuses, key=lambda status: -status.step):
        ranked.append((seen[status.run.name], status))
        seen[status.run.name] += 1
    return [status for _, status in sorted(ranked, key=lambda pair: pair[0])]


def _most_per_job(
    statuses: list[CheckpointStatus], resources: Resources, machine: Machine, timings: Timings
) -> int:
    if machine.cluster_jobs is None:  # no time limit
        return _MOST_MEMBERS
    estimates = (timings.seconds(status) for status in statuses)
    slowest = max(_UNMEASURED_SECONDS if each is None else each for each in estimates)
    return max(1, min(_MOST_MEMBERS, int(resources.runtime * 60 * _USABLE_SHARE / (slowest + 1))))


def _deal(statuses: list[CheckpointStatus], jobs: int, slots: int) -> list[list[CheckpointStatus]]:
    """Deal like cards to the jobs that run together, so that each starts on a new checkpoint."""
    shares: list[list[CheckpointStatus]] = []
    for first in range(0, jobs, slots):
        together = min(slots, jobs - first)
        start, end = (math.ceil(len(statuses) * job / jobs) for job in (first, first + together))
        shares += [statuses[start + hand : end : together] for hand in range(together)]
    return shares


def _member(project: Project, status: CheckpointStatus) -> Member:
    run, step = status.run, status.step
    sighting, parts = run.history.steps[step], run.parts.get(step, {})
    owed = {t: o.work for t, o in status.outcomes.items() if o.state == State.PENDING}
    weights = {f"{sighting.path}/{name}": stamp for name, stamp in sighting.weights.items()}
    stamps = dict(weights)
    for part, names in (("config", CONFIG_FILES), ("tokenizer", TOKENIZER_FILES)):
        stamps |= parts[part].stamps(names) if part in parts else {}
    return Member(
        run=run.name,
        step=step,
        epoch=sighting.epoch,
        checkpoint=sighting.path,
        run_dir=run.history.run_dir,
        path=sighting.path,
        model=ModelFiles(
            type=run.model.type or sighting.contents.model_type,
            weights=list(weights),
            config=parts["config"].folder if "config" in parts else None,
            tokenizer=parts["tokenizer"].folder if "tokenizer" in parts else None,
            fast=run.model.fast,
        ),
        stamps=stamps,
        weights_stamp=run.history.weights_stamp(step),
        inputs=run.inputs(step),
        state=failure_state(run, step),
        run_args=_run_args(project, status),
        tasks=[task for task, work in owed.items() if work != "hash"],
        hash_for=[task for task, work in owed.items() if work == "hash"],
    )


def _run_args(project: Project, status: CheckpointStatus) -> dict[str, Any] | str:
    supplier = status.run.parts.get(status.step, {}).get("run_args")
    if supplier is None or not any(project.config.tasks[t].RUNS_USER_CODE for t in status.outcomes):
        return {}
    try:
        return supplier.run_args()
    except ValueError as error:
        return str(error)
