"""Saves a loop's models in a form that the pipeline reads, and loads them again."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file

from ckpteval.core.errors import misfits, some_of
from ckpteval.training.folders import CheckpointError

Tensors = dict[str, torch.Tensor]
Which = Literal["all", "trainable", "merged"] | Callable[[], Mapping[str, torch.Tensor]]

WEIGHTS = "model.safetensors"


class Models:
    """One module, or several as the children of one, without DDP's and torch.compile's wrappers."""

    def __init__(
        self, given: torch.nn.Module | Mapping[str, torch.nn.Module], which: Which
    ) -> None:
        if isinstance(given, torch.nn.Module):
            self._module = _unwrapped(given)
        else:
            self._module = torch.nn.ModuleDict({name: _unwrapped(m) for name, m in given.items()})
        self._which = which
        peft = sys.modules.get("peft")
        self._is_peft = peft is not None and isinstance(self._module, peft.PeftModel)
        if not callable(which) and which not in ("all", "trainable", "merged"):
            raise ValueError('weights must be "all", "trainable", "merged" or a function')
        if which == "merged" and not self._is_peft:
            raise ValueError(
                'weights="merged" needs a PEFT model; for a LoRA of your own, pass a function that '
                "returns the merged state dict"
            )
        if self._is_peft and which in ("all", "trainable"):
            self._require_adapter_is_all()

    def _require_adapter_is_all(self) -> None:
        adapter = sys.modules["peft"].get_peft_model_state_dict(
            self._module, save_embedding_layers=False
        )
        saved = {tensor.data_ptr() for tensor in adapter.values()}
        trained = (pair for pair in self._module.named_parameters() if pair[1].requires_grad)
        left = [n for n, w in trained if w.data_ptr() not in saved and "prompt_encoder" not in n]
        if left:
            raise CheckpointError(
                f"these weights are trained, but are not part of the adapter: {some_of(left, 4)}",
                'list their modules in the PEFT config\'s modules_to_save, or set weights="merged"',
            )

    @property
    def only_trainable(self) -> bool:
        return self._which == "trainable"

    def write(self, folder: Path) -> None:
        module: Any = self._module
        if self._is_peft and self._which in ("all", "trainable"):
            module.save_pretrained(folder)
            return
        if self._which == "merged":  # on a copy: taking a merge back would round the base
            module = copy.deepcopy(module).merge_and_unload()
        if callable(self._which):
            tensors = dict(self._which())
        else:
            tensors = module.state_dict() if self._which == "merged" else self._own()
        save_file(_separate(tensors), folder / WEIGHTS, {"format": "pt"})
        if hasattr(getattr(module, "config", None), "save_pretrained"):
            config = copy.deepcopy(module.config)
            config.architectures = [type(module).__name__]
            config.save_pretrained(folder)

    def for_resuming(self) -> Tensors | None:
        """The weights needed to resume, or None if `write` already saves them unchanged."""
        is_written = self._which in ("all", "trainable") and not self._is_peft
        return None if is_written else self._own()

    def load(self, folder: Path, tensors: Tensors | None, *, only_trainable: bool) -> None:
        saved, own = tensors or load_file(folder / WEIGHTS), self._module.state_dict()
        needed = self._changing() if only_trainable or tensors else own
        misshapen = (n for n in saved.keys() & own.keys() if saved[n].shape != own[n].shape)
        if found := misfits(needed.keys() - saved.keys(), saved.keys() - own.keys(), misshapen):
            raise CheckpointError(
                f"the weights in {folder} do not fit the model: {found}",
                "build the model as it was then, or start afresh in another folder",
            )
        self._module.load_state_dict(saved, strict=False)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self._module.modules()}
        self._module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for part, mode in modes.items():
                part.training = mode

    def _own(self) -> Tensors:
        is_whole = self._which == "all" and not self._is_peft
        return self._module.state_dict() if is_whole else self._changing()

    def _changing(self) -> Tensors:
        named = self._module.named_parameters(remove_duplicate=False)
        frozen = {name for name, weight in named if not weight.requires_grad}
        return {
            name: each for name, each in self._module.state_dict().items() if name not in frozen
        }


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    inner = module.module if isinstance(module, parallel) else getattr(module, "_orig_mod", None)
    return module if inner is None else _unwrapped(inner)


def _separate(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Copy tensors that share memory, such as tied weights, since safetensors refuses them."""
    seen, result = set[int](), {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = tensor.detach().to("cpu", copy=address in seen).contiguous()
        seen.add(address)
    return result
