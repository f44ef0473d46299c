"""Reading a task's data into rows that know where they came from."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from ckpteval.core.errors import UserError, missing_extra
from ckpteval.core.limits import DEEPEST_NESTING, LARGEST_ROW
from ckpteval.core.settings import Settings
from ckpteval.core.text import read_bytes, read_text
from ckpteval.tasks.rows import Row
from ckpteval.tasks.tables import Expected, read_delimited, read_workbook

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


def read_rows(
    data: str | HubData,
    columns: Columns = None,
    limit: int | None = None,
    names: frozenset[str] = frozenset(),
    encoding: str | None = None,
) -> list[Row]:
    """`names` are the fields that will be used, as `names_in_settings` gives them."""
    source = (
        _hub(data)
        if isinstance(data, HubData)
        else _file(Path(data).expanduser(), Expected(columns, names, encoding))
    )
    rows = list(islice(source, limit))
    if not rows:
        raise UserError(f"{data.hub if isinstance(data, HubData) else data} has no rows")
    return rows


def _file(path: Path, expected: Expected) -> Iterable[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS:
        raise UserError(
            f"{path}: cannot tell the format from the name",
            f"it must end in one of {', '.join(_READERS)}, perhaps followed by .gz",
        )
    return _READERS[suffix](path, expected)


def _json_row(value: object, place: str, columns: Columns) -> Row:
    if columns and isinstance(value, list) and len(value) == len(columns):
        value = dict(zip(columns, value, strict=True))
    if not isinstance(value, dict):
        raise UserError(f'{place}: a row must be an object, like {{"text": "..."}}')
    level: list[Any] = [value]
    for _ in range(DEEPEST_NESTING):
        inner = (v for each in level for v in (each.values() if isinstance(each, dict) else each))
        if not (level := [v for v in inner if isinstance(v, dict | list)]):
            return Row(value, place)
    raise UserError(f"{place} is nested more than {DEEPEST_NESTING} deep")


def _parse_json(text: str, path: Path, first_line: int, hint: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{place}: not JSON ({error.msg})", hint) from None
    except RecursionError:
        raise UserError(
            f"{path}, line {first_line} is nested more than {DEEPEST_NESTING} deep"
        ) from None
    except ValueError as error:
        raise UserError(f"{path}, line {first_line}: cannot be read: {error}") from None


def _jsonl(path: Path, expected: Expected) -> Iterator[Row]:
    text = read_text(path, by_lines=True, encoding=expected.encoding)
    if not expected.columns and re.match(r"\s*\[\s*\{", text):  # one list, under this name
        yield from _json(path, expected)
        return
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            value = _parse_json(line, path, number, "each line must hold one whole JSON object")
            yield _json_row(value, f"{path}, line {number}", expected.columns)


def _json(path: Path, expected: Expected) -> Iterator[Row]:
    text = read_text(path, encoding=expected.encoding)
    if not text.lstrip().startswith("["):
        try:
            wrapper = json.loads(text)
        except (RecursionError, ValueError):
            yield from _jsonl(path, expected)  # datasets' to_json writes lines under this name
            return
        lists = [v for v in wrapper.values() if _is_rows(v)] if isinstance(wrapper, dict) else []
        if len(lists) != 1:
            raise UserError(f"{path}: expected a list of rows, or an object that holds one such")
        values = lists[0]
    else:
        values = _parse_json(text, path, 1, "the file must hold one list of objects")
    for number, value in enumerate(values, 1):
        yield _json_row(value, f"{path}, item {number}", expected.columns)


def _is_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _txt(path: Path, expected: Expected) -> Iterator[Row]:
    yield Row({"text": read_text(path, LARGEST_ROW, encoding=expected.encoding)}, str(path))


def _parquet(path: Path, expected: Expected) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(read_bytes(path))).iter_batches(1024)
        values = (value for batch in batches for value in batch.to_pylist())
        for number, value in enumerate(values, 1):
            yield Row(value, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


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


_READERS: dict[str, Callable[[Path, Expected], Iterable[Row]]] = {
    ".jsonl": _jsonl,
    ".json": _json,
    ".ndjson": _jsonl,
    ".csv": partial(read_delimited, usual=","),
    ".tsv": partial(read_delimited, usual="\t"),
    ".xlsx": read_workbook,
    ".parquet": _parquet,
    ".txt": _txt,
}
