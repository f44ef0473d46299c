"""How well the model predicts whole documents."""

import math
import re
from collections.abc import Collection, Sequence
from typing import ClassVar, Literal

from ckpteval.core.errors import UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Scores, Subject
from ckpteval.tasks.prompted import DataTask
from ckpteval.tasks.requests import Document, Request
from ckpteval.tasks.templates import render_varying


class Perplexity(DataTask):
    """Loss over every token of each document."""

    NOT_IN_KEY: ClassVar = DataTask.NOT_IN_KEY | {"text"}

    type: Literal["perplexity"]
    text: str = "{{ text }}"
    """A template for the document. A .txt file is one document."""

    def prepare(self) -> list[Example]:
        examples = [{"text": render_varying(self.text, row, "text")} for row in self.rows()]
        if not any(example["text"].strip() for example in examples):
            raise UserError("every document is empty", "check `data` and `text`")
        return examples

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"text": examples[0]["text"]}

    def metric_names(self) -> Collection[str]:
        return ("loss", "perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")

    def requests(self, example: Example) -> Sequence[Request]:
        return [Document(example["text"])]

    def evaluate(self, examples: list[Example], subject: Subject) -> Scores:
        texts = [example["text"] for example in examples]
        scored = [only for (only,) in self.likelihoods(examples, subject)]
        nats = [-likelihood.logprob for likelihood in scored]
        tokens = [likelihood.tokens for likelihood in scored]
        # As in lm-evaluation-harness, white space at either end counts as a word.
        words = [len(re.split(r"\s+", text)) for text in texts]
        sizes = [len(text.encode()) for text in texts]
        loss = estimates.ratio(nats, tokens)
        return Scores(
            metrics={
                "loss": loss,
                "perplexity": estimates.exponential(loss),
                "word_perplexity": estimates.exponential(estimates.ratio(nats, words)),
                "byte_perplexity": estimates.exponential(estimates.ratio(nats, sizes)),
                "bits_per_byte": estimates.ratio([n / math.log(2) for n in nats], sizes),
            },
            samples=[
                {"logprob": -nats[i], "tokens": tokens[i], "words": words[i], "bytes": sizes[i]}
                for i in range(len(texts))
            ],
        )
