"""Links, copies or downloads a checkpoint into the hold, where it appears in one rename."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ckpteval.checkpoints.downloads import Download
from ckpteval.checkpoints.held_folders import MARKER, Entry
from ckpteval.checkpoints.mirror import set_time
from ckpteval.core.files import (
    changed_files,
    partial_path,
    remove_folder,
    write_atomically,
)

_FICLONE = 0x40049409


def _require_unchanged(changed: Collection[str]) -> None:
    if changed:
        raise OSError(f"{os.path.basename(min(changed))} changed meanwhile")


@contextlib.contextmanager
def _building(folder: Path, entry: Entry, draft: Path | None = None) -> Iterator[Path]:
    draft = draft or partial_path(folder)
    try:
        yield draft
        for name in set(entry.beside) - entry.files.keys():
            (draft / name).symlink_to(f"../{name}")
        remove_folder(folder)
        os.rename(draft, made_for(folder))
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def link_checkpoint(source: str, folder: Path, entry: Entry) -> None:
    with _building(folder, entry) as draft:
        for name in entry.files:
            os.link(os.path.realpath(f"{source}/{name}"), made_for(draft / name))
        _require_unchanged(changed_files(entry.stamps_in(draft)))
        (draft / MARKER).write_bytes(entry.to_json())


def copy_checkpoint(source: str, folder: Path, entry: Entry) -> Entry:
    """Returns the entry with the stamps that the copies have."""
    copies = {}
    with contextlib.ExitStack() as stack, _building(folder, entry) as draft:
        # All are opened first: an open file can be read to its end even after its deletion.
        opened = {name: stack.enter_context(open(f"{source}/{name}", "rb")) for name in entry.files}
        for name, original in opened.items():
            with open(made_for(draft / name), "wb") as copy:
                try:
                    fcntl.ioctl(copy, _FICLONE, original.fileno())
                except OSError:
                    shutil.copyfileobj(original, copy, 1 << 22)
                copy.flush()
                os.fsync(copy.fileno())
            # If the original has changed by now, the copy may mix two versions.
            status = os.fstat(original.fileno())
            if (status.st_size, status.st_mtime_ns) != entry.files[name]:
                _require_unchanged([name])
            set_time(draft / name, status.st_mtime_ns)
            copies[name] = status.st_size, (draft / name).stat().st_mtime_ns
        entry = entry.model_copy(update={"copies": copies})
        (draft / MARKER).write_bytes(entry.to_json())
    return entry


def download_checkpoint(download: Download, folder: Path, entry: Entry, draft: Path) -> Entry:
    entry = entry.model_copy(update={"copies": download.into(draft)})
    with _building(folder, entry, draft):
        write_atomically(draft / MARKER, entry.to_json())
    return entry


def made_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
