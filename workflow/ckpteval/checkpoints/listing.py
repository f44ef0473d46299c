"""Listing folders in which a trainer, perhaps on another node, is writing and deleting."""

import os
import stat
from functools import partial

from ckpteval.core.files import Stamp, retry_stale
from ckpteval.layouts import HIDDEN_FILES


def list_folder(folder: str) -> tuple[dict[str, Stamp], list[str]]:
    """Return the files with their stamps, and the subfolders. Hidden entries are left out."""
    return retry_stale(partial(_list_once, folder))


def _list_once(folder: str) -> tuple[dict[str, Stamp], list[str]]:
    files, subfolders = {}, []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") and entry.name not in HIDDEN_FILES:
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
