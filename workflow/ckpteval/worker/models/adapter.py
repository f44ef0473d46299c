"""PEFT adapters, on a base model that stays loaded from one checkpoint to the next."""

import copy
import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.core.records import Base
from ckpteval.worker.engine.model import stated_window
from ckpteval.worker.models import added_tokens
from ckpteval.worker.models.base import Loader, gist
from ckpteval.worker.models.huggingface import HuggingFaceLoader, quantisation
from ckpteval.worker.models.merging import merged, share_means
from ckpteval.worker.weights.mean import mean_tensors
from ckpteval.worker.weights.names import fitted, require_fit, unwrapped
from ckpteval.worker.weights.reading import Tensors, main_dtype

log = logging.getLogger(__name__)

_HEAD = re.compile(r".*\.(score|classifier|classifier\.out_proj)\.weight")
_NEED_MORE = ("POLY", "MULTITASK_PROMPT_TUNING", "XLORA")
_SAMPLED = 256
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
        if isinstance(self.planned.base, str):
            raise UserError(self.planned.base)
        if self.members:
            return self.plain_model(dtype)
        if self.planned.base is None:
            return self._with_own_base().model(dtype)
        peft, tensors = self.runtime.library("peft"), self.state_dict()
        config = self._adapter_config(peft)
        resident = self._resident(config, tensors, dtype)
        before = _fingerprint(resident.model)
        base = _borrowed(resident.model, tensors)
        self._set_end_tokens(base)
        untrained = added_tokens.resize(base, tensors, config, self._tokens) | {*resident.untrained}
        given = {id(w) for name, w in base.named_parameters() if name not in untrained}
        try:
            with warnings.catch_warnings(action="ignore"):
                model = peft.get_peft_model(base, config)
                expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
                report = peft.set_peft_model_state_dict(model, fitted(tensors, expected))
        except (ValueError, RuntimeError, LookupError) as error:
            raise UserError(f"the adapter does not fit its base model: {gist(error)}") from None
        finally:
            if _fingerprint(resident.model) != before:
                self.runtime.evict_resident()
        # AdaLoRA's `ranknum` follows from the config, and is never saved.
        not_loaded = {name for name in report.missing_keys if ".ranknum." not in name}
        unexpected = {n for n in report.unexpected_keys if not added_tokens.is_spare_copy(model, n)}
        if config.is_prompt_learning:  # PEFT loads the prompt apart, and raises if there is none
            not_loaded = {name for name in not_loaded if not name.startswith("prompt_encoder.")}
            unexpected = {name for name in unexpected if "." in name}
        missing = _left_random(model, given, not_loaded)
        require_fit(f"an adapter on {type(base).__name__}", missing=missing, unexpected=unexpected)
        return model.eval(), resident.dtype

    def mean_of(self, members: Sequence[Loader], dtype: str | None) -> tuple[Any, str]:
        if quantisation(self.config()):
            raise UserError(
                "an adapter cannot be merged into a quantised base model",
                "set model.base to the same model without quantisation",
            )
        means, shared, adapted = _common_means(members), dict[str, torch.Tensor](), []
        for each in members:
            adapted.append(each.model(dtype))
            share_means(adapted[-1][0], means, shared)
        self.runtime.evict_resident()  # the merged layers then take the place of the base's
        return merged([model for model, _ in adapted]), adapted[-1][1]

    def saved_dtype(self) -> str:
        with_base = self._with_own_base() if self.planned.base is None else self
        return main_dtype(with_base.base_tensors())

    def runnable(self, model: Any) -> Any:
        """Return the inner model with PEFT's layers, or a wrapper if PEFT changes the input."""
        if self.members:  # they are merged
            return model
        config = model.active_peft_config
        on_input = config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        if config.peft_type in _NEED_MORE or (on_input and config.task_type != "CAUSAL_LM"):
            raise UserError(
                f"built-in tasks cannot run this {config.peft_type.value} adapter, which acts on "
                "the input rather than on the weights",
                "use a `python` task: its ctx.model is the PeftModel",
            )
        if config.peft_type == "LILY":
            raise UserError(
                "built-in tasks cannot run a LILY adapter: it weighs its experts by all tokens of "
                "a batch, so a token's score would depend on later tokens and on other rows",
                "use a `python` task: its ctx.model is the PeftModel",
            )
        return _ThroughPeft(model) if on_input else model.get_base_model()

    def _with_own_base(self) -> "AdapterLoader":
        """Handle a folder with both an adapter (its first weights file) and a base (the others)."""
        adapter, *others = self.files.weights
        weights = {path: self.files.stamps[path] for path in others}
        base = Base(weights=weights, stamp=self.planned.weights_stamp)
        return replace(
            self,
            planned=self.planned.model_copy(update={"base": base}),
            files=self.files.model_copy(update={"weights": [adapter]}),
        )

    def _tokens(self) -> int:
        return len(self.tokenizer()) if "tokenizer" in self.files.parts else 0

    def _set_end_tokens(self, base: Any) -> None:
        """Use the adapter's end tokens, since training on a chat template often adds one."""
        folder = self.files.parts["adapter"]
        if base.can_generate() and os.path.exists(f"{folder}/generation_config.json"):
            try:
                own = self.runtime.transformers.GenerationConfig.from_pretrained(folder)
            except (OSError, ValueError, TypeError) as error:
                problem = f"{folder}/generation_config.json cannot be used: {gist(error)}"
                raise UserError(problem) from None
            if own.eos_token_id is not None:
                base.generation_config.eos_token_id = own.eos_token_id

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
        if not isinstance(self.planned.base, Base):
            raise UserError(self.planned.base or "the adapter has no base model")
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

        key = self.planned.base.stamp, self.input("config"), kind, config.num_labels
        return self.runtime.resident(key, load, lambda kept: dtype in (None, kept.dtype))


