"""Whether the model finds the right choice the likeliest."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Sample, Scores, column
from ckpteval.tasks.choices import choices_in
from ckpteval.tasks.fields import AnswerFormat, answer_indices, labelled_indices
from ckpteval.tasks.prompted import PromptedTask
from ckpteval.tasks.requests import Likelihood, Request
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render


class MultipleChoice(PromptedTask):
    """Scores each choice after the prompt, and picks the likeliest."""

    NOT_IN_KEY: ClassVar = PromptedTask.NOT_IN_KEY | {"choices", "answer", "answer_format"}
    METRICS = ("acc", "acc_norm")
    SCORING_ONLY: ClassVar = frozenset({"metrics"})

    type: Literal["multiple_choice"]
    prompt: str
    """A template for the question."""
    choices: str | list[str]
    """The field that holds the choices, perhaps with labels, or a template for each choice."""
    answer: str
    """The field that holds the right choice: its label, index from 0, letter or text."""
    answer_format: AnswerFormat | None = None
    """Needed only where the answers can be read in two ways, or count from 1."""
    metrics: list[Literal["acc", "acc_norm", "answer_bpb", "answer_prob"]] = Field(default=[])
    """`answer_bpb` and `answer_prob` are computed on request, and the others always."""

    def metric_names(self) -> Collection[str]:
        return list(dict.fromkeys([*self.METRICS, *self.metrics]))

    def direction(self, metric: str) -> bool | None:
        return True if metric == "answer_prob" else None

    def render(self, rows: list[Row]) -> list[Example]:
        prompts = [render(self.prompt, row, "prompt") for row in rows]
        found = choices_in(rows, self.choices)
        choices = [each.texts for each in found]
        labels = [each.labels for each in found if each.labels]
        by_label = len(labels) == len(rows) and self.answer_format is None
        answers = labelled_indices(rows, self.answer, labels) if by_label else None
        if not answers:
            highest = self.highest_label(self.answer, rows)
            answers = answer_indices(rows, self.answer, choices, self.answer_format, highest)
        return [
            {"prompt": prompt, "choices": options, "answer": answer}
            for prompt, options, answer in zip(prompts, choices, answers, strict=True)
        ]

    def solution(self, example: Example) -> str:
        return str(example["choices"][example["answer"]])

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return super().preview(examples) | {"choices": " | ".join(examples[0]["choices"])}

    def requests(self, example: Example) -> Sequence[Request]:
        return self.continuations(example, example["choices"])

    def score(self, example: Example, answers: Sequence[Likelihood]) -> Sample:
        logprobs, right = [answer.logprob for answer in answers], example["answer"]
        predicted = logprobs.index(max(logprobs))
        sample = {
            "logprobs": logprobs,
            "answer": right,
            "predicted": predicted,
            "acc": int(predicted == right),
            "acc_norm": int(likeliest_per_character(logprobs, example["choices"]) == right),
            "truncated": any(answer.truncated for answer in answers),
        }
        return self.score_again(example, sample)

    def score_again(self, example: Example, sample: Sample) -> Sample:
        logprobs, right = sample["logprobs"], example["answer"]
        on_request = {
            "answer_bpb": self.bits_per_byte(logprobs[right], self.solution(example)),
            "answer_prob": float(np.exp(logprobs[right] - np.logaddexp.reduce(logprobs))),
        }
        always = {name: value for name, value in sample.items() if name not in on_request}
        return always | {name: value for name, value in on_request.items() if name in self.metrics}

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        metrics = {n: estimates.proportion(column(samples, n)) for n in self.METRICS}
        if "answer_bpb" in self.metrics:
            metrics["answer_bpb"] = estimates.mean(column(samples, "answer_bpb"))
        if "answer_prob" in self.metrics:
            shares = column(samples, "answer_prob")
            metrics["answer_prob"] = estimates.as_share(estimates.mean(shares))
        return Scores(metrics, samples, sum(column(samples, "truncated")))


def likeliest_per_character(logprobs: list[float], choices: list[str]) -> int:
    return max(range(len(choices)), key=lambda i: logprobs[i] / len(choices[i]))
