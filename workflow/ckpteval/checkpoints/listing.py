"""Listing folders in which a trainer, perhaps on another node, is writing and deleting."""

import os
import stat
from functools import partial

from ckpteval.core import paths
from ckpteval.core.files import Stamp, retry_stale
from ckpteval.layouts import HIDDEN_FILES


def list_folder(folder: str) -> tuple[dict[str, Stamp], list[str]]:
    """Return the files with their stamps, and the subfolders. Hidden entries are left out."""
    if (place := paths.in_bucket(folder)) is None:
        return retry_stale(partial(_list_once, folder))
    listed = paths.folder_in(*place)
    names = filter(_is_listed, sorted(listed.files.keys() - listed.subfolders))
    files = {name: listed.files[name][:2] for name in names if name.isprintable()}
    return files, sorted(filter(_is_listed, listed.subfolders))


def _is_listed(name: str) -> bool:
    return not name.startswith(".") or name in HIDDEN_FILES


def _list_once(folder: str) -> tuple[dict[str, Stamp], list[str]]:
    files, subfolders = {}, []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_listed(entry.name):
                continue
            try:
                status = retry_stale(partial(os.stat, entry.path))
            except FileNotFoundError:
                continue
            except OSError:
                if not entry.is_symlink():
                    raise
                subfolders.append(entry.name)  # a broken link; entering it reports the error
                continue
            if stat.S_ISDIR(status.st_mode):
                subfolders.append(entry.name)
            elif stat.S_ISREG(status.st_mode) and entry.name.isprintable():
                files[entry.name] = status.st_size, status.st_mtime_ns
    return files, sorted(subfolders)
