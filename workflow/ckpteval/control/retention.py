"""Deciding which checkpoints the hold keeps within its size, and then taking and releasing them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from ckpteval.checkpoints.averages import members_among
from ckpteval.checkpoints.catalog import Checkpoint, Key, Run
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.mirror import mirror
from ckpteval.config.schema import Config
from ckpteval.control.download_queue import admitted, too_large, under_way
from ckpteval.control.look import Snapshot
from ckpteval.control.only_copies import former_best_averages, reasons_to_keep, warnings_about
from ckpteval.planning.status import CheckpointStatus, State, awaits_primary, best_first
from ckpteval.results.table import grouped

_SURELY_IDLE = 3600  # seconds without a save, unless the run's saves lie further apart


class _Priority(IntEnum):
    """Why a checkpoint deserves room in the hold, the strongest reason first."""

    IN_USE = 0
    BEST = 1
    ONLY_COPY = 2
    MAY_BE_ROTATED = 3
    DOWNLOAD = 4
    PENDING = 5
    BEST_IN_A_BUCKET = 6
    FAILED = 7
    IF_RESUMED = 8
    """Only an average after a resume would need it, so it must not crowd out a run that goes on."""
    IN_A_BUCKET = 9
    """No job of this command reads it, and it can be downloaded again."""


class _Need(NamedTuple):
    priority: _Priority
    status: CheckpointStatus
    average: str | None
    """The averaged run that needs it, if any."""


@dataclass
class HoldUpdate:
    held: set[Key] = field(default_factory=set)
    not_held: dict[Key, str | None] = field(default_factory=dict)
    """Why each of these was not taken; None for one that was."""
    warnings: set[str] = field(default_factory=set)
    unready: set[Key] = field(default_factory=set)
    """The downloads that no job can use yet, as a small file of their run is missing."""


def update_hold(hold: Hold, snapshot: Snapshot, due: Sequence[CheckpointStatus] = ()) -> HoldUpdate:
    """`due` is the work for which checkpoints are to be downloaded from their buckets."""
    config, runs, update = snapshot.project.config, snapshot.catalog.runs, HoldUpdate()
    hold.prepare(config.hold.dir)
    before, best = hold.keys(), best_checkpoints(config, snapshot.statuses)
    mirrors = hold.mirrors()
    saving = {name for name, run in runs.items() if _is_saving(run)}
    needs = _needed(snapshot, best, saving)
    wanted = {key for key, need in needs.items() if need.priority != _Priority.IF_RESUMED}
    precautions = reasons_to_keep(hold, snapshot, before - wanted)
    needs = {key: need for key, need in needs.items() if key not in precautions}
    room, chosen = config.hold.max_gb * 1e9 - sum(map(hold.size, precautions)), []
    update.warnings |= _add_downloads(hold, snapshot, needs, due, room)
    needed = sorted((need[:2] for need in needs.values()), key=lambda n: (n[0], -n[1].step))
    staying = {status.key for why, status in needed if _must_stay(hold, why, status, snapshot)}
    # The checkpoints that stay in any case get their room first, so that no other overfills it.
    for priority, status in sorted(needed, key=lambda pair: pair[1].key not in staying):
        checkpoint, key = status.checkpoint, status.key
        size = _size(hold, checkpoint)
        if config.hold.mode == "none" and not (
            checkpoint.is_held or priority == _Priority.DOWNLOAD
        ):
            update.not_held[key] = "hold.mode is none"
        elif size > room and key not in staying:
            limit = f"(hold.max_gb: {config.hold.max_gb:g})"
            update.not_held[key] = f"the hold was full {limit}"
            if priority <= _Priority.PENDING:
                risk = "checkpoints that are deleted before their turn will be lost"
                update.warnings.add(f"the hold is full {limit}, so {risk}")
        else:
            room -= size
            chosen.append((priority, status))
    for key in before - {s.key for _, s in chosen if s.checkpoint.is_held} - precautions.keys():
        hold.release(key)
    kept = (status.checkpoint for _, status in chosen)
    hold.downloads.tidy(
        kept, (status.checkpoint for status in snapshot.statuses if status.has_work), room
    )
    taken = hold.keys()  # also an older version that is still being copied
    for priority, status in chosen:
        if status.key not in taken and not hold.copy_has_just_failed(status.checkpoint):
            is_at_risk = status.run.name in saving or priority == _Priority.BEST
            update.not_held[status.key] = _take(hold, status, config.hold.mode, is_at_risk)
    for key in best:
        for each in snapshot.by_key[key].checkpoint.read_from:
            hold.mark_best(each.key, key)
    for key in needs.keys() & hold.keys():
        hold.mark_average(key, needs[key].average)
    hold.save()
    for folder, (name, step) in hold.mirrors().items():
        known = runs[name].checkpoints.get(step) if name in runs else None
        if known and not mirror(known.run_dir, folder):
            update.unready |= {key for key in needs if hold.mirror_of(key) == folder}
    hold.forget_unused(mirrors)
    for each in snapshot.catalog.checkpoints():
        if hold.has(each.key, each.record) and (each.is_held or each.key not in precautions):
            update.held.add(each.key)
    update.warnings |= warnings_about(hold, precautions)
    return update


def _add_downloads(
    hold: Hold,
    snapshot: Snapshot,
    needs: dict[Key, _Need],
    due: Sequence[CheckpointStatus],
    room: float,
) -> set[str]:
    """Rank the checkpoints that are in buckets, and return warnings.

    Downloads get the room that checkpoints at risk leave. They come before any that can be
    downloaded again, even a best one, or those could fill the hold for good.
    """
    config, begun = snapshot.project.config, under_way(due)

    def rank(key: Key, priority: _Priority) -> None:
        needs[key] = needs.get(key, _Need(priority, snapshot.by_key[key], None))._replace(
            priority=priority
        )

    for key, (priority, status, average) in list(needs.items()):
        checkpoint = status.checkpoint
        if checkpoint.is_remote and checkpoint.is_present and priority != _Priority.IN_USE:
            is_best, may_go = priority == _Priority.BEST, priority == _Priority.MAY_BE_ROTATED
            if checkpoint.is_held or is_best or (average and may_go):
                rank(key, _Priority.BEST_IN_A_BUCKET if is_best else _Priority.IN_A_BUCKET)
            else:
                del needs[key]
    if not due:
        return set()
    for key in begun:  # a queued job may count on it
        rank(key, _Priority.IN_USE)
    placed = {
        key: _size(hold, status.checkpoint)
        for key, (priority, status, _) in needs.items()
        if status.checkpoint.is_held or config.hold.mode != "none"
        if priority < _Priority.DOWNLOAD or _must_stay(hold, priority, status, snapshot)
    }
    for key in admitted(hold, due, placed, room - sum(placed.values())):
        rank(key, _Priority.DOWNLOAD)
    lasting = sum(size for key, size in placed.items() if needs[key].priority == _Priority.BEST)
    return set(too_large(due, room - lasting, config.hold.max_gb))


def _size(hold: Hold, checkpoint: Checkpoint) -> int:
    return hold.size(checkpoint.key) if checkpoint.is_held else checkpoint.record.needed_size


def best_checkpoints(config: Config, statuses: list[CheckpointStatus]) -> set[Key]:
    """Each run's `keep_best` checkpoints, among those whose weights can still be read."""
    trained = (s for s in statuses if not (s.run.is_reference or s.checkpoint.is_start))
    readable = (status for status in trained if status.checkpoint.is_readable)
    by_run = grouped(readable if config.hold.keep_best else (), lambda status: status.run.name)
    ranked = (best_first(config, each)[: config.hold.keep_best] for each in by_run.values())
    return {status.key for best in ranked for status in best}


