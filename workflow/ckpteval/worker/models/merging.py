"""Merges PEFT adapters into their base, a layer at a time. Several adapters give their mean.

Each adapter is merged before the mean is taken: the mean of LoRA's factors is not the mean of
their products.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.models.base import gist
from ckpteval.worker.weights.mean import require_alike
from ckpteval.worker.weights.reading import Tensors


def merged(adapted: Sequence[Any]) -> Any:
    """Turn PeftModels, oldest first, into one plain transformers model. They are used up."""
    for each in adapted:
        config = each.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise _cannot_merge(each, "it acts on the input rather than on the weights")
    models = [each.get_base_model() for each in adapted]
    model, dtype = models[-1], models[-1].dtype
    uses = Counter[int]()
    for each in models:
        uses |= Counter(w.data_ptr() for _, w in each.named_parameters(remove_duplicate=False))
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for name in _adapted_layers(models):
                layer = _mean((_plain_copy(each.get_submodule(name)) for each in models), dtype)
                _move_into(model.get_submodule(name), layer, uses)
                for each in models:
                    each.set_submodule(name, layer)
            _average_the_rest(models)
    except (NotImplementedError, ValueError, AttributeError, TypeError) as error:
        raise _cannot_merge(adapted[-1], gist(error)) from None
    if any(type(each).__module__.startswith("peft.") for each in model.modules()):
        raise _cannot_merge(adapted[-1], "it adds layers of its own")
    vars(model).pop("peft_config", None)
    _settle_ties(model)
    return model.eval()


def share_means(adapted: Any, means: Tensors, shared: dict[str, torch.Tensor]) -> None:
    """Give a PeftModel the means of the weights that every adapter saves whole, as embeddings.

    Such weights need no merging. All the models get one copy, which is kept in `shared`.
    """
    model = adapted.get_base_model()
    for name in _adapted_layers([model]):
        layer = model.get_submodule(name)
        copies = getattr(layer, "modules_to_save", {})
        if len(copies) == 1 and not _adapted_layers(list(copies.values())):
            model.set_submodule(name, _unloaded(layer))
    to_merge = tuple(f"{name}." for name in _adapted_layers([model]))
    for name, weight in model.named_parameters(remove_duplicate=False):
        mean = means.get(f"base_model.model.{name}")
        if mean and mean.shape == tuple(weight.shape) and not name.startswith(to_merge):
            if name not in shared:
                shared[name] = mean.read(weight.device, weight.dtype)
            weight.data = shared[name]


def _cannot_merge(adapted: Any, why: str) -> UserError:
    return UserError(
        f"this {adapted.active_peft_config.peft_type.value} adapter cannot be merged into its "
        f"base model: {why}",
        "it can be evaluated as it is, and its own folder loads with PeftModel.from_pretrained",
    )


def _is_adapted(module: Any) -> bool:
    return hasattr(module, "unload_and_optionally_merge_module") or hasattr(module, "base_layer")


def _adapted_layers(models: Sequence[Any]) -> list[str]:
    """The names of the outermost layers that PEFT has replaced in any of the models."""
    names = {name for each in models for name, part in each.named_modules() if _is_adapted(part)}
    return [n for n in sorted(names) if not any(n.startswith(f"{other}.") for other in names)]


def _plain_copy(layer: Any) -> Any:
    wide = copy.deepcopy(layer)
    return _unloaded(wide._apply(lambda t: t.to(_wide(t.dtype)) if t.is_floating_point() else t))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _unloaded(layer: Any) -> Any:
    """Do for one layer what PEFT's `merge_and_unload` does for each."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        layer = layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    elif hasattr(layer, "base_layer"):
        layer.merge()
        layer = layer.get_base_layer()
    for name, child in list(layer.named_children()):
        setattr(layer, name, _unloaded(child))
    return layer


def _shapes(module: Any) -> dict[str, tuple[int, ...]]:
    weights = module.named_parameters(remove_duplicate=False)
    return {name: tuple(weight.shape) for name, weight in weights}


def _mean(layers: Iterable[Any], dtype: torch.dtype) -> Any:
    """Each layer takes up the sum of those before it, so that only two exist at a time."""
    total, number = None, 0
    for layer in layers:
        if total is not None:
            require_alike(_shapes(total), _shapes(layer))
            for name, weight in layer.named_parameters():
                weight.add_(total.get_parameter(name))
        total, number = layer, number + 1
    assert total is not None
    for weight in total.parameters():
        weight.data = weight.div_(number).to(dtype).contiguous()
    return total


def _move_into(adapted: Any, layer: Any, uses: Counter[int]) -> None:
    """Give the merged layer the memory of the base's, unless that is tied to another weight."""
    old = dict(getattr(adapted, "base_layer", torch.nn.Module()).named_parameters())
    for name, weight in layer.named_parameters():
        room = old.get(name)
        fits = room is not None and (room.shape, room.dtype) == (weight.shape, weight.dtype)
        if room is not None and fits and uses[room.data_ptr()] == 1 and room.is_contiguous():
            weight.data = room.data.copy_(weight)


def _average_the_rest(models: Sequence[Any]) -> None:
    """An adapter may also replace plain weights, such as biases. The others are shared."""
    for each in models[:-1]:
        require_alike(_shapes(each), _shapes(models[-1]))
    for name, weight in models[-1].named_parameters():
        values = [each.get_parameter(name) for each in models]
        if any(each.data_ptr() != weight.data_ptr() for each in values):
            total = reduce(torch.add, (each.to(_wide(each.dtype)) for each in values))
            weight.data = (total / len(values)).to(weight.dtype)


def _settle_ties(model: Any) -> None:
    """Tied weights stay tied only if they are still equal. Others get memory of their own."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    tied = getattr(model, "all_tied_weights_keys", {})
    pairs = {name: source for name, source in tied.items() if {name, source} <= weights.keys()}
    if not all(weights[a].cpu().equal(weights[b].cpu()) for a, b in pairs.items()):
        pairs, model.all_tied_weights_keys = {}, {}
        model.config.tie_word_embeddings = False
        model.config.get_text_config(decoder=True).tie_word_embeddings = False
    seen = set()
    for name, weight in weights.items():
        owner, _, attribute = name.rpartition(".")
        if name in pairs:
            setattr(model.get_submodule(owner), attribute, weights[pairs[name]])
        elif weight.data_ptr() in seen:
            own = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
            setattr(model.get_submodule(owner), attribute, own)
        else:
            seen.add(weight.data_ptr())
