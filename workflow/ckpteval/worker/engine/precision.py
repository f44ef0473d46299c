"""Runs a model in a higher precision than its weights have, without a second copy of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}

_VALUES_AT_ONCE = 1 << 22
# These operations read little or none of a tensor, so we do not convert it for them.
_SELECTING = {"__get__", "__getitem__", "__len__", "size", "dim", "embedding"}


class HigherPrecision(TorchFunctionMode):
    """Within this context, every operation gets its operands in `WIDER[dtype]`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._narrow, self._wide = dtype, WIDER[dtype]
        self._buffers: dict[torch.device, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if name in _SELECTING:
            selected = func(*args, **kwargs)
            return self._widened(selected) if name == "embedding" else selected
        result = func(*self._widened(args), **{k: self._widened(v) for k, v in kwargs.items()})
        return result.to(self._wide) if name == "float" else result

    def _linear(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Convert the weight a slice at a time, since a whole output layer may take gigabytes."""
        input, height = self._widened(input), max(1, _VALUES_AT_ONCE // weight.shape[1])
        if weight.dtype != self._narrow:
            return F.linear(input, weight, self._widened(bias))
        # Reuse one buffer, since allocating for each slice would fragment the heap.
        if weight.device not in self._buffers:
            self._buffers[weight.device] = weight.new_empty(_VALUES_AT_ONCE, dtype=self._wide)
        buffer, outputs = self._buffers[weight.device], []
        for each in torch.split(weight, height):
            outputs.append(F.linear(input, buffer[: each.numel()].view(each.shape).copy_(each)))
        output = torch.cat(outputs, -1)
        return output if bias is None else output.add_(bias)

    def _widened(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.Tensor) and value.dtype == self._narrow:
            return value.to(self._wide)
        return self._wide if value is self._narrow else value
