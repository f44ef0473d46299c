"""The operations that turn a trainer's tensors into transformers'. None reads before it must.

Those that split a fused tensor take the transformers config, and return the parts by their names.
"""

from typing import Any

import torch

from ckpteval.worker.weights.lazy import LazyTensor, derived
from ckpteval.worker.weights.reading import Tensors

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_AND_UP = ("mlp.gate_proj", "mlp.up_proj")


class Misshapen(Exception):
    """The tensor's shape contradicts the config."""


def rows(tensor: LazyTensor, start: int, stop: int) -> LazyTensor:
    if tensor.rows:
        return tensor.rows(start, stop - start)
    return derived(lambda values: values[start:stop], tensor)


def unstacked(tensor: LazyTensor) -> list[LazyTensor]:
    """Split along the first axis, and drop that axis."""

    def entry(index: int) -> LazyTensor:
        row = rows(tensor, index, index + 1)
        return LazyTensor(tensor.shape[1:], tensor.dtype, lambda target: row.fill(target[None]))

    return list(map(entry, range(tensor.shape[0])))


def flat_qkv(tensor: LazyTensor, config: Any) -> Tensors:
    """The rows are all of Q, then all of K, then all of V."""
    heads, groups, size = _heads_of(tensor, config)
    ends = [count * size for count in (0, heads, heads + groups, heads + 2 * groups)]
    return {name: rows(tensor, *ends[i : i + 2]) for i, name in enumerate(_QKV)}


def grouped_qkv(tensor: LazyTensor, config: Any) -> Tensors:
    """Each group of rows has its query heads, then one key head, then one value head."""
    _, groups, size = _heads_of(tensor, config)

    def part(heads: slice) -> LazyTensor:
        return derived(
            lambda values: torch.unflatten(values, 0, (groups, -1, size))[:, heads].flatten(0, 2),
            tensor,
        )

    return dict(zip(_QKV, map(part, (slice(-2), slice(-2, -1), slice(-1, None))), strict=True))


def gate_then_up(tensor: LazyTensor, config: Any) -> Tensors:
    size = config.intermediate_size
    _require(tensor.shape[:1] == (2 * size,))
    return {name: rows(tensor, i * size, (i + 1) * size) for i, name in enumerate(_GATE_AND_UP)}


def gate_and_up_stacked(tensor: LazyTensor, config: Any) -> Tensors:
    _require(tensor.shape[:2] == (2, config.intermediate_size))
    return dict(zip(_GATE_AND_UP, unstacked(tensor), strict=True))


def with_rotary_halves(tensor: LazyTensor, head_size: int) -> LazyTensor:
    """Permute rows. Some trainers rotate adjacent rows together; transformers, a head's halves."""
    _require(bool(tensor.shape) and tensor.shape[0] % head_size == 0)

    def permuted(values: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(values, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)

    return derived(permuted, tensor)


def plus_one(tensor: LazyTensor) -> LazyTensor:
    return derived(lambda values: values + 1, tensor)


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _heads_of(tensor: LazyTensor, config: Any) -> tuple[int, int, int]:
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    size = head_size_of(config)
    _require(heads % groups == 0 and tensor.shape[:1] == ((heads + 2 * groups) * size,))
    return heads, groups, size


def _require(fits: bool) -> None:
    if not fits:
        raise Misshapen
