"""The numbers that the trainer itself saved with the checkpoint."""

from pathlib import Path
from typing import Literal

from ckpteval.core.records import Metric
from ckpteval.tasks.base import Example, Scores, Subject, Task


class Logged(Task):
    """Puts the trainer's loss, learning rate and scores for the step beside the other tasks'."""

    type: Literal["logged"]

    def files(self) -> list[Path]:
        return []

    def prepare(self) -> list[Example]:
        return []

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {}

    def evaluate(self, examples: list[Example], subject: Subject) -> Scores:
        return Scores({name: Metric(value=value) for name, value in subject.logged().items()})
