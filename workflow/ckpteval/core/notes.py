"""Collects what comes up while a task's data is read: warnings, and the amount of text."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ckpteval.core.errors import UserError
from ckpteval.core.limits import LARGEST_FILE, mebibytes


@dataclass
class Notes:
    warnings: dict[str, None] = field(default_factory=dict)
    """Assumptions that were made, such as a file's encoding. The dict is an ordered set."""
    corrections: dict[str, None] = field(default_factory=dict)
    """What was read wrongly before revision 1, which explains why such a result is outdated."""
    characters: int = 0


_current: ContextVar[Notes] = ContextVar("notes")


@contextmanager
def collected() -> Iterator[Notes]:
    token = _current.set(notes := Notes())
    try:
        yield notes
    finally:
        _current.reset(token)


def warn(text: str) -> None:
    _current.get(Notes()).warnings[text] = None


def count_text(characters: int) -> None:
    """Templates can make a lot of text from a small file."""
    if notes := _current.get(None):
        notes.characters += characters
        if notes.characters > LARGEST_FILE:
            raise UserError(
                f"the task's texts come to more than the limit of {mebibytes(LARGEST_FILE)}",
                "use fewer rows with `limit`, shorter templates or fewer few-shot examples",
            )


def corrected(text: str) -> None:
    _current.get(Notes()).corrections[text] = None