def _needed(snapshot: Snapshot, best: set[Key], saving: set[str]) -> dict[Key, _Need]:
    """The checkpoints to hold. One that several need has the strongest of their reasons."""
    needs: dict[Key, _Need] = {}

    def add(each: Checkpoint, priority: _Priority | None, run: Run) -> None:
        if priority is not None and each.is_readable:
            earlier = needs.get(each.key, _Need(priority, snapshot.by_key[each.key], None))
            average = run.name if run.average_of else earlier.average
            needs[each.key] = _Need(min(priority, earlier.priority), earlier.status, average)

    for status in snapshot.statuses:
        if status.checkpoint.is_readable and not status.run.is_reference:
            waiting = _needing_weights(snapshot.project.config, status)
            for each in status.checkpoint.to_hold:
                add(each, _priority(waiting, each, best, saving), status.run)
    # The next average will need the newest few, whenever the trainer saves again.
    for run in snapshot.catalog.runs.values():
        for each in members_among(run.average_of)[-run.average_last :] if run.average_of else ():
            is_idle = each.run not in saving
            add(each, _Priority.IF_RESUMED if is_idle else _until_evaluated(each, saving), run)
    return needs


def _needing_weights(config: Config, status: CheckpointStatus) -> CheckpointStatus:
    """A judge needs no weights. But its grades may yet make the checkpoint the best."""
    if not any(outcome.unjudged for outcome in status.outcomes.values()):
        return status
    keeps_best = config.hold.keep_best or config.tasks_for_best()
    may_be_best = keeps_best and awaits_primary(config, status)
    primary = config.definition(config.primary).tasks if config.primary and may_be_best else ()
    return status.only(lambda _, task: task in primary or not status.outcomes[task].unjudged)


