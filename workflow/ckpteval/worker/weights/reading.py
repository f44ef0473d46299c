"""Listing the tensors in weight files. None is read before it is needed, and no code runs."""

import math
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.settings import ModelSettings
from ckpteval.formats import dcp, safetensors_file
from ckpteval.formats.containers import files_to_open, state_dict_among, tensors_in, tensors_in_file
from ckpteval.formats.inert import Damaged
from ckpteval.formats.torch_file import Joined, StoredTensor
from ckpteval.layouts import locate_tensors
from ckpteval.worker.weights.lazy import LazyTensor, Reader, UnpickledTensor, reading

Tensors = dict[str, LazyTensor]
Shape = tuple[int, ...]


def open_tensors(paths: Sequence[str], settings: ModelSettings) -> Tensors:
    reader = Reader()
    with reading(paths[0]):
        if (located := locate_tensors(paths)) is not None:
            saved = _chosen(tensors_in(located), settings, paths[0])
            return {name: _lazy(name, each, reader) for name, each in saved.items()}
    tensors: Tensors = {}
    for path in files_to_open(paths):
        with reading(path):
            saved = _chosen(_index(path, settings), settings, path, whole=len(paths) == 1)
            tensors |= {name: _lazy(name, each, reader) for name, each in saved.items()}
    if not tensors:
        raise UserError(f"{paths[0]} holds no tensors")
    return tensors


def read_all(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: tensor.read() for name, tensor in tensors.items()}


def _index(path: str, settings: ModelSettings) -> dict[tuple[str, ...], Any]:
    if not settings.trust_pickle or path.endswith((*safetensors_file.SUFFIXES, dcp.METADATA)):
        return tensors_in_file(path)
    # Mapped, so that optimizer state in the same file is not read.
    content = torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path))
    is_module = isinstance(content, torch.nn.Module)
    return tensors_in(content.state_dict() if is_module else content, torch.is_tensor)


def _chosen(
    saved: dict[tuple[str, ...], Any], settings: ModelSettings, path: str, *, whole: bool = True
) -> dict[str, Any]:
    """Pick the model's weights. One of several shards (not `whole`) may have none of them."""
    chosen = state_dict_among(saved, settings.weights_key)
    if settings.weights_key is not None and whole and not chosen:
        outer = dict.fromkeys(".".join(place).partition(".")[0] for place in saved)
        raise UserError(
            f'model.weights_key: {path} has no tensors under "{settings.weights_key}"',
            f"it has some under: {some_of(outer, 12)}",
        )
    return chosen


def _lazy(name: str, saved: Any, reader: Reader) -> LazyTensor:
    if isinstance(saved, torch.Tensor):
        return UnpickledTensor.of(saved)
    if isinstance(saved, dcp.Sharded):
        saved = _join_shards(name, saved)
    if not isinstance(saved, Joined):
        return reader.lazy(name, _plain(name, saved))
    return reader.joined(saved)


def _plain(name: str, saved: Any) -> StoredTensor:
    if not isinstance(saved, StoredTensor):
        raise UserError(
            f"the weight {name} is saved through {saved.name}, which is not plain data",
            "if you trust the file, `model.trust_pickle: true` loads it by running its code",
        )
    return saved


def _join_shards(name: str, saved: dcp.Sharded) -> Joined:
    shape = saved.shape or ()
    pieces = [(piece.corner, _plain(name, piece.content())) for piece in sorted(saved.pieces)]
    if not pieces or not _tile(shape, [(corner, piece.shape) for corner, piece in pieces]):
        raise Damaged(f"the pieces of {name} do not make up the whole of it")
    return Joined(shape, pieces[0][1].dtype, pieces)


def _tile(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether boxes, each a corner and a size, cover the shape with no gap and no overlap."""
    starts, sizes = (np.array(each, np.int64) for each in zip(*boxes, strict=True))
    ends = starts + sizes
    overlaps = np.maximum(starts[:, None], starts) < np.minimum(ends[:, None], ends)
    has_overlap = np.triu(overlaps.all(2), 1).any()
    is_inside = (ends <= shape).all()
    return bool(is_inside and not has_overlap and sizes.prod(1).sum() == math.prod(shape))


def main_dtype(tensors: Mapping[str, LazyTensor | torch.Tensor]) -> str:
    sizes = Counter[torch.dtype]()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype] += tensor.numel()
    return str(max(sizes, key=sizes.__getitem__, default=torch.float32)).removeprefix("torch.")
