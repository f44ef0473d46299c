"""Text files as people save them."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import names_in
from ckpteval.core.limits import LARGEST_FILE, LARGEST_ROW, mebibytes

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK = 1 << 22
# Western text has an accent here and there. In other old encodings, whole words are like this.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]")
_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def read_bytes(path: Path, largest: int = LARGEST_FILE, *, by_lines: bool = False) -> bytes:
    """The content of a user's file, unpacked if its name ends in .gz."""
    content, line_start = io.BytesIO(), 0
    try:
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
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", what_is_near(path)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    return content.getvalue()


def read_text(path: Path, largest: int = LARGEST_FILE, *, by_lines: bool = False) -> str:
    """The text of a user's file, with no byte-order mark and with "\\n" for every line end."""
    content = read_bytes(path, largest, by_lines=by_lines)
    encoding = _encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig" or _NOT_WESTERN.search(content) or _UTF8_LETTER.search(content):
            line = content.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{path}, line {line}: the text is not all UTF-8, UTF-16 or Windows-1252",
                "save it as UTF-8",
            ) from None
        text = content.decode("cp1252")
    # Files that were joined each bring a mark, and some tools end lines with two returns.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removeprefix("\ufeff")


def _encoding_of(content: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if content.startswith(mark)), None):
        return marked
    even, odd = content[:200:2].count(0), content[1:200:2].count(0)
    if max(even, odd) > len(content[:200]) / 4 > 2 * min(even, odd):  # UTF-16 with no mark
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def what_is_near(path: Path) -> str:
    """Describe the nearest folder that exists, to show where a path goes wrong."""
    folder = next(parent for parent in (path, *path.parents) if parent.is_dir())
    place = f"the working directory ({Path.cwd()})" if folder == Path() else str(folder)
    names = names_in(folder)
    return f"{place} holds: {some_of(names, 10)}" if names else f"{place} is empty"
