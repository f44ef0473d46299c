"""The pretraining trainers' options: each is mapped onto transformers, or refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from ckpteval.layouts import LAYOUTS
from ckpteval.worker.weights.lazy import Reader
from support.inprocess import evaluate
from support.models import reference_loss, text_task, tiny_tokenizer
from support.pretrainers import (
    litgpt,
    megatron,
    megatron_ranks,
    model_of,
    olmo_core,
    save_shards,
    torchtitan,
    verl,
)
from support.saved import loss_of, save

RUN = Path("runs/a")
TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
FULL, SLIDING = "full_attention", "sliding_attention"


def rope(kind, **scaling):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **scaling}}


def llama3(length):
    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return rope("llama3", original_max_position_embeddings=length, **factors)


def windows(*kinds):
    return {"sliding_window": 4, "layer_types": list(kinds)}


def olmo_rope(kind, **scaling):
    return {"theta": 300, "scaling": {"_CLASS_": f"rope.{kind}RoPEScalingConfig", **scaling}}


OLMO3 = windows(FULL, SLIDING, FULL, FULL) | {
    "rope_parameters": dict.fromkeys((FULL, SLIDING), rope("default")["rope_parameters"])
}
LITGPTS_LLAMA3 = {
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_seq_len": 32,
}

# A writer and its options; then the class and the settings of the model that they describe.
MAPPED = [
    (megatron, {"rotary_interleaved": True, "qk_layernorm": True}, "qwen3", TIED),
    (megatron, {"layernorm_zero_centered_gamma": True, "add_qkv_bias": True}, "qwen2", {}),
    (megatron, {"add_bias_linear": True, "use_rope_scaling": True}, "llama", BIASES | llama3(8192)),
    (megatron, {"window_size": (3, 0)}, "mistral", {"sliding_window": 4}),
    (
        megatron,
        {"window_size": (3, 0), "window_attn_skip_freq": 2},
        "ministral",
        windows(SLIDING, FULL, SLIDING, FULL),
    ),
    (
        megatron,
        {"group_query_attention": False, "num_query_groups": 1},
        "llama",
        {"num_key_value_heads": 6},
    ),
    (
        megatron,
        {"layernorm_epsilon": None, "norm_epsilon": 0.1},
        "llama",
        {"rms_norm_eps": 0.1},
    ),
    (megatron_ranks, {"tensor": 1}, "llama", {}),
    (megatron_ranks, {"tensor": 4, "add_bias_linear": True}, "llama", BIASES),
    (megatron_ranks, {"pipeline": 2, "virtual": 2}, "llama", TIED),
    (torchtitan, {"version": "0.2"}, "llama", llama3(32)),
    (torchtitan, {"version": "0.3"}, "llama", TIED),
    (torchtitan, {}, "qwen3", TIED),
    (olmo_core, {}, "olmo2", {}),
    (olmo_core, {"attention": {"sliding_window": {"pattern": [4, -1]}}}, "olmo3", OLMO3),
    (olmo_core, {"attention": {"use_head_qk_norm": True}, **TIED}, "qwen3", TIED),
    (
        olmo_core,
        {"attention": {"rope": olmo_rope("PI", factor=2) | {"name": "complex"}}},
        "llama",
        rope("linear", factor=2.0),
    ),
    (verl, {"mesh": (2, 2)}, "qwen2", TIED),
    (litgpt, {"old": True, "rope_interleave": True, "bias": True}, "llama", BIASES),
    (litgpt, {"attn_bias": True, "rope_condense_ratio": 2}, "qwen2", rope("linear", factor=2.0)),
    (litgpt, {"norm_qk": True, "rope_adjustments": LITGPTS_LLAMA3}, "qwen3", llama3(32) | TIED),
    (
        litgpt,
        {"sliding_window_size": 4, "sliding_window_indices": [1] * 4},
        "mistral",
        {"sliding_window": 4},
    ),
]


def configure(project, **model):
    tiny_tokenizer().save_pretrained("tokenizer")
    source = {"path": "runs", "model": {"tokenizer": "tokenizer", **model}}
    project.configure(checkpoints=source, tasks={"t": text_task(project)})


def name_of(value):
    return getattr(value, "__name__", None) or (isinstance(value, dict) and "+".join(value)) or None


@pytest.mark.parametrize(("writer", "options", "kind", "settings"), MAPPED, ids=name_of)
def test_an_option_gives_the_loss_of_the_model_that_has_it(
    project, writer, options, kind, settings
):
    model = model_of(kind, **settings)
    writer(RUN, 10, model, **options)
    model.config.save_pretrained("base")
    configure(project, **({"base": "base"} if writer is torchtitan else {}))
    evaluate()
    expected = reference_loss(model)
    assert project.values("t", "loss") == {10: pytest.approx(expected, rel=1e-6)}, project.table(
        "status"
    )
    save(f"{project.table('status')[0]['run']}@10", "saved")
    assert loss_of("saved") == expected


REFUSED = [
    (megatron, {"num_experts": 4}, "num_experts=4"),
    (megatron_ranks, {"num_experts": 4}, "num_experts=4"),
    (megatron, {"multi_latent_attention": True}, "multi_latent_attention=true"),
    (
        megatron,
        {"swiglu": False, "normalization": "LayerNorm"},
        'swiglu=false, normalization="LayerNorm"',
    ),
    (megatron, {"rotary_percent": 0.5}, "rotary_percent=0.5"),
    (megatron, {"position_embedding_type": "yarn"}, "position_embedding_type"),
    (megatron, {"window_size": (3, 3)}, "window_size=[3, 3]"),
    (
        megatron,
        {"add_qkv_bias": True, "qk_layernorm": True},
        "add_qkv_bias=true, qk_layernorm=true",
    ),
    (megatron, {"use_rope_scaling": True, "rope_scaling_factor": 32}, "rope_scaling_factor=32"),
    (megatron, {"rotary_seq_len_interpolation_factor": 2}, "interpolation_factor=2"),
    (megatron, {"padded_vocab_size": None}, "does not record Megatron's padded_vocab_size"),
    (olmo_core, {"attention": {"clip_qkv": 8}}, "model.block.sequence_mixer.clip_qkv=8"),
    (olmo_core, {"attention": {"sliding_window": {"pattern": [4, 8]}}}, "pattern=[4, 8]"),
    (olmo_core, {"block": {"name": "moe"}}, 'model.block.name="moe"'),
    (olmo_core, {"embed_scale": 2}, "model.embed_scale=2"),
    (litgpt, {"parallel_residual": True}, "parallel_residual=true"),
    (litgpt, {"name": None, "final_logit_softcapping": 30}, "final_logit_softcapping=30"),
    (litgpt, {"an_option_of_a_later_version": 1}, "an_option_of_a_later_version=1"),
]


@pytest.mark.parametrize(("writer", "options", "named"), REFUSED, ids=name_of)
def test_an_option_that_is_not_mapped_is_refused_by_name(project, writer, options, named):
    writer(RUN, 10, model_of(num_hidden_layers=2), **options)
    configure(project)
    evaluate()
    assert project.states("t") == {10: "failed"}
    assert named in (reason := project.states("t", "reason")[10]) and "model.convert" in reason


@pytest.mark.parametrize(
    ("base", "said"),
    [
        (None, "does not record its architecture"),
        (("llama", {"num_key_value_heads": 3}), "wqkv"),
        (("llama", {"num_hidden_layers": 3}), "layers.3"),
        (("gemma", {}), 'model_type "gemma"'),
    ],
)
def test_torchtitan_needs_the_base_that_describes_it(project, base, said):
    torchtitan(RUN, 10, model_of())
    if base:
        model_of(base[0], **base[1]).config.save_pretrained("base")
    configure(project, **({"base": "base"} if base else {}))
    evaluate()
    assert said in project.states("t", "reason")[10]


def test_a_torchtitan_folder_of_another_name_is_read_once_its_type_is_stated(project):
    model = model_of(num_hidden_layers=2)
    torchtitan(RUN, 10, model)[-1].parent.rename(RUN / "step_10")
    model.config.save_pretrained("base")
    configure(project, base="base")
    evaluate()
    assert "model.type: torchtitan" in project.states("t", "reason")[10]
    configure(project, base="base", type="torchtitan")
    evaluate()
    assert project.values("t", "loss") == {10: pytest.approx(reference_loss(model), rel=1e-6)}


def test_the_ranks_of_megatrons_legacy_model_are_refused_and_not_read_in_part(project):
    for path in megatron_ranks(RUN, 10, model_of(num_hidden_layers=2))[:-1]:
        saved = torch.load(path, weights_only=False)
        torch.save(saved | {"model": {"language_model": saved["model"]}}, path)
    configure(project)
    evaluate()
    assert "(language_model) cannot be joined" in project.states("t", "reason")[10]


def test_bfloat16_weights_are_saved_exactly(project):
    from safetensors.torch import load_file

    model = model_of().bfloat16()
    megatron(RUN, 10, model, rotary_interleaved=True)
    configure(project)
    save("a@10", "saved")
    torch.testing.assert_close(
        load_file("saved/model.safetensors"), model.state_dict(), rtol=0, atol=0
    )


def test_a_stacked_tensor_is_read_a_layer_at_a_time_and_the_optimizer_never(project, monkeypatch):
    shard = megatron(RUN, 10, model_of())[1]
    ones = torch.ones(2, 2).numpy().tobytes()  # a rank's share of the optimizer's state
    assert shard.read_bytes().count(ones) == 1
    shard.write_bytes(shard.read_bytes().replace(ones, bytes(len(ones))))  # fails its checksum
    read, copy = [], Reader.copy
    monkeypatch.setattr(
        Reader, "copy", lambda *given: read.append(given[2].numel()) or copy(*given)
    )
    configure(project)
    evaluate()
    assert project.values("t", "loss") == {10: pytest.approx(reference_loss(model_of()))}
    # Q, K and V are three reads of one tensor, and gate and up are two.
    assert sum(read) < 3 * model_of().num_parameters()


@pytest.mark.parametrize(
    ("writer", "options"),
    [
        (megatron, {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "words"}),
        (olmo_core, {"tokenizer": "words"}),
    ],
)
def test_the_tokenizer_that_the_trainer_names_is_found_and_ends_a_saved_models_texts(
    project, writer, options
):
    writer(RUN, 10, model_of(), **options)
    tiny_tokenizer().save_pretrained("runs/words")
    project.configure(checkpoints="runs/a", tasks={"t": text_task(project)})
    evaluate()
    assert project.values("t", "loss") == {10: pytest.approx(reference_loss(model_of()))}
    save("a@10", "saved")
    assert json.loads(Path("saved/generation_config.json").read_text())["eos_token_id"] == 1


OWN_CODE = """
def build(run_args):
    raise NotImplementedError

