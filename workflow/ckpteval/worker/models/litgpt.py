"""LitGPT's models of the Llama kind, as a transformers Llama or one of its relatives."""

from typing import Any

from ckpteval.layouts.litgpt import MODEL_CONFIG
from ckpteval.worker.models.architectures import (
    Architecture,
    Options,
    Rotary,
    llama3_rotary,
    llama_family,
    rotary,
)
from ckpteval.worker.models.mapped import MappedLoader, Names
from ckpteval.worker.weights.operations import flat_qkv, grouped_qkv

_NAMES = Names(
    outer={
        "transformer.wte": "model.embed_tokens",
        "transformer.ln_f": "model.norm",
        "lm_head": "lm_head",
    },
    layers="transformer.h",
    in_layer={
        "norm_1": "input_layernorm",
        "attn.qkv": flat_qkv,
        "attn.attn": grouped_qkv,  # in older versions
        "attn.norm_q": "self_attn.q_norm",
        "attn.norm_k": "self_attn.k_norm",
        "attn.proj": "self_attn.o_proj",
        "norm_2": "post_attention_layernorm",
        "mlp.fc_1": "mlp.gate_proj",
        "mlp.fc_2": "mlp.up_proj",
        "mlp.proj": "mlp.down_proj",
    },
)
_SIZES = {
    "vocab_size": "padded_vocab_size",
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "intermediate_size": "intermediate_size",
    "num_attention_heads": "n_head",
    "num_key_value_heads": "n_query_groups",
    "head_dim": "head_size",
    "max_position_embeddings": "block_size",
}
_MAPPED: dict[str, tuple[Any, ...]] = {
    "mlp_class_name": ("LLaMAMLP",),
    "norm_class_name": ("RMSNorm",),
    "rotary_percentage": (1,),
    "parallel_residual": (False,),
    "norm_1": (None, True),
    "norm_2": (None, True),
    "norm_qk_type": (None, "default"),
}
_FREE = (
    *_SIZES.values(),
    *("name", "norm_eps", "bias", "attn_bias", "norm_qk"),
    *("rope_base", "rope_condense_ratio", "rope_adjustments", "rope_interleave"),
    *("sliding_window_size", "sliding_window_indices"),
    # These have no effect on such a model.
    *("hf_config", "vocab_size", "padding_multiple", "gelu_approximate", "routed_scaling_factor"),
)
_OF_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len")


class LitGPTLoader(MappedLoader):
    TRAINER = "LitGPT"

    def architecture(self) -> Architecture:
        saved = Options(self.TRAINER, Options(self.TRAINER, self.run_args())[MODEL_CONFIG])
        saved.require(_MAPPED | {"attention_scores_scalar": (None, saved["head_size"])}, free=_FREE)
        if "Gemma" in saved.get("name", ""):
            saved.refuse("name", why="LitGPT gives a model with Gemma in its name other norms")
        window = saved.get("sliding_window_size")
        slides = saved["sliding_window_indices"] if window else [False] * saved["n_layer"]
        biases = ["qkv", "out", "mlp"] if saved["bias"] else []
        family = llama_family(
            biases=biases or (["qkv"] if saved.get("attn_bias") else []),
            head_norms=bool(saved.get("norm_qk")),
            windows=[window if each else None for each in slides],
        )
        if family is None:
            together = ("bias", "attn_bias", "norm_qk", "sliding_window_size")
            saved.refuse(*filter(saved.get, together), why="no model class combines these")
        config = family | {name: saved[key] for name, key in _SIZES.items()}
        config |= {
            "rms_norm_eps": float(saved["norm_eps"]),
            "rope_parameters": _rotary(saved),
            "tie_word_embeddings": False,  # LitGPT saves a tied weight under both names
        }
        return Architecture(config, paired_rotary=bool(saved.get("rope_interleave")))

    def names(self, config: Any) -> Names:
        return _NAMES


def _rotary(saved: Options) -> Rotary:
    theta, factor = saved["rope_base"], saved.get("rope_condense_ratio", 1)
    scaling = saved.get("rope_adjustments", {})
    if set(scaling) == set(_OF_LLAMA3) and factor == 1:
        return llama3_rotary(theta, *(scaling[name] for name in _OF_LLAMA3))
    if set(scaling) - {"factor"}:
        saved.refuse("rope_adjustments", *["rope_condense_ratio"] * (factor != 1))
    factor *= scaling.get("factor", 1)
    return rotary(theta) if factor == 1 else rotary(theta, "linear", factor=float(factor))
