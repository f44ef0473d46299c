"""Tensors that stay on disk until they are read, so that a large model need not fit in host memory.

Each is read in blocks, straight into its device and dtype. Files are not mapped: mapped pages count
as the job's memory, and a mapped file that a trainer or a file server cuts short kills the process.
"""

import math
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ckpteval.core.errors import UserError
from ckpteval.formats.inert import Damaged
from ckpteval.formats.torch_file import Extent, Joined, StoredTensor, require_checksum
from ckpteval.worker.engine.budget import is_out_of_memory

_BLOCK = 1 << 23
_LARGEST_BROADCAST = 1 << 26

_per_thread = threading.local()


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[torch.Tensor], object]
    """Writes the values into a contiguous tensor of this shape, on any device and of any dtype."""
    fingerprint: Hashable = None
    """Two tensors of one checkpoint with the same fingerprint are equal. None means unknown."""
    rows: "Callable[[int, int], LazyTensor] | None" = None
    """Takes a first row and a number of rows, where those can be read without the others."""

    def read(
        self, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        self.fill(values)
        return values

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_copy_of(self, other: "LazyTensor") -> bool:
        return self.fingerprint is not None and self.fingerprint == other.fingerprint


@dataclass(frozen=True, eq=False, kw_only=True)
class UnpickledTensor(LazyTensor):
    """A tensor from `torch.load`. It keeps its class, which may hold quantised values."""

    values: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor) -> "UnpickledTensor":
        values = values.detach()
        return cls(tuple(values.shape), values.dtype, lambda to: to.copy_(values), values=values)

    def read(
        self, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return self.values.to(device, dtype, copy=True)


def derived(function: Callable[..., torch.Tensor], *sources: LazyTensor) -> LazyTensor:
    """Make a tensor that applies `function` to the sources when read, in the first one's dtype."""

    def fill(target: torch.Tensor) -> None:
        # A source may be derived too, and must not be rounded more than the target will be.
        dtypes = (torch.promote_types(each.dtype, target.dtype) for each in sources)
        values = (
            each.read(target.device, dtype) for each, dtype in zip(sources, dtypes, strict=True)
        )
        target.copy_(function(*values))

    empty = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in sources)
    return LazyTensor(tuple(function(*empty).shape), sources[0].dtype, fill)


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise anything
        is_gpu_error = is_out_of_memory(error) or str(error).startswith(("CUDA", "HIP"))
        if isinstance(error, UserError) or is_gpu_error:
            raise
        problem = (str(error).strip().splitlines() or [repr(error)])[0][:200]
        raise UserError(f"{path} is corrupt or cannot be read: {problem}") from None


class Reader:
    """Copies stored tensors out of one checkpoint's files. Several threads may share it."""

    def __init__(self) -> None:
        self._verified: set[Extent] = set()
        self._locks = defaultdict[Extent, threading.Lock](threading.Lock)

    def lazy(self, name: str, stored: StoredTensor) -> LazyTensor:
        dtype = getattr(torch, stored.dtype)
        if math.prod(stored.shape) > max(stored.extent().size, _LARGEST_BROADCAST):
            raise Damaged(f"{name} is larger than its storage")

        def rows(first: int, number: int) -> LazyTensor:
            return self.lazy(name, stored.rows(first, first + number))

        return LazyTensor(
            stored.shape, dtype, lambda to: self.copy(stored, to), fingerprint(stored), rows
        )

    def joined(self, stored: Joined) -> LazyTensor:
        def fill(target: torch.Tensor) -> None:
            whole = target.view(-1) if stored.is_flat else target
            for corner, piece in stored.pieces:
                ranges = zip(corner, piece.shape, strict=True)
                self.copy(piece, whole[tuple(slice(at, at + size) for at, size in ranges)])

        def rows(first: int, number: int) -> LazyTensor:
            return self.joined(stored.rows(first, first + number))

        pieces = tuple((corner, fingerprint(piece)) for corner, piece in stored.pieces)
        shape, dtype = stored.shape, getattr(torch, stored.dtype)
        return LazyTensor(shape, dtype, fill, (shape, pieces), rows)

    def copy(self, stored: StoredTensor, target: torch.Tensor) -> None:
        if not target.numel():
            return
        extent = stored.extent()
        with reading(extent.path), open(extent.path, "rb", buffering=0) as file:
            with self._locks[extent]:
                if extent not in self._verified:
                    require_checksum(extent, _blocks_of(file.fileno(), extent))
                    self._verified.add(extent)
            _copy_blocks(file.fileno(), stored, target)


def fingerprint(stored: StoredTensor) -> Hashable:
    """Identify a tensor's values. Separate storages with one checksum count as equal."""
    extent = stored.extent()
    storage = (extent.crc, extent.size) if extent.crc else extent
    return storage, stored.dtype, stored.offset, stored.shape, stored.stride


def _blocks_of(descriptor: int, extent: Extent) -> Iterator[memoryview]:
    end = extent.start + extent.size
    for start in range(extent.start, end, _BLOCK):
        yield _read_bytes(descriptor, start, min(_BLOCK, end - start))


def _copy_blocks(descriptor: int, stored: StoredTensor, target: torch.Tensor) -> None:
    """Halve the tensor along the dimension that spans most of the file, until it fits a block."""
    dtype, extent = getattr(torch, stored.dtype), stored.extent()
    spans = [(size - 1) * step for size, step in zip(stored.shape, stored.stride, strict=True)]
    start, size = stored.offset * dtype.itemsize, (1 + sum(spans)) * dtype.itemsize
    if start + size > extent.size:
        raise Damaged("a tensor reaches beyond its storage")
    if size <= _BLOCK:
        values = torch.frombuffer(_read_bytes(descriptor, extent.start + start, size), dtype=dtype)
        target.copy_(values.as_strided(stored.shape, stored.stride))
        return
    dim = spans.index(max(spans))
    half = stored.shape[dim] // 2
    for first, length in ((0, half), (half, stored.shape[dim] - half)):
        shape = (*stored.shape[:dim], length, *stored.shape[dim + 1 :])
        part = replace(stored, offset=stored.offset + first * stored.stride[dim], shape=shape)
        _copy_blocks(descriptor, part, target.narrow(dim, first, length))


def _read_bytes(descriptor: int, start: int, size: int) -> memoryview:
    """Read into the thread's buffer. The bytes are valid until the thread reads again."""
    # One buffer for all reads: new ones would leave holes in the heap between the weights.
    if len(getattr(_per_thread, "buffer", ())) < size:
        _per_thread.buffer = mmap.mmap(-1, _BLOCK, mmap.MAP_PRIVATE)
    block, done = memoryview(_per_thread.buffer)[:size], 0
    while done < size:  # network file systems may return less than was asked for
        if not (count := os.preadv(descriptor, [block[done:]], start + done)):
            raise Damaged("it ends within a tensor")
        done += count
    return block
