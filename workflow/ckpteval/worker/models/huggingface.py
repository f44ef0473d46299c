"""Any architecture that transformers has."""

import os
from collections.abc import Collection
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.models.base import Loader
from ckpteval.worker.weights.names import fitted, require_fit, unwrapped
from ckpteval.worker.weights.reading import Tensors

_SHARE_OF_ONE_GPU = 0.75  # weights above this leave too little for activations


class HuggingFaceLoader(Loader):
    """Other types derive from this where their weights can be mapped onto such a model."""

    def model(self, dtype: str | None) -> tuple[Any, str]:
        self.runtime.evict_resident()
        config, tensors = self.config(), self.mapped(unwrapped(self.tensors()))
        dtype = dtype or self.default_dtype(tensors)
        kind = self.class_of(config)
        # Other trainers save the model within a module of their own.
        tensors = fitted(tensors, self._names_of(kind, config), only_strip=True)
        model, missing, unexpected = self.build(kind, config, tensors, dtype)
        require_fit(kind.__name__, missing=missing, unexpected=unexpected)
        return model, dtype

    def mapped(self, tensors: Tensors) -> Tensors:
        """The weights under transformers' names."""
        return tensors

    def build(
        self, kind: Any, config: Any, tensors: Tensors, dtype: str
    ) -> tuple[Any, Collection[str], Collection[str]]:
        """The model, its weights that were not given, and those given that it does not have."""
        size = sum(tensor.numel() for tensor in tensors.values()) * getattr(torch, dtype).itemsize
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=getattr(torch, dtype),
            device_map=None if self.runtime.device == "cpu" else _placement(size),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
        )
        missing, unexpected = report["missing_keys"], report["unexpected_keys"]
        if misshapen := [str(entry[0]) for entry in report["mismatched_keys"]]:
            require_fit(kind.__name__, missing=missing, unexpected=unexpected, misshapen=misshapen)
        if {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values())):
            raise UserError("the model does not fit on the job's GPUs", "raise resources.gpu")
        if getattr(config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # older transformers' default drops the cap
        folder = self.files.parts.get("config")
        if os.path.exists(f"{folder}/generation_config.json") and model.can_generate():
            saved = self.runtime.transformers.GenerationConfig
            model.generation_config = saved.from_pretrained(folder)
        return model.eval(), missing, unexpected

    def class_of(self, config: Any) -> Any:
        transformers = self.runtime.transformers
        own_code = getattr(config, "auto_map", None) or {}
        if self.member.model.trust_remote_code and (classes := _own_classes(own_code)):
            from transformers.dynamic_module_utils import get_class_from_dynamic_module

            return get_class_from_dynamic_module(classes[0], self.files.parts["config"])
        for name in config.architectures or ():
            named = getattr(transformers, name.removeprefix("FSDP"), None)
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                return named
        for mapping in (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if config.is_encoder_decoder
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_MAPPING,
        ):
            if type(config) in mapping:
                return mapping[type(config)]
        raise UserError(f'transformers has no model of the type "{config.model_type}"')

    def _names_of(self, kind: Any, config: Any) -> list[str]:
        def names() -> list[str]:
            with torch.device("meta"):
                return list(kind(config).state_dict())

        return self.runtime.keep("weight names", self.input("config", *sorted(self.READS)), names)


def _own_classes(auto_map: dict[str, str]) -> list[str]:
    """Those with a head come first."""
    heads = [name for auto, name in auto_map.items() if auto.startswith("AutoModelFor")]
    return heads or [name for auto, name in auto_map.items() if auto == "AutoModel"]


def _placement(size: int) -> str:
    """One GPU if the weights leave room there, since a model that is spread uses them in turn."""
    fits = size < _SHARE_OF_ONE_GPU * torch.cuda.mem_get_info(0)[0]
    return "cuda:0" if fits or torch.cuda.device_count() == 1 else "auto"
