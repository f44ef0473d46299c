"""Any architecture that transformers has."""

import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ckpteval.core.errors import InputsChanged, UserError, count, some_of
from ckpteval.core.files import changed_files
from ckpteval.core.records import Location, Member
from ckpteval.tasks.requests import Engine
from ckpteval.worker.runtime import Runtime
from ckpteval.worker.weights import Tensors, main_dtype, read_tensors, unwrapped

_SHARE_OF_ONE_GPU = 0.75  # weights above this leave too little for activations


class HuggingFaceLoader:
    def __init__(self, member: Member, location: Location, runtime: Runtime) -> None:
        self._member, self._files, self._runtime = member, location, runtime

    def state_dict(self) -> Tensors:
        return unwrapped(read_tensors(self._files.weights, copy=True))

    def model(self, dtype: str | None) -> tuple[Any, str]:
        config, on_cpu = self._config(), self._runtime.device == "cpu"
        # Moving to a GPU copies the tensors anyway, and a large model need not fit in host memory.
        tensors = unwrapped(read_tensors(self._files.weights, copy=on_cpu))
        dtype = dtype or ("float32" if on_cpu else main_dtype(tensors))
        size = sum(tensor.numel() for tensor in tensors.values()) * getattr(torch, dtype).itemsize
        model, report = self._class_of(config).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=getattr(torch, dtype),
            device_map=None if on_cpu else _placement(size),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
        )
        self._require_fit(model, report)
        if os.path.exists(f"{self._files.config}/generation_config.json") and model.can_generate():
            saved = self._runtime.transformers.GenerationConfig
            model.generation_config = saved.from_pretrained(self._files.config)
        return model.eval(), dtype

    def tokenizer(self) -> Any:
        inputs = self._member.inputs
        key = inputs["tokenizer"], inputs["chat_template"], inputs["config"]
        return self._runtime.keep("tokenizer", key, self._load_tokenizer)

    def engine(self, model: Any, progress: Callable[[float], None]) -> Engine:
        from ckpteval.worker.engine.budget import Budget
        from ckpteval.worker.engine.encoding import Encoder
        from ckpteval.worker.engine.language import LanguageEngine, Trust
        from ckpteval.worker.engine.model import LanguageModel

        causal = self._runtime.transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(
            type(model.config), None
        )
        if (
            type(model) is not causal and not model.can_generate()
        ) or model.config.is_encoder_decoder:
            raise UserError(
                f"this task needs a causal language model, not a {type(model).__name__}",
                "use a `python` task for it",
            )
        language, tokenizer = LanguageModel(model), self.tokenizer()
        architecture = self._member.inputs["config"], language.dtype
        # Trust is in particular encoded inputs, so it lasts just as long as their encoder.
        encoder, trusts = self._runtime.keep(
            "encoder", tokenizer, lambda: (Encoder(tokenizer), defaultdict[object, Trust](Trust))
        )
        budget = self._runtime.keep(
            "budget",
            architecture,
            lambda: Budget(self._runtime.resources.batch_tokens, language.device),
        )
        trust = trusts[architecture] if self._member.fast else None
        return LanguageEngine(language, encoder, budget, trust, progress)

    def _config(self) -> Any:
        if self._files.config is None:
            raise UserError(
                "the checkpoint has no config.json, so its architecture is unknown",
                "set model.base to a folder or Hub id that has the config",
            )
        try:
            auto = self._runtime.transformers.AutoConfig
            return auto.from_pretrained(self._files.config, trust_remote_code=False)
        except Exception as error:  # validators of every architecture's own
            raise UserError(
                f"{self._files.config}/config.json cannot be used: {_gist(error)}"
            ) from None

    def _class_of(self, config: Any) -> Any:
        transformers = self._runtime.transformers
        for name in config.architectures or ():
            named = getattr(transformers, name.removeprefix("FSDP"), None)
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                return named
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
            if type(config) in mapping:
                return mapping[type(config)]
        raise UserError(f'transformers has no model of the type "{config.model_type}"')

    def _require_fit(self, model: Any, report: dict[str, Any]) -> None:
        misfits = {
            "missing": sorted(report["missing_keys"]),
            "unexpected": sorted(report["unexpected_keys"]),
            "wrongly shaped": sorted(str(entry[0]) for entry in report["mismatched_keys"]),
        }
        found = [
            f"{count(len(k), f'{kind} key')} ({some_of(k, 4)})" for kind, k in misfits.items() if k
        ]
        if found:
            raise UserError(f"the weights do not fit {type(model).__name__}: {'; '.join(found)}")
        if {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values())):
            raise UserError("the model does not fit on the job's GPUs", "raise resources.gpu")

    def _load_tokenizer(self) -> Any:
        folder = self._files.tokenizer
        if folder is None:
            raise UserError(
                "no tokenizer files in the checkpoint, its run's folder or its base model",
                "set model.tokenizer to a folder or Hub id",
            )
        has_config = os.path.exists(f"{folder}/config.json") or self._files.config is None
        try:
            tokenizer = self._runtime.transformers.AutoTokenizer.from_pretrained(
                folder,
                trust_remote_code=False,
                **({} if has_config else {"config": self._config()}),
            )
        except Exception as error:  # the tokenizers library raises the bare base class
            raise UserError(f"the tokenizer in {folder} cannot be loaded: {_gist(error)}") from None
        # With its vocabulary missing, transformers makes an empty tokenizer without a word.
        if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
            raise UserError(
                f"the tokenizer in {folder} has no vocabulary: its files are incomplete",
                "set model.tokenizer to a folder or Hub id",
            )
        own = {path: stamp for path, stamp in self._files.stamps.items() if path.startswith(folder)}
        if changed_files(own):
            raise InputsChanged(f"{folder} changed after the job was planned")
        return tokenizer


def _placement(size: int) -> str:
    """One GPU if the weights leave room there, since a model that is spread uses them in turn."""
    fits = size < _SHARE_OF_ONE_GPU * torch.cuda.mem_get_info(0)[0]
    return "cuda:0" if fits or torch.cuda.device_count() == 1 else "auto"


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or repr(error)
