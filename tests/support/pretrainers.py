"""Writers that save a transformers model as the pretraining trainers would have saved theirs.

Each returns its files in the order in which the trainer writes them. They share no code with
ckpteval: heads are moved one by one, and the files come from torch's own classes.
"""

import argparse
import io
import itertools
import json
import pickle
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo

from support.models import VOCABULARY, tiny_model

TOKENS_PER_STEP = 8 * 96
SHAPE = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,  # not the width over the heads
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "tie_word_embeddings": False,
}


def model_of(kind="llama", seed=0, **settings):
    """Its norms and biases are random too, so that a swap of two changes the loss."""
    model = tiny_model(kind, seed, **SHAPE | settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight.normal_(float("norm" in name), 0.3)
    return model


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        torch.save(content, path)
    return path


def paired(rows, size):
    """Row j of a head goes beside row j + size / 2."""
    order = [j + half * size // 2 for j in range(size // 2) for half in (0, 1)]
    return torch.cat([head[order] for head in rows.split(size)])


def grouped(q, k, v, groups):
    by_group = zip(q.chunk(groups), k.chunk(groups), v.chunk(groups), strict=True)
    return torch.cat([part for group in by_group for part in group])


def state_of(model, outer, layers, in_layer, *, pair=False):
    """`in_layer` maps a trainer's name to transformers', or to a function and its arguments."""
    saved, config = model.state_dict(), model.config
    for name in saved if pair else ():
        if any(part in name for part in (".q_", ".k_")):
            saved[name] = paired(saved[name], config.head_dim)
    state = {f"{theirs}.weight": saved[f"{ours}.weight"] for theirs, ours in outer.items()}
    every = itertools.product(range(config.num_hidden_layers), in_layer.items(), ("weight", "bias"))
    for layer, (theirs, ours), kind in every:
        join, *names = (lambda only: only, ours) if isinstance(ours, str) else ours
        if (keys := [f"model.layers.{layer}.{name}.{kind}" for name in names])[0] in saved:
            state[f"{layers}.{layer}.{theirs}.{kind}"] = join(*(saved[key] for key in keys))
    return state


def outer_names(*names):
    return dict(zip(names, ("model.embed_tokens", "model.norm", "lm_head"), strict=True))


Q, K, V, OUT = (f"self_attn.{each}_proj" for each in "qkvo")
GATE, UP, DOWN = (f"mlp.{each}_proj" for each in ("gate", "up", "down"))


def flat(*parts):
    return torch.cat(parts)


def grouping(model):
    return lambda *parts: grouped(*parts, model.config.num_key_value_heads), Q, K, V


def save_shards(folder, state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return [*sorted(folder.glob("*.distcp")), folder / ".metadata"]


def adam_state():
    return {"state": {"w": {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}


def megatron_args(model, step, options):
    config = model.config
    return argparse.Namespace(
        **{
            "num_layers": config.num_hidden_layers,
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": config.intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "group_query_attention": True,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": config.head_dim,
            "max_position_embeddings": 96,
            "padded_vocab_size": VOCABULARY,
            "layernorm_epsilon": config.rms_norm_eps,
            "rotary_base": 300,
            "swiglu": True,
            "normalization": "RMSNorm",
            "position_embedding_type": "rope",
            "add_bias_linear": False,
            "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
            "seq_length": 96,
            "consumed_train_samples": 8 * step,
            "params_dtype": torch.float32,
        }
        | options
    )


def megatron_state(model, args, norms):
    in_layer = {
        norms[0]: "input_layernorm",
        "self_attention.linear_qkv": grouping(model),
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
        "self_attention.linear_proj": OUT,
        norms[1]: "post_attention_layernorm",
        "mlp.linear_fc1": (flat, GATE, UP),
        "mlp.linear_fc2": DOWN,
    }
    outer = outer_names("embedding.word_embeddings", "decoder.final_layernorm", "output_layer")
    pair = getattr(args, "rotary_interleaved", False)
    state = state_of(model, outer, "decoder.layers", in_layer, pair=pair)
    centre = getattr(args, "layernorm_zero_centered_gamma", False)
    return {
        name.replace("layer_norm.", "layer_norm_"): each - centre * ("norm" in name)
        for name, each in state.items()
    }


def megatron_pieces(name, tensor, ranks):
    """Each rank's pieces, as (corner, values). It has gate rows and up rows of its own."""
    if "norm" in name or name.endswith(("proj.bias", "fc2.bias")):
        return [[((0,), tensor)]] * ranks
    axis = int(name.endswith(("proj.weight", "fc2.weight")))
    chunks = tensor.chunk(ranks * (1 + ("fc1" in name)), axis)
    pieces = [
        (tuple(i * chunk.shape[axis] * (dim == axis) for dim in range(chunk.dim())), chunk.clone())
        for i, chunk in enumerate(chunks)
    ]
    return [pieces[rank::ranks] for rank in range(ranks)]


FUSED_NORMS = ("self_attention.linear_qkv.layer_norm", "mlp.linear_fc1.layer_norm")


def megatron(run, step, model, *, common_file=True, **options):
    """The format torch_dist, from two tensor ranks. Since 0.19 it has no common file."""
    folder, args = run / f"iter_{step:07}", megatron_args(model, step, options)
    common = {"args": args, "iteration": step}
    state = megatron_state(model, args, FUSED_NORMS)
    if model.config.tie_word_embeddings:
        del state["output_layer.weight"]
    state["optimizer.state.exp_avg.output_layer.weight"] = torch.ones(4, 2)
    entries, places, shards = {}, {}, [io.BytesIO(), io.BytesIO()]

    def store(rank, index, value):
        start, content = shards[rank].tell(), io.BytesIO()
        torch.save(value, content)
        size = shards[rank].write(content.getvalue())
        places[index] = _StorageInfo(f"__{rank}_0.distcp", start, size)

    for name, tensor in state.items():
        words, shape, layer = name.split("."), tensor.shape, ()
        if words[1] == "layers":
            layer, shape = (int(words.pop(2)),), (args.num_layers, *shape)
        key, properties = ".".join(words), meta.TensorProperties(tensor.dtype)
        entries[key] = meta.TensorStorageMetadata(properties, torch.Size(shape), [])
        for rank, pieces in enumerate(megatron_pieces(name, tensor, 2)):
            for corner, piece in pieces:
                if (index := meta.MetadataIndex(key, (*layer, *corner))) not in places:
                    store(rank, index, piece[None] if layer else piece)
    objects = {"rng_state/shard_0.0_1.2": [{"state": torch.ones(2)}]}
    for key, value in (
        objects | ({} if common_file else {"common_state/shard_0_1": [common]})
    ).items():
        entries[key] = meta.BytesStorageMetadata()
        store(0, meta.MetadataIndex(key), value)
    folder.mkdir(parents=True)
    written = [write(folder / "common.pt", common)] if common_file else []
    contents = {f"__{rank}_0.distcp": shard.getvalue() for rank, shard in enumerate(shards)}
    contents[".metadata"] = pickle.dumps(meta.Metadata(entries, storage_data=places))
    for name, content in contents.items():
        (folder / name).write_bytes(content)
        written.append(folder / name)
    write(run / "latest_checkpointed_iteration.txt", str(step))
    return [*written, write(folder / "metadata.json", '{"sharded_backend": "torch_dist"}')]


def megatron_ranks(run, step, model, *, tensor=2, pipeline=1, virtual=1, **options):
    """The format torch. Each stage numbers its layers from 0."""
    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    args, written = megatron_args(model, step, sizes | options), []
    state = megatron_state(model, args, ("input_layernorm", "pre_mlp_layernorm"))
    last, depth = pipeline * virtual - 1, args.num_layers // (pipeline * virtual)
    for rank, stage in itertools.product(range(tensor), range(pipeline)):
        chunks = [{"decoder.layers.0.mlp.linear_fc1._extra_state": None} for _ in range(last + 1)]
        for name, whole in state.items():
            words, chunk = name.split("."), 0 if name.startswith("embedding") else last
            if words[1] == "layers":
                chunk, words[2] = int(words[2]) // depth, str(int(words[2]) % depth)
            own = [piece for _, piece in megatron_pieces(name, whole, tensor)[rank]]
            chunks[chunk][".".join(words)] = torch.cat(own)
        saved = {"args": args, "iteration": step, "optimizer": adam_state()}
        for index, chunk in enumerate(chunks[stage::pipeline]):
            saved[f"model{index}" if virtual > 1 else "model"] = chunk
        name = f"mp_rank_{rank:02}" + f"_{stage:03}" * (pipeline > 1)
        written.append(write(run / f"iter_{step:07}/{name}/model_optim_rng.pt", saved))
    return [*written, write(run / "latest_checkpointed_iteration.txt", str(step))]


def torchtitan(run, step, model, *, version="0.4"):
    in_layer = {
        "attention_norm": "input_layernorm",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.wo": OUT,
        "ffn_norm": "post_attention_layernorm",
        "feed_forward.w2": DOWN,
    }
    if version == "0.4":
        in_layer["attention.qkv_linear.wqkv"] = grouping(model)
        in_layer["feed_forward.w13"] = (lambda *parts: torch.stack(parts), GATE, UP)
    else:
        prefix = "attention.qkv_linear" if version == "0.3" else "attention"
        in_layer |= {f"{prefix}.wq": Q, f"{prefix}.wk": K, f"{prefix}.wv": V}
        in_layer |= {"feed_forward.w1": GATE, "feed_forward.w3": UP}
    outer = outer_names("tok_embeddings", "norm", "output" if version == "0.2" else "lm_head")
    state = state_of(model, outer, "layers", in_layer, pair=model.config.model_type == "llama")
    state |= {"optimizer": adam_state(), "train_state": {"step": step, "ntokens_seen": 5 * step}}
    return save_shards(run / f"checkpoint/step-{step}", state)


def olmo_core(run, step, model, *, attention=(), block=(), tokenizer=None, **options):
    config, folder = model.config, run / f"step{step}"
    is_reordered = config.model_type.startswith("olmo")
    norms = ("input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm")
    in_layer = {
        **dict(zip(("attention_norm", "feed_forward_norm"), norms[is_reordered:], strict=False)),
        "attention.w_q": Q,
        "attention.w_k": K,
        "attention.w_v": V,
        "attention.w_out": OUT,
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "feed_forward.w1": GATE,
        "feed_forward.w3": UP,
        "feed_forward.w2": DOWN,
    }
    outer = outer_names("embeddings", "lm_head.norm", "lm_head.w_out")
    norm = {"name": "rms", "eps": config.rms_norm_eps, "bias": False}
    mixer = {
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "bias": False,
        "rope": {"name": "default", "theta": 300},
        "qk_norm": None if config.model_type == "llama" else norm,
    } | dict(attention)
    settings = {
        "d_model": config.hidden_size,
        "vocab_size": VOCABULARY,
        "n_layers": config.num_hidden_layers,
        "block": {
            "name": "reordered_norm" if is_reordered else "default",
            "sequence_mixer": mixer,
            "layer_norm": norm,
            "feed_forward": {"hidden_size": config.intermediate_size, "bias": False},
        }
        | dict(block),
        "lm_head": {"layer_norm": norm, "bias": False},
    }
    dataset = {"sequence_length": 96, "tokenizer": {"identifier": tokenizer}}
    experiment = {"model": settings | options, "dataset": dataset}
    counters = {"global_step": step, "global_train_tokens_seen": step * TOKENS_PER_STEP}
    state = state_of(model, outer, "blocks", in_layer, pair=mixer["rope"].get("name") == "complex")
    return [
        write(folder / "train/rank0.pt", counters | {"rng": torch.ones(2)}),
        *save_shards(folder / "model_and_optim", {"model": state, "optim": adam_state()}),
        write(folder / ".metadata.json", '{"version": "3.0.0", "ephemeral": false}'),
        write(folder / "config.json", json.dumps(experiment)),
    ]


def verl(run, step, model, *, mesh=(3,)):
    """The last axis of the mesh shards, unevenly if it is 3. An axis before it replicates."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    folder, ranks, by_rank = run / f"global_step_{step}/actor", torch.Size(mesh).numel(), []
    placements = [*(Replicate() for _ in mesh[1:]), Shard(0)]
    for rank in range(ranks):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        try:
            devices, state = init_device_mesh("cpu", mesh), {}
            for name, whole in model.state_dict().items():
                own = whole.chunk(mesh[-1])[rank % mesh[-1]].clone()
                state[name] = DTensor.from_local(
                    own, devices, placements, shape=whole.shape, stride=whole.stride()
                )
            contents = {"model": state, "optim": adam_state(), "extra_state": {"x": torch.ones(1)}}
            name = f"world_size_{ranks}_rank_{rank}.pt"
            by_rank.append([write(folder / f"{k}_{name}", each) for k, each in contents.items()])
        finally:
            torch.distributed.destroy_process_group()
    # Rank 0 does not wait for the others.
    configs = [
        write(folder / "huggingface/config.json", model.config.to_json_string()),
        write(folder / "fsdp_config.json", json.dumps({"FSDP_version": 2, "world_size": ranks})),
    ]
    write(folder.parent / "data.pt", {"sampler_state": {"generator": torch.ones(2)}})
    write(run / "latest_checkpointed_iteration.txt", str(step))
    return [*by_rank[0], *configs, *(files[0] for files in by_rank[1:])]


def litgpt(run, step, model, *, name=None, old=False, arguments=(), **options):
    config, folder = model.config, run / (name or f"step-{step:08}")
    in_layer = {
        "norm_1": "input_layernorm",
        **({"attn.attn": grouping(model)} if old else {"attn.qkv": (flat, Q, K, V)}),
        "attn.norm_q": "self_attn.q_norm",
        "attn.norm_k": "self_attn.k_norm",
        "attn.proj": OUT,
        "norm_2": "post_attention_layernorm",
        "mlp.fc_1": GATE,
        "mlp.fc_2": UP,
        "mlp.proj": DOWN,
    }
    outer = outer_names("transformer.wte", "transformer.ln_f", "lm_head")
    pair = options.get("rope_interleave", False)
    state = state_of(model, outer, "transformer.h", in_layer, pair=pair)
    settings = {
        "n_embd": config.hidden_size,
        "n_layer": config.num_hidden_layers,
        "n_head": config.num_attention_heads,
        "n_query_groups": config.num_key_value_heads,
        "head_size": config.head_dim,
        "intermediate_size": config.intermediate_size,
        "norm_eps": config.rms_norm_eps,
        "rope_base": 300,
        "block_size": 96,
        "padded_vocab_size": VOCABULARY,
        "vocab_size": 300,
        "mlp_class_name": "LLaMAMLP",
        "norm_class_name": "RMSNorm",
        "rotary_percentage": 1.0,
        "parallel_residual": False,
        "bias": False,
    }
    saved = {
        "model": {"_orig_mod." * old + key: each for key, each in state.items()},
        "optimizer": adam_state(),
        "train_dataloader": torch.utils.data.DataLoader([torch.ones(2)]),
        "iter_num": 2 * step,  # two ranks take two micro-batches of two each
        "step_count": step,
    }
    given = {"train": {"global_batch_size": 8, "micro_batch_size": 2}, "devices": "auto"}
    return [
        write(folder / "lit_model.pth", saved),
        write(folder / "hyperparameters.yaml", yaml.dump(given | dict(arguments))),
        write(folder / "model_config.yaml", yaml.dump(settings | options)),
    ]


def torchtune(run, step, model, *, lora=False):
    from safetensors.torch import save_file

    folder, state = run / f"epoch_{step}", model.state_dict()
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(state)}
    folder.mkdir(parents=True)
    written = [folder / name for name in sorted(set(shards.values()))]
    for path in written:
        save_file({name: each for name, each in state.items() if shards[name] == path.name}, path)
    written += [write(folder / "model.safetensors.index.json", json.dumps({"weight_map": shards}))]
    if lora:
        module = "base_model.model.model.layers.0.self_attn.q_proj"
        adapter = {
            f"{module}.lora_A.weight": torch.ones(2, 24),
            f"{module}.lora_B.weight": torch.ones(48, 2),
        }
        settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
        write(folder / "adapter_model.pt", adapter)
        save_file(adapter, folder / "adapter_model.safetensors")
        write(folder / "adapter_config.json", json.dumps(settings))
    write(run / "recipe_state/recipe_state.pt", {"epochs_run": step, "seed": torch.ones(1)})
    return [*written, write(folder / "config.json", model.config.to_json_string())]


WRITERS = {
    "megatron": megatron,
    "megatron 0.19": partial(megatron, common_file=False),
    "megatron ranks": partial(megatron_ranks, pipeline=2),
    "torchtitan": torchtitan,
    "olmo_core": olmo_core,
    "verl": verl,
    "litgpt": litgpt,
    "torchtune": torchtune,
}
