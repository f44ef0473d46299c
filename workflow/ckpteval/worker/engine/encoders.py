"""Engines for models that give one vector per text or image: classifiers and CLIP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckpteval.core.errors import Unsuited
from ckpteval.tasks.requests import Picture, Vectors
from ckpteval.worker.engine.batches import in_batches, mask_for, padded
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.model import inference, widened, window_of
from ckpteval.worker.engine.plain import Progress
from ckpteval.worker.engine.sampling import require_finite

_TOKENS_PER_IMAGE = 64


@dataclass
class _Encoding:
    model: Any
    tokenizer: Callable[[], Any]
    pixels: Callable[[Sequence[Picture]], torch.Tensor]
    budget: Budget
    progress: Progress

    @inference()
    def _of_images(self, pictures: Sequence[Picture], forward: Callable[..., Any]) -> Vectors:
        def run(batch: list[int]) -> Any:
            pixels = self.pixels([pictures[i] for i in batch])
            pixels = pixels.to(self.model.device, self.model.dtype)
            return self._vectors(forward(pixel_values=pixels))

        sizes = [_TOKENS_PER_IMAGE] * len(pictures)
        return Vectors(self._all(sizes, run), [False] * len(pictures))

    @inference()
    def _of_texts(
        self, texts: Sequence[Sequence[str]], forward: Callable[..., Any], max_length: int | None
    ) -> Vectors:
        """Encode texts or pairs of texts. Long ones are truncated, and keep their end token."""
        tokenizer, config = self.tokenizer(), self.model.config.get_text_config()
        # RoBERTa's config overstates its usable positions, so the tokenizer's limit counts too.
        window = window_of(config, tokenizer, min(max_length or 10**9, tokenizer.model_max_length))
        columns = [list(column) for column in zip(*texts, strict=True)]
        lengths = list(map(len, tokenizer(*columns, verbose=False)["input_ids"]))
        encoded = tokenizer(*columns, truncation=True, max_length=window)
        ids, device, pad = encoded["input_ids"], self.model.device, config.pad_token_id

        def run(batch: list[int]) -> Any:
            rows = [ids[i] for i in batch]
            inputs = {
                "input_ids": padded(rows, pad or 0, device),
                "attention_mask": mask_for(rows, device),
            }
            if len(columns) > 1 and "token_type_ids" in encoded:
                segments = [encoded["token_type_ids"][i] for i in batch]
                inputs["token_type_ids"] = padded(segments, 0, device)
            return self._vectors(forward(**inputs))

        # Without a padding token, a decoder cannot find each row's last token in a batch.
        sizes = [len(row) if pad is not None else self.budget.tokens for row in ids]
        return Vectors(self._all(sizes, run), [length > window for length in lengths])

    def _all(self, sizes: list[int], run: Callable[[list[int]], Any]) -> Any:
        values = torch.stack(in_batches(sizes, run, self.budget, self.progress)).cpu().numpy()
        require_finite(values)
        return values

    def _vectors(self, output: Any) -> Any:
        vectors = output["logits"] if "logits" in output else output["pooler_output"]
        return widened(vectors).unbind()


@dataclass
class ClassifierEngine(_Encoding):
    def __post_init__(self) -> None:
        config = self.model.config
        self._name = type(self.model).__name__
        if not self._name.endswith(("ForSequenceClassification", "ForImageClassification")):
            raise Unsuited("a text or image classifier", self._name)
        if config.num_labels < 2 or config.problem_type == "multi_label_classification":
            raise Unsuited("a classifier that picks one class", f"{self._name} that does not")

    def classes(self) -> list[str]:
        return [str(self.model.config.id2label[i]) for i in range(self.model.config.num_labels)]

    def of_texts(self, texts: Sequence[Sequence[str]], max_length: int | None) -> Vectors:
        if "Image" in self._name:
            raise Unsuited("a text classifier, since it has `text`", self._name)
        return self._of_texts(texts, self.model, max_length)

    def of_images(self, pictures: Sequence[Picture]) -> Vectors:
        if "Image" not in self._name:
            raise Unsuited("an image classifier, since it has `image`", self._name)
        return self._of_images(pictures, self.model)


@dataclass
class EmbedderEngine(_Encoding):
    def __post_init__(self) -> None:
        # Similar models, such as SigLIP, need their texts padded to a fixed length.
        if type(self.model).__name__ != "CLIPModel":
            raise Unsuited("a CLIP model", type(self.model).__name__)

    def scale(self) -> float:
        return float(self.model.logit_scale.detach().float().exp())

    def of_texts(self, texts: Sequence[Sequence[str]], max_length: int | None) -> Vectors:
        return self._of_texts(texts, self.model.get_text_features, max_length)

    def of_images(self, pictures: Sequence[Picture]) -> Vectors:
        return self._of_images(pictures, self.model.get_image_features)
