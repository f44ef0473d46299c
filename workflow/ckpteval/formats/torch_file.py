"""Reading `torch.save` files, which hold a pickle and the bytes of each tensor's storage."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import IO, Any, NamedTuple

import xxhash

from ckpteval.core.paths import open_file
from ckpteval.core.s3 import Unreachable
from ckpteval.formats.inert import Damaged, Inert, Unpickler, opened
from ckpteval.formats.opening import read_at, read_range, size_of

ZIP_START = b"PK\x03\x04"
LEGACY_START = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_LARGEST_PICKLE = 1 << 28
_STORAGES = {
    "Double": ("float64", "d"),
    "Float": ("float32", "f"),
    "Half": ("float16", "e"),
    "BFloat16": ("bfloat16", "2s"),
    "Long": ("int64", "q"),
    "Int": ("int32", "i"),
    "Short": ("int16", "h"),
    "Char": ("int8", "b"),
    "Byte": ("uint8", "B"),
    "Bool": ("bool", "?"),
    "ComplexFloat": ("complex64", "8s"),
    "ComplexDouble": ("complex128", "16s"),
}
_CODES = dict(_STORAGES.values())


class CutOff(Damaged):
    """The file ends too soon, so it may still be being written."""


class Extent(NamedTuple):
    path: str
    start: int
    size: int
    crc: int = 0
    """The CRC-32 of those bytes, or 0 if the format has none."""


@dataclass(frozen=True, slots=True, eq=False)
class StoredTensor:
    """The location and shape of a tensor in a file. Its values have not been read."""

    extent: Callable[[], Extent]
    dtype: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def number(self) -> float | None:
        if math.prod(self.shape) != 1 or self.dtype not in _CODES:
            return None
        extent, item = self.extent(), struct.Struct(f"<{_CODES[self.dtype]}")
        content = read_range(extent.path, extent.start + self.offset * item.size, item.size)
        if self.dtype == "bfloat16":
            content, item = b"\0\0" + content, struct.Struct("<f")
        value = item.unpack(content)[0] if len(content) == item.size else None
        return value if isinstance(value, int | float) else None

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """Locate a range of the first axis."""
        shape = (stop - start, *self.shape[1:])
        return replace(self, offset=self.offset + start * self.stride[0], shape=shape)


@dataclass(frozen=True, slots=True, eq=False)
class Joined:
    """A tensor that several ranks have saved in pieces."""

    shape: tuple[int, ...]
    dtype: str
    pieces: Sequence[tuple[tuple[int, ...], StoredTensor]]
    """Each piece, after the index in the whole tensor at which it starts."""
    is_flat: bool = False
    """Whether the pieces are vectors, which index the flattened tensor."""

    def rows(self, start: int, stop: int) -> "Joined":
        """Locate a range of the first axis."""
        shape, pieces = (stop - start, *self.shape[1:]), []
        if self.is_flat:
            start, stop = (row * math.prod(self.shape[1:]) for row in (start, stop))
        for (at, *rest), piece in self.pieces:
            if (first := max(start, at)) < (end := min(stop, at + piece.shape[0])):
                pieces.append(((first - start, *rest), piece.rows(first - at, end - at)))
        return Joined(shape, self.dtype, pieces, self.is_flat)


class TorchFile:
    """A file's unpickled `content`. Raises `Damaged`. `within` locates an embedded file."""

    def __init__(self, path: str, within: Extent | None = None) -> None:
        self._path, self._origin = path, within.start if within else 0
        self._entries: dict[str, zipfile.ZipInfo] = {}
        self._extents: dict[str, Extent] = {}
        with open_file(path) as whole:
            file = _Window(whole, self._origin, within.size if within else None)
            self._size, start = file.size, file.read(len(LEGACY_START))
            if LEGACY_START.startswith(start):
                self.content, pickled = self._read_legacy(io.BufferedReader(file))
            elif ZIP_START.startswith(start[:4]) or not any(start):  # zeros: not yet filled
                self.content, pickled = self._read_zip(file)
            else:
                raise Damaged("it was not written by torch.save")
        self.pickle_digest = xxhash.xxh3_128_hexdigest(pickled)

    def _read_zip(self, file: Any) -> tuple[Any, bytes]:
        try:
            archive = zipfile.ZipFile(file)
        except Unreachable:
            raise
        except Exception:  # a damaged directory can raise anything
            raise CutOff("its zip directory is missing") from None
        self._entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        extent = self._extent_of("data.pkl")
        if extent.size > _LARGEST_PICKLE:
            raise Damaged(f"its pickle is larger than {_LARGEST_PICKLE >> 20} MiB")
        file.seek(extent.start - self._origin)
        pickled = file.read(extent.size)
        require_checksum(extent, [pickled])
        return _TensorUnpickler(io.BytesIO(pickled), self._storage).read_all(), pickled

    def _read_legacy(self, file: IO[bytes]) -> tuple[Any, bytes]:
        """Before 1.6, torch wrote five pickles, then each storage as a count and its items."""
        file.seek(0)
        readers = [_TensorUnpickler(file, self._storage) for _ in range(5)]
        try:
            *_, content, keys = (reader.read_all() for reader in readers)
        except Damaged as error:
            raise (error if file.read(1) else CutOff("it ends within its pickle")) from None
        end = position = file.tell()
        for key in keys if isinstance(keys, list) else ():
            if not isinstance(key, str):
                raise Damaged("its list of storages is not one")
            file.seek(position)
            item = struct.calcsize(_CODES[readers[3].dtypes.get(key, "uint8")])
            size = int.from_bytes(file.read(8), "little") * item
            self._extents[key] = Extent(self._path, self._origin + position + 8, size)
            if (position := position + 8 + size) > self._size:
                raise CutOff("it ends within a tensor")
        if readers[3].dtypes.keys() - self._extents.keys():
            raise Damaged("its list of storages lacks one that a tensor needs")
        file.seek(0)
        return content, file.read(end)

    def _storage(self, key: str) -> Extent:
        if key not in self._extents:
            self._extents[key] = self._extent_of(f"data/{key}")
        return self._extents[key]

    def _extent_of(self, name: str) -> Extent:
        info = self._entries.get(name)
        if info is None or not 0 <= info.header_offset < self._size:
            raise Damaged(f"its archive has no {name}")
        if info.compress_type != zipfile.ZIP_STORED:
            raise Damaged("its archive has been compressed, which torch.save never does")
        lengths = read_range(self._path, self._origin + info.header_offset + 26, 4)
        start = info.header_offset + 30 + sum(struct.unpack("<HH", lengths.ljust(4, b"\0")))
        if start + info.file_size > self._size:
            raise Damaged(f"{name} lies outside its archive")
        return Extent(self._path, self._origin + start, info.file_size, info.CRC)


