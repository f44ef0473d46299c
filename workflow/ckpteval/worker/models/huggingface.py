"""Loads any architecture that transformers has."""

import copy
import os
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.models import added_tokens
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.placement import LazyWeight, SpareWeights, device_map, too_large
from ckpteval.worker.weights.mean import mean_tensors
from ckpteval.worker.weights.names import fitted, require_fit, unwrapped
from ckpteval.worker.weights.reading import Tensors, main_dtype

_RUN_BY_HUB_KERNELS = ("fp8", "mxfp8", "mxfp4")
_PRETRAINED = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


class _WeightNames(NamedTuple):
    names: list[str]
    tied: dict[str, str]


class HuggingFaceLoader(Loader):
    """Also the base of model types whose weights can be mapped onto a transformers model."""

    def mean_of(self, members: Sequence[Loader], dtype: str | None) -> tuple[Any, str]:
        config = self.config()
        if len(members) > 1 and quantisation(config):
            raise UserError("quantised checkpoints cannot be averaged")
        tensors = mean_tensors([each.weights() for each in members])
        kind, dtype = self.class_of(config), dtype or self.default_dtype(tensors)
        model, missing, unexpected = self.build(kind, config, tensors, dtype)
        if missing and any(name.endswith(".attention.wo.weight") for name in unexpected):
            # `model.rename`, the usual remedy, would make these fit and give a wrong loss.
            problem = f"the weights have torchtitan's names, and do not fit {kind.__name__}"
            raise UserError(problem, "if torchtitan saved them, set `model.type: torchtitan`")
        require_fit(kind.__name__, missing=missing, unexpected=unexpected)
        if self._has_added_tokens():
            added_tokens.grow(model, len(self.tokenizer()))
        else:
            self.runtime.offer_for_reuse(self._shape_key(kind, dtype), list(model.parameters()))
        return model, dtype

    def _has_added_tokens(self) -> bool:
        """Whether this is the base of an adapter whose training resized the embeddings."""
        if not self.planned.is_base:
            return False
        rows, tokens = self.config().get_text_config().vocab_size, len(self.tokenizer())
        if tokens <= rows:
            return False
        try:  # some models' own tokenizers have a token more than their embeddings
            own = self.runtime.transformers.AutoTokenizer.from_pretrained(
                self.files.parts["config"], trust_remote_code=self.planned.model.trust_remote_code
            )
        except Exception:  # the base has none
            return True
        return tokens > len(own)

    def weights(self) -> Tensors:
        config, tensors = self.config(), self.mapped(unwrapped(self.tensors()))
        names = self._weight_names(self.class_of(config), config).names
        # Other trainers save the model within a module of their own.
        return fitted(tensors, names, only_strip=True)

    def saved_dtype(self) -> str:
        return main_dtype(self.weights())

    def has_pretrained_weights(self) -> bool:
        settings, folder = self.planned.model, self.files.parts.get("config")
        is_as_saved = type(self) is HuggingFaceLoader and not (
            settings.rename or settings.weights_key or self.members or self._has_added_tokens()
        )
        paths = [os.path.split(path) for path in self.files.weights]
        if not is_as_saved or not all(f == folder and _PRETRAINED.fullmatch(n) for f, n in paths):
            return False
        config = self.config()
        names_its_class = config.architectures == [self.class_of(config).__name__]
        return names_its_class and self.weights().keys() == self.tensors().keys()

    def config(self) -> Any:
        if not _may_use_hub_kernels():
            # Importing some architectures, such as GPT-Neo, would fetch FlashAttention regardless.
            imports = self.runtime.transformers.utils.import_utils
            imports.is_flash_attn_kernel_fallback_available = lambda *_, **__: False
        return super().config()

    def mapped(self, tensors: Tensors) -> Tensors:
        """Convert the saved tensors to transformers' names and shapes. Subclasses override this."""
        return tensors

    def build(
        self, kind: Any, config: Any, tensors: Tensors, dtype: str
    ) -> tuple[Any, Collection[str], Collection[str]]:
        """Return the model, the names of its missing weights, and those of unexpected ones."""
        tensors = _without_tied_copies(tensors, self._weight_names(kind, config))
        values = sum(tensor.numel() for tensor in tensors.values())
        # Quantised values may be packed, or widened as they load, so their count gives no size.
        size = None if quantisation(config) else values * getattr(torch, dtype).itemsize
        spare = SpareWeights(self.runtime.take_for_reuse(self._shape_key(kind, dtype)), tensors)
        _avoid_hub_kernels(config)
        try:
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict={name: LazyWeight(tensor, spare) for name, tensor in tensors.items()},
                dtype=getattr(torch, dtype),
                device_map=None if self.runtime.device == "cpu" else device_map(size, spare),
                use_kernels=False,  # they are fetched from the Hub too
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported below, by name
            )
        except torch.OutOfMemoryError:
            raise too_large(size, dtype) from None
        finally:
            spare.tensors.clear()
        missing, unexpected = report["missing_keys"], report["unexpected_keys"]
        if misshapen := [str(entry[0]) for entry in report["mismatched_keys"]]:
            require_fit(kind.__name__, missing=missing, unexpected=unexpected, misshapen=misshapen)
        if {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values())):
            raise too_large(size, dtype)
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
        if self.planned.model.trust_remote_code and (classes := _own_classes(own_code)):
            from transformers.dynamic_module_utils import get_class_from_dynamic_module

            return get_class_from_dynamic_module(classes[0], self.files.parts["config"])
        for name in config.architectures or ():
            named = getattr(transformers, name.removeprefix("FSDP"), None)
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                return named
        with_head = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder:
            with_head = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        for mapping in (with_head, transformers.MODEL_MAPPING):
            if type(config) in mapping:
                return mapping[type(config)]
        raise UserError(f'transformers has no model of the type "{config.model_type}"')

    def _weight_names(self, kind: Any, config: Any) -> _WeightNames:
        def find() -> _WeightNames:
            plain = copy.deepcopy(config)
            plain._attn_implementation = "eager"
            with torch.device("meta"):
                model = kind(plain)
            return _WeightNames(
                list(model.state_dict()), getattr(model, "all_tied_weights_keys", {})
            )

        return self.runtime.keep("outline", self._shape_key(kind), find)

    def _shape_key(self, kind: Any, dtype: str | None = None) -> Hashable:
        return self.input("config", *sorted(self.READS)), kind, dtype


