"""Gives a user's `nn.Module` (token ids -> logits) the interface of a transformers causal model."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ckpteval.core.errors import Unsuited, UserError
from ckpteval.worker.engine.model import stated_window


class CausalLMWrapper:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.generation_config = getattr(module, "generation_config", None)
        tables = [part for part in module.modules() if isinstance(part, torch.nn.Embedding)]
        if not tables:
            raise self._unsuited("it has no embedding for token ids")
        self._device, self._needs_targets = tables[0].weight.device, False
        logits = self._probe()
        weight = tables[0].weight.new_empty(logits.shape[-1], 0)
        self._embedding = SimpleNamespace(weight=weight)
        window = stated_window(module, getattr(module, "config", None))
        self.config = SimpleNamespace(n_positions=window, is_encoder_decoder=False)
        self.config.get_text_config = lambda: self.config

    def get_input_embeddings(self) -> Any:
        return self._embedding

    def forward(self, input_ids: torch.Tensor) -> Any:
        # nanoGPT gives only the last position's logits unless it has targets.
        output = self._module(input_ids, **({"targets": input_ids} if self._needs_targets else {}))
        if isinstance(output, Mapping):
            output = output.get("logits")
        parts = output if isinstance(output, tuple | list) else [getattr(output, "logits", output)]
        logits = next((part for part in parts if torch.is_tensor(part) and part.dim() == 3), None)
        if logits is None:
            raise self._unsuited("it returns no logits of the shape (batch, tokens, vocabulary)")
        return SimpleNamespace(logits=logits)

    __call__ = forward

    def generate(
        self,
        input_ids: torch.Tensor,
        logits_processor: list[Callable[..., torch.Tensor]],
        stopping_criteria: list[Callable[..., torch.Tensor]],
        **_: Any,
    ) -> None:
        """Decode without a key-value cache, since we cannot know whether the module has one."""
        while not stopping_criteria[0](input_ids).all():
            chosen = logits_processor[0](input_ids, self(input_ids).logits[:, -1]).argmax(1)
            input_ids = torch.cat([input_ids, chosen[:, None]], 1)

    @torch.inference_mode()
    def _probe(self) -> torch.Tensor:
        """Check that the module is causal. One that sees later tokens would score falsely well."""
        ids = torch.tensor([[0, 1, 0], [0, 1, 1]], device=self._device)
        logits: torch.Tensor = self(ids).logits
        if logits.shape[1] == 1 and "targets" in inspect.signature(self._module.forward).parameters:
            self._needs_targets = True
            logits = self(ids).logits
        if logits.shape[:2] != ids.shape:
            raise self._unsuited(f"for 2 rows of 3 tokens it returns {tuple(logits.shape)}")
        rounding = 8 * torch.finfo(logits.dtype).eps * max(1, float(logits.abs().max()))
        if float((logits[0, :2] - logits[1, :2]).abs().max()) > max(rounding, 1e-4):
            raise self._unsuited("its logits depend on later tokens, or on other rows")
        return logits

    def _unsuited(self, why: str) -> UserError:
        return Unsuited("a causal language model", f"{type(self._module).__name__}: {why}")
