"""Reads a task's data as rows. Each row knows its file and line, for error messages."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from ckpteval.core.errors import UserError, missing_extra
from ckpteval.core.limits import DEEPEST_NESTING, LARGEST_FILE, LARGEST_ROW, MOST_ROWS, mebibytes
from ckpteval.core.settings import Settings
from ckpteval.core.text import read_text
from ckpteval.tasks.json_files import read_json, read_json_lines
from ckpteval.tasks.parquet_files import read_parquet
from ckpteval.tasks.rows import Row
from ckpteval.tasks.tables import Expected, read_delimited, read_workbook

_KEPT_UNCHECKED = 128 << 20
_ROW_OVERHEAD = 512
_ANY_FIELDS = Expected()


class HubData(Settings):
    """A data set on the Hugging Face Hub."""

    hub: str
    name: str | None = None
    split: str = "test"
    revision: str | None = None


Data = Annotated[
    Annotated[str, Tag("<file>")] | Annotated[HubData, Tag("<hub>")],
    Discriminator(lambda value: "<hub>" if isinstance(value, dict | HubData) else "<file>"),
]


def read_rows(
    data: Data,
    expected: Expected = _ANY_FIELDS,
    limit: int | None = None,
    where: Callable[[Row], bool] | None = None,
) -> list[Row]:
    def first_rows() -> Iterator[Row]:
        return islice(filter(where, stream_rows(data, expected)), limit)

    # Large data is measured to its end before it is kept, so that a refusal takes little memory.
    name, rows, count, size = data.hub if isinstance(data, HubData) else data, [], 0, 0
    for count, row in enumerate(first_rows(), 1):
        size += _size_of(row)
        if size > LARGEST_FILE or count > MOST_ROWS:
            most = mebibytes(LARGEST_FILE) if size > LARGEST_FILE else f"{MOST_ROWS:,} rows"
            raise UserError(f"{name} holds more than the limit of {most}", "use less with `limit`")
        if size + count * _ROW_OVERHEAD < _KEPT_UNCHECKED:
            rows.append(row)
    if not count:
        raise UserError(f"{name} has no rows" + " for which `where` is true" * bool(where))
    return rows if len(rows) == count else list(first_rows())


def stream_rows(data: Data, expected: Expected) -> Iterator[Row]:
    if isinstance(data, HubData):
        return _hub(data)
    path = Path(data).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS:
        raise UserError(
            f"{path}: cannot tell the format from the name",
            f"it must end in one of {', '.join(_READERS)}, perhaps followed by .gz",
        )
    return _READERS[suffix](path, expected)


def _size_of(row: Row) -> int:
    """Count a row's characters, plus one for each value. Refuse a row that is past a limit."""
    level: list[Any] = [row.fields]
    size = 0
    for _ in range(DEEPEST_NESTING):
        outer, level = level, []
        for each in outer:
            size += len(each)
            for value in each.values() if isinstance(each, dict) else each:
                if isinstance(value, str | bytes):
                    size += len(value)
                elif isinstance(value, dict | list | tuple):
                    level.append(value)
        if size > LARGEST_ROW + len(row.fields):
            raise UserError(f"{row.place} is over the limit of {mebibytes(LARGEST_ROW)}")
        if not level:
            return size
    raise UserError(f"{row.place} is nested more than {DEEPEST_NESTING} deep")


def _txt(path: Path, expected: Expected) -> Iterator[Row]:
    yield Row({"text": read_text(path, LARGEST_ROW, encoding=expected.encoding)}, str(path))


def _hub(data: HubData) -> Iterator[Row]:
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"the data set {data.hub}", "datasets") from None
    try:
        rows = datasets.load_dataset(data.hub, data.name, split=data.split, revision=data.revision)
    except Exception as error:  # the library has no common base for its errors
        raise UserError(
            f'cannot load split "{data.split}" of the data set {data.hub}: {error}',
            "check `hub`, `name` and `split`, and that this machine reaches the Hub",
        ) from None
    for number, value in enumerate(rows, 1):
        yield Row(value, f"{data.hub}, row {number}")


_READERS: dict[str, Callable[[Path, Expected], Iterator[Row]]] = {
    ".jsonl": read_json_lines,
    ".json": read_json,
    ".ndjson": read_json_lines,
    ".csv": partial(read_delimited, usual=","),
    ".tsv": partial(read_delimited, usual="\t"),
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".txt": _txt,
}
