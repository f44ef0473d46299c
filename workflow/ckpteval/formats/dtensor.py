"""Joining the DTensors that the ranks of FSDP have each saved with `torch.save`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ckpteval.formats.inert import Damaged, Inert, mapping, opened
from ckpteval.formats.torch_file import Joined, Opaque, StoredTensor, sizes_in

_SIMPLE = ("Shard", "Replicate")


class Unjoinable(Exception):
    """The tensor is spread over the ranks in a way that is not supported. The message says how."""


class Shard(NamedTuple):
    """One rank's part of a tensor."""

    whole_shape: tuple[int, ...]
    local: StoredTensor
    axis: int | None
    """The axis along which the tensor is split. None if every rank has all of it."""


def shard_of(saved: Any) -> Shard:
    if isinstance(saved, StoredTensor):
        return Shard(saved.shape, saved, None)
    if not (isinstance(saved, Opaque) and saved.name.endswith(".DTensor")):
        raise Unjoinable(f"it is saved through {getattr(saved, 'name', type(saved).__name__)}")
    fields = _fields(saved.state)
    if not isinstance(local := fields["_local_tensor"], StoredTensor):
        raise Unjoinable(f"its shards are saved through {local.name}")
    *outer, last = placements = opened(_fields(fields["_spec"].state)["placements"])
    if any(_kind(each) != "Replicate" for each in outer) or _kind(last) not in _SIMPLE:
        raise Unjoinable(f"its placements are {', '.join(map(_kind, placements))}")
    axis = _fields(last.state)["dim"] if _kind(last) == "Shard" else None
    return Shard(sizes_in(saved.arguments[2]), local, axis)


def joined(by_rank: Iterable[Any]) -> Joined | StoredTensor:
    """Join the first ranks' shards until they are whole. Any further ranks hold copies."""
    pieces, length = [], 0
    for shape, local, axis in map(shard_of, by_rank):
        if axis is None:
            return local
        if any(local.shape[dim] != size for dim, size in enumerate(shape) if dim != axis):
            break
        pieces.append((tuple(length * (dim == axis) for dim in range(len(shape))), local))
        if (length := length + local.shape[axis]) == shape[axis]:
            return Joined(shape, local.dtype, pieces)
    raise Damaged("the ranks' shards do not make up the whole of a tensor")


def _kind(placement: Inert) -> str:
    return placement.name.rpartition(".")[2]


def _fields(state: Any) -> dict[str, Any]:
    """An object with slots is pickled as a pair: its dict and its slots."""
    return mapping(state[0]) | mapping(state[1]) if isinstance(state, tuple) else mapping(state)
