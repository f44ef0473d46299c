"""Held checkpoints that may be the only copy, and whose fate cannot be decided. They are kept."""

import os
from collections import defaultdict

from ckpteval.checkpoints.held_folders import MARKER, other_links_to
from ckpteval.checkpoints.hold import Hold, Key
from ckpteval.checkpoints.mirror import damaged_copies
from ckpteval.checkpoints.runs import Run
from ckpteval.checkpoints.scan import Scan
from ckpteval.core.errors import some_of
from ckpteval.planning.status import CheckpointStatus, best_first


def is_only_copy(run: Run, step: int) -> bool:
    return step not in run.present and (step in run.gone or step in run.unfinished)


def doubts(
    hold: Hold, scan: Scan, statuses: list[CheckpointStatus], unclaimed: set[Key]
) -> dict[Key, str]:
    """Why each of these must not be released, although nothing is known to need it."""
    by_run: dict[str, dict[int, CheckpointStatus]] = defaultdict(dict)
    for each in statuses if unclaimed else ():
        by_run[each.run.name][each.step] = each
    found, sharers = {}, other_links_to(hold.root)
    for key in unclaimed:
        own = by_run[key[0]]
        status = own.get(key[1])
        if not any(os.path.exists(hold.folder(key) / name) for name in hold.entry(key).files):
            continue
        if status is None or status.step not in status.run.history.steps:
            if not _has_other_links(hold, key):
                found[key] = "its run's history.json does not list it"
        elif sharers and is_only_copy(status.run, status.step):
            found[key] = f"{sharers[0]} shares this hold"
        elif is_only_copy(status.run, status.step) and (
            reason := _doubt(hold, scan, status) or _may_be_best(hold, scan, status, own)
        ):
            found[key] = reason
    return found


def warnings_about(hold: Hold, doubted: dict[Key, str]) -> set[str]:
    folders = defaultdict(list)
    for key, reason in sorted(doubted.items()):
        folders[reason].append(hold.folder(key))
    for folder in sorted(hold.strays):
        folders[f"its {MARKER} is damaged, missing or out of date"].append(folder)
    warnings = {
        f"kept {some_of(each)} as a precaution: {reason}\n"
        "  it may be the only copy; delete the folder if you do not need it"
        for reason, each in folders.items()
    }
    for run in {run for run, _ in hold.keys()}:  # noqa: SIM118
        if damaged := damaged_copies(hold.run_dir(run)):
            warnings.add(f"damaged or missing in the hold: {some_of(damaged)}")
    return warnings


def _has_other_links(hold: Hold, key: Key) -> bool:
    paths = [hold.folder(key) / name for name in hold.entry(key).files]
    return all(path.stat().st_nlink > 1 for path in paths if path.exists())


def _doubt(hold: Hold, scan: Scan, status: CheckpointStatus) -> str | None:
    run, project = status.run, scan.project
    if status.step not in run.held:
        if not hold.has(run.history, status.step):
            return "its run's history.json does not describe these files"
        changed = hold.changed_files(status.key)
        if changed and _has_other_links(hold, status.key):
            return None  # the trainer has written another checkpoint into the same files
        return f"{some_of(changed) or 'its weights'} changed in the hold"
    if status.damaged:
        return "one of its results is damaged"
    tasks = hold.entry(status.key).tasks
    left = {name for name in tasks if not run.sources or scan.task_names.has_left(project, name)}
    if left:
        left -= {result.task for result in project.store.results(*status.key)}
    if missing := sorted(left - status.results().keys()):
        return f"this config does not ask for its {some_of(missing)}, which it was held for"
    return None


def _may_be_best(
    hold: Hold, scan: Scan, status: CheckpointStatus, run: dict[int, CheckpointStatus]
) -> str | None:
    """One that was kept as best goes only when better ones are known and safe."""
    config, was_best = scan.project.config, hold.entry(status.key).was_best
    if was_best is None:
        has_left = any(scan.task_names.has_left(scan.project, n) for n in scan.task_names.keys)
        was_best = bool(config.hold.keep_best) or has_left
    if not was_best or status.step not in status.run.held:
        return None
    if not config.hold.keep_best:
        is_stated = "keep_best" in config.hold.model_fields_set
        return None if is_stated else "this config has no hold.keep_best (0 releases it)"
    safe = (each for step, each in run.items() if step in status.run.held)
    ranked = [s.step for s in best_first(config, safe) if not hold.is_copying(s.key)]
    if status.step not in ranked:
        return f"it cannot be ranked by {config.primary}"
    is_beaten = ranked.index(status.step) >= config.hold.keep_best
    return None if is_beaten else "a better one is known, which is not in the hold yet"
