"""What a job says, in its checkpoint's lock file, that it is doing."""

import math
from typing import Self

from pydantic import ValidationError

from ckpteval.core.errors import duration
from ckpteval.core.records import Record, Share


class Activity(Record):
    task: str = ""
    share: Share | None = None
    done: float | None = None
    """How much of this job's work on the task is done, from 0 to 1."""
    seconds_left: float | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """A job of the first release writes plain text, and a read may overlap a write."""
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            return cls(task="" if text.startswith("{") else text)

    def __str__(self) -> str:
        done = "" if self.done is None else f" {math.floor(100 * self.done)}%"
        left = "" if self.seconds_left is None else f" with {duration(self.seconds_left)} left"
        job = f" (job {self.share.number + 1} of {self.share.count})" if self.share else ""
        return f"{self.task}{done}{left}{job}"
