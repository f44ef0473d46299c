"""What has been found out about the results of earlier releases."""

from pydantic import BaseModel

from ckpteval.core.files import write_if_changed
from ckpteval.core.record_files import read_record
from ckpteval.core.records import TokenFindings
from ckpteval.core.store import Store


class _Stored(BaseModel):
    reasons: dict[str, str] = {}
    """Why each result is outdated; empty for one that no correction changes."""


class CorrectionLog:
    """Certain answers are stored, since the tokenizer that gave them may be deleted later."""

    def __init__(self, store: Store) -> None:
        self._file = store.corrections_file()
        stored = read_record(self._file, _Stored)
        self._certain, self._guesses = stored or _Stored(), dict[str, str]()
        warning = f"{self._file} was damaged, so earlier results are checked again"
        self.warnings = [warning] if stored is None and self._file.exists() else []
        self.token_findings: dict[tuple[str | None, ...], TokenFindings | None] = {}
        self.suspect_tasks: dict[tuple[str, str], bool] = {}
        """Whether a task's examples suggest a fault, by its cause and the task's key."""

    def reason(self, key: str) -> str | None:
        return self._certain.reasons.get(key, self._guesses.get(key))

    def add(self, key: str, reason: str, *, is_guess: bool) -> None:
        (self._guesses if is_guess else self._certain.reasons)[key] = reason

    def forget_guesses(self) -> None:
        """A new config may have other tasks, or name the tokenizer that was missing."""
        self._guesses.clear()
        self.token_findings.clear()

    def save(self) -> None:
        if self._certain.reasons:
            write_if_changed(self._file, self._certain.model_dump_json().encode(), durable=True)
