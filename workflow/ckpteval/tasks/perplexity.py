"""How well the model predicts whole documents."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar, Literal

from ckpteval.core.errors import UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Example, Sample, Scores, column
from ckpteval.tasks.prompted import DataTask
from ckpteval.tasks.requests import Document, Likelihood, Request
from ckpteval.tasks.templates import render_varying


class Perplexity(DataTask):
    """Loss over every token of each document."""

    NOT_IN_KEY: ClassVar = DataTask.NOT_IN_KEY | {"text"}
    METRICS = (
        "loss",
        "perplexity",
        "word_perplexity",
        "byte_perplexity",
        "bits_per_byte",
    )

    type: Literal["perplexity"]
    text: str = "{{ text }}"
    """A template for the document. A .txt file is one document."""

    def prepare(self) -> list[Example]:
        rows = self.rows()
        examples = [{"text": render_varying(self.text, row, "text")} for row in rows]
        if not any(example["text"].strip() for example in examples):
            raise UserError("every document is empty", "check `data` and `text`")
        return self.annotated(examples, rows)

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"text": examples[0]["text"]}

    def requests(self, example: Example) -> Sequence[Request]:
        return [Document(example["text"])]

    def score(self, example: Example, answers: Sequence[Likelihood]) -> Sample:
        return {
            "logprob": answers[0].logprob,
            "tokens": answers[0].tokens,
            # As in lm-evaluation-harness, white space at either end counts as a word.
            "words": len(re.split(r"\s+", example["text"])),
            "bytes": len(example["text"].encode()),
        }

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        nats = [-sample["logprob"] for sample in samples]
        words, sizes = column(samples, "words"), column(samples, "bytes")
        loss = estimates.ratio(nats, column(samples, "tokens"))
        metrics = {
            "loss": loss,
            "perplexity": estimates.exponential(loss),
            "word_perplexity": estimates.exponential(estimates.ratio(nats, words)),
            "byte_perplexity": estimates.exponential(estimates.ratio(nats, sizes)),
            "bits_per_byte": estimates.ratio([n / math.log(2) for n in nats], sizes),
        }
        return Scores(metrics, samples)
