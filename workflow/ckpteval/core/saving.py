"""What `ckpteval save` and the process that does its writing tell each other."""

from typing import Any

from ckpteval.core.records import PlannedCheckpoint, Record, Report


class SaveRequest(Record):
    checkpoint: PlannedCheckpoint
    arguments: dict[str, dict[str, Any] | str]
    """As in `Job`."""
    folder: str
    """The folder to write. The one above it is scratch space."""
    dtype: str | None


class SaveReport(Report):
    dtype: str = ""
    notes: list[str] = []  # noqa: RUF012
