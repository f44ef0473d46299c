"""Loads a checkpoint into any `nn.Module` that the user's `model.factory` builds."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ckpteval.core.errors import UserError
from ckpteval.tasks.user_code import UserFunction
from ckpteval.worker.models.base import Loader
from ckpteval.worker.weights.lazy import LazyTensor
from ckpteval.worker.weights.mean import mean_tensors
from ckpteval.worker.weights.names import fitted, require_fit
from ckpteval.worker.weights.reading import Tensors


class FactoryLoader(Loader):
    READS: ClassVar = frozenset({"run_args"})

    def mean_of(self, members: Sequence[Loader], dtype: str | None) -> tuple[Any, str]:
        self.runtime.evict_resident()
        reference = self.planned.model.factory
        assert reference is not None
        with contextlib.chdir("."), UserFunction.find(reference).load() as build:
            self.runtime.seed(with_torch=True)
            module = build(copy.deepcopy(self.run_args()))
        if not isinstance(module, torch.nn.Module):
            raise UserError(f"{reference} returned {module!r:.100}, not a torch.nn.Module")
        tensors = mean_tensors([each.weights() for each in members])
        dtype = dtype or self.default_dtype(tensors)
        _cast(module, getattr(torch, dtype))
        _load(module, tensors, frozen_are_given=self.planned.only_trainable)
        return module.to(self.runtime.device).eval(), dtype


def _cast(module: Any, dtype: torch.dtype) -> None:
    """Cast only real floats. `Module.to` ruins complex buffers; `.bfloat16` rejects lazy ones."""
    if any(weight.is_floating_point() and weight.dtype != dtype for weight in module.parameters()):
        module._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _load(module: torch.nn.Module, saved: Tensors, *, frozen_are_given: bool) -> None:
    own = {n: w for n, w in module.state_dict(keep_vars=True).items() if torch.is_tensor(w)}
    tensors = fitted(saved, own)
    tied = defaultdict(list)
    for name, weight in own.items():
        is_frozen = isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
        if name in tensors or not (is_frozen and frozen_are_given):
            tied[id(weight)].append(name)
    require_fit(
        type(module).__name__,
        missing=[names[0] for names in tied.values() if tensors.keys().isdisjoint(names)],
        unexpected=tensors.keys() - own.keys(),
        misshapen=[
            name
            for name in tensors.keys() & own.keys()
            if not torch.nn.parameter.is_lazy(own[name]) and tensors[name].shape != own[name].shape
        ],
    )
    # Read straight into the module's tensors. `load_state_dict` is called only to run its hooks.
    loaded = {}
    for names in tied.values():
        first, *others = (name for name in names if name in tensors)
        loaded[first] = _read_into(own[first], tensors[first])
        for other in others:
            loaded[other] = loaded[first]
            if not _are_equal(tensors[first], tensors[other]):
                raise UserError(f"the model ties {first} to {other}, but the checkpoint's differ")
    module.load_state_dict(loaded, strict=False)


def _read_into(weight: torch.Tensor, saved: LazyTensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(weight) or weight.is_meta or not weight.is_contiguous():
        return saved.read()
    saved.fill(values := weight.detach())
    return values


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    return first.is_copy_of(second) or torch.equal(first.read(), second.read())
