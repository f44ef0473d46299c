"""Counting a checkpoint's weights from the headers of its files."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ckpteval.core.files import Stamp
from ckpteval.formats import dcp, safetensors_file
from ckpteval.formats.containers import by_dotted_name, state_dict_among, tensors_in
from ckpteval.formats.inert import mapping, opened
from ckpteval.formats.torch_file import StoredTensor, TorchFile

_WORTH_MEASURING = 1 << 26  # smaller files cannot matter, and there may be thousands of them

_measured: dict[tuple[str, int, str | None], Counter[int]] = {}


def count_values(owner: str, files: dict[str, Stamp], weights_key: str | None) -> Counter[int]:
    """How many values there are of each width in bytes. Of a run's equal sizes, one is read."""
    size = sum(size for size, _ in files.values())
    guess, found = Counter({2: size // 2}), Counter[int]()
    if size < _WORTH_MEASURING:
        return guess
    if (key := (owner, size >> 20, weights_key)) not in _measured:
        try:
            for values, width in _tensors(list(files), weights_key):
                found[width] += values
        except Exception:  # a damaged file can raise anything, which its job will report
            return guess
        _measured[key] = +found or guess
    return _measured[key]


def _tensors(paths: list[str], weights_key: str | None) -> Iterable[tuple[int, int]]:
    """Each tensor's values and width, without the optimizer's state that lies among them."""
    if paths[0].endswith(dcp.METADATA):
        chosen = _chosen(tensors_in(dcp.Index(paths[0]).content), weights_key)
        largest = max(chosen, key=lambda each: math.prod(each.shape))
        width = bytes_of(largest.pieces[0].content().dtype)
        yield from ((math.prod(each.shape), width) for each in chosen)
    elif any(path.endswith("_optim_states.pt") for path in paths):  # ZeRO-3 has them in float32
        state = mapping(TorchFile(paths[0]).content)
        for shapes in (*state["param_shapes"], state.get("frozen_param_shapes")):
            yield from ((math.prod(opened(shape)), 4) for shape in mapping(shapes).values())
    else:
        for path in paths:
            yield from _tensors_of_file(path, weights_key)


def _tensors_of_file(path: str, weights_key: str | None) -> Iterable[tuple[int, int]]:
    if path.endswith(safetensors_file.SUFFIXES):
        saved: dict[tuple[str, ...], Any] = {
            (name,): each for name, each in safetensors_file.tensors_in_file(path).items()
        }
    else:
        saved = tensors_in(TorchFile(path).content)
    chosen = _chosen(saved, weights_key)
    untied = {(t.extent(), t.offset): t for t in chosen if isinstance(t, StoredTensor)}
    return [(math.prod(each.shape), bytes_of(each.dtype)) for each in untied.values()]


def _chosen(tensors: dict[tuple[str, ...], Any], weights_key: str | None) -> list[Any]:
    if weights_key is None:
        return list(state_dict_among(tensors).values())
    named = by_dotted_name(tensors).items()
    return [each for name, each in named if name.startswith(f"{weights_key}.")]


def bytes_of(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
