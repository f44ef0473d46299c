"""The hold's copies of a run's small files: its tokenizer, its arguments and the like."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import yaml

from ckpteval.checkpoints.listing import list_folder
from ckpteval.checkpoints.model_files import MODEL_FILES
from ckpteval.checkpoints.parts import PART_FILES, arguments_of, named_templates
from ckpteval.core.files import Stamp, replacing, stamp, write_atomically
from ckpteval.core.paths import open_file
from ckpteval.core.record_files import read_record
from ckpteval.core.records import Record
from ckpteval.core.s3 import Unreachable
from ckpteval.formats.arguments import TEXT_SUFFIXES
from ckpteval.layouts.naming import WEIGHT_SUFFIXES

_RECORD = ".mirrored.json"
_SMALL_FILE = 1 << 20
_MOST_SMALL_FILES = 50


class _Mirrored(Record):
    stamps: dict[str, tuple[Stamp, Stamp | None]] = {}  # noqa: RUF012
    """By name: the original's stamp, and the one that the copy has on the hold's file system."""


def run_files(run_dir: str) -> dict[str, Stamp]:
    try:
        files = list_folder(run_dir)[0]
    except OSError:
        return {}
    others = [name for name in sorted(files) if not name.endswith(WEIGHT_SUFFIXES)]
    small = [name for name in others if files[name][0] < _SMALL_FILE][:_MOST_SMALL_FILES]
    return {name: files[name] for name in others if name in PART_FILES or name in small}


def mirror(run_dir: str, folder: Path) -> bool:
    """Copy those of the run's files into `folder` that have changed since the last time.

    Return whether the folder now has the present version of each that belongs to a model.
    """
    before = _recorded(folder)
    now, lacking = dict(before), set()
    for name, original in (run_files(run_dir) | named_templates(run_dir)).items():
        if before.get(name) != (original, stamp(folder / name)):
            try:
                _copy(f"{run_dir}/{name}", folder / name, original[1])
                now[name] = original, stamp(folder / name)
            except (OSError, Unreachable):  # the run may be gone, or a file unreadable
                lacking.add(name)
    if now != before:
        with contextlib.suppress(OSError):  # they are then copied again
            write_atomically(folder / _RECORD, _Mirrored(stamps=now).to_json(), durable=False)
    return not any(name in MODEL_FILES or "/" in name for name in lacking)


def mirrored_stamps(folder: Path) -> dict[tuple[str, Stamp], Stamp]:
    pairs = _recorded(folder).items()
    return {(os.path.abspath(folder / n), original): copy for n, (original, copy) in pairs if copy}


def damaged_copies(folder: Path) -> list[Path]:
    sizes = {folder / name: copy[0] for name, (_, copy) in _recorded(folder).items() if copy}
    return [path for path, size in sizes.items() if (stamp(path) or (None,))[0] != size]


def set_time(path: Path, nanoseconds: int) -> None:
    """As far as the file system allows: Lustre keeps whole seconds, and some mounts refuse."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(nanoseconds, nanoseconds))


def _recorded(folder: Path) -> dict[str, tuple[Stamp, Stamp | None]]:
    return (read_record(folder / _RECORD, _Mirrored) or _Mirrored()).stamps


def _copy(source: str, target: Path, modified: int) -> None:
    """Secrets are left out."""
    holds_settings = source.endswith(TEXT_SUFFIXES) and target.name not in MODEL_FILES
    arguments, has_secrets = arguments_of(source) if holds_settings else ({}, False)
    with replacing(target) as partial:
        if has_secrets:
            write = json.dumps if source.endswith(".json") else yaml.safe_dump
            partial.write_text(write(arguments))
        else:
            with open_file(source) as original, open(partial, "wb") as copy:
                shutil.copyfileobj(original, copy, 1 << 22)
        set_time(partial, modified)
