"""Whether a classifier picks the right class for a text or an image."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from ckpteval.core.errors import UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import CheckpointReader, Example, Sample, Scores, column
from ckpteval.tasks.fields import AnswerFormat, answer_indices
from ckpteval.tasks.images import ImageTask, picture_of
from ckpteval.tasks.requests import Classify
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render_varying


class Classification(ImageTask):
    """Runs a sequence or image classifier, and compares its likeliest class with the label."""

    NOT_IN_KEY: ClassVar = ImageTask.NOT_IN_KEY | {"text", "text_pair", "label"}
    METRICS = ("acc", "macro_f1", "loss")

    type: Literal["classification"]
    text: str | None = None
    """A template for the text to classify."""
    text_pair: str | None = None
    """A second text, as for entailment."""
    image: str | None = None
    """A template for the image's path, in place of `text`."""
    label: str
    """The field that holds the class: its index from 0, or its name."""
    label_format: AnswerFormat | None = None
    """Needed only where the labels can be read in two ways, or count from 1."""
    classes: list[str] | None = None
    """The names of the model's classes, in its order. Default: those in its config."""

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.text is None) == (self.image is None) or (self.text_pair and self.image):
            raise ValueError("give either `text` or `image`")
        return self

    def prepare(self) -> list[Example]:
        rows = self.rows()
        if self.image is not None:
            examples = self.images(self.image, rows)
        else:
            templates = {k: t for k, t in (("text", self.text), ("text_pair", self.text_pair)) if t}
            examples = [
                {k: render_varying(t, row, k) for k, t in templates.items()} for row in rows
            ]
        for example, row in zip(examples, rows, strict=True):
            label = row.get(self.label, "label")
            example["label"] = label if isinstance(label, int) else str(label)
            example["_place"] = row.place
        examples[0]["_highest"] = self.highest_label(self.label, rows)
        if self.classes:
            self._labels(examples, self.classes)
        return self.annotated(examples, rows)

    def preview(self, examples: list[Example]) -> dict[str, str]:
        first = examples[0]
        shown = {"text": first["text"]} if "text" in first else {"image": first["_path"]}
        return shown | {"label": str(first["label"])}

    def examples_for(self, prepared: list[Example], checkpoint: CheckpointReader) -> list[Example]:
        """Turn each label into the index of its class, by default from the model's config."""
        own = checkpoint.classifier().classes()
        classes = self.classes or own
        if len(classes) != len(own):
            raise UserError(f"`classes` names {len(classes)} classes, and the model has {len(own)}")
        labels = self._labels(prepared, classes)
        return [example | {"label": label} for example, label in zip(prepared, labels, strict=True)]

    def requests(self, example: Example) -> Sequence[Classify]:
        texts = tuple(example[name] for name in ("text", "text_pair") if name in example)
        return [Classify(texts or picture_of(example))]

    def score(self, example: Example, answers: Sequence[Any]) -> Sample:
        logits, truncated = answers[0]
        label, predicted = example["label"], int(logits.argmax())
        return {
            "label": label,
            "predicted": predicted,
            "acc": int(label == predicted),
            "loss": float(np.logaddexp.reduce(logits.astype(float)) - logits[label]),
            "truncated": truncated,
        }

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        pairs = [(sample["label"], sample["predicted"]) for sample in samples]
        metrics = {
            "acc": estimates.proportion(column(samples, "acc")),
            "macro_f1": estimates.corpus("macro_f1", pairs),
            "loss": estimates.mean(column(samples, "loss")),
        }
        return Scores(metrics, samples, sum(column(samples, "truncated")))

    def _labels(self, examples: list[Example], classes: list[str]) -> list[int]:
        """Match the labels to the classes, ignoring case: configs often write in capitals."""
        names = [name.casefold() for name in classes]
        fold = str.casefold if len(set(names)) == len(names) else str
        values = (fold(v) if isinstance(v := each["label"], str) else v for each in examples)
        rows = [
            Row({self.label: v}, each["_place"]) for v, each in zip(values, examples, strict=True)
        ]
        choices, highest = [list(map(fold, classes))] * len(rows), examples[0]["_highest"]
        return answer_indices(rows, self.label, choices, self.label_format, highest, "label")
