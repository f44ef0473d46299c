"""A run's checkpoint folders. Each is created and removed by one rename, so none is partial."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from ckpteval.core.errors import UserError
from ckpteval.core.files import names_in, partial_path, remove_folder
from ckpteval.formats.manifest import MANIFEST, Manifest

IF_DAMAGED = "restore it from a backup; or move it away, to go on from the one before"


class CheckpointError(UserError):
    """A run cannot be started, resumed or saved as asked. The message says what to do."""


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / f"checkpoint-{step}"


def saved_steps(run_dir: Path) -> list[int]:
    found = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", name) for name in names_in(run_dir))
    return sorted(int(match[1]) for match in found if match)


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest, and check that every file it lists has its saved size."""
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        raise CheckpointError(f"{folder} has no readable {MANIFEST}", IF_DAMAGED) from None
    if manifest.format > Manifest.model_fields["format"].default:
        raise CheckpointError(f"{folder} was saved by a later ckpteval", "upgrade ckpteval")
    for name, size in manifest.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            problem = f"{folder / name} is missing or is not of its saved size"
            raise CheckpointError(problem, IF_DAMAGED)
    return manifest


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write in. On success it is flushed and renamed to `folder`."""
    draft = partial_path(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            # safetensors makes its files private, and an evaluation may run as someone else.
            path.chmod(draft.stat().st_mode & (0o7777 if path.is_dir() else 0o666))
            _flush(path)
        remove_folder(folder)
        os.rename(draft, folder)
        _flush(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    draft = partial_path(path.parent)  # beside the checkpoint, where leftovers are cleared away
    draft.mkdir()
    try:
        yield draft / path.name
        _flush(draft / path.name)
        os.replace(draft / path.name, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def clear_leftovers(run_dir: Path) -> None:
    for leftover in run_dir.glob(".partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
