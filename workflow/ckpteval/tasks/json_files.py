"""Rows in JSON files. One row at a time is in memory, however large the file is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.core.limits import DEEPEST_NESTING, LARGEST_FILE, LARGEST_ROW, mebibytes
from ckpteval.core.text import read_lines, read_pieces
from ckpteval.tasks.rows import Row
from ckpteval.tasks.tables import Expected

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 16
"""A number, word or escape that is this near the end of a piece may go on in the next."""


class _NotJson(UserError):
    pass


def read_json_lines(path: Path, expected: Expected) -> Iterator[Row]:
    start = _Cursor(path, expected)
    if not expected.columns and start.takes("[") and start.takes("{"):  # a JSON list of rows
        yield from read_json(path, expected)
        return
    for number, line in enumerate(read_lines(path, expected.encoding), 1):
        if not line.isspace():
            try:
                value = json.loads(line.removesuffix("\n"))
            except (RecursionError, ValueError) as error:
                hint = "each line must hold one whole JSON object"
                raise _refusal(error, path, number, 0, hint) from None
            yield _row(value, f"{path}, line {number}", expected)


def read_json(path: Path, expected: Expected) -> Iterator[Row]:
    cursor = _Cursor(path, expected)
    is_list = cursor.peek() == "["
    if not is_list:
        try:
            places = _places_of_rows(cursor)
        except _NotJson:
            yield from read_json_lines(path, expected)  # datasets' to_json writes lines here
            return
        if len(places) != 1:
            raise UserError(f"{path}: expected a list of rows, or an object that holds one such")
        cursor = _Cursor(path, expected)
        cursor.skip_to(places[0])
    for number, value in enumerate(cursor.items(), 1):
        yield _row(value, f"{path}, item {number}", expected)
    if is_list:
        cursor.expect("")


def _places_of_rows(cursor: "_Cursor") -> list[int]:
    """Find where the lists of objects start, in a file that is one object."""
    places = {}
    cursor.expect("{")
    for _ in cursor.entries("}"):
        key = str(cursor.value())
        cursor.expect(":")
        if cursor.peek() != "[":
            cursor.value()
            continue
        start = cursor.offset
        for index, item in enumerate(cursor.items()):
            if index == 0 and isinstance(item, dict):
                places[key] = start
    cursor.expect("")
    return list(places.values())


def _row(value: object, place: str, expected: Expected) -> Row:
    if expected.columns and isinstance(value, list) and len(value) == len(expected.columns):
        value = dict(zip(expected.columns, value, strict=True))
    if not isinstance(value, dict):
        raise UserError(f'{place}: a row must be an object, like {{"text": "..."}}')
    return Row(value, place)


def _refusal(error: Exception, path: Path, line: int, column: int, hint: str) -> UserError:
    """Describe a parser's error. The text that it parsed starts at this line and column."""
    if isinstance(error, json.JSONDecodeError):
        column = error.colno + (column if error.lineno == 1 else 0)
        place = f"{path}, line {line + error.lineno - 1}, column {column}"
        return _NotJson(f"{place}: not JSON ({error.msg})", hint)
    if isinstance(error, RecursionError):
        return UserError(f"{path}, line {line} is nested more than {DEEPEST_NESTING} deep")
    return UserError(f"{path}, line {line}: cannot be read: {error}")


class _Cursor:
    """Streams a JSON file: it steps over the outer brackets, and `json` parses each entry."""

    def __init__(self, path: Path, expected: Expected) -> None:
        self._path, self._pieces = path, read_pieces(path, LARGEST_FILE, expected.encoding)
        self._text, self._at = "", 0
        self._dropped, self._line, self._column = 0, 1, 0
        """Where `_text` starts in the file."""

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def skip_to(self, offset: int) -> None:
        while self._dropped + len(self._text) <= offset:
            self._at = len(self._text)
            if not self._read_more():
                return
        self._at = offset - self._dropped

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def takes(self, sign: str) -> bool:
        found = self.peek() == sign
        self._at += found
        return found

    def expect(self, sign: str) -> None:
        if not self.takes(sign):
            problem = f"Expecting '{sign}'" if sign else "Extra data"
            raise self._refusal(json.JSONDecodeError(problem, self._text, self._at))

    def entries(self, closing: str) -> Iterator[None]:
        """Yield before each entry of the list or object that has just been opened."""
        if not self.takes(closing):
            yield
            while not self.takes(closing):
                self.expect(",")
                yield

    def items(self) -> Iterator[Any]:
        self.expect("[")
        return (self.value() for _ in self.entries("]"))

    def value(self) -> Any:
        self.peek()
        while True:
            near_end = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > near_end or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    raise self._refusal(error) from None
            except (RecursionError, ValueError) as error:
                raise self._refusal(error) from None
            else:
                if end <= near_end or not self._read_more():
                    self._at = end
                    return value

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long row takes few attempts to parse."""
        waiting = len(self._text) - self._at
        if waiting > LARGEST_ROW:
            line = self._line + self._text.count("\n", 0, self._at)
            raise UserError(
                f"{self._path}, line {line}: a row is over the limit of {mebibytes(LARGEST_ROW)}"
            )
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > min(waiting, LARGEST_ROW - waiting):
                break
        if size:
            done = self._text[: self._at]
            self._dropped, self._line = self.offset, self._line + done.count("\n")
            self._column = len(done.rpartition("\n")[2]) + self._column * ("\n" not in done)
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return size > 0

    def _refusal(self, error: Exception) -> UserError:
        hint = "the file must hold one list of objects"
        return _refusal(error, self._path, self._line, self._column, hint)
