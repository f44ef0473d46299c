"""OLMo-core's dense transformers, as a transformers OLMo 2, OLMo 3, Llama or Qwen3."""

import math
from dataclasses import replace
from typing import Any

from ckpteval.worker.models.architectures import (
    Architecture,
    Options,
    Rotary,
    llama3_rotary,
    llama_family,
    rotary,
    window_settings,
)
from ckpteval.worker.models.mapped import MappedLoader, Names

_NAMES = Names(
    outer={
        "embeddings": "model.embed_tokens",
        "lm_head.norm": "model.norm",
        "lm_head.w_out": "lm_head",
    },
    layers="blocks",
    in_layer={
        "attention_norm": "input_layernorm",
        **{f"attention.w_{each}": f"self_attn.{each}_proj" for each in "qkv"},
        "attention.w_out": "self_attn.o_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w3": "mlp.up_proj",
        "feed_forward.w2": "mlp.down_proj",
    },
)
_NORMS_AFTER = {
    "attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "post_feedforward_layernorm",
}
_REORDERED = replace(_NAMES, in_layer={**_NAMES.in_layer, **_NORMS_AFTER})

_DEFAULT_LENGTH = 2048  # each training script has a config class of its own
_PLAIN, _ONE = (None, "default"), (None, 1)
_HARMLESS = ("_CLASS_", "dtype", "dropout", "full_precision")
_INITIALISATION = ("init_method", "init_seed", "init_std", "embedding_init_std", "freeze_params")


