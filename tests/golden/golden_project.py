"""A project with every task type and every layout, whose digests are the same on any machine.

Weights are whole multiples of 1/256 from NumPy's frozen generator, since torch's random numbers
depend on the CPU. Configs and tokenizers are spelled out, since libraries add fields to theirs.
"""

import argparse
import base64
import json
import string
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from ckpteval.training import Checkpointer
from support import models, savers
from support.models import CHAT_TEMPLATE, SENTENCES

TABLES = ("metrics", "summary", "status", "runs", "best", "leaderboard")
KEYS = ("task_key", "outputs_key", "examples_key", "inputs")
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = TOWER | {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 1}
LLAMA = TEXT | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 256,
}
BERT = TEXT | {
    "model_type": "bert",
    "architectures": ["BertForSequenceClassification"],
    "id2label": {"0": "no", "1": "maybe", "2": "yes"},
}
CLIP = {
    "model_type": "clip",
    "architectures": ["CLIPModel"],
    "projection_dim": 8,
    # With this end token, CLIP pools at the highest id, so the tokenizer need not add one.
    "text_config": TEXT | {"eos_token_id": 2},
    "vision_config": TOWER | {"image_size": 16, "patch_size": 8},
}

ROWS = {"data": "rows.jsonl"}
PROMPTED = ROWS | {"prompt": "start"}
WRITTEN = PROMPTED | {"type": "generation", "target": "next", "max_new_tokens": 6, "stop": ["."]}
LANGUAGE_TASKS = {
    "text": ROWS | {"type": "perplexity"},
    "windows": ROWS | {"type": "perplexity", "max_length": 16, "limit": 3},
    "answer": PROMPTED | {"type": "completion", "target": "next"},
    "chat": PROMPTED | {"type": "completion", "target": "next", "chat": True, "system": "Go on."},
    "turns": ROWS | {"type": "completion", "messages": "messages", "limit": 3},
    "quiz": PROMPTED
    | {"type": "multiple_choice", "choices": "options", "answer": "label"}
    | {"fewshot": {"count": 2, "sampler": "random"}},
    "greedy": WRITTEN | {"metrics": ["f1", "rouge_l", "bleu", "chrf", "wer", "cer"]},
    "sampled": WRITTEN | {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 7},
    "harness": {"type": "lm_eval", "include_path": "tasks", "tasks": ["pick"], "num_fewshot": 1},
    "function": {"type": "python", "function": "own.py:evaluate", "options": {"rows": 4}},
    "script": {
        "type": "command",
        "command": ["sh", "own.sh", "{{ checkpoint }}", "{{ metrics_file }}"],
    },
}
OTHER_TASKS = {
    "classes": ROWS | {"type": "classification", "text": "text", "label": "label"},
    "zero_shot": ROWS
    | {"type": "zero_shot", "image": "image", "label": "label"}
    | {"classes": ["cat", "dog", "rain"], "templates": ["a {c}", "one {c} here"]},
    "retrieval": ROWS | {"type": "retrieval", "image": "image", "caption": "text"},
    "sums": {"type": "arithmetic", "split": "train"},
    "logged": {"type": "logged"},
}
TASKS = LANGUAGE_TASKS | OTHER_TASKS

FUNCTION = """import random
def evaluate(ctx):
    rows = ctx.state_dict["lm_head.weight"][: ctx.options["rows"]]
    return {"row_sum": rows.sum(1).tolist(), "draw": random.random()}
"""
SCRIPT = 'echo "{\\"bytes\\": $(wc -c < "$1/config.json")}" > "$2"\n'


def weights(shapes, seed=0):
    draw = np.random.RandomState(seed).randint
    return {
        name: torch.tensor(draw(-128, 129, tuple(shapes[name])) / 256, dtype=torch.float32)
        for name in sorted(shapes)
    }


