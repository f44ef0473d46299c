"""Counting a checkpoint's weights from the headers of its files."""

import contextlib
import math
import re
from collections import Counter

from ckpteval.core.files import Stamp
from ckpteval.formats.containers import files_to_open, state_dict_among, tensors_in_file
from ckpteval.formats.dcp import METADATA
from ckpteval.formats.torch_file import StoredTensor
from ckpteval.layouts import LAYOUTS

_WORTH_MEASURING = 1 << 26  # smaller files cannot matter, and there may be thousands of them

_measured: dict[tuple[str, int, str | None], Counter[int]] = {}


def count_values(owner: str, files: dict[str, Stamp], weights_key: str | None) -> Counter[int]:
    """Count the values by their width in bytes. `owner` is the run or the base model.

    An owner's checkpoints of one size are taken to be alike, so only the first is opened.
    """
    size = sum(size for size, _ in files.values())
    guess, found = Counter({2: size // 2}), Counter[int]()
    if size < _WORTH_MEASURING:
        return guess
    if (key := (owner, size >> 20, weights_key)) not in _measured:
        try:
            for values, dtype in _tensor_sizes(list(files), weights_key):
                found[bytes_of(dtype)] += values
        except Exception:  # a damaged file can raise anything, which its job will report
            return guess
        _measured[key] = +found or guess
    return _measured[key]


def main_dtype_in(paths: list[str], weights_key: str | None) -> str | None:
    """The dtype that most of the weights have. None if the headers do not tell."""
    found = Counter[str]()
    with contextlib.suppress(Exception):  # as above
        for values, dtype in _tensor_sizes(paths, weights_key):
            found[dtype] += values if re.fullmatch(r"b?float(16|32|64)", dtype) else 0
    return max(+found, key=found.__getitem__, default=None)


def bytes_of(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _tensor_sizes(paths: list[str], weights_key: str | None) -> list[tuple[int, str]]:
    for layout in LAYOUTS.values():
        if sizes := layout.tensor_sizes(paths):
            return sizes
    files = (state_dict_among(tensors_in_file(path), weights_key) for path in files_to_open(paths))
    tensors = [each for file in files for each in file.values()]
    if paths[0].endswith(METADATA):  # a dtype costs a read, so the largest tensor's stands for all
        dtype = max(tensors, key=lambda each: math.prod(each.shape)).pieces[0].content().dtype
        return [(math.prod(each.shape), dtype) for each in tensors]
    untied = {(t.extent(), t.offset): t for t in tensors if isinstance(t, StoredTensor)}
    return [(math.prod(each.shape), each.dtype) for each in untied.values()]
