"""The numbers that the trainer itself saved with the checkpoint."""

from typing import ClassVar, Literal

from ckpteval.core.records import Metric
from ckpteval.tasks.base import CheckpointReader, Example, Scores, WholeTask


class Logged(WholeTask):
    """Puts the trainer's loss, learning rate and scores for the step beside the other tasks'."""

    NEEDS_WEIGHTS: ClassVar = False

    type: Literal["logged"]

    def evaluate(self, examples: list[Example], checkpoint: CheckpointReader) -> Scores:
        return Scores({name: Metric(value=value) for name, value in checkpoint.logged().items()})
