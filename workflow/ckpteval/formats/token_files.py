"""Files of token ids: raw, NumPy's, and those of llm.c, Megatron-LM, OLMo and datatrove.

Each is one array of integers at some offset. It is read by offset, a piece at a time, since mapped
pages would count as the job's memory, and a mapped file that is cut short kills the process.
"""

import math
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from ckpteval.core.errors import UserError
from ckpteval.core.files import read_if_present, retry_stale
from ckpteval.core.text import is_packed, what_is_near

Dtype = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]

_LLM_C = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLM_C_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SIDE_FILES = (".ds.index", ".ds.metadata", ".ds.loss", ".csv.gz")
_OTHER_FILES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet", ".arrow", ".safetensors")
_LARGEST_VOCABULARY = 1 << 21
_IDS_AT_ONCE = 1 << 20
_IDS_SAMPLED = 1 << 14


class TokenFile(NamedTuple):
    path: str
    dtype: str
    offset: int
    length: int
    """The number of ids."""

    def read(self, start: int, end: int) -> NDArray[np.integer]:
        offset = self.offset + start * np.dtype(self.dtype).itemsize
        ids = retry_stale(lambda: np.fromfile(self.path, self.dtype, end - start, offset=offset))
        if len(ids) < end - start:
            raise OSError(f"it ends after {start + len(ids):,} ids")
        return ids


def without_side_files(paths: Iterable[Path]) -> list[Path]:
    """Leave out the indices that a glob also matches. Megatron's prefix or .idx means its .bin."""
    files = []
    for path in paths:
        if path.suffix == ".idx":
            files.append(path.with_suffix(".bin"))
        elif not path.exists() and os.path.exists(f"{path}.idx"):
            files.append(Path(f"{path}.bin"))
        elif not path.name.endswith(_SIDE_FILES):
            files.append(path)
    return list(dict.fromkeys(files))


def side_files(path: Path) -> list[Path]:
    """Name the files that would describe this one, whether or not they exist."""
    if path.suffix == ".ds":
        return [Path(f"{path}.metadata"), _mask_of(path)]
    return [path.with_suffix(".idx")] if path.suffix == ".bin" else []


def masked_among(path: Path, length: int) -> int:
    """Count the first ids that datatrove's loss mask, a byte for each, leaves out of the loss."""
    if not (mask := _mask_of(path)).is_file():
        return 0
    pieces = _pieces(TokenFile(str(mask), "|u1", 0, 0), min(length, mask.stat().st_size))
    return sum(len(piece) - int(np.count_nonzero(piece)) for _, piece in pieces)


def _mask_of(path: Path) -> Path:
    return Path(f"{path}.loss")


def ends_in_zeros(file: TokenFile, length: int) -> bool:
    """Dolma and nanoGPT fill a file of zeros, so one that they never finished has its full size."""
    return length >= _IDS_SAMPLED and not file.read(length - _IDS_SAMPLED, length).any()


