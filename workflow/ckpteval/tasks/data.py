"""Reads a task's data as rows. Each row knows its file and line, for error messages."""

import glob
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from ckpteval.core.errors import UserError, missing_extra, some_of
from ckpteval.core.limits import DEEPEST_NESTING, LARGEST_FILE, LARGEST_ROW, MOST_ROWS, mebibytes
from ckpteval.core.settings import Settings, Strings
from ckpteval.core.text import is_packed, read_text, what_is_near
from ckpteval.formats.token_files import Dtype, without_side_files
from ckpteval.tasks.json_files import read_json, read_json_lines
from ckpteval.tasks.parquet_files import read_parquet
from ckpteval.tasks.rows import FILE_FIELDS, Row
from ckpteval.tasks.tables import Expected, read_delimited, read_workbook

_KEPT_UNCHECKED = 128 << 20
_ROW_OVERHEAD = 512
_ANY_FIELDS = Expected()


class HubData(Settings):
    """A data set on the Hugging Face Hub."""

    hub: str
    """The data set's id."""
    name: str | None = None
    """The data set's configuration, if it has several."""
    split: str = "test"
    """The split to read."""
    revision: str | None = None
    """A branch, tag or commit."""


def _kind(value: Any) -> str:
    if isinstance(value, dict) and any(str(key).startswith(("token", "dtype")) for key in value):
        return "<hub>" if "hub" in value else "<tokens>"
    if isinstance(value, TokenData):
        return "<tokens>"
    if isinstance(value, dict | HubData):
        return "<hub>"
    return "<files>" if isinstance(value, list) else "<file>"


class TokenData(Settings):
    """Files of token ids, for a perplexity task."""

    tokens: Annotated[Strings, Field(min_length=1)]
    """A file, a glob, or a list of them."""
    dtype: Dtype | None = None
    """The type of the ids, where the file does not say."""


Data = Annotated[
    Annotated[str, Tag("<file>")]
    | Annotated[list[str], Field(min_length=1), Tag("<files>")]
    | Annotated[HubData, Tag("<hub>")]
    | Annotated[TokenData, Tag("<tokens>")],
    Discriminator(_kind),
]


def files_of(data: Data | None) -> list[Path]:
    """List the local files in sorted order. A glob that matches none is listed as it is."""
    if data is None or isinstance(data, HubData):
        return []
    files = sorted({file for name in _names(data) for file in _matches(name)})
    return without_side_files(files) if isinstance(data, TokenData) else files


def _names(data: Data) -> list[str]:
    if isinstance(data, HubData | str):
        return [data if isinstance(data, str) else data.hub]
    return data.tokens if isinstance(data, TokenData) else data


def _is_glob(path: Path) -> bool:
    """A file that is really called `a[1].csv` is no pattern."""
    return glob.has_magic(str(path)) and not os.path.exists(path)


def _matches(name: str) -> list[Path]:
    path = Path(name).expanduser()
    found = glob.glob(str(path), recursive=True) if _is_glob(path) else ()
    return [Path(each) for each in found if not os.path.isdir(each)] or [path]


def read_rows(
    data: Data,
    expected: Expected = _ANY_FIELDS,
    limit: int | None = None,
    where: Callable[[Row], bool] | None = None,
) -> list[Row]:
    def first_rows() -> Iterator[Row]:
        return islice(filter(where, stream_rows(data, expected)), limit)

    # Large data is measured to its end before it is kept, so that a refusal takes little memory.
    name, rows, count, size = some_of(_names(data)), [], 0, 0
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
    """Yield the rows of each file in turn. A token file is one row, which only names the file."""
    if isinstance(data, HubData):
        yield from _hub(data)
        return
    files = files_of(data)
    # All are checked first, since `limit` may end the reading before a mistake is reached.
    for path in files:
        if _is_glob(path):
            raise UserError(f"no file matches {path}", what_is_near(path))
        if not os.path.exists(path) and len(files) > 1:
            raise UserError(f"{path} does not exist", what_is_near(path))
    is_one_file = isinstance(data, str) and files == [Path(data).expanduser()]
    for path in files:
        names = path.name, Path(os.path.abspath(path)).parent.name
        added = {} if is_one_file else dict(zip(FILE_FIELDS, names, strict=True))
        is_ids = isinstance(data, TokenData)
        for row in [Row({}, str(path))] if is_ids else _reader_of(path)(path, expected):
            row.file = path
            for name, value in added.items():
                row.fields.setdefault(name, value)
            yield row


def _reader_of(path: Path) -> Callable[[Path, Expected], Iterator[Row]]:
    suffix = Path((path.stem if is_packed(path) else path.name).lower()).suffix
    if suffix not in _READERS:
        remedies = [f"it must end in one of {', '.join(_READERS)}, perhaps followed by .gz or .zst"]
        if suffix in (".bin", ".npy", ".ds", ".idx"):
            remedies.append(f"for token ids, write `data: {{tokens: {path}}}`")
        elif path.is_dir():
            remedies = [f"for the files in a folder, write `data: {path}/*`"]
        raise UserError(f"{path}: cannot tell the format from the name", *remedies)
    return _READERS[suffix]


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
