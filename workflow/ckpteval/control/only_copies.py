"""Held checkpoints that nothing is known to need, but that may be the only copy."""

import os

from ckpteval.checkpoints.catalog import Checkpoint, Key
from ckpteval.checkpoints.held_folders import MARKER, other_links_to
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.mirror import damaged_copies
from ckpteval.control.look import Snapshot
from ckpteval.core.errors import some_of
from ckpteval.planning.status import CheckpointStatus, best_first
from ckpteval.results.table import grouped


def reasons_to_keep(hold: Hold, snapshot: Snapshot, unneeded: set[Key]) -> dict[Key, str]:
    reasons, sharers = {}, other_links_to(hold.root)
    for key in unneeded:
        status = snapshot.by_key.get(key)
        if not any(os.path.exists(hold.folder(key) / name) for name in hold.entry(key).files):
            continue
        if status is None or not status.checkpoint.record.versions:
            if not _has_other_links(hold, key):
                reasons[key] = "its run's history.json does not list it"
        elif status.checkpoint.is_only_in_hold:
            if sharers:
                reasons[key] = f"{sharers[0]} shares this hold"
            elif why := _may_be_needed(hold, snapshot, status) or _may_be_best(
                hold, snapshot, status
            ):
                reasons[key] = why
    return reasons


def warnings_about(hold: Hold, kept: dict[Key, str]) -> set[str]:
    reasons = {hold.folder(key): reason for key, reason in sorted(kept.items())}
    unlisted = f"its {MARKER} is damaged, missing or out of date"
    reasons |= dict.fromkeys(sorted(hold.strays), unlisted)
    warnings = {
        f"kept {some_of(each)} as a precaution: {reason}\n"
        "  it may be the only copy; delete the folder if you do not need it"
        for reason, each in grouped(reasons, reasons.get).items()
    }
    for folder in hold.mirrors():
        if damaged := damaged_copies(folder):
            warnings.add(f"damaged or missing in the hold: {some_of(damaged)}")
    return warnings


def _has_other_links(hold: Hold, key: Key) -> bool:
    paths = [hold.folder(key) / name for name in hold.entry(key).files]
    return all(path.stat().st_nlink > 1 for path in paths if path.exists())


def _may_be_needed(hold: Hold, snapshot: Snapshot, status: CheckpointStatus) -> str | None:
    if not status.checkpoint.is_held:
        if not hold.has(status.key, status.checkpoint.record):
            return "its run's history.json does not describe these files"
        changed = hold.changed_files(status.key)
        if changed and _has_other_links(hold, status.key):
            return None  # the trainer has written another checkpoint into the same files
        return f"{some_of(changed) or 'its weights'} changed in the hold"
    if status.stored.damaged_files:
        return "one of its results is damaged"
    if average := hold.entry(status.key).for_average:
        run = snapshot.catalog.runs.get(average)
        if not (run and run.average_of):
            return f"this config does not ask for {average}, which it was held for"
    names, tasks = snapshot.catalog.task_names, hold.entry(status.key).tasks
    removed = {t for t in tasks if not status.run.sources or names.was_removed(snapshot.project, t)}
    evaluated = {*status.results(), *(result.task for result in status.stored.results)}
    if missing := sorted(removed - evaluated):
        return f"this config does not ask for its {some_of(missing)}, which it was held for"
    return None


def _may_be_best(hold: Hold, snapshot: Snapshot, status: CheckpointStatus) -> str | None:
    """A checkpoint that was kept as best is released only once better ones are in the hold."""
    project, names = snapshot.project, snapshot.catalog.task_names
    config, was_best = project.config, hold.entry(status.key).was_best
    if was_best is None:
        any_removed = any(names.was_removed(project, name) for name in names.keys)
        was_best = bool(config.hold.keep_best) or any_removed
    if not status.checkpoint.is_held:
        return None
    former = [status] * was_best + former_best_averages(hold, snapshot, status.key)
    return next(filter(None, (_why_not_beaten(hold, snapshot, each) for each in former)), None)


def former_best_averages(hold: Hold, snapshot: Snapshot, member: Key) -> list[CheckpointStatus]:
    """The averages that were kept as best, and that can still be made with this checkpoint."""
    known = (snapshot.by_key[key] for key in hold.entry(member).in_best if key in snapshot.by_key)
    return [each for each in known if each.checkpoint.is_readable]


def _why_not_beaten(hold: Hold, snapshot: Snapshot, status: CheckpointStatus) -> str | None:
    def is_safe(checkpoint: Checkpoint) -> bool:
        return all(each.is_held and not hold.is_copying(each.key) for each in checkpoint.read_from)

    config = snapshot.project.config
    if not config.hold.keep_best:
        is_stated = "keep_best" in config.hold.model_fields_set
        return (
            None if is_stated else "this config has no hold.keep_best (set it to 0 to release it)"
        )
    held = (snapshot.by_key[each.key] for each in status.run.checkpoints.values() if is_safe(each))
    ranked = [each.step for each in best_first(config, held)]
    if status.step not in ranked:
        return f"it cannot be ranked by {config.primary}"
    is_beaten = ranked.index(status.step) >= config.hold.keep_best
    return None if is_beaten else "a better checkpoint is not in the hold yet"
