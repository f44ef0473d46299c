"""One score from the metrics of other tasks. The tables compute it, so it takes no job."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, field_validator

from ckpteval.core.settings import Settings
from ckpteval.tasks.base import CheckpointReader, Example, Scores, WholeTask


class Weighting(Settings):
    """How one metric counts in a composite."""

    chance: Annotated[FiniteFloat, Field(lt=1)] = 0
    """The value that guessing gets, such as 0.25 for four choices. It counts as 0."""
    weight: FiniteFloat = 1
    """Negative for a metric where lower is better."""

    @field_validator("weight")
    @classmethod
    def _is_not_zero(cls, weight: float) -> float:
        if weight == 0:
            raise ValueError("a weight of 0 counts for nothing; leave the metric out instead")
        return weight


def _by_name(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: {} if each is None else each for name, each in value.items()}
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(
            "write a list such as [arc/acc, piqa/acc], "
            "or a mapping such as {arc/acc: {chance: 0.25}, piqa/acc: {weight: 2}}"
        )
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{twice} is listed twice; give it a `weight` instead")
    return {name: {} for name in names}


class Composite(WholeTask):
    """The weighted mean of other tasks' metrics, each scaled so that chance is 0."""

    METRICS = ("score",)

    type: Literal["composite"]
    of: Annotated[
        dict[str, Weighting],
        Field(min_length=1),
        BeforeValidator(_by_name, json_schema_input_type=dict[str, Weighting | None] | list[str]),
    ]
    """The parts, as task/metric: a list, or a mapping that gives each a `chance` and `weight`."""
    higher_is_better: Literal[True] = True
    """Always true, since each part's weight has the sign of its direction."""

    def factors(self) -> dict[str, float]:
        """The score is the sum over the parts of this factor times (value - chance)."""
        total = sum(abs(each.weight) for each in self.of.values())
        return {name: each.weight / (1 - each.chance) / total for name, each in self.of.items()}

    def formula(self) -> str:
        terms = []
        for name, each in self.of.items():
            scaled = f"({name} - {each.chance:g}) / {1 - each.chance:g}" if each.chance else name
            times = "" if abs(each.weight) == 1 else f"{abs(each.weight):g} * "
            terms.append(f"{'+' if each.weight > 0 else '-'} {times}{scaled}")
        total = sum(abs(each.weight) for each in self.of.values())
        return f"({' '.join(terms).removeprefix('+ ')}) / {total:g}"

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"score": self.formula()}

    def evaluate(self, examples: list[Example], checkpoint: CheckpointReader) -> Scores:
        raise TypeError("a composite is never given to a job")
