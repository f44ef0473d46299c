"""The mean of several checkpoints' tensors, computed when each tensor is read."""

import threading
from collections.abc import Sequence
from functools import partial

import torch

from ckpteval.core.errors import UserError, misfits
from ckpteval.worker.weights.lazy import LazyTensor
from ckpteval.worker.weights.reading import Tensors

_BLOCK = 1 << 20  # values

# transformers reads in several threads, and each would keep a large sum of its own.
_one_at_a_time = threading.Lock()


def mean_tensors(members: Sequence[Tensors]) -> Tensors:
    """The members come oldest first. Integer tensors, such as counters, are the newest's."""
    *older, newest = members
    for each in older:
        require_alike(
            {n: t.shape for n, t in each.items()}, {n: t.shape for n, t in newest.items()}
        )
    return {name: _mean([each[name] for each in members]) for name in newest}


def require_alike(older: dict[str, tuple[int, ...]], newest: dict[str, tuple[int, ...]]) -> None:
    """Both arguments give the tensors' shapes by name."""
    misshapen = [name for name in older.keys() & newest.keys() if older[name] != newest[name]]
    if found := misfits(newest.keys() - older.keys(), older.keys() - newest.keys(), misshapen):
        raise UserError(f"the checkpoints cannot be averaged, as an earlier one has {found}")


def _mean(tensors: Sequence[LazyTensor]) -> LazyTensor:
    newest = tensors[-1]
    if len(tensors) == 1 or not (newest.dtype.is_floating_point or newest.dtype.is_complex):
        return newest
    known = tuple(each.fingerprint for each in tensors)
    fingerprint = None if None in known else known
    return LazyTensor(newest.shape, newest.dtype, partial(_fill, tensors), fingerprint)


def _fill(tensors: Sequence[LazyTensor], target: torch.Tensor) -> None:
    readers = [each.rows for each in tensors if each.rows]
    if target.numel() <= _BLOCK or len(readers) < len(tensors):
        with _one_at_a_time:
            _write_mean(tensors, target)
        return
    height = max(1, _BLOCK // target[0].numel())
    for first in range(0, len(target), height):
        block = target[first : first + height]
        _write_mean([rows(first, len(block)) for rows in readers], block)


def _write_mean(tensors: Sequence[LazyTensor], target: torch.Tensor) -> None:
    """Sum in float32 or wider. The target serves as a buffer wherever that loses nothing."""
    wide = torch.promote_types(target.dtype, torch.float32)
    total = target if target.dtype == wide else torch.empty_like(target, dtype=wide)
    tensors[0].fill(total)
    fits = total is not target and all(each.dtype == target.dtype for each in tensors)
    buffer = target if fits else torch.empty_like(total)
    for each in tensors[1:]:
        each.fill(buffer)
        # Adding a narrower tensor first makes a wide copy of it, so this goes in blocks.
        sums, values = (torch.split(whole.view(-1), _BLOCK) for whole in (total, buffer))
        for block, added in zip(sums, values, strict=True):
            block.add_(added)
    target.copy_(total.div_(len(tensors)))
