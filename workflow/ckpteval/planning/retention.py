"""Which checkpoints the hold keeps, within its size."""

import time
from collections import defaultdict
from enum import IntEnum
from itertools import pairwise

from ckpteval.checkpoints.hold import Hold, Key, size_to_hold
from ckpteval.checkpoints.runs import Run
from ckpteval.checkpoints.scan import Scan
from ckpteval.config.schema import Config
from ckpteval.planning.only_copies import doubts, is_only_copy, warnings_about
from ckpteval.planning.status import CheckpointStatus, State, best_first

_SURELY_IDLE = 3600  # seconds without a save, unless the run's saves lie further apart


class _Claim(IntEnum):
    """Why a checkpoint is worth its room, the strongest reason first."""

    IN_USE = 0
    BEST = 1
    ONLY_COPY = 2
    MAY_BE_ROTATED = 3
    OWED = 4
    FAILED = 5


def update_hold(hold: Hold, scan: Scan, statuses: list[CheckpointStatus]) -> set[str]:
    """Take and release checkpoints. Returns warnings about those that had to be left."""
    config = scan.project.config
    hold.prepare(config.hold.dir)
    before, keep, warnings = hold.keys(), set[Key](), set()
    saving = {name for name, run in scan.runs.items() if _is_saving(run)}
    best = best_checkpoints(config, statuses)
    claims = _claims(best, statuses, saving)
    doubted = doubts(hold, scan, statuses, before - {status.key for _, status in claims})
    room, to_take = config.hold.max_gb * 1e9 - sum(map(hold.size, doubted)), []
    staying = {status.key for claim, status in claims if _must_stay(hold, claim, status, config)}
    # Those that stay in any case get their room first, so that no other overfills the hold.
    for claim, status in sorted(claims, key=lambda pair: pair[1].key not in staying):
        run, step = status.run, status.step
        size = hold.size((run.name, step)) if step in run.held else size_to_hold(run.history, step)
        if config.hold.mode == "none" and step not in run.held:
            run.history.steps[step].not_held = "hold.mode is none"
        elif size > room and status.key not in staying:
            run.history.steps[
                step
            ].not_held = f"the hold was full (hold.max_gb: {config.hold.max_gb:g})"
            if claim != _Claim.FAILED:
                warnings.add(
                    f"the hold is full (hold.max_gb: {config.hold.max_gb:g}), so checkpoints that "
                    "are deleted before their turn will be lost"
                )
        else:
            room -= size
            keep |= {(run.name, step)} if step in run.held else set()
            to_take += [] if step in run.held else [(claim, status)]
    for key in before - keep - doubted.keys():
        hold.release(key)
    for claim, status in to_take:
        may_copy = config.hold.mode == "copy" or status.run.name in saving or claim == _Claim.BEST
        _take(hold, status, may_link=config.hold.mode == "auto", may_copy=may_copy)
    for key in best & hold.keys():
        hold.mark_best(key)
    hold.save()
    for name in {name for name, _ in hold.keys()} & scan.runs.keys():  # noqa: SIM118
        hold.mirror_run_files(scan.runs[name].history)
    hold.forget_empty_runs({name for name, _ in before})
    for run in scan.runs.values():
        held = {step for step in run.history.steps if hold.has(run.history, step)}
        run.held = {step for step in held if step in run.held or (run.name, step) not in doubted}
    return warnings | warnings_about(hold, doubted)


def _must_stay(hold: Hold, claim: _Claim, status: CheckpointStatus, config: Config) -> bool:
    """A full hold keeps what a job is reading, and an only copy that is best or awaits its turn."""
    if claim == _Claim.IN_USE:
        return True
    is_last = status.step in status.run.held and is_only_copy(status.run, status.step)
    return is_last and (claim <= _Claim.ONLY_COPY or _may_still_be_best(hold, status, config))


def _may_still_be_best(hold: Hold, status: CheckpointStatus, config: Config) -> bool:
    """Whether it was the best, and has no rank for now because it is being evaluated again."""
    return bool(hold.entry(status.key).was_best) and not best_first(config, [status])


def best_checkpoints(config: Config, statuses: list[CheckpointStatus]) -> set[Key]:
    """Each run's `keep_best`, among those whose weights are still to be had."""
    if not config.hold.keep_best:
        return set()
    by_run = defaultdict(list)
    for status in statuses:
        if status.run.is_readable(status.step) and not status.run.is_reference:
            by_run[status.run.name].append(status)
    ranked = (best_first(config, each)[: config.hold.keep_best] for each in by_run.values())
    return {status.key for best in ranked for status in best}


def _claims(
    best: set[Key], statuses: list[CheckpointStatus], saving: set[str]
) -> list[tuple[_Claim, CheckpointStatus]]:
    claims = []
    for status in statuses:
        run, step = status.run, status.step
        owed = {o.state for o in status.outcomes.values() if o.work == "evaluate"}
        if run.is_reference or not run.is_readable(step):
            continue
        if State.RUNNING in owed and step in run.held:
            claims.append((_Claim.IN_USE, status))
        elif (run.name, step) in best or step in run.best_so_far:
            claims.append((_Claim.BEST, status))
        elif status.has_work and step not in run.present and (owed or step in run.held):
            claims.append((_Claim.ONLY_COPY, status))
        elif owed:
            claims.append((_Claim.MAY_BE_ROTATED if run.name in saving else _Claim.OWED, status))
        elif status.tasks_in(State.FAILED):
            claims.append((_Claim.FAILED, status))
    return sorted(claims, key=lambda pair: (pair[0], -pair[1].step))


def _take(hold: Hold, status: CheckpointStatus, *, may_link: bool, may_copy: bool) -> None:
    history, step = status.run.history, status.step
    sighting = history.steps[step]
    if (history.run, step) in hold.keys():  # noqa: SIM118
        return  # an older version is still being copied
    if hold.copy_has_just_failed(history, step):
        return
    sighting.not_held = None
    tasks = [name for name, outcome in status.outcomes.items() if outcome.work]
    if may_link and sighting.contents.may_link:
        try:
            hold.link(history, step, tasks)
            return
        except OSError as error:
            sighting.not_held = f"it could not be linked ({error.strerror or error})"
    if may_copy:
        hold.copy(history, step, tasks, is_new=status.run.has_news)
    else:
        sighting.not_held = "its run seemed to have ended, so it was not copied (see hold.mode)"


def _is_saving(run: Run) -> bool:
    times = sorted(sighting.version.saved_at / 1e9 for sighting in run.history.steps.values())[-4:]
    longest_gap = max((later - earlier for earlier, later in pairwise(times)), default=0)
    recent = bool(times) and time.time() - times[-1] < max(_SURELY_IDLE, 3 * longest_gap)
    # Where clocks disagree, a checkpoint that has just arrived still shows it.
    return recent or run.has_news
