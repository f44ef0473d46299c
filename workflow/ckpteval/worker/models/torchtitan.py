"""torchtitan's Llama 3 and Qwen3 models, as the transformers model that `model.base` describes."""

from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.worker.models.architectures import CONVERT, Architecture
from ckpteval.worker.models.mapped import MappedLoader, Names
from ckpteval.worker.weights.operations import Misshapen, gate_and_up_stacked, grouped_qkv
from ckpteval.worker.weights.reading import Tensors, open_tensors

_NAMES = Names(
    outer={
        "tok_embeddings": "model.embed_tokens",
        "norm": "model.norm",
        "output": "lm_head",
        "lm_head": "lm_head",
    },
    layers="layers",
    in_layer={
        "attention_norm": "input_layernorm",
        **{f"attention.w{each}": f"self_attn.{each}_proj" for each in "qkvo"},
        **{f"attention.qkv_linear.w{each}": f"self_attn.{each}_proj" for each in "qkv"},
        "attention.qkv_linear.wqkv": grouped_qkv,
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w3": "mlp.up_proj",
        "feed_forward.w13": gate_and_up_stacked,
        "feed_forward.w2": "mlp.down_proj",
    },
    unused=r"^(freqs_cis$|rope_cache$|ema\.)",
)
_HAS_PAIRED_ROTARY = {"llama": True, "qwen3": False}


class TorchtitanLoader(MappedLoader):
    TRAINER = "torchtitan"

    def architecture(self) -> Architecture:
        return Architecture(None, _HAS_PAIRED_ROTARY.get(self.base_config().model_type, False))

    def names(self, config: Any) -> Names:
        if config.model_type not in _HAS_PAIRED_ROTARY:
            raise UserError(
                f'model.base has the model_type "{config.model_type}", and of torchtitan\'s models '
                f"only these are mapped: {', '.join(_HAS_PAIRED_ROTARY)}",
                CONVERT,
            )
        return _NAMES

    def mapped(self, tensors: Tensors) -> Tensors:
        """`model.rename` may give all the names. It cannot reorder the rows of Q and K."""
        settings = self.planned.model
        if not settings.rename or _has_own_names(tensors):
            return super().mapped(tensors)
        if not _has_own_names(open_tensors(self.files.weights, settings)):
            return tensors
        config = self.config()
        try:
            return {name: self._adjusted(name, each, config) for name, each in tensors.items()}
        except Misshapen:
            raise UserError("the weights of Q and K do not fit the heads of model.base") from None


def _has_own_names(tensors: Tensors) -> bool:
    return any(".attention.wo." in name for name in tensors)
