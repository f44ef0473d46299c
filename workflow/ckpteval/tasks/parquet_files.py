"""Reads rows from Parquet files in bounded memory: a few bytes there can expand to gigabytes."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ckpteval.core.bounded import capped_memory
from ckpteval.core.errors import UserError
from ckpteval.core.limits import LARGEST_FILE, LARGEST_ROW, MOST_LINES, mebibytes
from ckpteval.tasks.rows import Row
from ckpteval.tasks.tables import Expected, seekable

_LARGEST_BATCH = 16 << 20


def read_parquet(path: Path, expected: Expected) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    number = 0
    try:
        with ParquetFile(seekable(path), buffer_size=1 << 20, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                for value in _values_of(file, group, f"{path}, from row {number + 1}"):
                    if (number := number + 1) > MOST_LINES:
                        raise UserError(f"{path} has more than the limit of {MOST_LINES:,} rows")
                    yield Row(value, f"{path}, row {number}")
    except MemoryError:  # pyarrow's is an ArrowException too
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _values_of(file: Any, index: int, place: str) -> Iterator[dict[str, Any]]:
    """Read a row group in small batches, since each row could expand to the group's size."""
    group = file.metadata.row_group(index)
    chunks, rows = list(map(group.column, range(group.num_columns))), max(1, group.num_rows)
    in_lists = sum(max(0, chunk.num_values - rows) for chunk in chunks)
    size = sum(chunk.total_uncompressed_size for chunk in chunks) + 4 * in_lists
    too_long = UserError(f"{place}: a row is over the limit of {mebibytes(LARGEST_ROW)}")
    if size > LARGEST_ROW * rows:
        raise too_long
    if size > LARGEST_FILE:
        raise UserError(
            f"{place}: a row group holds more than the limit of {mebibytes(LARGEST_FILE)}",
            "save it with a smaller `row_group_size`",
        )
    at_once = min(1024, max(1, _LARGEST_BATCH // max(1, size)))
    batches = file.iter_batches(at_once, [index], use_threads=False)
    while True:
        try:
            # One row's list can repeat a long text, and nothing tells that beforehand.
            with capped_memory() if in_lists else nullcontext():
                if (batch := next(batches, None)) is None:
                    return
                values = batch.to_pylist()
        except MemoryError:
            if in_lists:
                raise too_long from None
            raise
        yield from values
