"""`ckpteval save`: writing one checkpoint as a transformers folder.

It takes no lock and writes nothing under `output`, so it works beside a watcher.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from ckpteval.config.project import Project
from ckpteval.control.look import Observer, Snapshot
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import partial_path
from ckpteval.core.saving import SaveReport, SaveRequest
from ckpteval.planning.job_files import planned_checkpoint
from ckpteval.planning.status import CheckpointStatus, best_first
from ckpteval.results.analysis.lookup import Lookup


def save(project: Project, label: str, folder: Path, dtype: str | None = None) -> list[str]:
    """Write the checkpoint that `label` names. Return the lines to show the user."""
    target = folder.expanduser().resolve()
    _require_unused(folder, target)
    observer = Observer(project)
    snapshot = observer.look(project)
    snapshot.catalog.require_checkpoints()
    status = _named(snapshot, label)
    _require_readable(snapshot, status)
    run, checkpoint, hold = status.run, status.checkpoint, observer.scanner.hold
    held = {each.key: hold.copy_of(each.key) for each in checkpoint.read_from if each.is_held}
    # Merging makes new numbers. Rounding them to the base's dtype could lose what was trained.
    is_merged = any(each.is_adapter for each in checkpoint.read_from)
    draft = partial_path(target)
    request = SaveRequest(
        checkpoint=planned_checkpoint(status, held.get(status.key)),
        arguments=run.arguments_by_digest.get(checkpoint.inputs.get("run_args", ""), {}),
        folder=str(draft / "model"),
        dtype=dtype or (run.dtype if is_merged else None),
    )
    on_term = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _make(draft, folder)
        report = _write(request)
        if report.error is not None:
            raise UserError(f"{status.label} cannot be saved: {report.error}")
        _require_unused(folder, target)
        os.rename(request.folder, target)  # it would fail on a folder that has files
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        signal.signal(signal.SIGTERM, on_term)
    notes = list(report.notes)
    if not dtype and run.dtype not in (None, report.dtype):
        notes.append(f"it is evaluated in {run.dtype}, which `--dtype {run.dtype}` would write")
    lines = [f"note: {each}" for each in notes]
    return [f"Wrote {status.label} to {folder}, in {report.dtype}.", *lines]


def _require_unused(folder: Path, target: Path) -> None:
    if target.exists() and not (target.is_dir() and not os.listdir(target)):
        raise UserError(f"{folder} exists, and `save` overwrites nothing", "name a new folder")


def _make(draft: Path, folder: Path) -> None:
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}") from None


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


def _require_readable(snapshot: Snapshot, status: CheckpointStatus) -> None:
    checkpoint, problem = status.checkpoint, f"{status.label} cannot be saved"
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
        f"the best that can still be saved is {best[0].label}" if best else "",
        f"these steps can be saved: {some_of(s.step for s in left[::-1])}" if left else "",
        "hold.keep_best keeps each run's best checkpoints from the trainer's rotation",
    )


def _write(request: SaveRequest) -> SaveReport:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ckpteval.worker.save"],
        input=request.to_json(),
        stdout=subprocess.PIPE,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    if done.returncode == -signal.SIGKILL:
        return SaveReport(
            error="its process was killed, probably for using too much memory\n"
            "  run the command on a machine with room for the whole model"
        )
    if done.returncode or not done.stdout.rstrip().endswith(b"}"):
        return SaveReport(error=f"its process ended with status {done.returncode}")
    return SaveReport.model_validate_json(done.stdout.splitlines()[-1])
