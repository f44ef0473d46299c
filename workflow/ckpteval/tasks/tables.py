"""CSV, TSV and Excel tables, as people and their spreadsheets save them."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ckpteval.core import notes
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.limits import LARGEST_FILE, LARGEST_ROW, MOST_COLUMNS, mebibytes
from ckpteval.core.text import read_bytes, read_text
from ckpteval.tasks.rows import Row, loosely

Line = tuple[str, list[str]]
"""A place, and the cells there."""

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Expected:
    """What the task tells of its table."""

    columns: list[str] | None = None
    """The names of the fields, if it has no header."""
    names: frozenset[str] = frozenset()
    """The fields that it uses, `loosely`. They show which line is the header."""
    encoding: str | None = None

    def header_among(self, lines: Iterable[Line]) -> tuple[tuple[int, int], int]:
        """How well the likeliest of the first lines fits, and its index."""
        first = [cells for _, cells in islice(lines, _LINES_ABOVE_HEADER)] or [[]]
        if self.columns:
            return (len(first[0]) == len(self.columns), 0), 0
        known = [len(self.names.intersection(map(loosely, cells))) for cells in first]
        # A header has nearly all of the fields, where a row of data may happen to spell one.
        index = next(i for i, count in enumerate(known) if 2 * count > max(known) or not max(known))
        return (known[index], len(first[index]) > 1 and not known[index]), index


def read_delimited(path: Path, expected: Expected, usual: str) -> list[Row]:
    text, first = read_text(path, by_lines=True, encoding=expected.encoding), 1
    delimiters = usual + _DELIMITERS
    if stated := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        text, first, delimiters = text[stated.end() :], 2, stated[1]

    def lines(delimiter: str, *, quoted: bool = True, spaced: bool = False) -> Iterator[Line]:
        return _lines(path, text, first, delimiter, quoted, spaced)

    def fit(delimiter: str) -> tuple[int, int]:
        return max(
            expected.header_among(_until_error(lines(delimiter, quoted=q)))[0]
            for q in (True, False)
        )

    delimiter = max(delimiters, key=fit)
    index = expected.header_among(_until_error(lines(delimiter)))[1]
    header = next(islice(_until_error(lines(delimiter)), index, None), ("", []))[1]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    if delimiter != "\t":
        return _rows(list(lines(delimiter, spaced=spaced)), expected)
    # Some writers of TSV quote cells, and others leave quotation marks in them as they are.
    try:
        literal = _rows(list(lines(delimiter, quoted=False, spaced=spaced)), expected)
    except UserError:
        return _rows(list(lines(delimiter, spaced=spaced)), expected)
    try:
        unquoted = _rows(list(lines(delimiter, spaced=spaced)), expected)
    except UserError:
        return literal
    # Fewer rows would mean that two stray quotation marks swallowed the lines between them.
    return unquoted if len(unquoted) == len(literal) else literal


def read_workbook(path: Path, expected: Expected) -> list[Row]:
    import openpyxl

    content = io.BytesIO(read_bytes(path))
    try:
        if sum(info.file_size for info in zipfile.ZipFile(content).infolist()) > LARGEST_FILE:
            raise UserError(f"{path} holds more than the limit of {mebibytes(LARGEST_FILE)}")
        sheets = {}
        for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers state them wrongly
            rows = enumerate((list(map(_as_shown, row)) for row in sheet.values), 1)
            place = f'{path}, sheet "{sheet.title}", row'
            if filled := [
                (f"{place} {n}", cells) for n, cells in rows if any(map(str.strip, cells))
            ]:
                sheets[sheet.title] = filled
    except UserError:
        raise
    except Exception as error:  # a damaged workbook can raise anything
        raise UserError(f"{path} is not a whole Excel workbook: {error!r:.200}") from None
    fits = {title: expected.header_among(lines)[0] for title, lines in sheets.items()}
    best = [title for title in fits if fits[title] == max(fits.values())]
    if len(best) > 1:
        raise UserError(
            f"{path}: the data could be in the sheets {some_of(best)}", "keep one of them"
        )
    return _rows(sheets[best[0]], expected, pad=True) if best else []


def _as_shown(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def _lines(
    path: Path, text: str, line: int, delimiter: str, quoted: bool, spaced: bool
) -> Iterator[Line]:
    """Those that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    reader = csv.reader(
        (match[0] for match in re.finditer(r".*\n|.+", text)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    first = line
    try:
        for cells in reader:
            if len(cells) > MOST_COLUMNS:
                raise csv.Error(f"more than the limit of {MOST_COLUMNS:,} columns")
            if any(map(str.strip, cells)):
                yield f"{path}, line {line}", cells
            line = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}", "check its quotation marks") from None


def _until_error(lines: Iterator[Line]) -> Iterator[Line]:
    try:
        yield from lines
    except UserError:
        return


def _rows(lines: list[Line], expected: Expected, *, pad: bool = False) -> list[Row]:
    start = 0 if expected.columns or not lines else expected.header_among(lines)[1] + 1
    header = expected.columns or (_header(*lines[start - 1]) if lines else [])
    rows, names, written = [], list(map(loosely, header)), header
    for index, (place, cells) in enumerate(lines[start:], start):
        texts = [cell.strip() for cell in cells[: len(header)]]
        if len(header) > 1 and list(map(loosely, texts)) == names:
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
        rows.append(Row(dict(zip(header, [*cells, *[""] * len(header)], strict=False)), place))
    return rows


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
