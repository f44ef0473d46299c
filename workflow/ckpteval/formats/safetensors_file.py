"""Reading the header of a safetensors file."""

import json
import math
from typing import Any

from ckpteval.core.paths import open_file
from ckpteval.formats.inert import Damaged
from ckpteval.formats.opening import read_at, size_of
from ckpteval.formats.torch_file import CutOff, Extent, StoredTensor

SUFFIXES = (".safetensors", ".sft")

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_DTYPES = {
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "BOOL": ("bool", 8),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
}
"""torch's name for each, and its size in bits."""


def tensors_in_header(path: str) -> dict[str, StoredTensor]:
    """Locate each tensor in the file, by its name. Raises `Damaged`."""
    _, entries, origin = read_header(path)
    try:
        return {name: _stored(path, origin, entry) for name, entry in entries.items()}
    except (ValueError, LookupError, TypeError):
        raise Damaged("its header cannot be read") from None


def _stored(path: str, origin: int, entry: dict[str, Any]) -> StoredTensor:
    if entry["dtype"] not in _DTYPES:
        raise Damaged(f"it has tensors of the type {entry['dtype']!r:.20}, which is not supported")
    (dtype, bits), shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
    start, end = entry["data_offsets"]
    are_sizes = all(type(number) is int and number >= 0 for number in (start, end, *shape))
    if not are_sizes or end - start != math.prod(shape) * bits // 8:
        raise ValueError("not a tensor's place")
    extent = Extent(path, origin + start, end - start)
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return StoredTensor(lambda: extent, dtype, 0, shape, stride)


def read_header(path: str) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Return the metadata, the tensors' entries, and the position of the data. Raises `CutOff`."""
    with open_file(path) as file:
        size = size_of(file)
        length = int.from_bytes(read_at(file, 0, 8), "little")
        if size >= 8 and length > _LARGEST_HEADER:
            raise Damaged("its header is too large")
        if length == 0 or size < 8 + length:  # zeros: preallocated, and not yet filled
            raise CutOff("it ends within its header")
        try:
            header = json.loads(read_at(file, 8, length))
            metadata = dict(header.pop("__metadata__", None) or {})
            end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise Damaged("its header cannot be read") from None
    if size < 8 + length + end:
        raise CutOff("it ends within a tensor")
    return metadata, header, 8 + length