def evaluate(ctx):
    return {"tokens": len(ctx.tokenizer.encode("1234 1234"))}
"""


@pytest.mark.parametrize(
    ("writer", "options", "settings"),
    [
        (megatron, {"add_qkv_bias": True}, {"base": "base"}),
        (olmo_core, {}, {"factory": "own.py:build"}),
    ],
)
def test_the_trainers_settings_do_not_choose_the_tokenizers_class(
    project, writer, options, settings
):
    """Qwen2's class would split the digits."""
    writer(RUN, 10, model_of(), **options)
    model_of().config.save_pretrained("base")
    tiny_tokenizer("$A", ["1234 1234"]).save_pretrained("digits")
    project.write("own.py", OWN_CODE)
    source = {"path": "runs", "model": settings | {"tokenizer": "digits"}}
    project.configure(
        checkpoints=source, tasks={"t": {"type": "python", "function": "own.py:evaluate"}}
    )
    evaluate()
    assert project.values("t", "tokens") == {10: 2}, project.table("status")


@pytest.mark.parametrize("writer", [megatron, megatron_ranks])
def test_the_remedy_for_a_refusal_works(project, writer):
    writer(RUN, 10, model_of(num_hidden_layers=2), num_experts=4)
    model_of(seed=1).save_pretrained("converted")
    configure(project, convert=["cp", "-r", "converted/.", "{{ out }}"])
    evaluate()
    assert project.values("t", "loss") == {10: pytest.approx(reference_loss(model_of(seed=1)))}


