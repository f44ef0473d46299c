"""How likely the model finds a given answer, teacher-forced."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Sample, Scores, column
from ckpteval.tasks.conversations import conversation_in, texts_only
from ckpteval.tasks.prompted import PromptedTask, as_text, require_text
from ckpteval.tasks.requests import Likelihood, Reply, Request
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render, render_varying


class Completion(PromptedTask):
    """Scores `target` after `prompt`, or the assistant's turns in `messages`."""

    NOT_IN_KEY: ClassVar = PromptedTask.NOT_IN_KEY | {"target", "messages"}
    METRICS = ("loss", "perplexity", "token_acc", "acc", "target_perplexity")
    SCORING_ONLY: ClassVar = frozenset({"metrics"})

    type: Literal["completion"]
    prompt: str | None = None
    """A template for the prompt."""
    target: str | None = None
    """A template for the text that is scored after the prompt."""
    messages: str | None = None
    """The field that holds a conversation. A turn with `weight: 0` is not scored."""
    metrics: list[
        Literal["loss", "perplexity", "token_acc", "acc", "target_perplexity", "answer_bpb"]
    ] = Field(default=[])
    """`answer_bpb` is computed on request, and the others always."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = (self.prompt is not None, self.target is not None, self.messages is not None)
        if given not in ((True, True, False), (False, False, True)):
            raise ValueError("give either `prompt` and `target`, or `messages`")
        if self.messages is not None and self.fewshot:
            raise ValueError("`fewshot` needs `prompt` and `target`, not `messages`")
        if self.messages is not None and "answer_bpb" in self.metrics:
            raise ValueError("`answer_bpb` needs `prompt` and `target`, not `messages`")
        return self

    def uses_chat(self) -> bool:
        return self.chat or self.messages is not None

    def metric_names(self) -> Collection[str]:
        return list(dict.fromkeys([*self.METRICS, *self.metrics]))

    def render(self, rows: list[Row]) -> list[Example]:
        if self.messages is not None:
            return [conversation_in(row, self.messages) for row in rows]
        assert self.prompt is not None and self.target is not None
        return [
            {
                "prompt": render(self.prompt, row, "prompt"),
                "target": require_text(render_varying(self.target, row, "target"), "target", row),
            }
            for row in rows
        ]

    def solution(self, example: Example) -> str:
        return str(example["target"])

    def preview(self, examples: list[Example]) -> dict[str, str]:
        if self.messages is None:
            return super().preview(examples)
        return {"messages": as_text(self.turns(examples[0]))}

    def earlier_key(self, examples: list[Example]) -> str | None:
        earlier = examples if self.messages is None else list(map(texts_only, examples))
        return None if earlier == examples else self.plain_key(earlier)

    def requests(self, example: Example) -> Sequence[Request]:
        if "messages" not in example:
            return self.continuations(example, [example["target"]])
        turns, options = self.turns(example), self.options(example)
        added = len(turns) - len(example["messages"])
        return [Reply(turns, added + index, options) for index in example["scored"]]

    def score(self, example: Example, answers: Sequence[Likelihood]) -> Sample:
        tokens = sum(answer.tokens for answer in answers)
        greedy = sum(answer.greedy_tokens for answer in answers)
        sample = {
            "logprob": sum(answer.logprob for answer in answers),
            "tokens": tokens,
            "greedy_tokens": greedy,
            "acc": int(greedy == tokens),
            "truncated": any(answer.truncated for answer in answers),
        }
        return self.score_again(example, sample)

    def score_again(self, example: Example, sample: Sample) -> Sample:
        sample = {name: value for name, value in sample.items() if name != "answer_bpb"}
        if "answer_bpb" in self.metrics:
            sample["answer_bpb"] = self.bits_per_byte(sample["logprob"], example["target"])
        return sample

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        nats, tokens = [-sample["logprob"] for sample in samples], column(samples, "tokens")
        loss = estimates.ratio(nats, tokens)
        metrics = {
            "loss": loss,
            "perplexity": estimates.exponential(loss),
            "token_acc": estimates.ratio(column(samples, "greedy_tokens"), tokens),
            "acc": estimates.proportion(column(samples, "acc")),
            "target_perplexity": estimates.exponential(estimates.mean(nats)),
        }
        if "answer_bpb" in self.metrics:
            metrics["answer_bpb"] = estimates.mean(column(samples, "answer_bpb"))
        return Scores(metrics, samples, sum(column(samples, "truncated")))