def quantisation(config: Any) -> dict[str, Any]:
    owners = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(each, "quantization_config", None) for each in owners)), {})


def _may_use_hub_kernels() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def _avoid_hub_kernels(config: Any) -> None:
    """Change the saved settings for which transformers would fetch a kernel."""
    if config._attn_implementation not in ("eager", "sdpa"):  # such as FlashAttention
        config._attn_implementation = None
    settings = quantisation(config)
    if settings.get("quant_method") in _RUN_BY_HUB_KERNELS and not _may_use_hub_kernels():
        settings["dequantize"] = True  # as transformers does by itself on a CPU


def _without_tied_copies(tensors: Tensors, outline: _WeightNames) -> Tensors:
    """Keep each tied weight once, under its source's name, or transformers allocates it twice."""
    kept = dict(tensors)
    for name, source in outline.tied.items():
        if name in kept and source in kept and kept[name].is_copy_of(kept[source]):
            del kept[name]
        # Rename only if all names are current: the source could be there under a legacy name.
        elif name in kept and source not in kept and kept.keys() <= set(outline.names):
            kept[source] = kept.pop(name)
    return kept


def _own_classes(auto_map: dict[str, str]) -> list[str]:
    heads = [name for auto, name in auto_map.items() if auto.startswith("AutoModelFor")]
    return heads or [name for auto, name in auto_map.items() if auto == "AutoModel"]
