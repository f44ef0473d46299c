"""The one place where layouts and formats open a checkpoint's tensor files.

They read small files whole, and look at other paths, through `core.files`.
"""

from typing import IO


def open_file(path: str) -> IO[bytes]:
    """Open a file without a buffer, so that no more of it is fetched than is asked for."""
    return open(path, "rb", buffering=0)


def read_range(path: str, start: int, size: int) -> bytes:
    """Read `size` bytes from `start` on, or fewer if the file ends before."""
    with open_file(path) as file:
        return read_at(file, start, size)


def read_at(file: IO[bytes], start: int, size: int) -> bytes:
    file.seek(start)
    content = file.read(size)
    # Network file systems may return less than was asked for.
    while 0 < len(content) < size and (more := file.read(size - len(content))):
        content += more
    return content


def size_of(file: IO[bytes]) -> int:
    return file.seek(0, 2)
