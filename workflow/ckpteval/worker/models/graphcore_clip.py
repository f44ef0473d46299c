"""Graphcore's CLIP, which has OpenAI's weight names, as a transformers `CLIPModel`."""

import html
import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ckpteval.core.errors import UserError
from ckpteval.core.text import read_text
from ckpteval.worker.models.base import Preprocess
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.weights.lazy import derived
from ckpteval.worker.weights.names import renamed
from ckpteval.worker.weights.reading import Tensors

_NAMES = {
    r"_fea_queue$": None,
    r"^visual\.conv1\.": "vision_model.embeddings.patch_embedding.",
    r"^visual\.class_embedding$": "vision_model.embeddings.class_embedding",
    r"^visual\.positional_embedding$": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.ln_pre\.": "vision_model.pre_layrnorm.",
    r"^visual\.ln_post\.": "vision_model.post_layernorm.",
    r"^visual\.proj$": "visual_projection.weight",
    r"^visual\.transformer\.resblocks\.": "vision_model.encoder.layers.",
    r"^token_embedding\.": "text_model.embeddings.token_embedding.",
    r"^positional_embedding$": "text_model.embeddings.position_embedding.weight",
    r"^ln_final\.": "text_model.final_layer_norm.",
    r"^text_projection$": "text_projection.weight",
    r"^transformer\.resblocks\.": "text_model.encoder.layers.",
    r"\.attn\.": ".self_attn.",
    r"\.ln_([12])\.": r".layer_norm\1.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}
_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MERGES = 48894


class GraphcoreClipLoader(HuggingFaceLoader):
    READS: ClassVar = frozenset({"run_args"})

    def config(self) -> Any:
        def tower(width: int, layers: int, heads: int) -> dict[str, Any]:
            sizes = {"hidden_size": width, "intermediate_size": 4 * width}
            return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}

        width, layers, patch, resolution = self.arguments(
            "vision_width", "vision_layers", "vision_patch_size", "image_resolution"
        )
        # Upstream ignores its own vision_heads.
        vision = tower(width, layers, width // 64) | {"patch_size": patch, "image_size": resolution}
        text = tower(
            *self.arguments("transformer_width", "transformer_layers", "transformer_heads")
        )
        window, vocabulary, size = self.arguments("context_length", "vocab_size", "embed_dim")
        # With an end token of 2, transformers pools at the largest id, as upstream does.
        text |= {"max_position_embeddings": window, "vocab_size": vocabulary}
        text |= {"eos_token_id": 2, "bos_token_id": 0, "pad_token_id": 1}
        clip = self.runtime.transformers.CLIPConfig
        return clip(text_config=text, vision_config=vision, projection_dim=size)

    def mapped(self, tensors: Tensors) -> Tensors:
        mapped = {}
        for name, tensor in renamed(tensors, _NAMES).items():
            if ".in_proj_" in name:
                for index, letter in enumerate("qkv"):
                    third = derived(lambda whole, index=index: whole.chunk(3)[index], tensor)
                    mapped[name.replace("in_proj_", f"{letter}_proj.")] = third
            else:
                mapped[name] = derived(torch.t, tensor) if "_projection." in name else tensor
        return mapped

    def tokenizer_path(self) -> str:
        if "tokenizer" not in self.files.parts:
            raise UserError(
                "a Graphcore CLIP checkpoint does not hold its vocabulary",
                "set model.tokenizer to bpe_simple_vocab_16e6.txt.gz, from github.com/openai/CLIP, "
                "or to a tokenizer such as openai/clip-vit-base-patch32",
            )
        return super().tokenizer_path()

    def load_tokenizer(self) -> Any:
        path = self.tokenizer_path()
        inner = super().load_tokenizer() if os.path.isdir(path) else self._from_merges(Path(path))
        return _Cleaning(inner)

    def _from_merges(self, path: Path) -> Any:
        lines = read_text(path).split("\n")[1 : 1 + _MERGES]
        merges = [tuple(line.split()) for line in lines if line]
        if not merges or any(len(pair) != 2 for pair in merges):
            raise UserError(f"model.tokenizer: {path} is not a merges file (two symbols a line)")
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        symbols = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
        words = [*symbols, *(f"{s}</w>" for s in symbols), *map("".join, merges)]
        vocabulary = {w: i for i, w in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
        return self.runtime.transformers.CLIPTokenizer(vocab=vocabulary, merges=merges)

    def preprocess(self) -> Preprocess:
        from PIL.Image import Resampling

        (size,) = self.arguments("image_resolution")

        def pixels(image: Any) -> torch.Tensor:
            width, height = (int(size * side / min(image.size)) for side in image.size)
            left, top = round((width - size) / 2), round((height - size) / 2)
            scaled = image.resize((width, height), Resampling.BICUBIC)
            cropped = scaled.crop((left, top, left + size, top + size)).convert("RGB")
            values = (np.asarray(cropped) / 255 - _MEAN) / _DEVIATION
            return torch.from_numpy(values.transpose(2, 0, 1).astype(np.float32))

        return pixels


class _Cleaning:
    """A tokenizer that first repairs the text, as OpenAI's does."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __call__(self, texts: str | list[str], **options: Any) -> Any:
        import ftfy

        def clean(text: str) -> str:
            return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())

        cleaned = clean(texts) if isinstance(texts, str) else list(map(clean, texts))
        return self.inner(cleaned, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)
