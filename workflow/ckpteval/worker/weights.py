"""Reading tensors from weight files, and running none of the code that a pickle may name."""

import re
import zipfile
from collections.abc import Sequence

import torch
from safetensors.torch import load_file

from ckpteval.core.errors import UserError, some_of

Tensors = dict[str, torch.Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model")
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def read_tensors(paths: Sequence[str], *, copy: bool) -> Tensors:
    """Unless they are copied, the tensors are mapped, and follow any change to their file."""
    tensors: Tensors = {}
    for path in paths:
        try:
            part = load_file(path) if path.endswith(".safetensors") else _read_torch_file(path)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a damaged file can raise anything
            problem = (str(error).strip().splitlines() or [repr(error)])[0][:200]
            raise UserError(f"{path} is corrupt or cannot be read: {problem}") from None
        while part:
            name, tensor = part.popitem()
            tensors[name] = tensor.clone() if copy else tensor
    if not tensors:
        raise UserError(f"{paths[0]} holds no tensors")
    return dict(reversed(tensors.items()))


def _read_torch_file(path: str) -> Tensors:
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())
            if has_checksums and (damaged := archive.testzip()):
                raise UserError(f"{path} is corrupt: the checksum of {damaged} is wrong")
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    content = next(
        (content[key] for key in _CONTAINERS if isinstance(content.get(key), dict)), content
    )
    return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}


def unwrapped(tensors: Tensors) -> Tensors:
    """Without what torch.compile, DDP and FSDP add to the names, at the start or further in."""
    renamed = {_WRAPPER.sub("", name): tensor for name, tensor in tensors.items()}
    if len(renamed) < len(tensors):
        wrapped = some_of(name for name in tensors if _WRAPPER.search(name))
        raise UserError(
            f"the checkpoint has weights both with and without a wrapper's prefix: {wrapped}"
        )
    return renamed


def main_dtype(tensors: Tensors) -> str:
    """The floating-point type that holds the most values."""
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return str(max(sizes, key=sizes.__getitem__, default=torch.float32)).removeprefix("torch.")
