"""Listing the tensors in weight files. None is read before it is needed, and no code runs."""

import math
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.settings import ModelSettings
from ckpteval.formats import dcp, safetensors_file
from ckpteval.formats.containers import by_dotted_name, state_dict_among, tensors_in
from ckpteval.formats.inert import Damaged
from ckpteval.formats.torch_file import StoredTensor, TorchFile
from ckpteval.worker.weights.lazy import (
    LazyTensor,
    Reader,
    UnpickledTensor,
    fingerprint,
    reading,
)
from ckpteval.worker.weights.zero3 import merged_zero3

Tensors = dict[str, LazyTensor]
Shape = tuple[int, ...]

_OPT_IN = "if you trust the file, `model.trust_pickle: true` loads it by running its code"
_DEEPSPEED_EXPERT = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt")


def open_tensors(paths: Sequence[str], settings: ModelSettings) -> Tensors:
    reader = Reader()
    if any(_DEEPSPEED_EXPERT.fullmatch(os.path.basename(path)) for path in paths):
        raise UserError(
            f"{os.path.dirname(paths[0])} holds a DeepSpeed mixture-of-experts model, whose "
            "experts lie in files of their own, which is not supported",
            "save the whole model's state dict too, or read the files in a `python` task",
        )
    if paths[0].endswith("_model_states.pt") and len(paths) > 1:
        with reading(paths[0]):
            saved = merged_zero3(paths, reader)
        return _chosen({(name,): each for name, each in saved.items()}, settings, paths[0])
    tensors: Tensors = {}
    for path in paths[:1] if paths[0].endswith(dcp.METADATA) else paths:
        with reading(path):
            saved = _chosen(_index(path, settings), settings, path, whole=len(paths) == 1)
            tensors |= {name: _lazy(name, each, reader) for name, each in saved.items()}
    if not tensors:
        raise UserError(f"{paths[0]} holds no tensors")
    return tensors


def read_all(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: tensor.read() for name, tensor in tensors.items()}


def _index(path: str, settings: ModelSettings) -> dict[tuple[str, ...], Any]:
    if path.endswith(safetensors_file.SUFFIXES):
        return {(name,): each for name, each in safetensors_file.tensors_in_file(path).items()}
    if path.endswith(dcp.METADATA):
        return tensors_in(dcp.Index(path).content)
    if not settings.trust_pickle:
        return tensors_in(TorchFile(path).content)
    # Mapped, so that optimizer state in the same file is not read.
    content = torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path))
    is_module = isinstance(content, torch.nn.Module)
    return tensors_in(content.state_dict() if is_module else content, torch.is_tensor)


def _chosen(
    saved: dict[tuple[str, ...], Any], settings: ModelSettings, path: str, *, whole: bool = True
) -> dict[str, Any]:
    """`whole`: this is not just one of several shards."""
    if settings.weights_key is None:
        return state_dict_among(saved)
    everything, prefix = by_dotted_name(saved), f"{settings.weights_key}."
    chosen = {
        n.removeprefix(prefix): each for n, each in everything.items() if n.startswith(prefix)
    }
    if whole and not chosen:
        outer = dict.fromkeys(name.partition(".")[0] for name in everything)
        raise UserError(
            f'model.weights_key: {path} has no tensors under "{settings.weights_key}"',
            f"it has some under: {some_of(outer, 12)}",
        )
    return chosen


def _lazy(name: str, saved: Any, reader: Reader) -> LazyTensor:
    if isinstance(saved, torch.Tensor):
        return UnpickledTensor.of(saved)
    if isinstance(saved, dcp.Sharded):
        return _assembled(name, saved, reader)
    return reader.lazy(name, _plain(name, saved))


def _plain(name: str, saved: Any) -> StoredTensor:
    if not isinstance(saved, StoredTensor):
        raise UserError(
            f"the weight {name} is saved through {saved.name}, which is not plain data", _OPT_IN
        )
    return saved


def _assembled(name: str, saved: dcp.Sharded, reader: Reader) -> LazyTensor:
    """A tensor of a distributed checkpoint, whose pieces several ranks have saved."""
    shape = saved.shape or ()
    pieces = [(piece.corner, _plain(name, piece.content())) for piece in sorted(saved.pieces)]
    if not pieces or not _tile(shape, [(corner, piece.shape) for corner, piece in pieces]):
        raise Damaged(f"the pieces of {name} do not make up the whole of it")

    def fill(whole: torch.Tensor) -> None:
        for corner, piece in pieces:
            ranges = zip(corner, piece.shape, strict=True)
            reader.copy(piece, whole[tuple(slice(at, at + size) for at, size in ranges)])

    fingerprints = tuple((corner, fingerprint(piece)) for corner, piece in pieces)
    return LazyTensor(shape, getattr(torch, pieces[0][1].dtype), fill, fingerprints)


def _tile(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether boxes, each a corner and a size, cover the shape with no gap and no overlap."""
    starts, sizes = (np.array(each, np.int64) for each in zip(*boxes, strict=True))
    ends = starts + sizes
    overlaps = np.maximum(starts[:, None], starts) < np.minimum(ends[:, None], ends)
    has_overlap = np.triu(overlaps.all(2), 1).any()
    is_inside = (ends <= shape).all()
    return bool(is_inside and not has_overlap and sizes.prod(1).sum() == math.prod(shape))


def main_dtype(tensors: Mapping[str, LazyTensor | torch.Tensor]) -> str:
    """The floating-point type that holds the most values."""
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return str(max(sizes, key=sizes.__getitem__, default=torch.float32)).removeprefix("torch.")
