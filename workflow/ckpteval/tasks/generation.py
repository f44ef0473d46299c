"""Whether the model writes the right answer."""

from collections.abc import Collection, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from ckpteval.core.bounded import first_match
from ckpteval.core.errors import UserError
from ckpteval.core.settings import Regex, Strings
from ckpteval.tasks.base import Example, Sample, Scores, column
from ckpteval.tasks.fields import list_field, texts_of
from ckpteval.tasks.prompted import PromptedTask, require_text
from ckpteval.tasks.requests import Decoding, Generate, Generated
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render, render_varying
from ckpteval.tasks.text_metrics import SCORERS, SQUAD, MetricName, Normalization, normalize


class Generation(PromptedTask):
    """Generates text after the prompt and compares it with the target."""

    NOT_IN_KEY: ClassVar = PromptedTask.NOT_IN_KEY | {"target", "targets"}
    SCORING_ONLY: ClassVar = frozenset({"extract", "normalize", "metrics"})

    type: Literal["generation"]
    prompt: str
    target: str | None = None
    targets: str | None = None
    """The field that holds several right answers."""
    max_new_tokens: PositiveInt = 256
    stop: Strings = Field(default=["\n\n"])
    """Texts that end a generation, as the model's end token does."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Above it tokens are sampled, with a seed for each row."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: PositiveInt | None = None
    seed: NonNegativeInt = 0
    extract: Regex | None = None
    """Compare only this pattern's first match (its group, if it has one), in output and target."""
    normalize: bool | list[Normalization] = False
    """Steps applied to both sides. True is SQuAD's: all but `number`."""
    metrics: list[MetricName] = Field(default=["exact_match"])
    """Metrics to compute besides `exact_match`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.target is None) == (self.targets is None):
            raise ValueError("give either `target` (a template) or `targets` (a field with a list)")
        if self.temperature == 0 and (self.top_p < 1 or self.top_k):
            raise ValueError("`top_p` and `top_k` need a `temperature` above 0")
        return self

    def render(self, rows: list[Row]) -> list[Example]:
        return [
            {"prompt": render(self.prompt, row, "prompt"), "targets": self._targets(row)}
            for row in rows
        ]

    def _targets(self, row: Row) -> list[str]:
        if self.targets is not None:
            return texts_of(list_field(row, self.targets, "targets"), "targets", row)
        assert self.target is not None
        return [require_text(render_varying(self.target, row, "target"), "target", row)]

    def prepare(self) -> list[Example]:
        examples = super().prepare()
        for number, example in enumerate(examples, 1):
            if not any(map(self._comparable_target, example["targets"])):
                raise UserError(
                    f"row {number}: `extract` and `normalize` leave nothing of the target "
                    f"{example['targets'][0]!r:.100}",
                    "no output could match it; use fewer `normalize` steps or another pattern",
                )
        return examples

    def solution(self, example: Example) -> str:
        return str(example["targets"][0])

    def preview(self, examples: list[Example]) -> dict[str, str]:
        compared = " | ".join(map(self._comparable_target, examples[0]["targets"]))
        return super().preview(examples) | {"answer": compared}

    def stops_chat_by_default(self) -> bool:
        """Check whether the default `stop` would end a chat answer at its first paragraph."""
        return self.chat and "stop" not in self.model_fields_set

    def metric_names(self) -> Collection[MetricName]:
        return [name for name in SCORERS if name == "exact_match" or name in self.metrics]

    def outputs_key(self, examples: list[Example]) -> str:
        prompts = map(self.full_prompt, examples)
        texts = [p if isinstance(p, str) else [(m.role, m.content) for m in p] for p in prompts]
        return self._key(texts, leave_out=self.NOT_IN_KEY | self.SCORING_ONLY)

    def requests(self, example: Example) -> Sequence[Generate]:
        decoding = Decoding(
            max_new_tokens=self.max_new_tokens,
            stop=tuple(filter(None, self.stop)),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
        )
        return [Generate(self.full_prompt(example), decoding)]

    def answers_in(self, sample: Sample) -> Sequence[Generated]:
        return [Generated(sample["output"], sample["truncated"], sample.get("ended_by", ""))]

    def score(self, example: Example, answers: Sequence[Generated]) -> Sample:
        (answer,) = answers
        prediction = self._comparable(answer.text, unmatched="")
        targets = list(map(self._comparable_target, example["targets"]))
        return {
            "prompt": example["prompt"],
            "output": answer.text,
            "prediction": prediction,
            "targets": targets,
            "truncated": answer.truncated,
            **({"ended_by": answer.ended_by} if answer.ended_by else {}),
            **{name: SCORERS[name].score(prediction, targets) for name in self.metric_names()},
        }

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        metrics = {str(n): SCORERS[n].summarize(column(samples, n)) for n in self.metric_names()}
        return Scores(metrics, samples, sum(column(samples, "truncated")))

    def _comparable_target(self, target: str) -> str:
        return self._comparable(target, unmatched=target)  # a target may be a bare answer

    def _comparable(self, text: str, unmatched: str) -> str:
        if self.extract is not None:
            found = first_match(self.extract, text, "extract")
            text = unmatched if found is None else found
        return normalize(text, SQUAD if self.normalize is True else self.normalize or ())
