"""Text files as people save them."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from ckpteval.core import notes
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import names_in, retry_stale
from ckpteval.core.limits import LARGEST_FILE, LARGEST_ROW, mebibytes

_BLOCK = 1 << 22
_ONLY_A_MARK = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16, codecs.BOM_UTF32)
_ASSUMED = "windows-1252"
_NAME_IT = "save it as UTF-8, or name its encoding in the task, as in `encoding: cp1250`"
# Any bytes decode as Windows-1252, but these are another script's words or UTF-8's letters.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_LATIN_IN_UTF16 = re.compile(rb"(?:[^\0]\0){2}")


def read_bytes(path: Path, largest: int = LARGEST_FILE, *, by_lines: bool = False) -> bytes:
    """The content of a user's file, unpacked if its name ends in .gz."""
    try:
        return retry_stale(lambda: _read_within(path, largest, by_lines))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", what_is_near(path)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _read_within(path: Path, largest: int, by_lines: bool) -> bytes:
    content, line_start = io.BytesIO(), 0
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while block := file.read(_BLOCK):
            if (last := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                line_start = content.tell() + last
            content.write(block)
            if content.tell() > largest:
                raise UserError(f"{path} holds more than the limit of {mebibytes(largest)}")
            if by_lines and content.tell() - line_start > LARGEST_ROW:
                line = content.getvalue().count(b"\n") + 1
                raise UserError(
                    f"{path}, line {line} is over the limit of {mebibytes(LARGEST_ROW)}"
                )
    return content.getvalue()


def read_text(
    path: Path, largest: int = LARGEST_FILE, *, by_lines: bool = False, encoding: str | None = None
) -> str:
    """The text of a user's file, with no byte-order mark and with "\\n" for every line end.

    `encoding` is for a file that has no such mark and is not valid UTF-8.
    """
    text = _decode(read_bytes(path, largest, by_lines=by_lines), encoding, path)
    # Files that were joined each bring a mark, and some tools end lines with two returns.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removeprefix("\ufeff")


def _decode(content: bytes, stated: str | None, path: Path) -> str:
    if content in _ONLY_A_MARK:  # the library takes an empty text for a failure
        return ""
    from bs4 import UnicodeDammit  # slow to import, and a job reads no text

    # It tries a byte-order mark and then these. UTF-16 without a mark can be valid UTF-8 too.
    wide = _LATIN_IN_UTF16.search(content, 0, 200)
    tried = ["utf-16be" if wide.start() % 2 else "utf-16le"] if wide else []
    tried += ["utf-8", stated or _ASSUMED]
    decoded = UnicodeDammit(content, user_encodings=tried)
    used, marked = decoded.original_encoding, decoded.detector.sniffed_encoding
    is_assumed = used == _ASSUMED and not stated
    is_wrong = (
        used not in ([marked] if marked else tried) or decoded.contains_replacement_characters
    )
    if is_wrong or (is_assumed and _NOT_WESTERN.search(content)):
        before = content.decode(marked or stated or "utf-8", "replace").partition("\ufffd")[0]
        line, known = before.count("\n") + 1, marked or stated or "UTF-8, UTF-16 or Windows-1252"
        raise UserError(f"{path}, line {line}: the text is not all {known}", _NAME_IT)
    if is_assumed:
        assumed = f"{path} is not UTF-8, so it was read as Windows-1252 (cp1252)"
        notes.warn(f"{assumed}; if that is wrong, {_NAME_IT}")
    return str(decoded.unicode_markup)


def what_is_near(path: Path) -> str:
    """Describe the nearest folder that exists, to show where a path goes wrong."""
    folder = next(parent for parent in (path, *path.parents) if parent.is_dir())
    place = f"the working directory ({Path.cwd()})" if folder == Path() else str(folder)
    names = names_in(folder)
    return f"{place} holds: {some_of(names, 10)}" if names else f"{place} is empty"