class OlmoCoreLoader(MappedLoader):
    TRAINER = "OLMo-core"

    def architecture(self) -> Architecture:
        saved = Options(self.TRAINER, self.run_args())
        if saved.get("model") is None:  # the run had no config saver
            return Architecture(None)
        model = saved.section("model")
        sizes = ("d_model", "vocab_size", "n_layers", "tie_word_embeddings")
        free = (*_HARMLESS, *_INITIALISATION, *sizes, "block", "block_overrides", "lm_head")
        model.require({"name": _PLAIN, "embed_scale": _ONE}, free=free)
        block = model.section("block")
        attention = _attention_of(block)
        heads, windows = attention.get("n_heads", 16), _windows(attention, model["n_layers"])
        head_size = attention.get("head_dim", model["d_model"] // heads)
        config = _family(block, windows) | {
            "vocab_size": model["vocab_size"],
            "num_hidden_layers": model["n_layers"],
            "hidden_size": model["d_model"],
            "intermediate_size": block.section("feed_forward")["hidden_size"],
            "num_attention_heads": heads,
            "num_key_value_heads": attention.get("n_kv_heads", heads),
            "head_dim": head_size,
            "rms_norm_eps": _epsilon(model, block),
            "max_position_embeddings": _length(saved),
            "tie_word_embeddings": bool(model.get("tie_word_embeddings")),
        }
        by_kind = _rotary_by_kind(model, windows, head_size)
        full = by_kind["full_attention"]
        if config["model_type"] != "olmo3" and by_kind["sliding_attention"] != full:
            model.refuse("block_overrides")
        config["rope_parameters"] = by_kind if config["model_type"] == "olmo3" else full
        tokenizer = saved.get("dataset", {}).get("tokenizer") or {}
        config |= {name: tokenizer.get(name) for name in ("bos_token_id", "eos_token_id")}
        return Architecture(config, attention.section("rope").get("name") == "complex")

    def names(self, config: Any) -> Names:
        return _REORDERED if config.model_type in ("olmo2", "olmo3") else _NAMES


def _mixer_key(block: Options) -> str:
    return "attention" if block.get("attention") else "sequence_mixer"  # older versions' name


def _attention_of(block: Options) -> Options:
    """Check a block's options, and return its attention's."""
    alphas = dict.fromkeys(("attention_residual_alpha", "feed_forward_residual_alpha"), _ONE)
    parts = (_mixer_key(block), "layer_norm", "feed_forward")
    block.require({"name": (*_PLAIN, "reordered_norm"), **alphas}, free=(*_HARMLESS, *parts))
    block.section("feed_forward").require(
        {"name": _PLAIN, "activation": (None, "silu")}, free=(*_HARMLESS, "hidden_size", "bias")
    )
    attention = block.section(_mixer_key(block))
    free = (
        *("n_heads", "n_kv_heads", "head_dim", "bias", "rope", "sliding_window"),
        *("qk_norm", "use_head_qk_norm", "use_flash", "backend"),
    )
    attention.require({"name": _PLAIN, "type": (None, "attention")}, free=(*_HARMLESS, *free))
    return attention


def _family(block: Options, windows: list[int | None]) -> dict[str, Any]:
    attention, key = _attention_of(block), _mixer_key(block)
    # Where `bias` is not stated, OLMo-core's modules have one.
    biases = ["qkv", "out"] if attention.get("bias", True) else []
    biases += ["mlp"] if block.section("feed_forward").get("bias", True) else []
    has_norms, by_head = bool(attention.get("qk_norm")), bool(attention.get("use_head_qk_norm"))
    family = None
    if block.get("name") != "reordered_norm":
        if by_head or not has_norms:
            family = llama_family(biases=biases, head_norms=has_norms, windows=windows)
    elif has_norms and not by_head and "mlp" not in biases:
        family = {"model_type": "olmo2", "attention_bias": bool(biases)}
        family |= {"model_type": "olmo3", **window_settings(windows)} if any(windows) else {}
    if family is None:
        stated = {"name": block.get("name"), f"{key}.qk_norm": has_norms}
        stated |= {f"{key}.use_head_qk_norm": by_head, f"{key}.sliding_window": any(windows)}
        stated |= {f"{key}.bias": "qkv" in biases, "feed_forward.bias": "mlp" in biases}
        replace(block, values=stated).refuse(*stated, why="no model class combines these")
    return family


def _epsilon(model: Options, block: Options) -> float:
    """Check the head and all norms. transformers has one epsilon for them."""
    head, attention = model.section("lm_head"), _attention_of(block)
    free = (*_HARMLESS, "layer_norm", "loss_implementation")
    head.require({"name": _PLAIN, "bias": (False,)}, free=free)
    norms = [block.section("layer_norm"), head.section("layer_norm")]
    norms += [attention.section("qk_norm")] if attention.get("qk_norm") else []
    epsilon = norms[0].get("eps", 1e-5)
    mapped: dict[str, tuple[Any, ...]] = {
        "name": ("rms", "fused_rms", "cute_rms", "qwen_rms"),
        "bias": (False,),
        "elementwise_affine": (None, True),
        "eps": (None, epsilon) if epsilon == 1e-5 else (epsilon,),
    }
    for norm in norms:
        norm.require(mapped, free=_HARMLESS)
    return float(epsilon)


def _length(saved: Options) -> int:
    sections = (saved.get(name, {}) for name in ("train_module", "dataset"))
    lengths = (each.get(f"{most}sequence_length") for each in sections for most in ("max_", ""))
    return int(next(filter(None, lengths), _DEFAULT_LENGTH))


def _windows(attention: Options, layers: int) -> list[int | None]:
    if not attention.get("sliding_window"):
        return [None] * layers
    window = attention.section("sliding_window")
    ends = [f"force_full_attention_on_{end}_layer" for end in ("first", "last")]
    window.require({}, free=(*_HARMLESS, "pattern", *ends))
    pattern, (first, last) = window["pattern"], (int(window.get(end, True)) for end in ends)
    if len(set(pattern) - {-1}) > 1:
        window.refuse("pattern", why="transformers has one size for all windows")
    # The pattern starts after a first layer that is forced to full attention.
    sizes = [pattern[(layer - first) % len(pattern)] for layer in range(layers)]
    return [
        size if size > 0 and first <= i < layers - last else None for i, size in enumerate(sizes)
    ]


def _rotary_by_kind(model: Options, windows: list[int | None], head_size: int) -> dict[str, Rotary]:
    """OLMo 3 scales only its full layers for long contexts, by overriding their blocks."""
    block, overrides = model.section("block"), model.get("block_overrides", {})
    found: dict[str, Rotary] = {}
    for layer, kind in enumerate(window_settings(windows)["layer_types"]):
        is_own = str(layer) in overrides
        own = model.section("block_overrides").section(str(layer)) if is_own else block
        scaled = _rotary(_attention_of(own).section("rope"), head_size)
        if found.setdefault(kind, scaled) != scaled or _unscaled(own) != _unscaled(block):
            model.refuse("block_overrides")
    return {kind: dict(found.get(kind, scaled)) for kind in ("full_attention", "sliding_attention")}


def _unscaled(block: Options) -> dict[str, Any]:
    key = _mixer_key(block)
    return {**block.values, key: block[key] | {"rope": block[key]["rope"] | {"scaling": None}}}


def _rotary(rope: Options, head_size: int) -> Rotary:
    mapped: dict[str, tuple[Any, ...]] = {
        "name": (*_PLAIN, "complex"),
        "partial_rotary_factor": _ONE,
    }
    rope.require(mapped, free=(*_HARMLESS, "theta", "scaling"))
    theta = rope.get("theta", 500_000)
    if not rope.get("scaling"):
        return rotary(theta)
    scaling = rope.section("scaling")
    kind = scaling["_CLASS_"].rpartition(".")[2].removesuffix("RoPEScalingConfig")
    free = ("_CLASS_", "new_theta", "factor", "old_context_len", "beta_fast", "beta_slow")
    proportions = ("low_freq_proportion", "high_freq_proportion")
    scaling.require({"attention_rescale_factor": _ONE}, free=(*free, *proportions))
    if kind == "ABF":
        return rotary(scaling["new_theta"])
    if kind == "PI":
        return rotary(theta, "linear", factor=float(scaling["factor"]))
    if kind == "Stepwise":
        low, high = 1 / (1 - scaling[proportions[0]]), 1 / scaling[proportions[1]]
        return llama3_rotary(theta, scaling["factor"], low, high, scaling["old_context_len"])
    if kind != "YaRN":
        scaling.refuse("_CLASS_")
    length = scaling["old_context_len"]
    # OLMo-core ends the blend at a head's last frequency, and transformers lets it go on.
    turns = length / (2 * math.pi * scaling["beta_slow"])
    if head_size // 2 * math.log(turns) / math.log(theta) > head_size // 2 - 1:
        scaling.refuse("old_context_len", "beta_slow", why="transformers' YaRN differs here")
    numbers = {name: float(scaling[name]) for name in ("factor", "beta_fast", "beta_slow")}
    return rotary(theta, "yarn", original_max_position_embeddings=length, **numbers)
