"""Whether an image-text model puts an image nearest to the name of its class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ckpteval.core.errors import UserError
from ckpteval.core.text import read_text
from ckpteval.tasks import estimates
from ckpteval.tasks.base import CheckpointReader, Example, Sample, Scores, column
from ckpteval.tasks.fields import AnswerFormat, answer_indices
from ckpteval.tasks.images import ImageTask, picture_of
from ckpteval.tasks.requests import Embed


class ZeroShot(ImageTask):
    """Picks the class nearest to an image. A class is the mean of its templates' embeddings."""

    NOT_IN_KEY: ClassVar = ImageTask.NOT_IN_KEY | {"label", "label_format", "classes", "templates"}
    METRICS = ("acc", "top5_acc")

    type: Literal["zero_shot"]
    image: str
    """A template for the image's path."""
    label: str
    """The field that holds the class: its index from 0, or its name."""
    label_format: AnswerFormat | None = None
    """Needed only where the labels can be read in two ways, or count from 1."""
    classes: list[str] | str
    """The names of the classes, or a file with one on each line."""
    templates: list[str] | str = ["a photo of a {c}."]  # noqa: RUF012
    """Texts in which {c} or {} stands for a class's name, or a file with one on each line."""

    def files(self) -> list[Path]:
        named = (each for each in (self.classes, self.templates) if isinstance(each, str))
        return [*super().files(), *(Path(each).expanduser() for each in named if "{" not in each)]

    def prepare(self) -> list[Example]:
        classes = _lines(self.classes, self.encoding)
        templates = _lines(self.templates, self.encoding)
        if len(classes) < 2 or not templates:
            raise UserError("it takes at least two classes and one template")
        for template in templates:
            if "{c}" not in template and "{}" not in template:
                raise UserError(f'the template "{template}" has no {{c}} for the class\'s name')
        rows = self.rows()
        examples = self.images(self.image, rows)
        choices, highest = [classes] * len(rows), self.highest_label(self.label, rows)
        labels = answer_indices(rows, self.label, choices, self.label_format, highest, "label")
        for example, label in zip(examples, labels, strict=True):
            example["label"] = label
        examples[0] |= {"classes": classes, "templates": templates}
        return self.annotated(examples, rows)

    def preview(self, examples: list[Example]) -> dict[str, str]:
        first = examples[0]
        text = _filled(first["templates"][0], first["classes"][first["label"]])
        return {"image": first["_path"], "its class": text}

    def examples_for(self, prepared: list[Example], checkpoint: CheckpointReader) -> list[Example]:
        classes, templates = prepared[0]["classes"], prepared[0]["templates"]
        texts = [[_filled(template, name)] for name in classes for template in templates]
        embedded, truncated = checkpoint.embedder().of_texts(texts, self.max_length)
        centres = normalised(normalised(embedded).reshape(len(classes), len(templates), -1).mean(1))
        shared = {"centres": centres, "truncated_texts": sum(truncated)}
        return [example | shared for example in prepared]

    def requests(self, example: Example) -> Sequence[Embed]:
        return [Embed(picture_of(example))]

    def score(self, example: Example, answers: Sequence[Any]) -> Sample:
        embedding, _ = answers[0]
        best = np.argsort(-(example["centres"] @ normalised(embedding)), kind="stable")[:5].tolist()
        return {
            "label": example["label"],
            "predicted": best[0],
            "acc": int(best[0] == example["label"]),
            "top5_acc": int(example["label"] in best),
            "truncated_texts": example["truncated_texts"],
        }

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        metrics = {n: estimates.proportion(column(samples, n)) for n in self.METRICS}
        # Every sample has the same count of truncated class texts, and the result keeps it once.
        lines = [{k: v for k, v in each.items() if k != "truncated_texts"} for each in samples]
        return Scores(metrics, lines, samples[0].get("truncated_texts", 0))


def normalised(vectors: NDArray[Any]) -> NDArray[Any]:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if not lengths.all():
        raise UserError("the model gives an embedding of zeros", "training may have diverged")
    return np.asarray(vectors / lengths)


def _lines(given: list[str] | str, encoding: str | None) -> list[str]:
    if isinstance(given, list):
        return given
    text = given if "{" in given else read_text(Path(given).expanduser(), encoding=encoding)
    return [line.strip() for line in text.split("\n") if line.strip()]


def _filled(template: str, name: str) -> str:
    return template.replace("{}", "{c}").replace("{c}", name)