class _ThroughPeft(torch.nn.Module):
    """Runs a method that changes the input (prompt tuning), and drops virtual tokens' logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        inner = model.get_base_model()
        # This comes first: the engine takes the device and the dtype from the first embedding.
        self.embedding = inner.get_input_embeddings()
        self.model, self.generation_config = model, inner.generation_config
        window = stated_window(inner.config.get_text_config())
        virtual = getattr(model.active_peft_config, "num_virtual_tokens", None) or 0
        self.config = SimpleNamespace(n_positions=window and window - virtual)

    def forward(self, input_ids: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids).logits[:, -input_ids.shape[1] :]


def _common_means(members: Sequence[Loader]) -> Tensors:
    """The means of the tensors that all the adapters have in one shape. Ranks may differ."""
    saved = [unwrapped(each.tensors()) for each in members]
    shapes = [{(name, tensor.shape) for name, tensor in each.items()} for each in saved]
    common = set.intersection(*shapes) if len(members) > 1 else ()
    return mean_tensors([{name: each[name] for name, _ in common} for each in saved])


def _fingerprint(base: Any) -> list[Any]:
    """Sample every weight to detect changes. OLoRA writes to `.data`, which `_version` misses."""
    flat = (weight.detach().flatten() for weight in base.parameters())
    return [(each._version, each[:: len(each) // _SAMPLED + 1].tolist()) for each in flat]


def _borrowed(base: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Copy the base's modules for PEFT to modify, sharing the weights that it won't overwrite."""
    overwritten = set(map(added_tokens.name_in_base, tensors))
    own = {
        id(w) for name, w in base.named_parameters(remove_duplicate=False) if name in overwritten
    }
    memo = {
        id(w): torch.nn.Parameter(w.detach().clone() if id(w) in own else w.detach(), False)
        for w in base.parameters()
    }
    return copy.deepcopy(base, memo)


def _left_random(model: Any, given: set[int], not_loaded: set[str]) -> list[str]:
    """The weights in use that came neither from the base nor from the adapter."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) not in given and ".original_module." not in name:
            names[id(weight)].append(name)
    return [each[0] for each in names.values() if not_loaded.issuperset(each)]
