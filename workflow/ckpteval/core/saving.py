"""What `ckpteval save` and the process that does its writing tell each other."""

from typing import Any

from ckpteval.core.records import PlannedCheckpoint, Record, Report


class SaveRequest(Record):
    checkpoint: PlannedCheckpoint
    arguments: dict[str, Any] | str
    """The trainer's arguments, or why they cannot be read."""
    folder: str
    """The folder to write. The one above it is scratch space."""
    dtype: str | None


class SaveReport(Report):
    dtype: str = ""
    notes: list[str] = []  # noqa: RUF012
