"""Reading ranges of a checkpoint's tensor files, on a disk or in a bucket."""

from typing import IO

from ckpteval.core.paths import open_file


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
