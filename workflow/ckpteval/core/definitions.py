"""What a task/metric is computed from. Ranking, the tables, `bisect` and `race` all go by this."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckpteval.core.records import Result


@dataclass(frozen=True)
class Component:
    """One stored metric within a definition."""

    task: str
    """The task's name in the config."""
    metric: str
    """The metric's name in that task's result."""
    factor: float = 1.0
    examples: str = ""
    """Names the examples. Parts that agree in this are correlated, row by row."""
    category: tuple[str, str] | None = None
    """For a category whose examples another part has too: the task's `by`, and the value."""
    needs_direction: bool = False
    """True for a composite's part whose direction the config leaves to the result."""


@dataclass(frozen=True)
class Definition:
    """A weighted sum of stored metrics. An ordinary metric has itself as its only part."""

    parts: tuple[Component, ...]
    offset: float = 0.0

    @property
    def tasks(self) -> list[str]:
        """The tasks that a checkpoint needs for this metric."""
        return list(dict.fromkeys(part.task for part in self.parts))

    def value(self, results: Mapping[str, Result]) -> float | None:
        """Return None unless these results, by task, have every part with a fitting direction."""
        value = self.offset
        for part in self.parts:
            if part.task not in results or part.metric not in results[part.task].metrics:
                return None
            reported = results[part.task].higher_is_better.get(part.metric)
            if part.needs_direction and reported not in (None, part.factor > 0):
                return None
            value += part.factor * results[part.task].metrics[part.metric].value
        return value
