"""CSV, TSV and Excel tables, as people and their spreadsheets save them."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ckpteval.core import notes
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.limits import LARGEST_FILE, LARGEST_ROW, MOST_COLUMNS, MOST_ROWS, mebibytes
from ckpteval.core.text import is_packed, read_bytes, read_lines
from ckpteval.tasks.rows import Row, loose_name

Line = tuple[str, list[str]]
"""A line's file and number, for messages, and its cells."""

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_HEAD = 1 << 20
"""The header is looked for in this many characters."""


@dataclass(frozen=True)
class Expected:
    columns: list[str] | None = None
    """The names of the fields, if it has no header."""
    names: frozenset[str] = frozenset()
    """The fields that the task uses, as `loose_name` gives them. They identify the header."""
    encoding: str | None = None

    def header_among(self, lines: Iterable[Line]) -> tuple[tuple[int, int], int]:
        """Find the likeliest header among the first lines. Return how well it fits, and where."""
        first = [cells for _, cells in islice(lines, _LINES_ABOVE_HEADER)] or [[]]
        if self.columns:
            return (len(first[0]) == len(self.columns), 0), 0
        known = [len(self.names.intersection(map(loose_name, cells))) for cells in first]
        # A header has nearly all of the fields, where a row of data may happen to spell one.
        index = next(i for i, count in enumerate(known) if 2 * count > max(known) or not max(known))
        return (known[index], len(first[index]) > 1 and not known[index]), index


def read_delimited(path: Path, expected: Expected, usual: str) -> Iterator[Row]:
    head, skipped, delimiters = _head(read_lines(path, expected.encoding)), 0, usual + _DELIMITERS
    if stated := re.match(r'"?sep=(.)"?[,;\t]*\n', "".join(head[:1]), re.IGNORECASE):
        skipped, delimiters = 1, stated[1]

    def first_lines(delimiter: str, *, quoted: bool = True) -> Iterator[Line]:
        with suppress(UserError):  # a wrong delimiter is expected to fail
            yield from _lines(path, head, skipped, delimiter, quoted, spaced=False)

    def fit(delimiter: str) -> tuple[int, int]:
        readings = (first_lines(delimiter, quoted=quoted) for quoted in (True, False))
        return max(expected.header_among(reading)[0] for reading in readings)

    delimiter = max(delimiters, key=fit)
    index = expected.header_among(first_lines(delimiter))[1]
    header = next(islice(first_lines(delimiter), index, None), ("", []))[1]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])

    def lines(quoted: bool) -> Iterator[Line]:
        return _lines(path, read_lines(path, expected.encoding), skipped, delimiter, quoted, spaced)

    return _rows(_tab_separated(lines, expected) if delimiter == "\t" else lines(True), expected)


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        if (size := size + len(line)) > _HEAD and len(head) > 2:
            break
    return head


def _tab_separated(lines: Callable[[bool], Iterator[Line]], expected: Expected) -> Iterator[Line]:
    """Some writers of TSV quote cells, and others leave quotation marks in them as they are.

    Only the whole file tells which, but the two readings agree until a cell starts with one.
    """

    def count(quoted: bool) -> int | None:
        try:
            with notes.collected():
                return sum(1 for _ in _rows(lines(quoted), expected))
        except UserError:
            return None

    for index, line in enumerate(lines(False)):
        if any(cell.startswith('"') for cell in line[1]):
            # Fewer rows would mean that two stray quotation marks swallowed the lines between them.
            literal = count(False)
            yield from islice(lines(literal is None or count(True) == literal), index, None)
            return
        yield line


def seekable(path: Path) -> Path | io.BytesIO:
    """Return a source that can seek, for the formats that have their index at the end."""
    return path if path.is_file() and not is_packed(path) else io.BytesIO(read_bytes(path))


def read_workbook(path: Path, expected: Expected) -> Iterator[Row]:
    import openpyxl

    content = seekable(path)
    try:
        with zipfile.ZipFile(content) as archive:
            if sum(info.file_size for info in archive.infolist()) > LARGEST_FILE:
                raise UserError(f"{path} holds more than the limit of {mebibytes(LARGEST_FILE)}")
        with closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as book:
            sheets = {sheet.title: partial(_sheet_lines, path, sheet) for sheet in book.worksheets}
            fits = {
                title: expected.header_among(lines())[0]
                for title, lines in sheets.items()
                if any(lines())
            }
            best = [title for title in fits if fits[title] == max(fits.values())]
            if len(best) > 1:
                raise UserError(
                    f"{path}: the data could be in the sheets {some_of(best)}", "keep one of them"
                )
            yield from _rows(sheets[best[0]](), expected, pad=True) if best else ()
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged workbook can raise anything
        raise UserError(f"{path} is not a whole Excel workbook: {error!r:.200}") from None


def _sheet_lines(path: Path, sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some writers state a sheet's size wrongly
    for number, row in enumerate(sheet.values, 1):
        if number > MOST_ROWS:
            raise UserError(f"{path} holds more than the limit of {MOST_ROWS:,} rows")
        if row and any(map(str.strip, cells := list(map(_as_shown, row)))):
            yield f'{path}, sheet "{sheet.title}", row {number}', cells


def _as_shown(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def _lines(
    path: Path, text: Iterable[str], skipped: int, delimiter: str, quoted: bool, spaced: bool
) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    reader = csv.reader(
        islice(text, skipped, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    first = line = skipped + 1
    try:
        for cells in reader:
            if len(cells) > MOST_COLUMNS:
                raise csv.Error(f"more than the limit of {MOST_COLUMNS:,} columns")
            if any(map(str.strip, cells)):
                yield f"{path}, line {line}", cells
            line = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}", "check its quotation marks") from None


def _rows(lines: Iterator[Line], expected: Expected, *, pad: bool = False) -> Iterator[Row]:
    first = list(islice(lines, _LINES_ABOVE_HEADER))
    start = 0 if expected.columns or not first else expected.header_among(first)[1] + 1
    header = expected.columns or (_header(*first[start - 1]) if first else [])
    names, written = list(map(loose_name, header)), header
    for index, (place, cells) in enumerate(chain(first[start:], lines), start):
        texts = [cell.strip() for cell in cells[: len(header)]]
        if len(texts) == len(names) > 1 and all(map(_is_name, texts, names)):
            if index == 0:  # the table has a header, although `columns` names its fields
                written = texts
            if texts == written:
                notes.warn(
                    f"{place} is the header{' again' if index else ''}, so it is not used as a row"
                )
                continue
            notes.corrected("a row that resembles the header was dropped")
        if (len(cells) < len(header) and not pad) or any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{place} has {len(cells)} cells, for {len(header)} columns: {some_of(header)}",
                "put quotation marks around any cell that holds the separator",
            )
        yield Row(dict(zip(header, [*cells, *[""] * len(header)], strict=False)), place)


def _is_name(text: str, name: str) -> bool:
    """Check whether a cell is this name. A long cell must not enter the cache of `loose_name`."""
    return len(text) < 1000 + 2 * len(name) and loose_name(text) == name


def _header(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while len(names) > 1 and not names[-1]:
        names.pop()
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise UserError(
            f'{place}: two columns are called "{twice[0]}"',
            "rename one; or, if the table has no header, name its fields with `columns`",
        )
    return names
