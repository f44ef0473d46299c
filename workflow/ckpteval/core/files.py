"""Atomic writes, reads that tolerate NFS, and detection of changed files."""

import contextlib
import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ckpteval.core import paths

T = TypeVar("T")

Stamp = tuple[int, int]
"""A file's size and its modification time in nanoseconds."""

_STALE_PAUSES = (0, 0.01, 0.1, 0.5)


def retry_stale(action: Callable[[], T]) -> T:
    """Repeat an action while NFS says that another node has replaced or deleted its file.

    The action must open the file by name, and then finds the new file or none. An error that
    lasts is raised, since a broken mount must not pass for deleted files.
    """
    for pause in _STALE_PAUSES:
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return action()


def refresh(folder: str | Path) -> None:
    """Make NFS look again for the files that it remembers as missing from this folder.

    A client remembers that for up to a minute, unless the folder is opened.
    """
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def stamp(path: str | Path) -> Stamp | None:
    try:
        return retry_stale(lambda: paths.size_and_time(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def changed_files(stamps: Mapping[str, Stamp | None]) -> dict[str, Stamp | None]:
    """The files that no longer have these stamps, with their new ones (None: deleted)."""
    return {path: now for path, before in stamps.items() if (now := stamp(path)) != before}


def write_durably(path: Path, content: bytes) -> None:
    """Write and flush to disk, so that a later rename never exposes an empty file."""
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace the file in one step. Files that can be rebuilt need not be `durable`."""
    with replacing(path) as partial:
        (write_durably if durable else Path.write_bytes)(partial, content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, and then rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        yield partial
        os.replace(partial, path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        error.filename = str(path)
        raise
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def remove_folder(folder: Path) -> None:
    """The folder is renamed first, so that no reader finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(partial_path(folder)), ignore_errors=True)


def write_if_changed(path: Path, content: bytes, *, durable: bool = False) -> bool:
    if read_if_present(path) == content:
        return False
    write_atomically(path, content, durable=durable)
    return True


def partial_path(path: Path) -> Path:
    """Make a hidden, unique name beside `path`, for a temporary file that is renamed onto it."""
    return path.with_name(f".partial-{uuid.uuid4().hex}")


def read_whole(path: str | Path) -> bytes:
    """Read a file that another node may replace meanwhile."""

    def read() -> bytes:
        with paths.open_file(path) as file:
            return file.read()

    return retry_stale(read)


def read_if_present(path: str | Path) -> bytes | None:
    try:
        return read_whole(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_json_object(path: str | Path) -> dict[str, Any]:
    """A file that is missing or damaged counts as an empty object."""
    try:
        return dict(json.loads(read_if_present(path) or b"{}"))
    except (ValueError, TypeError):
        return {}


def names_in(folder: str | Path) -> list[str]:
    """The names in a folder that are not hidden; none if there is no such folder."""
    try:
        names = retry_stale(lambda: paths.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if not name.startswith("."))
