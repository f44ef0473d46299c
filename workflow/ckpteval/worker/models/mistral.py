"""mistral-finetune's checkpoints, LoRA-only or merged, as a transformers Mistral or Mixtral."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ckpteval.core.errors import UserError
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.models.mistral_tokens import MistralTokenizer
from ckpteval.worker.weights.lazy import derived
from ckpteval.worker.weights.names import renamed, require_fit
from ckpteval.worker.weights.operations import with_rotary_halves
from ckpteval.worker.weights.reading import Tensors

_NAMES = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(norm|layers)\.": r"model.\1.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.": ".block_sparse_moe.",
}
_CONFIG_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
}
_ADAPTED = re.compile(r"(layers\..*\.w[qkvo123])\.weight")
_WINDOW = 32768  # params.json gives none


class MistralLoader(HuggingFaceLoader):
    @cached_property
    def _params(self) -> dict[str, Any]:
        path = Path(self.files.parts.get("config", self.files.path), "params.json")
        params = dict(json.loads(path.read_bytes())) if path.exists() else {}
        if missing := [name for name in _CONFIG_KEYS if name not in params]:
            raise UserError(f"{path} lacks {', '.join(missing)}")
        return params

    def config(self) -> Any:
        params, transformers = self._params, self.runtime.transformers
        rope = {"rope_type": "default", "rope_theta": params.get("rope_theta") or 1e4}
        settings = {key: params[name] for name, key in _CONFIG_KEYS.items()} | {
            "rope_parameters": rope,
            "max_position_embeddings": _WINDOW,
            "sliding_window": None,
        }
        if not (experts := params.get("moe")):
            return transformers.MistralConfig(**settings)
        return transformers.MixtralConfig(
            num_local_experts=experts["num_experts"],
            num_experts_per_tok=experts["num_experts_per_tok"],
            **settings,
        )

    def mapped(self, tensors: Tensors) -> Tensors:
        if self.planned.base is not None:
            tensors = self._merged(tensors)
        for name, tensor in tensors.items():
            if name.endswith((".wq.weight", ".wk.weight")):
                tensors[name] = with_rotary_halves(tensor, self._params["head_dim"])
        return renamed(tensors, _NAMES)

    def _merged(self, adapter: Tensors) -> Tensors:
        base = self.base_tensors()
        layers = [found[1] for name in base if (found := _ADAPTED.fullmatch(name))]
        expected = {f"{layer}.lora_{half}.weight" for layer in layers for half in "AB"}
        require_fit(
            "a LoRA of its base model",
            missing=expected - adapter.keys(),
            unexpected=adapter.keys() - expected,
        )
        if (scaling := (self._params.get("lora") or {}).get("scaling")) is None:
            raise UserError("the checkpoint is a LoRA, but its params.json has no lora.scaling")

        def merge(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            return torch.addmm(weight.float(), up.float(), down.float(), alpha=scaling)

        for layer in layers:
            weight = base[f"{layer}.weight"]
            down, up = (adapter[f"{layer}.lora_{half}.weight"] for half in "AB")
            if (up.shape[0], down.shape[1]) != weight.shape:
                require_fit("its base model", missing=(), unexpected=(), misshapen=[layer])
            base[f"{layer}.weight"] = derived(merge, weight, down, up)
        return base

    def load_tokenizer(self) -> Any:
        folder = Path(self.tokenizer_path())
        own = [*folder.glob("tekken.json"), *sorted(folder.glob("tokenizer.model.v[23]"))[::-1]]
        return MistralTokenizer(own[0]) if own else super().load_tokenizer()
