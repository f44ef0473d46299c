"""Linear layers on a CPU, with whichever of torch's matrix kernels is fastest on this processor.

On some processors torch's default (MKL) is half as fast as oneDNN, and on others they are equal, so
each job times them. All kernels compute in the weights' own precision.
"""

import logging
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

log = logging.getLogger(__name__)

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""Computes `rows @ weight.T + bias` from those three."""

_FEW_ROWS = 48  # as in decoding, where reading the weights takes longer than the arithmetic
_FEWEST_ROWS = 6  # below this, the other kernels spend their time arranging the weights
_SMALLEST_TUNED = 1 << 16  # values in a weight; below this, the call itself costs most
_LARGEST_PACKED = 1 << 24  # bytes in a weight; a larger one takes too long to pack
_LARGEST_PACKED_MODEL = 3 << 28  # bytes; packed weights are a second copy
_SECONDS_TO_MEASURE = 0.15  # for few rows, and again for many
_ROUNDS = 7
_CLEAR_GAIN = 0.97


def _onednn(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


def _transposed(
    kernel: Kernel, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Run the kernel with its operands swapped, as `(weight @ rows.T).T + bias`."""
    product = kernel(weight, rows, None).T.contiguous()
    return product if bias is None else product.add_(bias)


def _pack(weight: torch.Tensor) -> torch.Tensor:
    """Copy a weight into oneDNN's layout, which oneDNN would otherwise do at every call."""
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
    return packed


_KERNELS: dict[str, Kernel] = {
    "torch's default": F.linear,
    "torch's default, transposed": partial(_transposed, F.linear),
    "oneDNN": _onednn,
    "oneDNN, transposed": partial(_transposed, _onednn),
}
_PACKED = "oneDNN with packed weights"


class Choice(NamedTuple):
    kernel: Kernel
    packs: bool
    """Whether oneDNN is faster still with packed weights."""


class Matmul:
    """`F.linear` for one model, whose weights must not change while this is in use."""

    def __init__(self, model_bytes: int) -> None:
        self._may_pack = model_bytes <= _LARGEST_PACKED_MODEL
        self._packed: dict[tuple[int, torch.Size], torch.Tensor] = {}

    def __call__(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if not _can_be_tuned(inputs, weight):
            return F.linear(inputs, weight, bias)
        rows = inputs.reshape(-1, inputs.shape[-1])
        choice = fastest(weight.dtype, len(rows) <= _FEW_ROWS)
        if choice.packs and self._may_pack and weight.nbytes <= _LARGEST_PACKED:
            if (key := (weight.data_ptr(), weight.shape)) not in self._packed:
                self._packed[key] = _pack(weight)
            product = _onednn(rows, self._packed[key], bias)
        elif len(rows) >= _FEWEST_ROWS and weight.is_contiguous():
            product = choice.kernel(rows, weight, bias)
        else:
            product = F.linear(rows, weight, bias)
        return product.view(*inputs.shape[:-1], -1)


def _can_be_tuned(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        not torch.overrides.has_torch_function((weight,))  # as under `HigherPrecision`
        and weight.numel() >= _SMALLEST_TUNED
        and inputs.numel() > 0
        and weight.is_cpu
        and inputs.dtype == weight.dtype
        and weight.dtype in (torch.float32, torch.bfloat16)
        and type(weight.data) is torch.Tensor  # not a quantised subclass
    )


@cache
def fastest(dtype: torch.dtype, has_few_rows: bool) -> Choice:
    seconds = time_kernels(dtype, 16 if has_few_rows else 256)
    packed = seconds.pop(_PACKED, float("inf"))
    name = next(iter(seconds))
    for other in seconds:
        name = other if seconds[other] < _CLEAR_GAIN * seconds[name] else name
    packs = packed < _CLEAR_GAIN * seconds[name]
    log.info(
        "multiplying %s rows by %s, at %.2f times the default's rate",
        "few" if has_few_rows else "many",
        _PACKED if packs else name,
        seconds["torch's default"] / (packed if packs else seconds[name]),
    )
    return Choice(_KERNELS[name], packs)


def time_kernels(dtype: torch.dtype, row_count: int) -> dict[str, float]:
    """Return the best time of each kernel that is available and matches the default's result."""
    generator = torch.Generator().manual_seed(0)
    rows, weight, bias = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in ((row_count, 512), (1024, 512), (1024,))
    )
    expected, calls = F.linear(rows, weight, bias), {}
    rounding = max(2 * torch.finfo(dtype).eps, 1e-5) * float(expected.abs().max())
    for name, kernel in (_KERNELS | {_PACKED: _onednn}).items():
        try:
            operands = rows, _pack(weight) if name == _PACKED else weight, bias
            if float((kernel(*operands) - expected).abs().max()) <= rounding:
                calls[name] = kernel, operands
        except (AttributeError, RuntimeError, NotImplementedError):  # torch was built without it
            continue
    seconds = dict.fromkeys(calls, float("inf"))
    deadline = time.perf_counter() + _SECONDS_TO_MEASURE
    for _ in range(_ROUNDS):  # interleaved, so that a busy moment slows all kernels alike
        for name, (kernel, operands) in calls.items():
            started = time.perf_counter()
            kernel(*operands)
            seconds[name] = min(seconds[name], time.perf_counter() - started)
        if time.perf_counter() > deadline:
            break
    return seconds