def model_of(config=LLAMA, seed=0):
    kind = getattr(transformers, config["architectures"][0])
    model = kind(kind.config_class.from_dict(json.loads(json.dumps(config)))).eval()
    model.load_state_dict(weights({k: v.shape for k, v in model.state_dict().items()}, seed))
    return model


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def write_config_and_tokenizer(folder, config=LLAMA):
    """The tokenizer adds no start token, and merges only a space with the character after it."""
    merges = [["Ġ", each] for each in string.ascii_letters + string.digits]
    tokens = ["<s>", "</s>", *sorted(ByteLevel.alphabet()), *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": tokens[i], "special": True} | flags for i in (0, 1)],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    write_json(f"{folder}/config.json", config)
    write_json(f"{folder}/tokenizer.json", tokenizer)
    write_json(
        f"{folder}/tokenizer_config.json", special | {"tokenizer_class": "PreTrainedTokenizerFast"}
    )
    Path(folder, "chat_template.jinja").write_text(CHAT_TEMPLATE)


def save_pretrained(folder, config=LLAMA, seed=0):
    write_config_and_tokenizer(folder, config)
    save_file(model_of(config, seed).state_dict(), f"{folder}/model.safetensors", {"format": "pt"})


def save_trainer(run):
    savers.trainer(run)
    for folder in run.glob("checkpoint-*"):
        write_config_and_tokenizer(folder)
        (folder / "generation_config.json").unlink()
        # The real arguments have a path, and fields that depend on the version of transformers.
        torch.save(argparse.Namespace(learning_rate=0.0, seed=42), folder / "training_args.bin")


def save_adapter(run):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    write_json(run / "checkpoint-1/adapter_config.json", config)
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{layer}.lora_A.weight": (2, 16), f"{layer}.lora_B.weight": (16, 2)}
    save_file(weights(shapes), run / "checkpoint-1/adapter_model.safetensors")


def save_own(run):
    checkpointer = Checkpointer(run, savers.Wrapper(model_of()), args={"lr": 0.5})
    checkpointer.step = 3
    checkpointer.save()


def save_distributed(run):
    dcp.save({"model": model_of().state_dict(), "step": 5}, checkpoint_id=run / "step_5")


def save_deepspeed(run):
    """The file that holds the weights below ZeRO-3. DeepSpeed itself is in the slow tests."""
    (run / "global_step7").mkdir(parents=True)
    saved = {"module": model_of().state_dict(), "global_steps": 7, "dp_world_size": 1}
    torch.save(saved, run / "global_step7/mp_rank_00_model_states.pt")
    (run / "latest").write_text("global_step7")


def save_mistral(run):
    folder = run / "checkpoints/checkpoint_000010/consolidated"
    sizes = {"dim": 8, "n_layers": 1, "head_dim": 4, "hidden_dim": 12, "n_heads": 2}
    sizes |= {"n_kv_heads": 1, "norm_eps": 1e-5, "vocab_size": 266, "rope_theta": 500.0}
    write_json(folder / "params.json", sizes)
    vocabulary = [
        {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)
    ]
    config = {"pattern": r"\s?\S+|\s+", "default_vocab_size": 266, "default_num_special_tokens": 10}
    write_json(folder / "tekken.json", {"config": config | {"version": "v3"}, "vocab": vocabulary})
    layer = {"attention.wq": (8, 8), "attention.wk": (4, 8), "attention.wv": (4, 8)}
    layer |= {"attention.wo": (8, 8), "attention_norm": (8,), "ffn_norm": (8,)}
    layer |= {"feed_forward.w1": (12, 8), "feed_forward.w2": (8, 12), "feed_forward.w3": (12, 8)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"tok_embeddings": (266, 8), "output": (266, 8), "norm": (8,)}
    tensors = weights({f"{name}.weight": shape for name, shape in shapes.items()})
    save_file(tensors, folder / "consolidated.safetensors")
    (run / "metrics.train.jsonl").write_text('{"step": 10, "loss": 2.5, "lr": 0.001}\n')


def save_grok(run):
    block = {f"self_attn.attn_heads.{h}.W{x}.weight": (4, 8) for h in (0, 1) for x in "qkv"}
    block |= {f"{n}_norm.{p}": (8,) for n in ("self_attn", "ffn") for p in ("weight", "bias")}
    block |= {"self_attn.Wo.weight": (8, 8), "ffn.ffn.0.weight": (32, 8)}
    block |= {"ffn.ffn.2.weight": (8, 32)}
    shapes = {f"decoder.blocks.0.{name}": shape for name, shape in block.items()}
    shapes |= {"embedding.weight": (239, 8), "linear.weight": (239, 8), "position_encoding": (9, 8)}
    settings = {"n_layers": 1, "n_heads": 2, "d_model": 8, "max_context_len": 9}
    settings |= {"non_linearity": "relu", "math_operator": "/", "train_data_pct": 0.1}
    run.mkdir()
    torch.save({"state_dict": weights(shapes), "hyper_parameters": settings}, run / "epoch_4.ckpt")


# Each of these runs has the base's architecture and tokenizer.
WRITERS = {
    "trainer": save_trainer,
    "adapter": save_adapter,
    "own": save_own,
    "distributed": save_distributed,
    "deepspeed": save_deepspeed,
    "accelerate": savers.accelerate,
    "lightning": savers.lightning,
    "epoch_files": savers.SAVERS["epoch files"],
    "safetensors": savers.SAVERS["safetensors"],
    "legacy": savers.SAVERS["legacy"],
    "vall_e": savers.SAVERS["vall-e pth"],
}


def write_data(project):
    rows = []
    for i, text in enumerate(SENTENCES):
        first, second, third, *_ = text.split()
        start = f"{first} {second}"
        turns = [{"role": "user", "content": start}, {"role": "assistant", "content": third}]
        rows.append(
            {"text": text, "start": start, "next": third, "options": ["the", "a dog", third]}
            | {"label": i % 3, "image": f"{i}.ppm", "messages": turns}
        )
        pixels = np.random.RandomState(i).randint(0, 256, (2, 2, 3)).repeat(8, 0).repeat(8, 1)
        project.write(f"{i}.ppm", b"P6 16 16 255\n" + pixels.astype(np.uint8).tobytes())
    project.write_rows("rows.jsonl", rows)
    project.write("own.py", FUNCTION)
    project.write("own.sh", SCRIPT)
    pick = {"task": "pick", "dataset_path": "json", "test_split": "test", "doc_to_text": "start"}
    pick |= {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "label"}
    pick |= {"dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"}}
    pick |= {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}], "metadata": {"version": 1}}
    write_json("tasks/pick.yaml", pick)


