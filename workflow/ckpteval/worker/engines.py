"""Wraps a loaded model in the engine that a task needs, reusing what the job has cached."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ckpteval.core.errors import Unsuited
from ckpteval.tasks.requests import Backend, Classifier, Embedder
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.encoders import ClassifierEngine, EmbedderEngine
from ckpteval.worker.engine.images import ImageCache
from ckpteval.worker.engine.language import LanguageEngine, Trust
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.plain import Progress
from ckpteval.worker.engine.seq2seq import Seq2SeqEngine
from ckpteval.worker.engine.token_windows import WindowEngine
from ckpteval.worker.engine.tokenization import Encoder
from ckpteval.worker.engine.wrapper import CausalLMWrapper
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.mistral_tokens import MistralEncoder, MistralTokenizer


def token_windows(
    loader: Loader, loaded: Any, progress: Progress, task: Callable[[], str]
) -> WindowEngine:
    engine = language(loader, loaded, progress, task, has_text=False)
    if not isinstance(engine, LanguageEngine):
        raise Unsuited("a causal language model", "an encoder-decoder model")
    return WindowEngine(engine)


def language(
    loader: Loader, loaded: Any, progress: Progress, task: Callable[[], str], has_text: bool = True
) -> Backend:
    model = loader.runnable(loaded)
    is_bare = not isinstance(model, loader.runtime.transformers.PreTrainedModel)
    if is_bare:
        model = CausalLMWrapper(model)
    elif not _writes_text(loader, model):
        raise Unsuited("a language model that writes text", type(model).__name__)
    wrapped, (encoder, trusts) = LanguageModel(model), encoding(loader, has_text=has_text)
    budget = _budget(loader, wrapped.dtype, wrapped.device)
    if model.config.is_encoder_decoder:
        return Seq2SeqEngine(wrapped, encoder, budget, progress)
    may_be_fast = loader.planned.model.fast and not is_bare
    trust = trusts[_architecture(loader, wrapped.dtype)] if may_be_fast else None
    return LanguageEngine(wrapped, encoder, budget, trust, progress, task)


def encoding(loader: Loader, *, has_text: bool = True) -> tuple[Encoder, dict[object, Trust]]:
    """The self-check's verdicts are kept with the encoder, since they hold for its tokens."""
    tokenizer = loader.tokenizer() if has_text else None
    kind = MistralEncoder if isinstance(tokenizer, MistralTokenizer) else Encoder
    return loader.runtime.keep(
        "encoder", tokenizer, lambda: (kind(tokenizer), defaultdict[object, Trust](Trust))
    )


def classifier(loader: Loader, loaded: Any, progress: Progress) -> Classifier:
    return ClassifierEngine(*_for_encoder(loader, loaded, "a text or image classifier"), progress)


def embedder(loader: Loader, loaded: Any, progress: Progress) -> Embedder:
    return EmbedderEngine(*_for_encoder(loader, loaded, "a CLIP model"), progress)


def _for_encoder(loader: Loader, loaded: Any, needed: str) -> tuple[Any, Any, Any, Budget]:
    model, runtime = loader.runnable(loaded), loader.runtime
    if not isinstance(model, runtime.transformers.PreTrainedModel):
        raise Unsuited(f"{needed} of the transformers library", type(model).__name__)
    pictures = runtime.keep("pictures", None, partial(ImageCache, runtime.resources.mem_mb))
    kind = loader.input("image_processor", *sorted(loader.READS))

    def pixels(wanted: Any) -> torch.Tensor:
        return pictures.pixels(wanted, runtime.keep("preprocess", kind, loader.preprocess), kind)

    return model, loader.tokenizer, pixels, _budget(loader, model.dtype, model.device)


def _writes_text(loader: Loader, model: Any) -> bool:
    causal = loader.runtime.transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    return bool(
        model.main_input_name == "input_ids" and (type(model) is causal or model.can_generate())
    )


def _architecture(loader: Loader, dtype: torch.dtype) -> object:
    return (
        loader.input("config", "adapter", "model_code", *sorted(loader.READS)),
        dtype,
        bool(loader.members),
    )


def _budget(loader: Loader, dtype: torch.dtype, device: torch.device) -> Budget:
    make = partial(Budget, loader.runtime.resources.batch_tokens, device)
    return loader.runtime.keep("budget", _architecture(loader, dtype), make)
