"""Pieces of the plain implementations that model families are compared with."""

import torch
import torch.nn.functional as F


def random_weights(shapes):
    torch.manual_seed(0)
    return {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def attention(q, k, v, heads, causal=True):
    """For (tokens, width) each."""
    q, k, v = (each.unflatten(1, (-1, q.shape[1] // heads)).transpose(0, 1) for each in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)
