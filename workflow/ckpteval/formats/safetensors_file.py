"""The header of a safetensors file."""

import json
import os
from typing import Any

from ckpteval.formats.inert import Damaged
from ckpteval.formats.torch_file import CutOff

SUFFIXES = (".safetensors", ".sft")

_LARGEST_HEADER = 100_000_000  # safetensors' own limit


def read_metadata(path: str) -> dict[str, Any]:
    """The header's free text. Raises `CutOff` unless the file is as long as the header says."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if size >= 8 and length > _LARGEST_HEADER:
            raise Damaged("its header is too large")
        if length == 0 or size < 8 + length:  # zeros: preallocated, and not yet filled
            raise CutOff("it ends within its header")
        try:
            header = json.loads(file.read(length))
            metadata = dict(header.pop("__metadata__", None) or {})
            end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise Damaged("its header cannot be read") from None
    if size < 8 + length + end:
        raise CutOff("it ends within a tensor")
    return metadata
