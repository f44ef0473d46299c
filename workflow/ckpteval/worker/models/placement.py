"""Chooses the devices for a transformers model, and reuses the previous checkpoint's memory."""

from collections import defaultdict
from types import EllipsisType
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.weights.lazy import LazyTensor
from ckpteval.worker.weights.reading import Tensors

_SHARE_OF_ONE_GPU = 0.75  # weights above this leave too little for activations


class SpareWeights:
    """The previous checkpoint's tensors. On a CPU, the next checkpoint is read into them."""

    def __init__(self, weights: list[torch.Tensor], saved: Tensors) -> None:
        self.devices = {weight.device for weight in weights}
        self.tensors = defaultdict[Any, list[torch.Tensor]](list)
        # Tensors that transformers makes by conversion, such as fused experts, are freed at once.
        shapes = {tensor.shape for tensor in saved.values()}
        for values in (weight.data for weight in weights):
            if type(values) is torch.Tensor and values.shape in shapes and values.is_contiguous():
                self.tensors[values.shape, values.dtype].append(values)


class LazyWeight:
    """Given to `from_pretrained` in place of a tensor. It calls `[...]` and then `to` on each."""

    def __init__(self, saved: LazyTensor, spare: SpareWeights) -> None:
        self._saved, self._spare, self.dtype = saved, spare, saved.dtype

    def __getitem__(self, index: EllipsisType) -> "LazyWeight":
        assert index is ...
        return self

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        try:  # transformers reads in several threads, so checking first would race
            values = self._spare.tensors[self._saved.shape, dtype or self.dtype].pop()
        except IndexError:
            return self._saved.read(device, dtype)
        self._saved.fill(values)
        return values


def device_map(size: int | None, spare: SpareWeights) -> str:
    """Use one GPU if the weights leave room on it, since a sharded model uses its GPUs in turn.

    The spare tensors are freed first, and torch's allocator reuses their memory. transformers
    reserves room for the whole model up front, which might not fit beside the old weights.
    """
    spare.tensors.clear()
    if len(spare.devices) == 1:
        return "cuda:0"
    torch.cuda.empty_cache()  # "auto" goes by the memory that is free
    fits = size is not None and size < _SHARE_OF_ONE_GPU * torch.cuda.mem_get_info(0)[0]
    return "cuda:0" if fits or torch.cuda.device_count() == 1 else "auto"


def too_large(size: int | None, dtype: str) -> UserError:
    takes = f": it takes {size / 1e9:.1f} GB in {dtype}" if size else ""
    return UserError(
        f"the model does not fit on the job's GPUs{takes}",
        "raise resources.gpu" + ", or set `model.dtype: bfloat16`" * (dtype == "float32"),
    )
