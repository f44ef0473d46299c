"""Reads users' text files in any common encoding, in blocks and only as far as needed."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import BufferedIOBase, BytesIO
from pathlib import Path

from ckpteval.core import notes
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import names_in, retry_stale
from ckpteval.core.limits import LARGEST_FILE, LARGEST_ROW, MOST_LINES, mebibytes

_BLOCK = 1 << 20
_NOT_ASCII = bytes(range(0x80, 0x100))
_ONLY_A_MARK = (codecs.BOM_UTF8, codecs.BOM_UTF16, codecs.BOM_UTF32)
_ASSUMED = "windows-1252"
_NAME_IT = "save it as UTF-8, or name its encoding in the task, as in `encoding: cp1250`"
# Nearly any bytes decode as Windows-1252. These patterns reveal another script, or broken UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_LATIN_IN_UTF16 = re.compile(rb"(?:[^\0]\0){2}")


def read_bytes(path: Path, largest: int = LARGEST_FILE) -> bytes:
    """The content of a user's file, unpacked if its name ends in .gz or .zst."""
    content = BytesIO()
    content.writelines(_blocks(path, largest))
    return content.getvalue()


def read_text(path: Path, largest: int = LARGEST_ROW, *, encoding: str | None = None) -> str:
    return "".join(read_pieces(path, largest, encoding))


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield lines with their "\\n". Unlike `splitlines`, this ignores separators like U+2028."""
    unfinished, size, number = list[str](), 0, 1
    for piece in read_pieces(path, LARGEST_FILE, encoding):
        first, *others = piece.split("\n")
        unfinished.append(first)
        if (size := size + len(first)) > LARGEST_ROW:
            raise UserError(f"{path}, line {number} is over the limit of {mebibytes(LARGEST_ROW)}")
        if (number := number + len(others)) > MOST_LINES:
            raise UserError(f"{path} has more than the limit of {MOST_LINES:,} lines")
        if others:
            yield "".join([*unfinished, "\n"])
            unfinished, size = others[-1:], len(others.pop())
            yield from (f"{line}\n" for line in others)
    if size:
        yield "".join(unfinished)


def read_pieces(path: Path, largest: int, encoding: str | None) -> Iterator[str]:
    """The text of a user's file, with no byte-order mark and with "\\n" for every line end.

    `encoding` is for a file that has no such mark and is not valid UTF-8.
    """
    held, starts_line = "", True
    for piece in _decoded(path, largest, encoding):
        text = held + piece
        kept = text[:-2] + text[-2:].rstrip("\r")  # the next piece may complete the line end
        held, text = text[len(kept) :], _plain(kept)
        yield text.removeprefix("\ufeff") if starts_line else text
        starts_line = text.endswith("\n") if text else starts_line
    yield _plain(held)


def _plain(text: str) -> str:
    """Normalise line ends, and drop the byte-order marks inside concatenated files."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")


def _blocks(path: Path, largest: int) -> Iterator[bytes]:
    def start() -> tuple[BufferedIOBase, bytes]:
        file = files.enter_context(_UNPACKERS.get(path.suffix.lower(), _plain_file)(path))
        return file, file.read(_BLOCK)

    try:
        with ExitStack() as files:
            (file, block), size = retry_stale(start), 0
            while block:
                if (size := size + len(block)) > largest:
                    raise UserError(f"{path} holds more than the limit of {mebibytes(largest)}")
                yield block
                block = file.read(_BLOCK)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", what_is_near(path)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _plain_file(path: Path) -> BufferedIOBase:
    return path.open("rb")


def _zstd_file(path: Path) -> BufferedIOBase:
    import pyarrow

    file: BufferedIOBase = pyarrow.input_stream(path.open("rb"), compression="zstd")
    return file


_UNPACKERS: dict[str, Callable[[Path], BufferedIOBase]] = {
    ".gz": gzip.GzipFile,
    ".zst": _zstd_file,
    ".zstd": _zstd_file,
}


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in _UNPACKERS


def _decoded(path: Path, largest: int, stated: str | None) -> Iterator[str]:
    """Decode block by block. The first block that is not ASCII decides the encoding."""
    blocks, line, decoder = _blocks(path, largest), 1, None
    try:
        for block in blocks:
            if decoder is None and (not block.isascii() or b"\0" in block):
                block += (more := next(blocks, b""))
                is_cut = len(more) == _BLOCK and b"\0" not in block  # maybe inside a character
                encoding = _encoding_of(block.rstrip(_NOT_ASCII) if is_cut else block, stated, path)
                decoder = codecs.getincrementaldecoder(encoding)()
            yield (text := decoder.decode(block) if decoder else block.decode())
            line += text.count("\n")
        yield decoder.decode(b"", final=True) if decoder else ""
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        known = encoding if stated or encoding != "utf-8" else "UTF-8, UTF-16 or Windows-1252"
        raise UserError(f"{path}, line {line}: the text is not all {known}", _NAME_IT) from None


def _encoding_of(sample: bytes, stated: str | None, path: Path) -> str:
    """Detect the encoding. If none fits, return the one that gives the most useful error."""
    if not sample or sample in _ONLY_A_MARK:  # the library takes an empty text for a failure
        return json.detect_encoding(sample)
    from bs4 import UnicodeDammit  # slow to import, and a job reads no text

    # It tries a byte-order mark and then these. UTF-16 without a mark can be valid UTF-8 too.
    wide = _LATIN_IN_UTF16.search(sample, 0, 200)
    tried = ["utf-16be" if wide.start() % 2 else "utf-16le"] if wide else []
    tried += ["utf-8", stated or _ASSUMED]
    decoded = UnicodeDammit(sample, user_encodings=tried)
    used, marked = str(decoded.original_encoding), decoded.detector.sniffed_encoding
    if marked or used not in tried or decoded.contains_replacement_characters:
        return marked or stated or "utf-8"
    if used == _ASSUMED and not stated:
        if _NOT_WESTERN.search(sample):
            return "utf-8"
        assumed = f"{path} is not UTF-8, so it was read as Windows-1252 (cp1252)"
        notes.warn(f"{assumed}; if that is wrong, {_NAME_IT}")
    return used


def what_is_near(path: Path) -> str:
    """Describe the nearest folder that exists, to show where a path goes wrong."""
    folder = next(parent for parent in (path, *path.parents) if parent.is_dir())
    place = f"the working directory ({Path.cwd()})" if folder == Path() else str(folder)
    names = names_in(folder)
    return f"{place} holds: {some_of(names, 10)}" if names else f"{place} is empty"