def open_tokens(path: Path, stated: Dtype | None) -> TokenFile:
    """Find where a file's ids lie, and check that they look like ids of that type."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            described = _described(path, file)
        found = described or _raw(path, size, stated)
        width = np.dtype(found.dtype).itemsize
        if described and stated and np.dtype(stated).itemsize != width:
            name = np.dtype(found.dtype).name
            raise UserError(f"dtype is {stated}, but {path} says that it is {name}", "remove dtype")
        if size != (expected := found.offset + found.length * width):
            raise UserError(
                f"{path} has {size:,} bytes, but its {found.length:,} ids would take {expected:,}",
                "it is cut off or still being written, or its index is another file's",
            )
        return found
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", what_is_near(path)) from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}") from None


def survey(file: TokenFile, length: int) -> tuple[str, int]:
    """Return a digest of the first ids, which is the same in every format, and the highest one."""
    whole, highest = xxhash.xxh3_128(), 0
    for start, ids in _pieces(file, length):
        highest = max(highest, int(ids.max()))
        if highest >= _LARGEST_VOCABULARY or ids.min() < 0:
            place = int(np.argmax((ids < 0) | (ids.astype(np.uint64) >= _LARGEST_VOCABULARY)))
            raise UserError(
                f"{file.path}: id number {start + place + 1:,} is {ids[place]}, which is in no "
                "vocabulary",
                f"it was read as {ids.dtype.name}; check `dtype`, and that it holds only token ids",
            )
        whole.update(ids.astype("<u4").data)
    return whole.hexdigest(), highest


def _pieces(file: TokenFile, length: int) -> Iterator[tuple[int, NDArray[np.integer]]]:
    try:
        for start in range(0, length, _IDS_AT_ONCE):
            yield start, file.read(start, min(length, start + _IDS_AT_ONCE))
    except OSError as error:
        raise UserError(f"{file.path} cannot be read: {error.strerror or error}") from None


def _described(path: Path, file: IO[bytes]) -> TokenFile | None:
    """Read the file's header, or the index beside it. OLMo's .npy files have neither."""
    start = file.read(12)
    if is_packed(path) or start.startswith(b"PK\x03\x04"):
        raise UserError(f"{path} is compressed or an archive", "unpack the ids into a plain file")
    if path.suffix.lower() in _OTHER_FILES:
        raise UserError(f"{path} is not a file of token ids", "give text as `data: FILE`")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        file.seek(0)
        return _numpy(path, file)
    if start[:8] in _LLM_C and len(start) == 12:
        return TokenFile(
            str(path), _LLM_C[start[:8]], _LLM_C_HEADER, *struct.unpack("<I", start[8:])
        )
    read = _datatrove if path.suffix == ".ds" else _megatron
    return next((read(path, index) for index in side_files(path)[:1] if index.exists()), None)


def _numpy(path: Path, file: IO[bytes]) -> TokenFile:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except Exception as error:  # the header is Python source, which can fail in many ways
        raise UserError(f"{path} has a damaged NumPy header: {error}") from None
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype.name}, and token ids are integers")
    if sum(size > 1 for size in shape) > 1:
        raise UserError(
            f"{path} has the shape {shape}, and windows would run from one row into the next",
            "if its rows form one text, save `array.ravel()`",
        )
    return TokenFile(str(path), dtype.str, file.tell(), math.prod(shape))


def _megatron(path: Path, index: Path) -> TokenFile:
    """The index has each sequence's length, then each one's offset. The last marks the end."""
    try:
        with open(index, "rb") as file:
            magic, version, code, sequences, _ = _MEGATRON.unpack(file.read(_MEGATRON.size))
            if (magic, version) != (b"MMIDIDX\0\0", 1):
                raise ValueError
            dtype, length = _MEGATRON_DTYPES[code], 0
            if sequences:
                file.seek(_MEGATRON.size + 4 * (sequences - 1))
                (last,) = struct.unpack("<i", file.read(4))
                file.seek(_MEGATRON.size + 4 * sequences + 8 * (sequences - 1))
                length = struct.unpack("<q", file.read(8))[0] // np.dtype(dtype).itemsize + last
    except (struct.error, ValueError, KeyError, OverflowError):
        raise UserError(
            f"{index} is not a whole Megatron index of integer ids",
            f"restore it; or remove it and set `dtype`, to read {path.name} as raw ids",
        ) from None
    return TokenFile(str(path), dtype, 0, length)


def _datatrove(path: Path, metadata: Path) -> TokenFile | None:
    """The first line is `tokenizer|bytes per id`, and the second is the number of ids."""
    lines = (read_if_present(metadata) or b"").splitlines()
    width = lines[0].rpartition(b"|")[2].strip() if lines else b""
    if width not in (b"2", b"4") or len(lines) < 2 or not lines[1].strip().isdigit():
        return None
    return TokenFile(str(path), f"<u{width.decode()}", 0, int(lines[1]))


def _raw(path: Path, size: int, stated: Dtype | None) -> TokenFile:
    def read_as(name: str) -> TokenFile:
        dtype = np.dtype(name).newbyteorder("<")
        return TokenFile(str(path), dtype.str, 0, size // dtype.itemsize)

    def flaw(name: str) -> str | None:
        file = read_as(name)
        if size % np.dtype(name).itemsize:
            return f"its {size:,} bytes are not a whole number of ids"
        return _why_no_ids(file.read(0, min(file.length, _IDS_SAMPLED)))

    if stated and not flaw(stated):
        return read_as(stated)
    fitting = next((name for name in ("uint16", "uint32", "int64") if not flaw(name)), None)
    choices = ", ".join(get_args(Dtype))
    remedy = f"it looks like `dtype: {fitting}`" if fitting else f"dtype is one of {choices}"
    if stated is None:
        raise UserError(f"{path} does not say what type its ids have, so it needs `dtype`", remedy)
    raise UserError(f"dtype {stated} is wrong for {path}: read as that, {flaw(stated)}", remedy)


def _why_no_ids(ids: NDArray[np.integer]) -> str | None:
    """Too wide a type joins two ids into a huge one. Too narrow a type splits off upper halves."""
    if len(ids) and (ids.min() < 0 or int(ids.max()) >= _LARGEST_VOCABULARY):
        return f"it has the id {ids.min() if ids.min() < 0 else ids.max()}"
    if len(ids) < 16:
        return None
    lower, upper = int(ids[::2].max()), int(ids[1::2].max())
    if upper == 0 < lower or (upper < _LARGEST_VOCABULARY >> 16 and lower > 1 << 12):
        return "every second id is 0" + " or nearly 0" * bool(upper)
    return None
