"""The digest of a checkpoint's weights. Stored results are found by it, so it must never change."""

import os
from collections.abc import Iterable, Iterator, Sequence

import xxhash

from ckpteval.core.digest import digest, digest_files
from ckpteval.formats import dcp, safetensors_file
from ckpteval.formats.containers import by_dotted_name, files_to_open, tensors_in_file
from ckpteval.formats.inert import Damaged
from ckpteval.formats.torch_file import Extent, StoredTensor

_BLOCK = 1 << 22


def digest_weights(paths: Sequence[str]) -> str:
    """Hash the tensors, and skip any optimizer state in the same files. This needs no torch."""
    if not any(path.endswith(safetensors_file.SUFFIXES) for path in paths):
        try:
            return digest([list(_describe(path)) for path in files_to_open(paths)])
        except Damaged:  # loading will say why, unless `trust_pickle` can read it
            pass
    return digest_files(paths)


def _describe(path: str) -> Iterator[object]:
    known: dict[Extent, str] = {}
    for name, tensor in sorted(by_dotted_name(tensors_in_file(path)).items()):
        if isinstance(tensor, dcp.Sharded):
            pieces = sorted(tensor.pieces)
            yield name, [p.corner for p in pieces], _digest_of(p.extent for p in pieces)
        elif isinstance(tensor, StoredTensor):
            if (extent := tensor.extent()) not in known:
                known[extent] = _digest_of([extent])
            yield name, tensor.dtype, tensor.offset, tensor.shape, tensor.stride, known[extent]
        else:
            raise Damaged("only the whole file tells what this tensor is")


def _digest_of(extents: Iterable[Extent]) -> str:
    whole = xxhash.xxh3_128()
    for path, start, size, _ in extents:
        with open(path, "rb", buffering=0) as file:
            end = min(start + size, os.fstat(file.fileno()).st_size)
            for at in range(start, end, _BLOCK):
                whole.update(os.pread(file.fileno(), min(_BLOCK, end - at), at))
    return whole.hexdigest()
