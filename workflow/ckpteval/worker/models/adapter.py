"""PEFT adapters, on a base model that stays loaded from one checkpoint to the next."""

import copy
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.core.records import Base
from ckpteval.worker.models.base import gist
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.weights.names import fitted, require_fit, unwrapped

log = logging.getLogger(__name__)

_HEAD = re.compile(r".*\.(score|classifier|classifier\.out_proj)\.weight")
_CLASSES = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
}


@dataclass(frozen=True)
class _Resident:
    model: Any
    dtype: str
    untrained: Collection[str]
    """The weights that the base's files lack, such as a new head. An adapter must bring them."""


class AdapterLoader(HuggingFaceLoader):
    def model(self, dtype: str | None) -> tuple[Any, str]:
        peft, tensors = self.runtime.library("peft"), self.state_dict()
        config = self._adapter_config(peft)
        resident = self._resident(config, tensors, dtype)
        versions = [weight._version for weight in resident.model.parameters()]
        base = _borrowed(resident.model, tensors)
        untrained = _resized(base, tensors) | set(resident.untrained)
        given = {id(w) for name, w in base.named_parameters() if name not in untrained}
        try:
            with warnings.catch_warnings(action="ignore"):
                model = peft.get_peft_model(base, config)
                expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
                report = peft.set_peft_model_state_dict(model, fitted(tensors, expected))
        except (ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"the adapter does not fit its base model: {gist(error)}") from None
        finally:
            if versions != [weight._version for weight in resident.model.parameters()]:
                self.runtime.evict_resident()
        not_loaded, unexpected = set(report.missing_keys), set(report.unexpected_keys)
        if config.is_prompt_learning:  # PEFT loads the prompt apart, and raises if there is none
            not_loaded = {name for name in not_loaded if not name.startswith("prompt_encoder.")}
            unexpected.discard("prompt_embeddings")
        missing = _left_random(model, given, not_loaded)
        require_fit(
            f"an adapter on {type(base).__name__}",
            missing=missing,
            unexpected=unexpected,
        )
        return model.eval(), resident.dtype

    def runnable(self, model: Any) -> Any:
        """Engines call the inner model, in which PEFT has put its layers."""
        config = model.active_peft_config
        if (
            config.is_prompt_learning
            or config.peft_type in ("XLORA", "POLY")
            or getattr(config, "alora_invocation_tokens", None)
        ):
            raise UserError(
                f"built-in tasks cannot run this {config.peft_type.value} adapter, which acts on "
                "the input rather than on the weights",
                "use a `python` task: its ctx.model is the PeftModel",
            )
        return model.get_base_model()

    def _adapter_config(self, peft: Any) -> Any:
        if (folder := self.files.parts.get("adapter")) is None:
            raise UserError("the checkpoint and its run's folder have no adapter_config.json")
        try:
            config = peft.PeftConfig.from_pretrained(folder)
        except Exception as error:  # validators of every method's own
            raise UserError(f"{folder}/adapter_config.json cannot be used: {gist(error)}") from None
        config.inference_mode = True
        return config

    def _resident(
        self, adapter: Any, tensors: dict[str, torch.Tensor], dtype: str | None
    ) -> _Resident:
        if not isinstance(self.member.base, Base):
            raise UserError(self.member.base or "the adapter has no base model")
        config = self.config()
        classes = getattr(self.runtime.transformers, _CLASSES.get(adapter.task_type, ""), {})
        kind = classes[type(config)] if type(config) in classes else self.class_of(config)
        heads = [len(each) for name, each in tensors.items() if _HEAD.fullmatch(name)]
        if adapter.task_type == "SEQ_CLS" and heads and heads[0] != config.num_labels:
            config.num_labels = heads[0]

        def load() -> _Resident:
            log.info("loading the base model from %s", self.files.parts["config"])
            saved = self.base_tensors()
            chosen = dtype or self.default_dtype(saved)
            # A base may have a head that this use of it leaves out.
            model, missing, _ = self.build(kind, config, unwrapped(saved), chosen)
            return _Resident(model, chosen, missing)

        key = self.member.base.stamp, self.input("config"), kind, config.num_labels
        return self.runtime.resident(key, load, lambda kept: dtype in (None, kept.dtype))


def _borrowed(base: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """New modules around the base's own tensors, so that nothing has to be undone afterwards."""
    overwritten = {
        n.removeprefix("base_model.model.").replace(".base_layer.", ".") for n in tensors
    }
    own = {
        id(w) for name, w in base.named_parameters(remove_duplicate=False) if name in overwritten
    }
    memo = {
        id(w): torch.nn.Parameter(w.detach().clone() if id(w) in own else w.detach(), False)
        for w in base.parameters()
    }
    return copy.deepcopy(base, memo)


def _resized(base: Any, tensors: dict[str, torch.Tensor]) -> set[str]:
    """Make room for the tokens that training added. Returns the weights that have grown."""
    try:
        embedding = base.get_input_embeddings()
    except NotImplementedError:
        return set()
    name = next(name for name, module in base.named_modules() if module is embedding)
    saved = (
        t for n, t in tensors.items() if n.replace(".base_layer.", ".").endswith(f"{name}.weight")
    )
    rows = len(next(saved, ()))
    if not rows or rows == len(embedding.weight):
        return set()
    shapes = {name: weight.shape for name, weight in base.named_parameters()}
    base.resize_token_embeddings(rows, mean_resizing=False)
    return {name for name, weight in base.named_parameters() if weight.shape != shapes.get(name)}


def _left_random(model: Any, given: set[int], not_loaded: set[str]) -> list[str]:
    """The weights in use that came neither from the base nor from the adapter."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) not in given and ".original_module." not in name:
            names[id(weight)].append(name)
    return [each[0] for each in names.values() if not_loaded.issuperset(each)]