def require_checksum(extent: Extent, blocks: Iterable[bytes | memoryview]) -> None:
    if extent.crc and reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0) != extent.crc:
        raise Damaged(f"the checksum of its bytes from {extent.start:,} on is wrong")


class _Storage(NamedTuple):
    extent: Callable[[], Extent]
    dtype: str


class _TensorUnpickler(Unpickler):
    def __init__(self, file: IO[bytes], locate: Callable[[str], Extent]) -> None:
        super().__init__(file)
        self._locate = locate
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        rebuild = _REBUILDERS.get(name) if module in ("torch._utils", "torch._tensor") else None
        return partial(rebuild) if rebuild else super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":  # the source of a class, in old files
            return reference[1]
        kind, key = reference[1].name.rpartition(".")[2].removesuffix("Storage"), reference[2]
        self.dtypes[key] = _STORAGES.get(kind, _STORAGES["Byte"])[0]
        return _Storage(partial(self._locate, key), self.dtypes[key])


def sizes_in(saved: Any) -> tuple[int, ...]:
    """Convert a pickled shape or offset. Raises `ValueError` if a number is no plausible size."""
    sizes = tuple(opened(saved) or ())
    if not all(type(size) is int and 0 <= size < 1 << 48 for size in sizes):
        raise ValueError("not a size")
    return sizes


def _tensor(
    storage: _Storage, offset: int, shape: Any, stride: Any, *_: Any, dtype: str | None = None
) -> StoredTensor:
    place = sizes_in([offset])[0], sizes_in(shape), sizes_in(tuple(stride))
    return StoredTensor(storage.extent, dtype or storage.dtype, *place)


def _subclass(rebuild: Any, kind: Any, arguments: Any, state: Any = None) -> Any:
    """Rebuild a plain tensor that has attributes. A subclass may encode its values in any way."""
    if kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return rebuild(*arguments)
    opaque = type("StandIn", (Opaque,), {"name": kind.name})(*arguments)
    opaque.state = state
    return opaque


class Opaque(Inert):
    """A tensor that only its own class can rebuild."""

    def data(self) -> None:
        return None


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": lambda *given: _tensor(*given, dtype=given[6].name.partition(".")[2]),
    "_rebuild_parameter": lambda tensor, *_: tensor,
    "_rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "_rebuild_from_type_v2": _subclass,
}


class _Window(io.RawIOBase):
    """A range of a file that acts as a file. No read allocates more than the range has left."""

    def __init__(self, file: IO[bytes], start: int, size: int | None) -> None:
        self._file, self._start, self._position = file, start, 0
        left = max(0, size_of(file) - start)
        self.size = left if size is None else min(size, left)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self._position)
        wanted = left if size < 0 else min(size, left)
        content = read_at(self._file, self._start + self._position, wanted) if left else b""
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
