"""Resizes a base model's embeddings for the tokens that an adapter's training added."""

import logging
import re
from collections.abc import Callable
from typing import Any

import torch

log = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.\w+)(?=\.)")
_SPARE = re.compile(r"(.*)\.(modules_to_save|trainable_tokens_delta)(\..*)?")


def name_in_base(saved_name: str) -> str:
    return _WRAPPERS.sub("", saved_name).removeprefix("base_model.model.")


def resize(
    base: Any, tensors: dict[str, torch.Tensor], config: Any, tokens: Callable[[], int]
) -> set[str]:
    """Return the resized weights that the adapter must fill. `tokens()` is the tokenizer's size."""
    names = _tables_of(base)
    if not names:
        return set()
    before = len(base.get_input_embeddings().weight)
    saved = [(name_in_base(name), tensor.shape) for name, tensor in tensors.items()]
    whole = [shape[0] for name, shape in saved if _is_of(name, names, "weight")]
    low_rank = [shape[-1] for name, shape in saved if _is_of(name, names, "lora_embedding_A")]
    rows = next(iter(whole + low_rank), before)
    if not whole + low_rank and _highest_trained(config) >= before:
        rows = max(_highest_trained(config) + 1, tokens())
    if rows == before:
        return set()
    shapes = {name: weight.shape for name, weight in base.named_parameters()}
    # Unsaved rows for the tokenizer's new tokens are the mean of the others, as in PEFT.
    unsaved = [table for table in names if not any(_is_of(n, [table], "weight") for n, _ in saved)]
    by_mean = bool(unsaved) and (not whole or tokens() > before)
    base.resize_token_embeddings(rows, mean_resizing=by_mean)
    if by_mean:
        log.info("new rows of the embeddings that the adapter does not save are means of the old")
        return set()
    return {name for name, weight in base.named_parameters() if weight.shape != shapes.get(name)}


def grow(model: Any, rows: int) -> None:
    """Give each new token the mean of the old ones' weights. transformers would add some noise."""
    before = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(rows, mean_resizing=False)
    with torch.no_grad():
        for name in _tables_of(model):
            for weight in model.get_submodule(name).parameters():
                weight[before:] = weight[:before].mean(0, dtype=torch.float32)
    log.info("the embeddings of the %d added tokens are the mean of the others", rows - before)


def is_spare_copy(model: Any, name: str) -> bool:
    """Whether this is a duplicate weight, which PEFT saves when embeddings were resized."""
    found = _SPARE.fullmatch(name)
    modules = dict(model.named_modules(remove_duplicate=False))
    return bool(found and hasattr(modules.get(found[1]), found[2]))


def _tables_of(base: Any) -> list[str]:
    try:
        tables = (base.get_input_embeddings(), base.get_output_embeddings())
    except NotImplementedError:
        return []
    if not isinstance(tables[0], torch.nn.Embedding):
        return []
    return [name for name, part in base.named_modules() if any(part is each for each in tables)]


def _highest_trained(config: Any) -> int:
    given = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", [])
    lists = given.values() if isinstance(given, dict) else [given]
    return int(max((index for each in lists for index in each), default=-1))


def _is_of(saved_name: str, modules: list[str], ending: str) -> bool:
    return any(f".{saved_name}".endswith(f".{name}.{ending}") for name in modules)
