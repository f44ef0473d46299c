"""Faster CPU versions of linear layers, RMSNorm and SwiGLU blocks, in the same precision.

Many architectures have layers that only look like Llama's: Gemma's norm multiplies by 1 + weight.
So a norm or a block is replaced only if both versions give the same output on a test input. The
self-check then compares the whole model, with its replacements, against the unchanged model.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from ckpteval.worker.engine.model import LanguageModel

Forward = Callable[[Any, torch.Tensor], torch.Tensor]

# These replace a block's linear layers while it is tested, so that the test reads no weights.
_CHEAP_PROJECTIONS = {
    "gate_proj": torch.clone,
    "up_proj": lambda hidden: hidden.flip(-1),
    "down_proj": lambda hidden: hidden.roll(1, -1) * hidden.abs(),
}


@contextmanager
def tuned(model: LanguageModel) -> Iterator[None]:
    """Use the faster layers within this context. On a GPU it changes nothing."""
    parts = model.module.modules() if model.device.type == "cpu" else ()
    # Skip layers whose `forward` is already patched, for example by accelerate.
    found = {part: _stand_in(model, part) for part in parts if "forward" not in vars(part)}
    replaced = {part: forward for part, forward in found.items() if forward}
    for part, forward in replaced.items():
        vars(part)["forward"] = partial(forward, part)
    try:
        yield
    finally:
        for part in replaced:
            del vars(part)["forward"]


def _stand_in(model: LanguageModel, part: Any) -> Forward | None:
    if type(part) is torch.nn.Linear:
        return lambda layer, inputs: model.matmul(inputs, layer.weight, layer.bias)
    if type(part) is Conv1D:  # GPT-2's linear layer, whose weight is transposed
        return lambda layer, inputs: model.matmul(inputs, layer.weight.T, layer.bias)
    if hasattr(part, "variance_epsilon"):
        is_float32 = getattr(getattr(part, "weight", None), "dtype", None) == torch.float32
        return _rms_norm if is_float32 and _agrees(_rms_norm, part, part.weight.shape) else None
    if _CHEAP_PROJECTIONS.keys() <= part._modules.keys():
        block = copy.copy(part)
        vars(block).update(_CHEAP_PROJECTIONS)
        return _swiglu if _agrees(_swiglu, block, [64]) else None
    return None


def _agrees(forward: Forward, layer: Any, shape: Any) -> bool:
    """Whether `forward` gives the layer's own output on a test input of (1, 4, *shape)."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    # Small values reveal a different epsilon, and large ones reveal clamping.
    hidden = torch.stack([values * scale for scale in (1e-4, 1e-2, 1, 1e3)])[None]
    try:
        expected, got = layer.forward(hidden.clone()), forward(layer, hidden)
        is_close = got.shape == expected.shape and torch.allclose(got, expected, 2e-5, 0)
        return is_close and len(inspect.signature(layer.forward).parameters) == 1
    except Exception:  # a layer of another kind can fail in any way
        return False


def _rms_norm(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Compute RMSNorm with one input-sized allocation. transformers' version needs three."""
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    scale: torch.Tensor = (squares / hidden.shape[-1] + norm.variance_epsilon).rsqrt_()
    return (hidden * scale).mul_(norm.weight)


def _swiglu(block: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Compute down(silu(gate(x)) * up(x)), with the activation and the product in place."""
    gate = F.silu(block.gate_proj(hidden), inplace=True)
    output: torch.Tensor = block.down_proj(gate.mul_(block.up_proj(hidden)))
    return output