def test_checkpoints_of_two_formats_can_be_averaged(project):
    first, second = model_of(seed=1), model_of(seed=2)
    megatron_ranks(RUN, 10, first)
    megatron(RUN, 20, second)
    tiny_tokenizer().save_pretrained(RUN)
    source = {"path": "runs", "average": {"last": 2}}
    project.configure(checkpoints=source, tasks={"t": text_task(project)})
    evaluate()
    first.load_state_dict(
        {n: (w + second.state_dict()[n]) / 2 for n, w in first.state_dict().items()}
    )
    rows = (r for r in project.table("metrics") if (r["run"], r["metric"]) == ("a-avg2", "loss"))
    assert [float(row["value"]) for row in rows] == [pytest.approx(reference_loss(first))]


def test_a_config_that_renames_the_layers_itself_keeps_its_own_mapping(project):
    """Before torchtitan had a layout, that was the way to read such a folder."""
    model = model_of("mistral")
    state = {name.removeprefix("model."): each for name, each in model.state_dict().items()}
    state["tok_embeddings.weight"] = state.pop("embed_tokens.weight")
    save_shards(RUN / "step-10", state)
    model.config.save_pretrained("base")
    rename = {"^tok_embeddings": "model.embed_tokens", "^(layers|norm)": r"model.\1"}
    configure(project, base="base", rename=rename)
    evaluate()
    assert project.values("t", "loss") == {10: pytest.approx(reference_loss(model))}


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_renamed_torchtitan_llama_gets_its_rotary_order_and_loses_its_wrong_results(
    project, monkeypatch, kind
):
    model = model_of(kind, num_hidden_layers=2)
    for step in (10, 20):
        torchtitan(RUN, step, model, version="0.2")
    model.config.save_pretrained("base")
    rename = {
        "^tok_embeddings": "model.embed_tokens",
        "^(layers|norm)": r"model.\1",
        "^output": "lm_head",
        r"attention\.w([qkvo])": r"self_attn.\1_proj",
        r"attention\.": "self_attn.",
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w2": "mlp.down_proj",
        "feed_forward.w3": "mlp.up_proj",
    }
    configure(project, base="base", rename=rename)
    with monkeypatch.context() as earlier:
        earlier.setattr(LAYOUTS["torchtitan"], "recognise_folder", lambda *_: False)
        evaluate()
    expected, was_right = pytest.approx(reference_loss(model), rel=1e-6), kind == "qwen3"
    assert (project.values("t", "loss")[20] == expected) == was_right
    shutil.rmtree(RUN / "checkpoint/step-10")
    assert (evaluate() == []) == was_right
    assert project.values("t", "loss") == dict.fromkeys((10, 20) if was_right else (20,), expected)
