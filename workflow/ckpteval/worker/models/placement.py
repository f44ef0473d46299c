"""Where a transformers model's weights go as they are read: which GPUs, and which memory there."""

from collections import defaultdict
from contextlib import suppress
from types import EllipsisType
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.weights.lazy import LazyTensor
from ckpteval.worker.weights.reading import Tensors

_SHARE_OF_ONE_GPU = 0.75  # weights above this leave too little for activations


class SpareWeights:
    """The previous checkpoint's tensors, for the next one of the same shape to be read into."""

    def __init__(self, weights: list[torch.Tensor], saved: Tensors) -> None:
        # Those that transformers makes by conversion, such as fused experts, are freed at once.
        shapes = {tensor.shape for tensor in saved.values()}
        self._by_kind = defaultdict(list)
        for weight in weights:
            if (
                type(weight.data) is torch.Tensor
                and weight.shape in shapes
                and weight.is_contiguous()
            ):
                self._by_kind[weight.shape, weight.dtype, weight.device].append(weight.data)

    def take(self, shape: Any, dtype: torch.dtype, device: Any) -> torch.Tensor | None:
        with suppress(IndexError):  # transformers reads in several threads
            return self._by_kind[shape, dtype, torch.device(device)].pop()
        return None

    def devices(self) -> set[torch.device]:
        return {device for _, _, device in self._by_kind}

    def clear(self) -> None:
        self._by_kind.clear()


class PendingWeight:
    """What `from_pretrained` takes in place of a tensor. It calls `[...]` and then `to` on each."""

    def __init__(self, saved: LazyTensor, spare: SpareWeights) -> None:
        self._saved, self._spare, self.dtype = saved, spare, saved.dtype

    def __getitem__(self, index: EllipsisType) -> "PendingWeight":
        assert index is ...
        return self

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        values = self._spare.take(self._saved.shape, dtype or self.dtype, device)
        if values is None:
            return self._saved.read(device, dtype)
        self._saved.fill(values)
        return values


def device_map(size: int | None, spare: SpareWeights) -> str:
    """One GPU if the weights leave room there, since a model that is spread uses them in turn.

    On a GPU, the spare memory is used again through torch's allocator. transformers first reserves
    room for the whole model, which would not fit beside weights that take over half of the GPU.
    """
    was_on_one_gpu = len(spare.devices()) == 1
    spare.clear()
    if was_on_one_gpu:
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
