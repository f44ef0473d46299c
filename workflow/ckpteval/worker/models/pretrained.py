"""Writes any checkpoint as a folder that transformers' `from_pretrained` loads."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.mistral_tokens import MistralTokenizer

_LARGEST_SHARD = "5GB"
_STATE_DICT = "pytorch_model.bin"
_MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json", "*.py")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Written(NamedTuple):
    dtype: str
    notes: list[str]
    """What the folder lacks, for the user."""


def write_pretrained(loader: Loader, folder: Path, dtype: str | None = None) -> Written:
    """Write the model with its configs and tokenizer. Without `dtype`, it keeps the saved one.

    Files that transformers can read as they are get copied. Any other model is built first, on
    the CPU, so that a GPU stays free for whoever reads the folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    loader.runtime.evict_resident()
    runtime = copy.copy(loader.runtime)
    runtime.device = "cpu"
    members = [replace(each, runtime=runtime) for each in loader.members]
    loader = replace(loader, runtime=runtime, members=members)
    saved = loader.saved_dtype()
    notes = _write_tokenizer(loader, folder)
    if dtype in (None, saved) and loader.has_pretrained_weights():
        _copy(loader.files.parts["config"], _MODEL_FILES, folder)
        for path in map(Path, loader.files.weights):
            shutil.copyfile(path, folder / path.name)
    else:
        notes += _write_model(loader, loader.plain_model(dtype or saved)[0], folder)
        runtime.evict_resident()
    if processor := loader.files.parts.get("image_processor"):
        _copy(processor, _PROCESSOR_FILES, folder)
    return Written(dtype or saved, notes)


def _write_model(loader: Loader, model: Any, folder: Path) -> list[str]:
    transformers = loader.runtime.transformers
    if not isinstance(model, transformers.PreTrainedModel):
        if loader.members:  # these weights exist nowhere else
            torch.save(model.state_dict(), folder / _STATE_DICT)
            return [f"a {type(model).__name__} is not a transformers model; see {_STATE_DICT}"]
        raise UserError(
            f"the model is a {type(model).__name__}, which transformers cannot load, so it cannot "
            "be written as a transformers folder",
            "model.factory must return a transformers model for that, or set model.convert",
        )
    # transformers loads generation configs that it refuses to save, such as a temperature
    # without do_sample. Real models have them, so the file is written past that check.
    generation = model.generation_config if model.can_generate() else None
    if generation is not None:
        if generation.eos_token_id is None and loader.has_tokenizer():  # as after Megatron
            generation.eos_token_id = getattr(loader.tokenizer(), "eos_token_id", None)
        model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, max_shard_size=_LARGEST_SHARD)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")
    return []


def _write_tokenizer(loader: Loader, folder: Path) -> list[str]:
    if not loader.has_tokenizer():
        return ["it has no tokenizer, since the checkpoint has none; model.tokenizer names one"]
    tokenizer = loader.tokenizer()
    if isinstance(tokenizer, MistralTokenizer):
        _copy(loader.tokenizer_path(), ("tekken.json", "tokenizer.model.v*"), folder)
        return [
            "its tokenizer is in Mistral's own format, with no chat template; for one that "
            "AutoTokenizer loads, set model.tokenizer"
        ]
    tokenizer.save_pretrained(folder)
    return []


def _copy(source: str, patterns: tuple[str, ...], folder: Path) -> None:
    for path in (path for pattern in patterns for path in Path(source).glob(pattern)):
        shutil.copyfile(path, folder / path.name)
