"""The checkpoint that a user names for `save` or `try`, which need its files and no result."""

import os
from pathlib import Path

from ckpteval.checkpoints.catalog import Checkpoint
from ckpteval.checkpoints.downloads import Download
from ckpteval.checkpoints.hold import HeldCopy, Hold
from ckpteval.checkpoints.mirror import mirror, mirrored_stamps
from ckpteval.checkpoints.model_files import MODEL_FILES
from ckpteval.control.look import Snapshot
from ckpteval.core.console import say
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.records import PlannedCheckpoint
from ckpteval.planning.job_files import planned_checkpoint
from ckpteval.planning.status import CheckpointStatus, best_first
from ckpteval.results.analysis.lookup import Lookup

_CODE = (".py", ".jinja")


def readable_checkpoint(snapshot: Snapshot, label: str, action: str) -> CheckpointStatus:
    """`action` is what is to be done to it, as in "cannot be saved"."""
    snapshot.catalog.require_checkpoints()
    status = _named(snapshot, label)
    _require_readable(snapshot, status, action)
    return status


def planned_alone(
    status: CheckpointStatus, hold: Hold, scratch: Path, *, weights: bool = True
) -> PlannedCheckpoint:
    """Files from a bucket go into `scratch`, since only a controller may add to the hold."""
    held, left_out = {}, set[str]()
    for number, each in enumerate(status.checkpoint.to_hold):
        if each.is_held:
            held[each.key] = hold.copy_of(each.key)
        elif each.is_remote:
            folder = scratch.absolute() / f"download-{number}"
            held[each.key] = copy = _downloaded(each, folder, weights=weights)
            left_out |= {f"{copy.folder}/{name}" for name in each.record.weights if not weights}
    planned = planned_checkpoint(status, held)
    for location in planned.locations:
        for path in left_out:
            location.stamps.pop(path, None)
    return planned


def _downloaded(checkpoint: Checkpoint, run_dir: Path, *, weights: bool) -> HeldCopy:
    record, files = checkpoint.record, checkpoint.record.needed_files
    folder = run_dir if record.folder == checkpoint.run_dir else run_dir / "checkpoint"
    if weights:
        say(f"Downloading {record.path} ({record.needed_size / 1e9:.3g} GB)")
    else:
        small = (n for n in files if os.path.basename(n) in MODEL_FILES or n.endswith(_CODE))
        files = {name: files[name] for name in small}
    try:
        mirror(checkpoint.run_dir, run_dir)
        copies = Download(record, files).into(folder)
    except OSError as error:
        raise UserError(f"{record.path} cannot be downloaded: {error}") from None
    stamps = {(str(folder / name), files[name]): each for name, each in copies.items()}
    return HeldCopy(str(folder), str(run_dir), mirrored_stamps(run_dir) | stamps)


def _named(snapshot: Snapshot, label: str) -> CheckpointStatus:
    """Unlike the commands that compare results, this one takes checkpoints that have none."""
    lookup, run = Lookup(snapshot.project, snapshot.statuses), snapshot.catalog.runs.get(label)
    name, _, which = (f"{label}@0" if run and run.is_reference else label).rpartition("@")
    if not (name and (which.isdecimal() or which == "latest")):
        return lookup.checkpoint(label)
    statuses = {status.step: status for status in lookup.statuses(name)}
    if which == "latest":
        current = [s for s in statuses.values() if not s.checkpoint.superseded]
        whole = [s for s in current if s.checkpoint.record.versions]
        return (whole or list(statuses.values()))[-1]
    if int(which) not in statuses:
        nearest = sorted(sorted(statuses, key=lambda step: abs(step - int(which)))[:6])
        raise UserError(f"{name} has no step {which}", f"the nearest are {some_of(nearest)}")
    return statuses[int(which)]


def _require_readable(snapshot: Snapshot, status: CheckpointStatus, action: str) -> None:
    checkpoint, problem = status.checkpoint, f"{status.label} cannot be {action}"
    if not status.run.sources:
        raise UserError(f"{problem}: the config no longer names its run")
    if checkpoint.is_readable:
        return
    if checkpoint.incomplete:
        raise UserError(f"{problem}: it is incomplete: {checkpoint.incomplete}")
    of_run = (s for s in snapshot.statuses if s.run is status.run)
    left = [s for s in of_run if s.checkpoint.is_readable]
    best = best_first(snapshot.project.config, left)
    gone = some_of(each.record.path for each in checkpoint.read_from if not each.is_readable)
    raise UserError(
        f"{problem}: {gone} is gone, and the hold has no copy",
        f"the best that can still be {action} is {best[0].label}" if best else "",
        f"these steps can be {action}: {some_of(s.step for s in left[::-1])}" if left else "",
        "hold.keep_best keeps each run's best checkpoints from the trainer's rotation",
    )
