"""Text files as people save them."""

import codecs
import gzip
import zlib
from pathlib import Path

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import names_in

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path) -> bytes:
    """The content of a user's file, unpacked if its name ends in .gz."""
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if path.suffix.lower() == ".gz" else content
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", what_is_near(path)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def read_text(path: Path) -> str:
    """The text of a user's file, with no byte-order mark and with "\\n" for every line end."""
    content = read_bytes(path)
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text", "save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def what_is_near(path: Path) -> str:
    """Describe the nearest folder that exists, to show where a path goes wrong."""
    folder = next(parent for parent in (path, *path.parents) if parent.is_dir())
    place = f"the working directory ({Path.cwd()})" if folder == Path() else str(folder)
    names = names_in(folder)
    return f"{place} holds: {some_of(names, 10)}" if names else f"{place} is empty"