def _priority(
    status: CheckpointStatus, needed: Checkpoint, best: set[Key], saving: set[str]
) -> _Priority | None:
    """Why the first checkpoint needs the files of the second, which is mostly itself."""
    kinds = ("evaluate", "read", "judge")
    to_evaluate = {o.state for o in status.outcomes.values() if o.work in kinds}
    if State.RUNNING in to_evaluate and needed.is_held:
        return _Priority.IN_USE
    if status.key in best or status.is_best_so_far:
        return _Priority.BEST
    if to_evaluate or (status.has_work and not needed.is_present):
        return _until_evaluated(needed, saving)
    return _Priority.FAILED if status.tasks_in(State.FAILED) else None


def _until_evaluated(checkpoint: Checkpoint, saving: set[str]) -> _Priority:
    if not checkpoint.is_present:
        return _Priority.ONLY_COPY
    return _Priority.MAY_BE_ROTATED if checkpoint.run in saving else _Priority.PENDING


def _must_stay(
    hold: Hold, priority: _Priority, status: CheckpointStatus, snapshot: Snapshot
) -> bool:
    """A full hold keeps what a job is reading, and an only copy that is best or is pending."""
    if not (status.checkpoint.is_held and status.checkpoint.is_only_in_hold):
        return priority == _Priority.IN_USE
    # A former best that is being evaluated again has no rank for now.
    former = [status] * bool(hold.entry(status.key).was_best)
    former += former_best_averages(hold, snapshot, status.key)
    may_be_best = any(not best_first(snapshot.project.config, [each]) for each in former)
    return priority <= _Priority.ONLY_COPY or may_be_best


def _take(hold: Hold, status: CheckpointStatus, mode: str, is_at_risk: bool) -> str | None:
    """Link or copy a checkpoint. Returns why it is not held, should it be lost after all."""
    checkpoint, run, problem = status.checkpoint, status.run, None
    tasks = [name for name, outcome in status.outcomes.items() if outcome.work]
    if checkpoint.is_remote:
        if hold.downloads.may_start(checkpoint):
            hold.download(checkpoint, checkpoint.run_dir, tasks)
        return "it had not been downloaded yet"
    if mode == "auto" and checkpoint.record.contents.may_link:
        try:
            hold.link(checkpoint, checkpoint.run_dir, tasks)
            return None
        except OSError as error:
            problem = f"it could not be linked ({error.strerror or error})"
    if mode != "copy" and not is_at_risk:
        return "its run seemed to have ended, so it was not copied (see hold.mode)"
    hold.copy(checkpoint, checkpoint.run_dir, tasks, is_new=run.has_new_weights)
    return problem


def _is_saving(run: Run) -> bool:
    records = (each.record for each in run.checkpoints.values() if not each.is_start)
    times = sorted(record.version.saved_at / 1e9 for record in records if record.versions)[-4:]
    longest_gap = max((later - earlier for earlier, later in pairwise(times)), default=0)
    is_recent = bool(times) and time.time() - times[-1] < max(_SURELY_IDLE, 3 * longest_gap)
    # Where clocks disagree, a checkpoint that has just arrived still shows it.
    return is_recent or run.has_new_weights
