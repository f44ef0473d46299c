"""Finding the weights among all else that a trainer has saved with them."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckpteval.formats.dcp import METADATA, Index, Sharded
from ckpteval.formats.inert import Damaged, Inert, mapping, opened
from ckpteval.formats.safetensors_file import SUFFIXES, tensors_in_header
from ckpteval.formats.torch_file import Extent, Joined, Opaque, StoredTensor, TorchFile

CONTAINERS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
"""The keys under which trainers save weights. If a file has several, the first is used."""

_OPTIMIZER = re.compile(r"opt|(\w*_)?(optim|optimizer)s?(_\w*)?")
_FOR_RESUMING = re.compile(
    rf"{_OPTIMIZER.pattern}|(\w*_)?(scheduler|scaler|rng)s?(_\w*)?|callbacks|loops|train_state"
    r"|dataloader"
)
_OPAQUE = re.compile(r"torch\.(_utils\._rebuild|distributed\..*Tensor$)")
_SCALARS = (str, int, float)
_MAX_DEPTH = 64
_MAX_VALUES = 2_000_000

IsTensor = Callable[[Any], bool]
Place = tuple[str, ...]


def is_stored_tensor(value: Any) -> bool:
    """Whether the value was saved as a tensor, even one that only its own class can rebuild."""
    if isinstance(value, Sharded):
        return value.shape is not None
    is_opaque = isinstance(value, Inert) and bool(_OPAQUE.match(value.name))
    return is_opaque or isinstance(value, StoredTensor | Joined | Opaque)


def files_to_open(paths: Sequence[str]) -> Sequence[str]:
    """A distributed checkpoint is opened through its metadata, which covers all its shards."""
    return paths[:1] if paths[0].endswith(METADATA) else paths


def tensors_in_file(path: str) -> dict[Place, Any]:
    """Locate the tensors in a file of any format, without reading them. Raises `Damaged`."""
    if path.endswith(SUFFIXES):
        return tensors_in(tensors_in_header(path))
    return tensors_in((Index(path) if path.endswith(METADATA) else TorchFile(path)).content)


def tensors_in(content: Any, is_tensor: IsTensor = is_stored_tensor) -> dict[Place, Any]:
    """Collect the tensors by the keys that lead to them, skipping optimizer and other state."""
    visited = 0
    around: set[int] = set()  # the containers being walked, as objects often point back at them

    def walk(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
        nonlocal visited
        if (visited := visited + 1) > _MAX_VALUES or len(place) > _MAX_DEPTH:
            raise Damaged("its values are too many or too deeply nested")
        if is_tensor(value):
            yield place, value
        elif id(value) not in around:
            around.add(id(value))
            for key, inner in _members(value):
                if is_tensor(inner) or not _is_for_resuming(key, inner):
                    yield from walk(inner, (*place, key))
            around.remove(id(value))

    return dict(walk(content, ()))


def optimizer_extents(index: Index) -> list[Extent]:
    """Locate the optimizer's tensors in the shards. Neither the hash nor the loader reads them."""
    weights = set(tensors_in(index.content).values())
    return [
        piece.extent
        for name, value in index.values.items()
        if is_stored_tensor(value) and value not in weights
        if any(map(_OPTIMIZER.fullmatch, name.split(".")))
        for piece in value.pieces
    ]


def state_dict_among(tensors: dict[Place, Any], key: str | None) -> dict[str, Any]:
    """Pick the model's weights: those under `key`, else those in a known container, else all."""
    if key is not None:
        named, prefix = by_dotted_name(tensors).items(), f"{key}."
        return {name.removeprefix(prefix): each for name, each in named if name.startswith(prefix)}
    while any(len(place) > 1 for place in tensors):
        outer = {place[0] for place in tensors if len(place) > 1}
        alone = len(outer) == 1 and not any(len(p) == 1 and "." in p[0] for p in tensors)
        container = next((c for c in CONTAINERS if c in outer), min(outer) if alone else None)
        if container is None:
            break
        tensors = {p[1:]: each for p, each in tensors.items() if p[0] == container and p[1:]}
    return by_dotted_name(tensors)


def by_dotted_name(tensors: dict[Place, Any]) -> dict[str, Any]:
    return {".".join(place): tensor for place, tensor in tensors.items()}


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    value = opened(value)
    if isinstance(value, dict) and "_parameters" in value and "_modules" in value:
        yield from _module_members(value, "", 0)
    elif isinstance(value, dict):
        yield from ((str(k), v) for k, v in value.items() if isinstance(k, str | int))
    elif isinstance(value, list | tuple):
        yield from ((str(i), v) for i, v in enumerate(value) if not isinstance(v, _SCALARS))


def _module_members(fields: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the state dict of an `nn.Module` that was pickled whole."""
    if depth > _MAX_DEPTH:
        raise Damaged("its modules are too deeply nested")
    transient = opened(fields.get("_non_persistent_buffers_set"))
    own = mapping(fields.get("_parameters")) | mapping(fields.get("_buffers"))
    for name, tensor in own.items():
        if not (isinstance(transient, list | set) and name in transient):
            yield f"{prefix}{name}", tensor
    for name, module in mapping(fields.get("_modules")).items():
        yield from _module_members(mapping(module), f"{prefix}{name}.", depth + 1)


def _is_for_resuming(key: str, value: Any) -> bool:
    fields = mapping(value)
    if "fp32_flat_groups" in fields:  # ZeRO-3 keeps the weights nowhere but in its optimizer
        return False
    return bool(_FOR_RESUMING.fullmatch(key)) or {"state", "param_groups"} <= fields.keys()
