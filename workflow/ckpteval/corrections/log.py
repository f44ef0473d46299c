"""What has been found out about the results of earlier releases."""

from collections import defaultdict
from functools import cached_property

from pydantic import BaseModel

from ckpteval.core.files import write_if_changed
from ckpteval.core.records import TokenFindings
from ckpteval.core.store import Store, read_record


class _Stored(BaseModel):
    reasons: dict[str, str] = {}
    """Why each result is outdated; empty for one that no correction changes."""


class CorrectionLog:
    """What is certain is stored, since the tokenizer that showed it may be deleted later."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._guesses: dict[str, str] = {}
        self.token_findings: dict[tuple[str | None, ...], TokenFindings | None] = {}
        self.doubts: dict[tuple[str, str], bool] = {}
        """By cause and task key: whether its examples suggest that fault."""
        self.to_replace: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        """By run and step, the tasks that this command has found outdated, with the reasons."""

    @cached_property
    def _certain(self) -> _Stored:
        return read_record(self._store.corrections_file(), _Stored) or _Stored()

    def reason(self, key: str) -> str | None:
        return self._certain.reasons.get(key, self._guesses.get(key))

    def add(self, key: str, reason: str, *, is_guess: bool) -> None:
        (self._guesses if is_guess else self._certain.reasons)[key] = reason

    def save(self) -> None:
        if self._certain.reasons:
            content = self._certain.model_dump_json().encode()
            write_if_changed(self._store.corrections_file(), content, durable=True)
