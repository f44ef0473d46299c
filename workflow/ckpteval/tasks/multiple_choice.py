"""Whether the model finds the right choice the likeliest."""

import difflib
from collections.abc import Collection
from itertools import islice
from typing import Any, ClassVar, Literal

from ckpteval.core.errors import UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Scores, Subject
from ckpteval.tasks.fields import AnswerFormat, answer_indices, list_field, texts_of
from ckpteval.tasks.prompted import PromptedTask
from ckpteval.tasks.requests import Likelihood
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import is_constant, render


class MultipleChoice(PromptedTask):
    """Scores each choice after the prompt, and picks the likeliest."""

    NOT_IN_KEY: ClassVar = PromptedTask.NOT_IN_KEY | {"choices", "answer", "answer_format"}

    type: Literal["multiple_choice"]
    prompt: str
    choices: str | list[str]
    """The field that holds the list of choices, or a template for each choice."""
    answer: str
    """The field that holds the right choice: its index from 0, its letter or its text."""
    answer_format: AnswerFormat | None = None
    """Needed only where the answers can be read in two ways, or count from 1."""

    def render(self, rows: list[Row]) -> list[Example]:
        prompts = [render(self.prompt, row, "prompt") for row in rows]
        choices = [self._choices(row) for row in rows]
        answers = answer_indices(
            rows,
            self.answer,
            choices,
            self.answer_format,
            "answer",
            self.highest_label(self.answer, rows),
        )
        return [
            {"prompt": prompt, "choices": options, "answer": answer}
            for prompt, options, answer in zip(prompts, choices, answers, strict=True)
        ]

    def _choices(self, row: Row) -> list[str]:
        if isinstance(self.choices, str):
            values = list_field(row, self.choices, "choices")
        else:
            _refuse_misspelt(self.choices, row)
            values = [render(template, row, "choices") for template in self.choices]
        if len(values) < 2:
            raise UserError(f"{row.place}: a question needs at least two choices, not {values}")
        return texts_of(values, "choices", row)

    def solution(self, example: Example) -> str:
        return str(example["choices"][example["answer"]])

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return super().preview(examples) | {"choices": " | ".join(examples[0]["choices"])}

    def metric_names(self) -> Collection[str]:
        return ("acc", "acc_norm")

    def evaluate(self, examples: list[Example], subject: Subject) -> Scores:
        requests = [r for each in examples for r in self.continuations(each, each["choices"])]
        answers = iter(subject.engine(chat=self.chat).score(requests, self.max_length))
        samples = [_sample(each, list(islice(answers, len(each["choices"])))) for each in examples]
        metrics = {
            name: estimates.proportion([sample[name] for sample in samples])
            for name in self.metric_names()
        }
        return Scores(metrics, samples, sum(sample["truncated"] for sample in samples))


def _refuse_misspelt(choices: list[str], row: Row) -> None:
    """A choice may be fixed text, unless it looks like the names of fields beside it."""
    named = [each for each in choices if each in row.fields]
    fixed = [each for each in choices if is_constant(each, row)]
    for text in fixed if len(named) > len(fixed) else ():
        if len(text) in map(len, named) or difflib.get_close_matches(text, named):
            remedy = f'for that very text, write "{{{{ {text!r} }}}}"'
            raise UserError(str(row.lacks(text, "choices")), remedy)


def likeliest_per_character(logprobs: list[float], choices: list[str]) -> int:
    return max(range(len(choices)), key=lambda i: logprobs[i] / len(choices[i]))


def _sample(example: Example, scored: list[Likelihood]) -> dict[str, Any]:
    logprobs = [likelihood.logprob for likelihood in scored]
    predicted = logprobs.index(max(logprobs))
    return {
        "logprobs": logprobs,
        "answer": example["answer"],
        "predicted": predicted,
        "acc": int(predicted == example["answer"]),
        "acc_norm": int(likeliest_per_character(logprobs, example["choices"]) == example["answer"]),
        "truncated": any(likelihood.truncated for likelihood in scored),
    }
