"""How well the model predicts whole documents, or the ids of token files."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from ckpteval.core.errors import UserError
from ckpteval.core.records import Result
from ckpteval.formats.token_files import side_files
from ckpteval.tasks import estimates, token_data
from ckpteval.tasks.base import CheckpointReader, Example, Sample, Scores, column
from ckpteval.tasks.data import TokenData
from ckpteval.tasks.prompted import DataTask
from ckpteval.tasks.requests import Document, Likelihood, Window
from ckpteval.tasks.templates import render_varying


class Perplexity(DataTask):
    """Loss over every token of each document, or over windows of token ids."""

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

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        if self._reads_ids and self.max_length is None:
            raise ValueError("token files need `max_length`: the sequence length of the training")
        if self._reads_ids and (unused := self.model_fields_set & {"text", "columns", "encoding"}):
            raise ValueError(f"`{min(unused)}` has no meaning for token files")
        return self

    @property
    def _reads_ids(self) -> bool:
        return isinstance(self.data, TokenData)

    def files(self) -> list[Path]:
        own = super().files()
        return own + [side for file in own if self._reads_ids for side in side_files(file)]

    def metric_names(self) -> Collection[str] | None:
        return self.METRICS[:2] if self._reads_ids else self.METRICS

    def prepare(self) -> list[Example]:
        if isinstance(self.data, TokenData) and self.max_length:
            files = self.model_copy(update={"limit": None}).rows()  # `limit` counts windows
            used = list(token_data.used_files(self.data, files, self.max_length, self.limit))
            return self.annotated([each for _, each in used], [file for file, _ in used])
        rows = self.rows()
        examples = [{"text": render_varying(self.text, row, "text")} for row in rows]
        if not any(example["text"].strip() for example in examples):
            raise UserError("every document is empty", "check `data` and `text`")
        return self.annotated(examples, rows)

    def example_count(self, prepared: list[Example]) -> int:
        if not (self._reads_ids and self.max_length):
            return len(prepared)
        return sum(len(token_data.starts_in(each, self.max_length)) for each in prepared)

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return token_data.preview(examples) if self._reads_ids else {"text": examples[0]["text"]}

    def _examples(self, prepared: list[Example]) -> list[Example]:
        length = self.max_length if self._reads_ids else None
        return token_data.windows_of(prepared, length) if length else prepared

    def first_rows(self, prepared: list[Example], count: int) -> tuple[Self, list[Example]]:
        if self._reads_ids and self.max_length:
            end = count * self.max_length + 1
            prepared = [each | {"end": min(each["end"], end)} for each in prepared[:count]]
        return self, self._examples(prepared)[:count]

    def examples_for(self, prepared: list[Example], checkpoint: CheckpointReader) -> list[Example]:
        return self._examples(prepared)

    def rescore(self, examples: list[Example], stored: list[Sample], earlier: Result) -> Scores:
        return super().rescore(self._examples(examples), stored, earlier)

    def finish(self, examples: list[Example], scores: Scores) -> Scores:
        return super().finish(self._examples(examples), scores)

    def summarize_some(
        self, prepared: list[Example], samples: Mapping[int, Sample], metrics: Collection[str]
    ) -> Scores:
        return super().summarize_some(self._examples(prepared), samples, metrics)

    def requests(self, example: Example) -> Sequence[Document | Window]:
        return [token_data.request_for(example) if self._reads_ids else Document(example["text"])]

    def score(self, example: Example, answers: Sequence[Likelihood]) -> Sample:
        sample = {"logprob": answers[0].logprob, "tokens": answers[0].tokens}
        if self._reads_ids:
            return sample | {"start": example["start"]}
        return sample | {
            # As in lm-evaluation-harness, white space at either end counts as a word.
            "words": len(re.split(r"\s+", example["text"])),
            "bytes": len(example["text"].encode()),
        }

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        nats = [-sample["logprob"] for sample in samples]
        loss = estimates.ratio(nats, column(samples, "tokens"))
        metrics = {"loss": loss, "perplexity": estimates.exponential(loss)}
        if self._reads_ids:
            return Scores(metrics, samples)
        words, sizes = column(samples, "words"), column(samples, "bytes")
        metrics |= {
            "word_perplexity": estimates.exponential(estimates.ratio(nats, words)),
            "byte_perplexity": estimates.exponential(estimates.ratio(nats, sizes)),
            "bits_per_byte": estimates.ratio([n / math.log(2) for n in nats], sizes),
        }
        return Scores(metrics, samples)
