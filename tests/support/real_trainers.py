"""As a program: builds models with one trainer's own classes, saves them, and notes their losses.

It runs in a process of its own, since it stubs what these packages need of a GPU or a cloud.
"""

import argparse
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from support.models import VOCABULARY, reference_loss
from support.pretrainers import model_of, save_shards, write


def randomised(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(float("norm" in name or "ln_f" in name), 0.25)
    return model.eval()


def loss_of(forward):
    def run(input_ids, labels):
        loss = torch.nn.functional.cross_entropy(forward(input_ids)[0, :-1], labels[0, 1:])
        return SimpleNamespace(loss=loss)

    return reference_loss(SimpleNamespace(eval=lambda: run))


def litgpt():
    from litgpt import GPT, Config
    from litgpt.utils import save_config

    shape = {"n_layer": 3, "n_embd": 24, "n_head": 6, "n_query_groups": 2, "head_size": 8}
    shape |= {"intermediate_size": 40, "block_size": 96, "padded_vocab_size": VOCABULARY}
    llama3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_seq_len": 32}
    plain = {"rope_base": 300, "rope_adjustments": None}
    cases = {
        "biases": {"bias": True, "n_query_groups": 1, "rope_condense_ratio": 2},
        "qwen2": {"attn_bias": True, "n_query_groups": 6, "rope_adjustments": {"factor": 4.0}},
        "qwen3": {"norm_qk": True, "rope_adjustments": llama3},
        "interleaved": {"rope_interleave": True, "norm_qk": True},
        "window": {"sliding_window_size": 4},
        "some-windows": {"sliding_window_size": 4, "sliding_window_indices": [0, 1, 0]},
    }
    for name, options in cases.items():
        model = randomised(GPT(Config.from_name("Llama-3-8B", **shape | plain | options)))
        file = write(
            Path(f"runs/{name}/step-00000001/lit_model.pth"), {"model": model.state_dict()}
        )
        save_config(model.config, file.parent)
        yield name, loss_of(model)


def olmo_core():
    for name in ("", ".exceptions", ".schemes", ".schemes.s3", ".schemes.scheme_client"):
        sys.modules[f"cached_path{name}"] = mock.MagicMock(SchemeClient=object)
    from olmo_core.distributed.checkpoint import save_model_and_optim_state
    from olmo_core.nn import rope
    from olmo_core.nn.attention import SlidingWindowAttentionConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    def config_of(**options):
        shape = {"d_model": 48, "n_layers": 4, "n_heads": 6, "n_kv_heads": 2, "rope_theta": 300}
        more = {"vocab_size": VOCABULARY, "hidden_size_multiple_of": 8, "attn_backend": "torch"}
        return TransformerConfig.llama_like(**shape | more | options)

    olmo = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
    windows = {"sliding_window": SlidingWindowAttentionConfig([4, -1, 4])}
    yarn = rope.YaRNRoPEScalingConfig(factor=4, old_context_len=64, beta_fast=8)
    cases = {
        "llama": config_of(head_dim=16),
        "tied": config_of(tie_word_embeddings=True),
        "qwen3": config_of(qk_norm=True, use_head_qk_norm=True),
        "llama-windows": config_of(**windows),
        "complex": config_of(rope_type=rope.RoPEType.complex, **olmo),
        "abf": config_of(rope_scaling=rope.ABFRoPEScalingConfig(new_theta=9000), **olmo),
        "pi": config_of(rope_scaling=rope.PIRoPEScalingConfig(factor=2)),
        "stepwise": config_of(rope_scaling=rope.StepwiseRoPEScalingConfig(old_context_len=32)),
        "yarn": config_of(rope_scaling=yarn, **olmo),
        "olmo3": config_of(**olmo, **windows),
        "olmo3-long": config_of(**olmo, **windows).with_rope_scaling(yarn),
    }
    for name, config in cases.items():
        model, folder = randomised(config.build()), Path(f"runs/{name}/step1")
        save_model_and_optim_state(folder / "model_and_optim", model)
        saved = {"model": config.as_config_dict(), "train_module": {"max_sequence_length": 96}}
        write(folder / ".metadata.json", "{}")
        write(folder / "config.json", json.dumps(saved))
        yield name, loss_of(model)


def megatron():
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import TransformerConfig

    ones = torch.ones
    torch.ones = lambda *sizes, **options: ones(*sizes, **options | {"device": "cpu"})
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    random.CudaRNGStatesTracker.fork = mock.MagicMock()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    plain = {"num_layers": 4, "hidden_size": 24, "ffn_hidden_size": 40, "kv_channels": 8}
    plain |= {"num_attention_heads": 6, "num_query_groups": 2, "group_query_attention": True}
    plain |= {"normalization": "RMSNorm", "layernorm_epsilon": 1e-3, "add_bias_linear": False}
    plain |= {"swiglu": True, "position_embedding_type": "rope", "rotary_base": 300}
    plain |= {"padded_vocab_size": VOCABULARY, "max_position_embeddings": 96}
    cases = {
        "interleaved": {"rotary_interleaved": True, "qk_layernorm": True},
        "biases": {"add_bias_linear": True, "untie_embeddings_and_output_weights": True},
        "qwen2": {"add_qkv_bias": True},
        "scaled": {"use_rope_scaling": True, "rotary_base": 500_000},
        "window": {"window_size": (3, 0)},
        "some-windows": {"window_size": (3, 0), "window_attn_skip_freq": 2},
    }
    for name, options in cases.items():
        args, fields = plain | options, dataclasses.fields(TransformerConfig)
        config = TransformerConfig(
            **{field.name: args[field.name] for field in fields if field.name in args},
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            use_cpu_initialization=True,
        )
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm),
            VOCABULARY,
            96,
            share_embeddings_and_output_weights="untie_embeddings_and_output_weights" not in args,
            position_embedding_type="rope",
            rotary_base=args["rotary_base"],
            rope_scaling="use_rope_scaling" in args,
        )
        state = randomised(model).state_dict_for_save_checkpoint()
        saved = {"args": argparse.Namespace(**args), "iteration": 1, "model": state}
        write(Path(f"runs/{name}/iter_0000001/mp_rank_00/model_optim_rng.pt"), saved)
        write(Path(f"runs/{name}/latest_checkpointed_iteration.txt"), "1")
        yield name, loss_of(lambda ids, model=model: model(ids, None, None))


def torchtitan():
    sys.modules["torchtitan.models.moe.kernels"] = mock.MagicMock()
    from torchtitan.protocols import model as protocols

    # That module and the package's own __init__ import the whole trainer.
    sys.modules["torchtitan.protocols.train_spec"] = protocols
    spec = importlib.util.find_spec("torchtitan.models.qwen3")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
    from torchtitan.models.qwen3.model.model import Qwen3Model

    shape = {"dim": 24, "n_layers": 4, "n_heads": 6, "n_kv_heads": 2, "head_dim": 8}
    shape |= {"hidden_dim": 40, "vocab_size": VOCABULARY, "norm_eps": 1e-3, "rope_theta": 300}
    model = randomised(Qwen3Model(Qwen3ModelArgs(**shape, max_seq_len=96)))
    for layer in model.layers.values():
        layer.attention.inner_attention.sdpa_backends = [torch.nn.attention.SDPBackend.MATH]
    save_shards(Path("runs/qwen3/step-1"), model.state_dict())
    model_of("qwen3").config.save_pretrained("runs/qwen3")
    yield "qwen3", loss_of(model)


if __name__ == "__main__":
    write(Path("expected.json"), json.dumps(dict(globals()[sys.argv[1]]())))
