"""Fields that hold lists and answers, in the forms that data sets write them."""

import ast
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

from ckpteval.core.errors import UserError
from ckpteval.tasks.rows import Row

AnswerFormat = Literal["index", "one_based", "letter", "text"]

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def list_field(row: Row, name: str, setting: str) -> list[Any]:
    """Read a field that holds a list, or a table cell with a list written in JSON or Python."""
    value = parse_cell(row.get(name, setting))
    if not isinstance(value, list) or not value:
        raise UserError(
            f'{row.place}: {setting} names "{name}", which must hold a list that is not empty',
            f"it holds: {row.fields[name]!r:.100}",
            'in a table, write it like ["first", "second"]',
        )
    return value


def parse_cell(text: object) -> object:
    """Parse a text as JSON or Python, or return None. A value that is not text is unchanged."""
    if not isinstance(text, str):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    # pandas prints a list within an object as array(['a', 'b'], dtype=object).
    text = re.sub(rf"array\((\[(?:{_QUOTED}|[\s,])*\]),\s*dtype=[^)]*\)", r"\1", text)
    # NumPy prints ['a' 'b'], which Python would read as the one text "ab".
    if re.fullmatch(rf"\[\s*({_QUOTED}\s+)+{_QUOTED}\s*\]", text.strip()):
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    elif re.search(r"""['"]\s+['"]""", re.sub(_QUOTED, "''", text)):
        return None
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def texts_of(values: list[Any], setting: str, row: Row) -> list[str]:
    for value in values:
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise UserError(f"{row.place}: {setting} holds {value!r:.100}, where text is needed")
    return [str(value) for value in values]


def _number(value: object) -> int | None:
    if isinstance(value, int):
        return int(value)
    spelled = re.fullmatch(r"(\d{1,9})(\.0*)?", str(value).strip())
    return int(spelled[1]) if spelled else None


def label_text(value: object) -> str:
    """Normalise a label, so that "A", "(a)" and "a." are equal, as are 3 and "3.0"."""
    number = _number(value)
    return str(value).strip().strip("().").casefold() if number is None else str(number)


def labelled_indices(rows: list[Row], field: str, labels: list[list[str]]) -> list[int] | None:
    """Find each row's right choice by its own labels. Return None if no answer is a label."""
    answers = [label_text(row.get(field, "answer")) for row in rows]
    if not any(answer in own for answer, own in zip(answers, labels, strict=True)):
        return None
    for row, answer, own in zip(rows, answers, labels, strict=True):
        if own.count(answer) != 1:
            raise UserError(
                f"{row.place}: the answer {row.get(field, 'answer')!r} is not the label of exactly "
                f"one of its choices, which have the labels {', '.join(own).upper()}",
                "correct it; or, if the answers are not labels, set `answer_format`",
            )
    return [own.index(answer) for answer, own in zip(answers, labels, strict=True)]


def numbers_in_column(rows: list[Row], field: str) -> set[int]:
    return {n for row in rows if (n := _number(row.fields.get(field))) is not None}


def _by_index(value: object, choices: list[str], first: int = 0) -> int | None:
    number = _number(value)
    return number - first if number is not None and 0 <= number - first < len(choices) else None


def _by_letter(value: object, choices: list[str]) -> int | None:
    letter = re.fullmatch(r"\(?([A-Z])[).]?", str(value).strip().upper())
    return _by_index(ord(letter[1]) - ord("A"), choices) if letter else None


def _by_text(value: object, choices: list[str]) -> int | None:
    return _places(tuple(choices)).get(str(value).strip())


@lru_cache(maxsize=4)  # every row may have the same thousand classes
def _places(choices: tuple[str, ...]) -> dict[str, int]:
    return {choice.strip(): i for i, choice in reversed(list(enumerate(choices)))}


_READINGS: dict[AnswerFormat, Callable[[object, list[str]], int | None]] = {
    "index": _by_index,
    "letter": _by_letter,
    "text": _by_text,
    "one_based": lambda value, choices: _by_index(value, choices, first=1),
}


def answer_indices(
    rows: list[Row],
    field: str,
    choices: list[list[str]],
    stated: AnswerFormat | None,
    highest: int | None,
    setting: str = "answer",
) -> list[int]:
    """Find each row's right choice. The whole column decides how its answers are written.

    `highest` is the largest number in the column, if the column has no 0.
    """
    values = [row.get(field, setting) for row in rows]
    readings = {
        name: [read(value, options) for value, options in zip(values, choices, strict=True)]
        for name, read in _READINGS.items()
    }
    candidates: list[AnswerFormat] = [stated] if stated else ["index", "letter", "text"]
    if not stated and isinstance(values[0], bool):
        raise UserError(
            f"{rows[0].place}: the {setting} is {values[0]}, which names no choice",
            f"set `{setting}_format: index` if the first choice stands for false, or `text` if the "
            "choices are True and False",
        )
    fitting = [name for name in candidates if None not in readings[name]]
    if "index" in fitting and all(isinstance(value, int) for value in values):
        fitting = ["index"]
    reaches_last = highest == max(map(len, choices)) and "text" not in fitting
    if (not fitting or reaches_last) and not stated and None not in readings["one_based"]:
        first = readings["index"].index(None) if None in readings["index"] else 0
        raise UserError(
            f'{rows[first].place}: the {setting}s in "{field}" seem to '
            "count from 1, and an index counts from 0",
            f"if they do, set `{setting}_format: one_based`",
        )
    indices = []
    for i, row in enumerate(rows):
        # In a column of mixed forms, digits in quotes could count from 0 or from 1.
        mixed = [n for n in candidates if stated or n != "index" or isinstance(values[i], int)]
        meanings = {name: readings[name][i] for name in fitting or mixed}
        found = {index for index in meanings.values() if index is not None}
        if len(found) > 1:
            names = " or ".join(name for name, index in meanings.items() if index is not None)
            raise UserError(
                f"{row.place}: the {setting} {values[i]!r} could be meant as {names}",
                f"say which with `{setting}_format`",
            )
        if not found:
            likeliest = min(candidates, key=lambda name: readings[name].count(None))
            bad = readings[likeliest].index(None)
            raise UserError(
                f"{rows[bad].place}: the {setting} {values[bad]!r} is none of its choices: "
                f"{choices[bad]!r:.200}",
                f"write every {setting} as an index from 0, as a letter, or as the choice's text",
            )
        indices.append(found.pop())
    return indices
