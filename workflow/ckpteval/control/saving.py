"""`ckpteval save`: writing one checkpoint as a transformers folder.

It takes no lock and writes nothing under `output`, so it works beside a watcher.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

from ckpteval.config.project import Project
from ckpteval.control.look import Observer
from ckpteval.control.one_checkpoint import planned_alone, readable_checkpoint
from ckpteval.core.errors import UserError
from ckpteval.core.files import partial_path
from ckpteval.core.saving import SaveReport, SaveRequest
from ckpteval.core.worker_calls import call
from ckpteval.planning.job_files import arguments_for


def save(project: Project, label: str, folder: Path, dtype: str | None = None) -> list[str]:
    """Write the checkpoint that `label` names. Return the lines to show the user."""
    target = folder.expanduser().resolve()
    _require_unused(folder, target)
    observer = Observer(project)
    status = readable_checkpoint(observer.look(project), label, "saved")
    run, checkpoint = status.run, status.checkpoint
    # Merging and averaging make new numbers. In the saved dtype, they could score otherwise.
    is_derived = checkpoint.is_adapter or checkpoint.members
    draft = partial_path(target)
    on_term = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _make(draft, folder)
        request = SaveRequest(
            checkpoint=planned_alone(status, observer.scanner.hold, draft),
            arguments=arguments_for([status]),
            folder=str(draft / "model"),
            dtype=dtype or (run.dtype if is_derived else None),
        )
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


def _write(request: SaveRequest) -> SaveReport:
    return call("save", request, SaveReport)
