"""A row of data, which knows where it came from."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ckpteval.core.errors import UserError, some_of

FILE_FIELDS = ("_file", "_folder")
"""The names of a row's file and of its folder, where the data is a glob or a list."""


@lru_cache(maxsize=4096)
def loose_name(name: str) -> str:
    """Normalise a name, so that "Right Answer", "right_answer" and "RightAnswer" are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Fields(dict[str, Any]):
    """A row's fields. A missing name finds the one field that differs only in case or spaces."""

    def __missing__(self, name: Any) -> Any:
        alike = self.alike(name)
        if len(alike) != 1:
            raise KeyError(name)
        return self[alike[0]]

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or len(self.alike(name)) == 1

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def alike(self, name: Any) -> list[str]:
        is_name = isinstance(name, str) and bool(loose_name(name))
        own = (key for key in self if is_name and key not in FILE_FIELDS)
        return [key for key in own if loose_name(str(key)) == loose_name(name)]


@dataclass
class Row:
    fields: dict[str, Any]
    place: str
    file: Path | None = None

    def __post_init__(self) -> None:
        self.fields = Fields(self.fields)

    def get(self, name: str, setting: str) -> Any:
        """Return the field that a setting names. `question.choices` is a field within another."""
        outer, _, inner = name.partition(".")
        if name not in self.fields and inner and isinstance(self.fields.get(outer), dict):
            return Row(self.fields[outer], f'{self.place}, "{outer}"').get(inner, setting)
        if name not in self.fields:
            raise self.lacks(name, setting)
        if self.fields[name] is None:
            raise UserError(f'{self.place}: "{name}" is null', "give it a value, or remove the row")
        return self.fields[name]

    def find(self, name: str) -> Any:
        """Return a field as `get` does, or None where it is null or missing."""
        try:
            return self.get(name, "")
        except UserError:
            return None

    def lacks(self, name: str, setting: str) -> UserError:
        if alike := Fields(self.fields).alike(name):
            return UserError(
                f'{setting} uses "{name}", which in {self.place} could be {some_of(alike)}'
            )
        return UserError(
            f'{setting} uses "{name}", which {self.place} does not have',
            f"it has: {some_of((f'{key!s:.60}' for key in self.fields), 20)}",
        )


def as_json_data(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn dates and the like into text, and NaN, which pandas writes for no value, into None."""
    text = json.dumps(fields, default=str)
    return dict(
        json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
    )


def names_in_settings(settings: Iterable[Any]) -> frozenset[str]:
    """List the `loose_name` of each field that these templates and bare names may refer to."""
    names = set()
    for text in (each for each in settings if isinstance(each, str)):
        code = " ".join(re.findall(r"\{[{%](.*?)(?:[%}]\}|\Z)", text, re.DOTALL))
        names |= {
            text,
            text.partition(".")[0],
            *re.findall(r"\w+", code),
            *re.findall(r"""["']([^"']+)["']""", code),
        }
    return frozenset(filter(None, map(loose_name, names)))
