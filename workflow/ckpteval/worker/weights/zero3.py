"""DeepSpeed's ZeRO-3 checkpoints, whose weights lie only in the optimizer's shards.

Each rank has an equal slice of every parameter, padded at the end. A rank's slices lie one after
another in its flat groups.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.formats.inert import Damaged, mapping, opened
from ckpteval.formats.torch_file import StoredTensor, TorchFile
from ckpteval.worker.weights.lazy import LazyTensor, Reader, fingerprint


def merged_zero3(paths: Sequence[str], reader: Reader) -> dict[str, LazyTensor]:
    models, optimizers = (
        [mapping(TorchFile(path).content) for path in paths if path.endswith(end)]
        for end in ("_model_states.pt", "_optim_states.pt")
    )
    first, ranks = models[0], len(optimizers)
    if first.get("mp_world_size", 1) != 1 or len(models) != ranks:
        raise UserError(
            f"{paths[0]} was saved with tensor or pipeline parallelism, which is not supported",
            "convert it with the trainer's own tools",
        )
    state = mapping(first["module"])
    tensors = {n: reader.lazy(n, state[n]) for n in first["buffer_names"] if n in state}
    for name, shape in mapping(first.get("frozen_param_shapes")).items():
        fragments = [mapping(model["frozen_param_fragments"])[name] for model in models]
        tensors[name] = _joined(fragments, shape, reader)
    groups = [mapping(each["optimizer_state_dict"])["fp32_flat_groups"] for each in optimizers]
    start = 0
    for name, shape in (item for group in first["param_shapes"] for item in mapping(group).items()):
        share = math.ceil(math.prod(opened(shape)) / ranks)
        slices = [each for of_rank in groups for each in _stretch(of_rank, start, start + share)]
        tensors[name] = _joined(slices or groups[0], shape, reader)
        start += share
    if any(start != sum(math.prod(group.shape) for group in of_rank) for of_rank in groups):
        raise Damaged("its parameters do not fill the optimizer's shards")
    shared = mapping(first.get("shared_params")).items()
    return tensors | {name: tensors[other] for name, other in shared if other in tensors}


def _stretch(vectors: list[StoredTensor], start: int, stop: int) -> Iterator[StoredTensor]:
    """The parts of these vectors that would lie from `start` to `stop` if they were joined."""
    for vector in vectors:
        (length,), (step,) = vector.shape, vector.stride
        if (first := max(start, 0)) < (end := min(stop, length)):
            yield replace(vector, offset=vector.offset + first * step, shape=(end - first,))
        start, stop = start - length, stop - length


def _joined(slices: list[StoredTensor], saved_shape: Any, reader: Reader) -> LazyTensor:
    shape = tuple(opened(saved_shape))
    parts = list(_stretch(slices, 0, math.prod(shape)))
    lengths = [part.shape[0] for part in parts]
    if sum(lengths) != math.prod(shape):
        raise Damaged("its shards are shorter than its parameters")

    def fill(whole: torch.Tensor) -> None:
        for part, place in zip(parts, whole.view(-1).split_with_sizes(lengths), strict=True):
            reader.copy(part, place)

    dtype = getattr(torch, slices[0].dtype)
    return LazyTensor(shape, dtype, fill, (shape, *map(fingerprint, parts)))
