"""Collects warnings that arise while a task's data is read, so that the command can show them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Notes:
    warnings: dict[str, None] = field(default_factory=dict)
    """Assumptions that were made, such as a file's encoding. The dict is an ordered set."""
    corrections: dict[str, None] = field(default_factory=dict)
    """What was read wrongly before revision 1, which explains why such a result is outdated."""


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


def corrected(text: str) -> None:
    _current.get(Notes()).corrections[text] = None
