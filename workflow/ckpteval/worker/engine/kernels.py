"""Quicker stand-ins for a model's layers on a CPU. They do the same sums in the same precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from ckpteval.worker.engine.model import LanguageModel

_SILU = type(ACT2FN["silu"])


Forward = Callable[[Any, torch.Tensor], torch.Tensor]


@contextmanager
def tuned(model: LanguageModel) -> Iterator[None]:
    parts = model.module.modules() if model.device.type == "cpu" else ()
    # A layer with a `forward` of its own is hooked, as by accelerate.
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
    if _has_code_of(LlamaRMSNorm, part) and part.weight.dtype == torch.float32:
        return _normalised
    if _has_code_of(LlamaMLP, part) and type(part.act_fn) is _SILU:
        return _gated
    return None


def _has_code_of(kind: type[torch.nn.Module], part: torch.nn.Module) -> bool:
    """Each architecture has its own copy of such a class. Some copies differ, under like names."""
    own, known = getattr(type(part).forward, "__code__", None), kind.forward.__code__
    fields = ("co_code", "co_names", "co_consts")
    return all(getattr(own, field, None) == getattr(known, field) for field in fields)


def _normalised(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    """RMSNorm with one temporary tensor of the input's size, where transformers' makes three."""
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    scale: torch.Tensor = (squares / hidden.shape[-1] + norm.variance_epsilon).rsqrt_()
    return (hidden * scale).mul_(norm.weight)


def _gated(block: Any, hidden: torch.Tensor) -> torch.Tensor:
    gate = F.silu(block.gate_proj(hidden), inplace=True)
    output: torch.Tensor = block.down_proj(gate.mul_(block.up_proj(hidden)))
    return output
