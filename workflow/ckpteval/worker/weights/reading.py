"""Reading tensors from weight files. Only those that are asked for are read, and no code runs."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors.torch import load_file

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.settings import ModelSettings
from ckpteval.formats import dcp, safetensors_file
from ckpteval.formats.containers import by_dotted_name, state_dict_among, tensors_in
from ckpteval.formats.inert import Damaged, mapping, opened
from ckpteval.formats.torch_file import Extent, StoredTensor, TorchFile, require_checksum

Tensors = dict[str, torch.Tensor]

_OPT_IN = "if you trust the file, `model.trust_pickle: true` loads it by running its code"
_LARGEST_BROADCAST = 1 << 26


def read_tensors(paths: Sequence[str], settings: ModelSettings, *, copy: bool) -> Tensors:
    """Unless they are copied, the tensors are mapped, and follow any change to their file."""
    reader = _Reader(copy=copy)
    if paths[0].endswith("_model_states.pt") and len(paths) > 1:
        with _reading(paths[0]):
            saved = _merged_zero3(paths, reader)
        return _chosen({(name,): each for name, each in saved.items()}, settings, paths[0])
    tensors: Tensors = {}
    for path in paths[:1] if paths[0].endswith(dcp.METADATA) else paths:
        with _reading(path):
            saved = _chosen(_index(path, settings), settings, path, whole=len(paths) == 1)
            tensors |= {name: reader.tensor(name, each) for name, each in saved.items()}
    if not tensors:
        raise UserError(f"{paths[0]} holds no tensors")
    return tensors


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        problem = (str(error).strip().splitlines() or [repr(error)])[0][:200]
        raise UserError(f"{path} is corrupt or cannot be read: {problem}") from None


def _index(path: str, settings: ModelSettings) -> dict[tuple[str, ...], Any]:
    if path.endswith(safetensors_file.SUFFIXES):
        return {(name,): tensor for name, tensor in load_file(path).items()}
    if path.endswith(dcp.METADATA):
        return tensors_in(dcp.Index(path).content)
    if not settings.trust_pickle:
        return tensors_in(TorchFile(path).content)
    content = torch.load(path, map_location="cpu", weights_only=False)
    is_module = isinstance(content, torch.nn.Module)
    return tensors_in(content.state_dict() if is_module else content, torch.is_tensor)


def _chosen(
    saved: dict[tuple[str, ...], Any], settings: ModelSettings, path: str, *, whole: bool = True
) -> dict[str, Any]:
    """`whole`: this is not just one of several shards."""
    if settings.weights_key is None:
        return state_dict_among(saved)
    everything, prefix = by_dotted_name(saved), f"{settings.weights_key}."
    chosen = {
        n.removeprefix(prefix): each for n, each in everything.items() if n.startswith(prefix)
    }
    if whole and not chosen:
        outer = dict.fromkeys(name.partition(".")[0] for name in everything)
        raise UserError(
            f'model.weights_key: {path} has no tensors under "{settings.weights_key}"',
            f"it has some under: {some_of(outer, 12)}",
        )
    return chosen


class _Reader:
    def __init__(self, *, copy: bool) -> None:
        self._copy = copy
        self._files: dict[str, memoryview] = {}
        self._storages: dict[Extent, torch.Tensor] = {}  # so that tied weights stay tied

    def tensor(self, name: str, saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved.detach().clone() if self._copy else saved.detach()
        if isinstance(saved, dcp.Sharded):
            return self._assembled(name, saved)
        if not isinstance(saved, StoredTensor):
            raise UserError(
                f"the weight {name} is saved through {saved.name}, which is not plain data", _OPT_IN
            )
        values = self._storage(saved.extent()).view(getattr(torch, saved.dtype))
        if math.prod(saved.shape) > max(len(values), _LARGEST_BROADCAST):
            raise Damaged(f"{name} is larger than its storage")
        return values.as_strided(saved.shape, saved.stride, saved.offset)

    def _storage(self, extent: Extent) -> torch.Tensor:
        if not extent.size:
            return torch.empty(0, dtype=torch.uint8)
        if extent not in self._storages:
            if extent.path not in self._files:
                with open(extent.path, "rb") as file:
                    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                self._files[extent.path] = memoryview(mapped)
            content = self._files[extent.path][extent.start : extent.start + extent.size]
            require_checksum(extent, content)
            values = torch.frombuffer(content, dtype=torch.uint8)
            self._storages[extent] = values.clone() if self._copy or extent.start % 16 else values
        return self._storages[extent]

    def _assembled(self, name: str, saved: dcp.Sharded) -> torch.Tensor:
        pieces = [(piece.corner, self.tensor(name, piece.content())) for piece in saved.pieces]
        self._storages.clear()
        shape = saved.shape or ()
        if not pieces or sum(piece.numel() for _, piece in pieces) != math.prod(shape):
            raise Damaged(f"the pieces of {name} do not make up the whole of it")
        whole = pieces[0][1].new_zeros(shape)
        for corner, piece in pieces:
            ranges = zip(corner, piece.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in ranges)] = piece
        return whole


def _merged_zero3(paths: Sequence[str], reader: _Reader) -> Tensors:
    """Each rank has an equal slice of every parameter, padded, one after another in flat groups."""
    models, optimizers = (
        [mapping(TorchFile(path).content) for path in paths if path.endswith(end)]
        for end in ("_model_states.pt", "_optim_states.pt")
    )
    first, ranks = models[0], len(optimizers)
    if first.get("mp_world_size", 1) != 1 or len(models) != ranks:
        raise UserError(
            f"{paths[0]} was saved with tensor or pipeline parallelism, which is not supported",
            "convert it with the trainer's own tools",
        )

    def whole(slices: list[torch.Tensor], shape: Any) -> torch.Tensor:
        size = tuple(opened(shape))
        return torch.cat([each.flatten() for each in slices])[: math.prod(size)].view(size)

    state = mapping(first["module"])
    tensors = {n: reader.tensor(n, state[n]) for n in first["buffer_names"] if n in state}
    for name, shape in mapping(first.get("frozen_param_shapes")).items():
        fragments = (mapping(model["frozen_param_fragments"])[name] for model in models)
        tensors[name] = whole([reader.tensor(name, each) for each in fragments], shape)
    groups = (mapping(each["optimizer_state_dict"])["fp32_flat_groups"] for each in optimizers)
    flat = [torch.cat([reader.tensor("a shard", group) for group in each]) for each in groups]
    start = 0
    for name, shape in (item for group in first["param_shapes"] for item in mapping(group).items()):
        share = math.ceil(math.prod(opened(shape)) / ranks)
        tensors[name] = whole([each[start : start + share] for each in flat], shape)
        start += share
    if start != len(flat[0]):
        raise Damaged("its parameters do not fill the optimizer's shards")
    shared = mapping(first.get("shared_params")).items()
    return tensors | {name: tensors[other] for name, other in shared if other in tensors}


def main_dtype(tensors: Tensors) -> str:
    """The floating-point type that holds the most values."""
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return str(max(sizes, key=sizes.__getitem__, default=torch.float32)).removeprefix("torch.")
