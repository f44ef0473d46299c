"""Reading a task's data into rows that know where they came from."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.settings import Settings
from ckpteval.core.text import read_bytes, read_text

Columns = list[str] | None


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


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    place: str

    def get(self, name: str, setting: str) -> Any:
        """The field that a setting names."""
        if name not in self.fields:
            raise self.lacks(name, setting)
        if self.fields[name] is None:
            raise UserError(f'{self.place}: "{name}" is null', "give it a value, or remove the row")
        return self.fields[name]

    def lacks(self, name: str, setting: str) -> UserError:
        return UserError(
            f'{setting} uses "{name}", which {self.place} does not have',
            f"it has: {some_of(self.fields, 20)}",
        )


def read_rows(data: str | HubData, columns: Columns = None, limit: int | None = None) -> list[Row]:
    source = _hub(data) if isinstance(data, HubData) else _file(Path(data).expanduser(), columns)
    rows = list(islice(source, limit))
    if not rows:
        raise UserError(f"{data.hub if isinstance(data, HubData) else data} has no rows")
    return rows


def _file(path: Path, columns: Columns) -> Iterator[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS:
        raise UserError(
            f"{path}: cannot tell the format from the name",
            f"it must end in one of {', '.join(_READERS)}, perhaps followed by .gz",
        )
    return _READERS[suffix](path, columns)


def _json_row(value: object, place: str, columns: Columns) -> Row:
    if columns and isinstance(value, list) and len(value) == len(columns):
        value = dict(zip(columns, value, strict=True))
    if not isinstance(value, dict):
        raise UserError(f'{place}: a row must be an object, like {{"text": "..."}}')
    return Row(value, place)


def _parse_json(text: str, path: Path, first_line: int, hint: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{place}: not JSON ({error.msg})", hint) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: cannot be read: {error}") from None


def _jsonl(path: Path, columns: Columns) -> Iterator[Row]:
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            value = _parse_json(line, path, number, "each line must hold one whole JSON object")
            yield _json_row(value, f"{path}, line {number}", columns)


def _json(path: Path, columns: Columns) -> Iterator[Row]:
    text = read_text(path)
    if not text.lstrip().startswith("["):
        try:
            wrapper = json.loads(text)
        except (RecursionError, ValueError):
            yield from _jsonl(path, columns)  # datasets' to_json writes lines under this name
            return
        lists = [v for v in wrapper.values() if _is_rows(v)] if isinstance(wrapper, dict) else []
        if len(lists) != 1:
            raise UserError(f"{path}: expected a list of rows, or an object that holds one such")
        values = lists[0]
    else:
        values = _parse_json(text, path, 1, "the file must hold one list of objects")
    for number, value in enumerate(values, 1):
        yield _json_row(value, f"{path}, item {number}", columns)


def _is_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _txt(path: Path, columns: Columns) -> Iterator[Row]:
    yield Row({"text": read_text(path)}, str(path))


def _parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(read_bytes(path))).iter_batches(1024)
        values = (value for batch in batches for value in batch.to_pylist())
        for number, value in enumerate(values, 1):
            yield Row(value, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _csv(path: Path, columns: Columns) -> Iterator[Row]:
    yield from _table(path, read_text(path), columns, ",", quoted=True)


def _tsv(path: Path, columns: Columns) -> Iterator[Row]:
    """Some writers quote cells, and others leave quotation marks in them as they are."""
    text = read_text(path)
    try:
        literal = _table(path, text, columns, "\t", quoted=False)
    except UserError:
        yield from _table(path, text, columns, "\t", quoted=True)
        return
    try:
        unquoted = _table(path, text, columns, "\t", quoted=True)
    except UserError:
        unquoted = []
    # Fewer rows would mean that two stray quotation marks swallowed the lines between them.
    yield from unquoted if len(unquoted) == len(literal) else literal


def _table(path: Path, text: str, columns: Columns, delimiter: str, *, quoted: bool) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    header, rows, line = columns, [], 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if header is None:
                header = _header(cells, place)
            elif len(cells) == len(header):
                rows.append(Row(dict(zip(header, cells, strict=True)), place))
            else:
                raise UserError(
                    f"{place} has {len(cells)} cells, for {len(header)} columns: {some_of(header)}",
                    "put quotation marks around any cell that holds the separator",
                )
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}", "check its quotation marks") from None
    return rows


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise UserError(
            f'{place}: two columns are called "{twice[0]}"',
            "rename one; or, if the table has no header, name its fields with `columns`",
        )
    return names


def _hub(data: HubData) -> Iterator[Row]:
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"the data set {data.hub} needs the datasets extra",
            'install it with: pip install ".[datasets]" (in the ckpteval checkout)',
        ) from None
    try:
        rows = datasets.load_dataset(data.hub, data.name, split=data.split, revision=data.revision)
    except Exception as error:  # the library has no common base for its errors
        raise UserError(
            f'cannot load split "{data.split}" of the data set {data.hub}: {error}',
            "check `hub`, `name` and `split`, and that this machine reaches the Hub",
        ) from None
    for number, value in enumerate(rows, 1):
        yield Row(value, f"{data.hub}, row {number}")


_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".jsonl": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _tsv,
    ".parquet": _parquet,
    ".txt": _txt,
}
