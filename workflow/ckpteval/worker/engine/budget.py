"""The batch size in tokens, which is halved whenever memory runs out."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.engine.model import LanguageModel

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

log = logging.getLogger(__name__)

_CPU_TOKENS = 1024
_GPU_TOKENS = 16384
_TOKENS_PER_ROW = 16  # a row that is being decoded needs its cache and a vocabulary of logits
_CPU_CACHE_BYTES = 1 << 29


class Budget:
    """Tokens per forward pass. A job keeps one, so later checkpoints start at a size that fits."""

    def __init__(self, tokens: int | None, device: torch.device) -> None:
        default = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
        self.tokens = self._initial = tokens or default

    def rows(self, model: LanguageModel, length: int) -> int:
        """How many sequences of this length to decode at once, so that their caches fit."""
        room, device = _CPU_CACHE_BYTES, model.device
        if device.type != "cpu":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            room = (torch.cuda.mem_get_info(device)[0] + cached) // 2
        fitting = room * self.tokens // self._initial // (_cache_bytes(model) * length)
        return max(1, min(self.tokens // _TOKENS_PER_ROW, fitting))

    def attempt(self, step: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run `step`, halving the budget and retrying each time it runs out of memory.

        The step must read its batch size from `self.tokens`, and change nothing if it fails.
        """
        while True:
            try:
                return step(*arguments)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Free memory outside the handler, whose traceback keeps the step's tensors alive.
            gc.collect()
            torch.cuda.empty_cache()
            if self.tokens == 1:
                self.tokens = self._initial
                raise OutOfMemory(
                    "out of memory, even with the smallest batch",
                    "lower the task's max_length, or give the job more GPUs or a larger one",
                )
            self.tokens //= 2
            log.warning("out of memory; going on with batches of %d tokens", self.tokens)


class OutOfMemory(UserError):
    pass


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(sign in str(error) for sign in signs)


def _cache_bytes(model: LanguageModel) -> int:
    config = model.config
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", 0) or heads
    width, layers = getattr(config, "hidden_size", 1024), getattr(config, "num_hidden_layers", 12)
    return max(1, int(2 * layers * width * key_heads // heads * model.dtype.itemsize))
