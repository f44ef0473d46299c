"""For `ckpteval doctor`: runs the fast paths on small random models on this device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from ckpteval.tasks.requests import Continuation, Decoding, Document
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.language import LanguageEngine, Trust
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.tokenization import Encoder, word_tokenizer

_VOCABULARY, _WINDOW = 1000, 64
_SIZES = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": _WINDOW,
    "initializer_range": 0.08,  # large, so that a wrong mask or position changes the scores plainly
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# The head sizes are the real ones, since torch chooses its attention kernel by them.
_FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": {"model_type": "llama", "head_dim": 128},
    "Qwen": {"model_type": "qwen3", "head_dim": 128},
    "Gemma": {"model_type": "gemma2", "head_dim": 256, "sliding_window": 16}
    | {"attn_implementation": "eager"},
}
_PATHS = {"prefix trees", "whole rows", "cached decoding"}


def check_fast_paths(device: str) -> Iterator[tuple[str, bool, str]]:
    """Yield (name, whether all fast paths matched, details) for each model family and dtype."""
    words = ["<s>", "</s>", *(f"w{number}" for number in range(2, _VOCABULARY))]
    tokenizer = word_tokenizer(words, "<s>", "</s>", unknown="w2")
    for family, settings in _FAMILIES.items():
        for dtype in ("float32", "bfloat16"):
            try:
                trust = _try_paths(_random_model(settings, dtype).to(device), tokenizer)
                works = {path for path, _ in trust.matched} == _PATHS and not trust.refused
                detail = "; ".join((trust.matched if works else trust.refused).values())
            except Exception as error:  # a broken installation can fail in any way
                works, detail = False, f"{type(error).__name__}: {error}"
            if not works:
                detail += (
                    ". Jobs fall back to plain forward passes where those work, which is slower; "
                    "try the versions of torch and transformers in envs/requirements.txt"
                )
            yield f"fast paths: {family}, {dtype}", works, detail


def _try_paths(module: Any, tokenizer: Any) -> Trust:
    model, trust = LanguageModel(module), Trust()
    engine = LanguageEngine(model, Encoder(tokenizer), Budget(2 * _WINDOW, model.device), trust)
    generator = np.random.default_rng(0)

    def text(words: int) -> str:
        return "".join(f" w{number}" for number in generator.integers(2, _VOCABULARY, words))

    shots = text(36)
    prompts = [shots + text(length) for length in (3, 9, 6)]
    engine.score([Continuation(prompt, text(5)) for prompt in prompts for _ in "ab"], None)
    engine.score([Document(text(2 * _WINDOW))], None)
    engine.generate(prompts, Decoding(8), None)
    return trust


def _random_model(settings: dict[str, Any], dtype: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**_SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
