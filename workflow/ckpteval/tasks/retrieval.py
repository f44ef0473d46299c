"""Whether an image-text model finds each image's caption, and each caption's image."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ckpteval.tasks import estimates
from ckpteval.tasks.base import CheckpointReader, Example, Sample, Scores, WholeTask, column
from ckpteval.tasks.images import ImageTask, picture_of
from ckpteval.tasks.prompted import require_text
from ckpteval.tasks.templates import render_varying
from ckpteval.tasks.zero_shot import normalised

_WAYS = ("image_to_text", "text_to_image")
_CUTS = (1, 5, 10)
_QUERIES_AT_ONCE = 512


class Retrieval(ImageTask, WholeTask):
    """Searches all the rows. An image may have several captions, and a caption several images."""

    NOT_IN_KEY: ClassVar = ImageTask.NOT_IN_KEY | {"caption"}
    METRICS = (*(f"{way}_recall_at_{cut}" for way in _WAYS for cut in _CUTS), "loss")

    type: Literal["retrieval"]
    image: str
    """A template for the image's path."""
    caption: str
    """A template for the image's caption."""

    def prepare(self) -> list[Example]:
        rows = self.rows()
        captions = (
            require_text(render_varying(self.caption, r, "caption"), "caption", r) for r in rows
        )
        images = self.images(self.image, rows)
        pairs = zip(images, captions, strict=True)
        return self.annotated([image | {"caption": text} for image, text in pairs], rows)

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return {"image": examples[0]["_path"], "caption": examples[0]["caption"]}

    def evaluate(self, examples: list[Example], checkpoint: CheckpointReader) -> Scores:
        embedder = checkpoint.embedder()
        pictures = {example["image"]: picture_of(example) for example in examples}
        image_at = _places(example["image"] for example in examples)
        text_at = _places(example["caption"] for example in examples)
        pairs = [(image_at[each["image"]], text_at[each["caption"]]) for each in examples]
        embedded, truncated = embedder.of_texts([[text] for text in text_at], self.max_length)
        texts = normalised(embedded)
        images = normalised(embedder.of_images(list(pictures.values())).values)
        by_image = _search(images, texts, pairs, embedder.scale())
        by_text = _search(texts, images, [(text, image) for image, text in pairs], embedder.scale())
        samples = [
            {
                "image_to_text_rank": by_image[image][0],
                "text_to_image_rank": by_text[text][0],
                "loss": (by_image[image][1] + by_text[text][1]) / 2,
            }
            for image, text in pairs
        ]
        return replace(self.summarize(examples, samples), truncated=sum(truncated))

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        """Count each image and each caption once, however many rows have it."""
        metrics = {}
        for way, query in zip(_WAYS, ("image", "caption"), strict=True):
            ranks = dict(zip(column(prepared, query), column(samples, f"{way}_rank"), strict=True))
            for cut in _CUTS:
                hits = [int(rank <= cut) for rank in ranks.values()]
                metrics[f"{way}_recall_at_{cut}"] = estimates.proportion(hits)
        return Scores(metrics | {"loss": estimates.mean(column(samples, "loss"))}, samples)


def _places(values: Iterable[str]) -> dict[str, int]:
    return {value: place for place, value in enumerate(dict.fromkeys(values))}


def _search(
    queries: NDArray[Any], candidates: NDArray[Any], pairs: list[tuple[int, int]], scale: float
) -> list[tuple[int, float]]:
    """Return each query's cross-entropy and its best match's rank. Ties count against it."""
    matches, found = defaultdict(set), []
    for query, candidate in pairs:
        matches[query].add(candidate)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        logits = scale * (queries[start : start + _QUERIES_AT_ONCE] @ candidates.T).astype(float)
        for query, row in enumerate(logits, start):
            own = row[sorted(matches[query])]
            rank = 1 + int((row >= own.max()).sum() - (own == own.max()).sum())
            found.append((rank, float(np.logaddexp.reduce(row) - np.logaddexp.reduce(own))))
    return found
