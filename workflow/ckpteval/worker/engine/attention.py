"""Replaces a transformers model's attention function with ours, and leaves the rest as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from ckpteval.worker.engine.model import LanguageModel, widened

_NAME = "ckpteval"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Unsupported(Exception):
    """This model cannot take a fast path. The message says why."""


class Layer(NamedTuple):
    """The arguments of one layer's attention. The tensors are (batch, heads, tokens, head size)."""

    index_: int
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
    def __call__(self, layer: Layer) -> torch.Tensor:
        """Return the attention output, (batch, tokens, heads, head size)."""


class _Pass:
    """The state of the current forward pass, which transformers has no way to hand to us."""

    attention: Attention | None = None
    layers = 0
    windowed = False


def _dispatch(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    assert _Pass.attention is not None
    extras = [k for k, v in others.items() if torch.is_tensor(v) and "position_ids" not in k]
    if attention_mask is not None or set(extras) - {"cache_position"}:
        raise Unsupported(f"its attention takes {', '.join(extras) or 'a mask of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(_Pass.layers, query, key, value, scale, sliding_window, softcap)
    _Pass.layers += 1
    _Pass.windowed |= sliding_window is not None
    return _Pass.attention(layer), None


AttentionInterface.register(_NAME, _dispatch)


def require_pure_attention(model: LanguageModel, length: int) -> None:
    """Raise unless tokens interact only through attention, with positions from `position_ids`."""
    module = model.module
    is_replaceable = getattr(module, "_supports_attention_backend", False)
    if not is_replaceable or not model.accepts("position_ids"):
        raise Unsupported("its attention cannot be replaced")
    if others := set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise Unsupported(f"it has {', '.join(sorted(others))} layers")
    has_convolution = any(isinstance(part, torch.nn.Conv1d) for part in module.modules())
    if has_convolution or getattr(module, "_is_stateful", False):
        raise Unsupported("it has recurrent or convolution layers")
    if model.depends_on_neighbours(length):
        raise Unsupported("its rotary embedding depends on the longest sequence in a batch")


@contextmanager
def attending(model: LanguageModel, attention: Attention) -> Iterator[None]:
    """Use `attention` for one forward pass, and check afterwards that every layer called it."""
    config = model.config
    original = config._attn_implementation
    config._attn_implementation = _NAME
    _Pass.attention, _Pass.layers, _Pass.windowed = attention, 0, False
    try:
        yield
    finally:
        config._attn_implementation = original
        _Pass.attention = None
    if _Pass.layers < config.num_hidden_layers:
        raise Unsupported("some of its layers do not use attention")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    has_window = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if has_window and not _Pass.windowed:
        raise Unsupported("its sliding window exists only in its own mask")


def additive(visible: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Turn a boolean mask into one that is added to the scores: 0 if visible, else -inf."""
    mask = torch.zeros(visible.shape, dtype=like.dtype, device=like.device)
    return mask.masked_fill_(~visible.to(like.device), -torch.inf)


def attend(
    layer: Layer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Run attention. Soft-capped scores (Gemma 2) need the unfused form."""
    if layer.softcap is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    return weights_of(layer, (query * layer.scale) @ key.mT, mask) @ value


def weights_of(layer: Layer, scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    return widened(scores + mask).softmax(-1).to(scores.dtype)
