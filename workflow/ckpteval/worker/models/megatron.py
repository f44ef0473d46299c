"""Megatron-LM's GPT models, as a transformers Llama or one of its relatives."""

import re
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.worker.models.architectures import (
    CONVERT,
    Architecture,
    Options,
    Rotary,
    llama3_rotary,
    llama_family,
    rotary,
)
from ckpteval.worker.models.mapped import MappedLoader, Names
from ckpteval.worker.weights.operations import gate_then_up, grouped_qkv, unstacked
from ckpteval.worker.weights.reading import Tensors

_NAMES = Names(
    outer={
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
    },
    layers="decoder.layers",
    in_layer={
        "input_layernorm": "input_layernorm",
        "self_attention.linear_qkv.layer_norm": "input_layernorm",
        "self_attention.linear_qkv": grouped_qkv,
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
        "self_attention.linear_proj": "self_attn.o_proj",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "mlp.linear_fc1.layer_norm": "post_attention_layernorm",
        "mlp.linear_fc1": gate_then_up,
        "mlp.linear_fc2": "mlp.down_proj",
    },
    # The layers for multi-token prediction only add a loss in training.
    unused=r"_extra_state|^(rng_state|rerun_state_machine|mtp\.)",
)
_STACKED = re.compile(r"decoder\.layers\.(\D.*)")

_MUST_BE_OFF = (
    *("num_experts", "moe_mlp_glu_interleave_size", "multi_latent_attention"),
    *("squared_relu", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
    *("apply_residual_connection_post_layernorm", "enable_mhc_connections", "use_mup"),
    *("qk_l2_norm", "attention_output_gate", "softmax_scale", "no_rope_freq", "mrope_section"),
    *("experimental_attention_variant", "linear_attention_freq"),
    *("is_hybrid_model", "hybrid_override_pattern", "hybrid_layer_pattern"),
    *("heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json"),
    *("spec", "yaml_cfg", "use_legacy_models", "retro_add_retriever"),
)
_MAPPED: dict[str, tuple[Any, ...]] = {
    "swiglu": (True,),
    "normalization": ("RMSNorm",),
    "position_embedding_type": ("rope",),
    "rotary_percent": (None, 1),
    "softmax_type": (None, "vanilla"),
    "mup_embedding_mult": (None, 1),
    "mup_output_mult": (None, 1),
    **dict.fromkeys(_MUST_BE_OFF, (None, False)),
}


class MegatronLoader(MappedLoader):
    TRAINER = "Megatron"

    def architecture(self) -> Architecture:
        args = Options(self.TRAINER, self.run_args())
        if args.get("num_layers") is None:
            problem = "the checkpoint has no `args`, in which Megatron-LM records the architecture"
            raise UserError(problem, CONVERT)
        args.require(_MAPPED, free=None)
        heads = args["num_attention_heads"]
        groups = args["num_query_groups"] if args.get("group_query_attention") else heads
        biases = ["qkv", "out", "mlp"] if args["add_bias_linear"] else []
        family = llama_family(
            biases=biases or (["qkv"] if args.get("add_qkv_bias") else []),
            head_norms=bool(args.get("qk_layernorm")),
            windows=_windows(args),
        )
        if family is None:
            together = ("add_bias_linear", "add_qkv_bias", "qk_layernorm", "window_size")
            args.refuse(*filter(args.get, together), why="no model class combines these")
        config = family | {
            "vocab_size": args["padded_vocab_size"],
            "num_hidden_layers": args["num_layers"],
            "hidden_size": args["hidden_size"],
            "intermediate_size": args["ffn_hidden_size"],
            "num_attention_heads": heads,
            "num_key_value_heads": groups,
            "head_dim": args.get("kv_channels") or args["hidden_size"] // heads,
            "rms_norm_eps": float(args.get("norm_epsilon") or args["layernorm_epsilon"]),
            "max_position_embeddings": args["max_position_embeddings"],
            "rope_parameters": _rotary(args),
            "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
        }
        zero_centred = args.get("layernorm_zero_centered_gamma") or args.get("apply_layernorm_1p")
        return Architecture(config, bool(args.get("rotary_interleaved")), bool(zero_centred))

    def names(self, config: Any) -> Names:
        return _NAMES

    def mapped(self, tensors: Tensors) -> Tensors:
        """The format torch_dist stacks the layers' tensors on a first axis."""
        by_layer: Tensors = {}
        for saved_name, tensor in tensors.items():
            name = saved_name.replace(".layer_norm_", ".layer_norm.")
            if (found := _STACKED.fullmatch(name)) and tensor.shape:
                layers = enumerate(unstacked(tensor))
                by_layer |= {f"decoder.layers.{i}.{found[1]}": each for i, each in layers}
            else:
                by_layer[name] = tensor
        if self.config().tie_word_embeddings:  # the last pipeline stage has a copy
            by_layer.pop("output_layer.weight", None)
        return super().mapped(by_layer)


def _rotary(args: Options) -> Rotary:
    theta, stretch = args.get("rotary_base", 10_000), "rotary_seq_len_interpolation_factor"
    if args.get(stretch, 1) != 1:
        why = "only some of Megatron's versions apply it, so the trained factor is not known"
        args.refuse(stretch, why=why)
    if not args.get("use_rope_scaling"):
        return rotary(theta)
    if args.get("rope_scaling_factor", 8) != 8:
        why = "Megatron's gpt_builder ignores it and uses 8, so the trained factor is not known"
        args.refuse("rope_scaling_factor", why=why)
    return llama3_rotary(theta, factor=8, low=1, high=4, length=8192)


def _windows(args: Options) -> list[int | None]:
    layers, skipped = range(args["num_layers"]), args.get("window_attn_skip_freq")
    before, after = args.get("window_size", (-1, 0))
    if after != 0:
        args.refuse("window_size")
    if isinstance(skipped, list):
        slides = [skipped[layer] for layer in layers]
    else:
        slides = [skipped is None or (layer + 1) % skipped for layer in layers]
    # Megatron's window does not count the token itself. One of -1 has no limit.
    return [before + 1 if each and before >= 0 else None for each in slides]
