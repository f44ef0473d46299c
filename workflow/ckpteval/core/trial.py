"""What `ckpteval try` and `check` tell the process that tries a task, and what it reports."""

from typing import Any

from ckpteval.core.records import Job, Record, Report


class TrialRequest(Record):
    job: Job
    """It has one checkpoint, and its `output` is a temporary folder."""
    examples: dict[str, list[dict[str, Any]]]
    """What each task to try has prepared, by its name."""
    limit: int
    runs_model: bool
    """False asks only for the prompts, which need the tokenizer and no weights."""


class TriedRow(Record):
    texts: list[tuple[str, str]]
    """What the model gets, each with a label such as "prompt"."""
    sample: dict[str, Any] = {}  # noqa: RUF012


class TriedTask(Report):
    rows: list[TriedRow] = []  # noqa: RUF012
    metrics: dict[str, float] = {}  # noqa: RUF012


class TrialReport(Report):
    tasks: dict[str, TriedTask] = {}  # noqa: RUF012
