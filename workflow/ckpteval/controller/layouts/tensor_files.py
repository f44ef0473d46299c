"""Telling a whole weights file from one that is cut off, without reading its tensors.

A file that is damaged in some other way passes here, and fails in the worker with its cause.
"""

import json
import os
import pickletools
import zipfile
from collections.abc import Iterable
from typing import BinaryIO

from ckpteval.controller.layouts.base import Incomplete
from ckpteval.core.digest import digest

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_LEGACY_START = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_ITEM_SIZES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


def require_whole(path: str) -> None:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        check = _safetensors_is_cut if path.endswith(".safetensors") else _torch_file_is_cut
        if check(file, size):
            raise Incomplete(f"{os.path.basename(path)} is cut off at {size:,} bytes")


def _safetensors_is_cut(file: BinaryIO, size: int) -> bool:
    length = int.from_bytes(file.read(8), "little")
    if size < 8 or length == 0:  # zeros: preallocated, and not yet filled
        return True
    if length > _LARGEST_HEADER:
        return False
    if size < 8 + length:
        return True
    try:
        tensors = (v for k, v in json.loads(file.read(length)).items() if k != "__metadata__")
        return size < 8 + length + max((int(t["data_offsets"][1]) for t in tensors), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return False


def _torch_file_is_cut(file: BinaryIO, size: int) -> bool:
    start = file.read(len(_LEGACY_START))
    if _LEGACY_START.startswith(start):
        return _legacy_file_is_cut(file, size)
    looks_like_zip = b"PK\x03\x04".startswith(start[:4]) or not any(start)
    return looks_like_zip and not zipfile.is_zipfile(file)


def _legacy_file_is_cut(file: BinaryIO, size: int) -> bool:
    """Before torch 1.6: five pickles, then each storage as a count and that many items."""
    file.seek(0)
    try:
        *_, state, keys = (list(pickletools.genops(file)) for _ in range(5))
    except ValueError:
        return True
    item_sizes = _legacy_item_sizes((op.name, argument) for op, argument, _ in state)
    for key in (argument for op, argument, _ in keys if op.name == "BINUNICODE"):
        count = file.read(8)
        end = file.tell() + int.from_bytes(count, "little") * item_sizes.get(str(key), 1)
        if len(count) < 8 or end > size:
            return True
        file.seek(end)
    return False


def _legacy_item_sizes(operations: Iterable[tuple[str, object]]) -> dict[str, int]:
    """A storage is named by its class, perhaps from the pickle's memo, and then by its key."""
    sizes: dict[str, int] = {}
    memo: dict[object, int | None] = {}
    item_size = None
    for name, argument in operations:
        if name.endswith("BINPUT"):
            memo[argument] = item_size
        elif name.endswith("BINGET"):
            item_size = memo.get(argument)
        elif name == "GLOBAL" and str(argument).endswith("Storage"):
            item_size = _ITEM_SIZES.get(str(argument).split()[-1].removesuffix("Storage"), 1)
        else:
            if name == "BINUNICODE" and item_size:
                sizes[str(argument)] = item_size
            item_size = None
    return sizes


def sketch(paths: Iterable[str]) -> str:
    """A digest of a few samples. It tells a copy from another training, but proves no equality."""
    samples = []
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            samples += [os.pread(file.fileno(), 64, size * i // 9).hex() for i in range(1, 9)]
    return digest(samples)[:16]