def write_project(project):
    """The project must be the working directory."""
    write_data(project)
    save_pretrained("base")
    for step in (1, 2):
        save_pretrained(f"runs/language/checkpoint-{step}", seed=step)
    save_pretrained("runs/classifier/checkpoint-1", BERT)
    save_pretrained("runs/clip/checkpoint-1", CLIP)
    processor = {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16}
    write_json("runs/clip/checkpoint-1/preprocessor_config.json", processor)
    save_grok(project.root / "runs/grok")
    save_mistral(project.root / "runs/mistral")
    with (
        mock.patch.object(savers, "tiny_model", model_of),
        mock.patch.object(models, "tiny_model", model_of),
    ):
        for name, write in WRITERS.items():
            write(project.root / "layouts" / name)
    tasks_of = {
        "language": list(LANGUAGE_TASKS),
        "classifier": ["classes"],
        "clip": ["zero_shot", "retrieval"],
        "grok": ["sums"],
        "mistral": ["windows", "logged"],
    }
    sources = [{"path": f"runs/{run}", "tasks": tasks} for run, tasks in tasks_of.items()]
    layouts = {"path": "layouts", "settle": 0, "model": {"base": "base"}}
    project.configure(
        checkpoints=[*sources, layouts | {"tasks": ["windows", "logged"]}],
        tasks=TASKS,
        primary="windows/loss",
    )


def stored_results(project):
    """Each result's keys, digests and samples, by its run, step and task."""
    found = {}
    steps = project.output.rglob("eval-results-*")
    for file in (file for step in steps for file in step.glob("*/result.json")):
        result, samples = json.loads(file.read_text()), file.with_name("samples.jsonl")
        lines = samples.read_bytes().splitlines() if samples.exists() else []
        keys = {
            name: result[name] for name in ("task_key", "outputs_key", "examples_key", "inputs")
        }
        found[f"{result['run']}/{result['step']}/{result['task']}"] = {
            "keys": keys | {"folder": file.parent.resolve().name},
            "samples": [json.loads(line) for line in lines],
        }
    return dict(sorted(found.items()))
