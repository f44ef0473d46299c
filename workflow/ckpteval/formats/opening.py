"""Reading ranges of a checkpoint's tensor files, on a disk or in a bucket."""

from typing import IO

from ckpteval.core.buckets import BucketFile
from ckpteval.core.paths import open_file


def read_range(path: str, start: int, size: int) -> bytes:
    """Read `size` bytes from `start` on, or fewer if the file ends before."""
    with open_file(path) as file:
        return read_at(file, start, size)


def read_samples(path: str, count: int, size: int) -> list[bytes]:
    """Read ranges at even distances within the file. A bucket is asked for all at once."""
    with open_file(path) as file:
        whole = size_of(file)
        starts = [whole * number // (count + 1) for number in range(1, count + 1)]
        if isinstance(file, BucketFile) and whole:
            return file.read_ranges([(start, start + size) for start in starts])
        return [read_at(file, start, size) for start in starts]


def read_at(file: IO[bytes], start: int, size: int) -> bytes:
    file.seek(start)
    content = file.read(size)
    # Network file systems may return less than was asked for.
    while 0 < len(content) < size and (more := file.read(size - len(content))):
        content += more
    return content


def size_of(file: IO[bytes]) -> int:
    return file.seek(0, 2)
