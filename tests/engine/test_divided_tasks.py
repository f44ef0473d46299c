"""A task that is evaluated in parts gives the same result as one that is evaluated whole."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.base import WholeTask
from support.engine import assert_parts_equal_the_whole
from support.inprocess import evaluate
from support.models import SENTENCES, save_model, tiny_tokenizer
from support.plain_layers import random_weights

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
FOLDER = "runs/a/checkpoint-1"


def save_language_model():
    save_model(FOLDER)


def save_classifier():
    config = transformers.BertConfig(vocab_size=320, num_labels=3, initializer_range=0.5, **TOWER)
    transformers.BertForSequenceClassification(config).save_pretrained(FOLDER)
    tiny_tokenizer().save_pretrained(FOLDER)


def save_clip():
    text = TOWER | {"vocab_size": 320, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 1}
    vision = TOWER | {"image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    for part in (transformers.CLIPModel(config), processor, tiny_tokenizer("<s> $A </s>")):
        part.save_pretrained(FOLDER)


def save_grok():
    layer = {f"self_attn.attn_heads.0.W{x}.weight": (12, 12) for x in "qkv"}
    layer |= {f"{n}_norm.{p}": (12,) for n in ("self_attn", "ffn") for p in ("weight", "bias")}
    layer |= {"self_attn.Wo.weight": (12, 12)}
    layer |= {"ffn.ffn.0.weight": (48, 12), "ffn.ffn.2.weight": (12, 48)}
    shapes = {f"decoder.blocks.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embedding.weight": (239, 12), "linear.weight": (239, 12)}
    shapes |= {"position_encoding": (9, 12)}
    settings = {"n_layers": 1, "n_heads": 1, "d_model": 12, "max_context_len": 9}
    settings |= {"non_linearity": "gelu", "math_operator": "/", "train_data_pct": 0.5}
    content = {"state_dict": random_weights(shapes), "hyper_parameters": settings}
    torch.save(content, "runs/a/epoch_4.ckpt")


DATA = {"data": "rows.jsonl"}
PROMPTED = DATA | {"prompt": "text", "fewshot": {"count": 1}, "max_length": 40}
SAMPLED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 6}
TEXT_METRICS = {"metrics": ["f1", "rouge_l", "bleu", "chrf", "wer", "cer"]}
IMAGES = DATA | {"image": "file", "label": "y", "max_length": 4}
CAPTIONED = DATA | {"image": "file", "caption": "text"}
CASES = {
    "perplexity": (save_language_model, DATA),
    "completion": (save_language_model, PROMPTED | {"target": "word"}),
    "multiple_choice": (save_language_model, PROMPTED | {"choices": "options", "answer": "y"}),
    "generation": (save_language_model, PROMPTED | SAMPLED | TEXT_METRICS | {"targets": "options"}),
    "classification": (save_classifier, DATA | {"text": "text", "label": "y", "max_length": 12}),
    "zero_shot": (save_clip, IMAGES | {"classes": ["cat", "dog", "rain"]}),
    "arithmetic": (save_grok, {"split": "train"}),
}


def test_every_type_is_tested_in_parts_or_goes_whole():
    whole = {name for name, kind in TASK_TYPES.items() if issubclass(kind, WholeTask)}
    assert whole == {"python", "command", "logged", "retrieval", "composite"}
    assert TASK_TYPES.keys() - whole == {*CASES, "lm_eval"}  # test_harness_tasks.py has lm_eval


def prepare(project, kind):
    rows, generator = [], np.random.default_rng(0)
    for i in range(12):
        pixels = generator.integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((16, 16)).save(project.root / f"{i}.png")
        text = SENTENCES[i % 6][i:].strip()
        word = text.split()[1]
        options = ["the", "a dog", f"{word} is"]
        rows.append({"text": text, "word": word, "options": options, "y": i % 3})
        rows[-1]["file"] = f"{i}.png"
    project.write_rows("rows.jsonl", rows)
    save, settings = CASES[kind]
    (project.root / "runs/a").mkdir(parents=True)
    torch.manual_seed(0)
    save()
    project.configure(checkpoints="runs", tasks={"t": {"type": kind} | settings})


@pytest.mark.parametrize("kind", CASES)
def test_two_shuffled_parts_give_the_whole_result(project, monkeypatch, kind):
    prepare(project, kind)
    assert_parts_equal_the_whole(project, monkeypatch)


@pytest.mark.parametrize("kind", ["classification", "zero_shot", "retrieval"])
def test_an_encoders_finished_task_gains_categories_without_weights(project, kind):
    prepare(project, kind.replace("retrieval", "zero_shot"))
    task = {"type": kind} | (CASES[kind][1] if kind in CASES else CAPTIONED)
    project.configure(checkpoints="runs", tasks={"t": task})
    evaluate()
    before, remarks = project.table("metrics"), project.states("t", "reason")
    shutil.rmtree(FOLDER)
    project.configure(checkpoints="runs", tasks={"t": task | {"by": "y"}})
    evaluate()
    assert project.table("metrics")[: len(before)] == before
    assert project.states("t", "reason") == remarks
    name = "loss" if kind == "retrieval" else "acc"
    own = [line[name] for line in project.samples("a", 1, "t") if line["y"] == 2]
    assert len(own) == 4 and project.values("t", f"{name}.2") == {1: pytest.approx(np.mean(own))}


def test_examples_that_depend_on_the_checkpoint_are_made_again_for_the_next(project):
    prepare(project, "zero_shot")
    shutil.move(FOLDER, "runs/a/checkpoint-2")
    save_clip()
    assert len(evaluate()) == 1 and project.all_done()
    together = project.samples("a", 1, "t")
    shutil.rmtree("runs/a/checkpoint-2")
    shutil.rmtree(project.output)
    evaluate()
    assert project.samples("a", 1, "t") == together
