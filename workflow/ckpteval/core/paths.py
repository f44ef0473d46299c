"""Looking at a path, whether it is on a disk or in a bucket. Searches and layouts come here.

A bucket's paths are answered from the listing of the present look. In a job no bucket is listed,
so every path is a disk's.
"""

import errno
import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from ckpteval.core.buckets import Bucket, Folder
from ckpteval.core.s3 import SCHEME

listed: dict[str, Bucket] = {}
"""The buckets of the latest look, by name."""

# `Path` and `normpath` drop one of the slashes.
_URL = re.compile(r"s3:/+([^/]+)/?(.*)", re.DOTALL)


def in_bucket(path: str | Path) -> tuple[Bucket, str] | None:
    """Return the bucket and the key, or None for a path on a disk."""
    if not (listed and "s3:/" in (text := str(path))):
        return None
    # `abspath` puts the working folder in front. Anywhere else, "s3:" is a folder on a disk.
    found = _URL.match(text.removeprefix(os.path.join(os.getcwd(), "")))
    if not (found and (bucket := listed.get(found[1]))):
        return None
    return bucket, posixpath.normpath(f"/{found[2]}").lstrip("/")


def restored(path: str | Path) -> str:
    """Write a bucket's path as an s3:// URL again. Any other stays as it is."""
    if (place := in_bucket(path)) is None:
        return str(path)
    return f"{SCHEME}{place[0].name}/{place[1]}".removesuffix("/")


def open_file(path: str | Path) -> IO[bytes]:
    """Open a file without a buffer, so that no more of it is fetched than is asked for."""
    if place := in_bucket(path):
        return cast(IO[bytes], place[0].open(place[1]))
    return open(path, "rb", buffering=0)


def isdir(path: str | Path) -> bool:
    if place := in_bucket(path):
        return place[0].folder(place[1]) is not None
    return os.path.isdir(path)


def isfile(path: str | Path) -> bool:
    if place := in_bucket(path):
        return place[0].file(place[1]) is not None
    return os.path.isfile(path)


def exists(path: str | Path) -> bool:
    return isfile(path) or isdir(path) if in_bucket(path) else os.path.exists(path)


def size_and_time(path: str | Path) -> tuple[int, int]:
    if (place := in_bucket(path)) is None:
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    if found := place[0].file(place[1]):
        return found.size, found.modified
    return 0, folder_in(*place).modified


def identity(folder: str) -> Hashable:
    """Return a value that is equal for all paths that lead to one folder."""
    if in_bucket(folder):
        return restored(folder)
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def folder_in(bucket: Bucket, key: str) -> Folder:
    if (folder := bucket.folder(key)) is None:
        path = f"{SCHEME}{bucket.name}/{key}"
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return folder


def listdir(path: str | Path) -> list[str]:
    if (place := in_bucket(path)) is None:
        return os.listdir(path)
    folder = folder_in(*place)
    return list(folder.files.keys() | folder.subfolders)


def walk(path: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`: the caller may remove subfolders from the list, to skip them."""
    if (place := in_bucket(path)) is None:
        yield from os.walk(path)
    elif folder := place[0].folder(place[1]):
        subfolders = sorted(folder.subfolders)
        yield path, subfolders, list(folder.files)
        for name in subfolders:
            yield from walk(f"{path}/{name}")


def matching(base: Path, pattern: str) -> list[str]:
    """As `glob.glob` with `recursive`: the paths that match, starting at `base`."""
    if in_bucket(base):
        return list(dict.fromkeys(_matching(str(base), Path(pattern).parts)))
    found = glob.glob(pattern, root_dir=base, recursive=True)
    return [os.path.normpath(os.path.join(base, match)) for match in found]


def _matching(path: str, parts: Sequence[str]) -> Iterator[str]:
    if not parts:
        yield path
    elif isdir(path):
        part, is_deep = parts[0], parts[0] == "**"
        if is_deep:
            yield from _matching(path, parts[1:])
        for name in fnmatch.filter(listdir(path), part):
            if part.startswith(".") or not name.startswith("."):
                inner = f"{path}/{name}"
                yield from _matching(inner, parts if is_deep and isdir(inner) else parts[1:])
