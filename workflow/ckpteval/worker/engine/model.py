"""A causal model and the facts that the engine needs about it, whichever loader built it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ckpteval.core.errors import UserError
from ckpteval.worker.engine.matmul import Matmul

_WINDOW_KEYS = (
    *("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len"),
    *("block_size", "context_length", "sequence_len"),
)
_UNSET_LENGTH = 10**9  # tokenizers say 1e30 where they do not know
_DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class LanguageModel:
    module: Any
    """Maps `input_ids` to an output with `logits`, as a transformers causal model does."""

    @cached_property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    @cached_property
    def device(self) -> torch.device:
        return torch.device(self.module.get_input_embeddings().weight.device)

    @cached_property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.module.get_input_embeddings().weight.dtype
        return dtype

    @cached_property
    def vocabulary(self) -> int:
        return int(self.module.get_input_embeddings().weight.shape[0])

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ends = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        return frozenset([ends] if isinstance(ends, int) else ends or ())

    @cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.module.forward).parameters)

    @cached_property
    def last_feed_forward(self) -> torch.nn.Module | None:
        """The last layer's MLP, or None if it is not a simple one (a mixture of experts, say)."""
        layer = f".{self.config.num_hidden_layers - 1}.mlp"
        blocks = [part for name, part in self.module.named_modules() if name.endswith(layer)]
        simple = len(blocks) == 1 and type(blocks[0]).__name__.endswith("MLP")
        takes_one = simple and len(inspect.signature(blocks[0].forward).parameters) == 1
        return blocks[0] if takes_one and not hasattr(blocks[0], "experts") else None

    @cached_property
    def matmul(self) -> Matmul:
        return Matmul(sum(weight.nbytes for weight in self.module.parameters()))

    def require_known(self, token: int) -> None:
        if token >= self.vocabulary:
            raise UserError(
                f"the tokenizer gives the id {token}, but the model knows only "
                f"{self.vocabulary} tokens",
                "set model.tokenizer to the one that it was trained with",
            )

    def accepts(self, argument: str) -> bool:
        return argument in self._parameters

    def depends_on_neighbours(self, length: int) -> bool:
        """Whether LongRoPE would switch a whole batch's frequencies for a sequence this long."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return False
        return bool(length > rope.get("original_max_position_embeddings", 0))

    def tensor(self, values: Any) -> torch.Tensor:
        return indices_on(self.device, values)


def indices_on(device: torch.device, values: Any) -> torch.Tensor:
    """Make an int64 tensor on the device. Pinned memory keeps the copy from blocking the host."""
    tensor = torch.as_tensor(values, dtype=torch.long)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@contextmanager
def inference() -> Iterator[None]:
    """Turn off gradients, and cuDNN's attention, which builds a slow plan for every new shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.inference_mode(), sdpa_kernel(kernels):
        yield


def stated_window(*owners: Any) -> int | None:
    """The context length that the first of these configs or modules has as an attribute."""
    stated = (getattr(owner, key, None) for owner in owners for key in _WINDOW_KEYS)
    return next((each for each in stated if isinstance(each, int)), None)


def window_of(config: Any, tokenizer: Any, max_length: int | None) -> int:
    """The context length, found as lm-evaluation-harness finds it and capped at `max_length`."""
    lengths = (*(getattr(config, key, None) for key in _WINDOW_KEYS), tokenizer.model_max_length)
    own = next((int(n) for n in lengths if n and 0 < n < _UNSET_LENGTH), None)
    return min(filter(None, (own, max_length)), default=_DEFAULT_WINDOW)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
