"""CLIP and classifiers, on inputs made here, against transformers and plain implementations."""

import argparse
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from sklearn.metrics import f1_score

from ckpteval.config.project import Project
from ckpteval.control.look import lookup
from ckpteval.core.errors import UserError
from ckpteval.results.analysis.flips import flips_between
from ckpteval.worker.engine import images as image_cache
from support.inprocess import CONFIG, evaluate
from support.models import SENTENCES, save_model, tiny_tokenizer
from support.plain_layers import attention, random_weights


@pytest.fixture
def images(project):
    generator = np.random.default_rng(0)
    made = []
    for i in range(12):
        blocks = generator.integers(256, size=(2, 2, 3), dtype=np.uint8)
        made.append(
            Image.fromarray(blocks).resize((20 + i, 30 - i)).convert("L" if i == 3 else "RGB")
        )
        made[-1].save(project.write(f"data/{i}.png", ""))
    rows = [
        {"file": f"{i}.png", "y": i % 6, "caption": f"{SENTENCES[i % 6]} {i}"} for i in range(12)
    ]
    project.write_rows("data/rows.jsonl", rows)
    return made


IMAGE = {"data": "data/rows.jsonl", "image": "file"}
CLASSES = ["cat", "dog", "rain", "book", "sum", "bread"]
CLIP_TASKS = {
    "z": IMAGE
    | {"type": "zero_shot", "label": "y", "classes": CLASSES, "templates": ["a {c}", "{} here"]},
    "r": IMAGE | {"type": "retrieval", "caption": "caption"},
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def save_clip(folder, seed=0):
    torch.manual_seed(seed)
    text = TOWER | {"vocab_size": 320, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 1}
    vision = TOWER | {"image_size": 16, "patch_size": 8}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    )
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    for part in (model, processor, tiny_tokenizer("<s> $A </s>")):
        part.save_pretrained(folder)
    return model.eval(), processor


def test_a_transformers_clip(project, images, monkeypatch):
    save_clip("runs/a/checkpoint-2", seed=1)
    model, processor = save_clip("runs/a/checkpoint-1")
    decoded, decode = [], image_cache._decoded
    monkeypatch.setattr(image_cache, "_decoded", lambda *given: decoded.append(1) or decode(*given))
    project.configure(tasks=CLIP_TASKS)
    evaluate()
    assert len(decoded) == 12, project.table("status")

    def run(texts, **options):
        tokenizer = tiny_tokenizer("<s> $A </s>")
        tokenizer.pad_token = "</s>"
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model(**inputs, **processor(images, return_tensors="pt"), **options)

    output = run([f"{SENTENCES[i % 6]} {i}" for i in range(12)], return_loss=True)
    assert project.values("r", "loss")[1] == pytest.approx(output.loss.item(), rel=1e-5)
    for way, logits in (
        ("image_to_text", output.logits_per_image),
        ("text_to_image", output.logits_per_text),
    ):
        for k in (1, 5, 10):
            found = (logits.topk(k).indices == torch.arange(12)[:, None]).sum().item()
            assert project.values("r", f"{way}_recall_at_{k}")[1] == pytest.approx(found / 12)
    output = run([text for name in CLASSES for text in (f"a {name}", f"{name} here")])
    cosines = output.image_embeds @ F.normalize(output.text_embeds.view(6, 2, -1).mean(1)).T
    assert [sample["predicted"] for sample in project.samples("a", 1, "z")] == cosines.argmax(
        1
    ).tolist()
    top5 = (cosines.argmin(1) != torch.arange(12) % 6).float().mean().item()
    assert project.values("z", "top5_acc")[1] == pytest.approx(top5)

    loaded = Project.load(CONFIG)
    (curve,) = lookup(loaded).curves_named("z/acc", ["a"])
    (flip,) = flips_between(loaded, curve.points, (np.zeros(12), np.eye(12)[7]), 1)
    assert (flip.text["image"][-5:], flip.text["its class"]) == ("7.png", "a dog")
    assert flip.text["a answered"] == CLASSES[cosines[7].argmax()]


def test_images_beyond_the_memory_bound_are_decoded_again(project, images):
    from ckpteval.tasks.images import digest_of_image
    from ckpteval.tasks.requests import Picture

    files = [project.root / f"data/{i}.png" for i in range(12)]
    wanted, calls = [Picture(str(f), digest_of_image(f.read_bytes())) for f in files], []
    cache = image_cache.ImageCache(mem_mb=4)  # a quarter of it holds five of these
    for _ in range(2):
        cache.pixels(wanted, lambda image: calls.append(1) or torch.zeros(50_000), "kind")
    assert len(calls) == 12 + 7


def test_images_count_by_content_and_a_bad_one_is_named(project, images):
    save_clip("runs/a/checkpoint-1")
    project.configure(tasks={"r": CLIP_TASKS["r"]})
    evaluate()
    os.rename("data", "moved")
    project.configure(tasks={"r": CLIP_TASKS["r"] | {"data": "moved/rows.jsonl"}})
    assert evaluate() == []
    project.write("moved/5.png", (project.root / "moved/5.png").read_bytes()[:80])
    evaluate()
    assert "moved/5.png cannot be read" in project.states("r", "reason")[1]
    project.write("moved/5.png", "no image")
    with pytest.raises(
        UserError, match=r"rows\.jsonl, line 6: the image moved/5\.png cannot be read"
    ):
        evaluate()


def test_a_graphcore_clip_of_another_size(project, images):
    def tower(prefix, width):
        shapes = {"attn.in_proj_weight": (3 * width, width), "attn.in_proj_bias": (3 * width,)}
        sizes = {
            "attn.out_proj": (width, width),
            "mlp.c_fc": (4 * width, width),
            "mlp.c_proj": (width, 4 * width),
        }
        for name, shape in (sizes | {"ln_1": (width,), "ln_2": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return {f"{prefix}transformer.resblocks.0.{name}": shape for name, shape in shapes.items()}

    shapes = {
        "visual.conv1.weight": (128, 3, 6, 6),
        "visual.class_embedding": (128,),
        "visual.proj": (128, 4),
    }
    shapes |= {
        "visual.positional_embedding": (5, 128),
        "positional_embedding": (60, 8),
        "logit_scale": (),
    }
    shapes |= {
        "token_embedding.weight": (515, 8),
        "text_projection": (8, 4),
        "image_fea_queue": (3, 4),
    }
    for name, width in (("visual.ln_pre", 128), ("visual.ln_post", 128), ("ln_final", 8)):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    w = random_weights(shapes | tower("visual.", 128) | tower("", 8))
    config = {
        "embed_dim": 4,
        "vision_width": 128,
        "vision_layers": 1,
        "vision_patch_size": 6,
        "vision_heads": 8,
    }
    config |= {
        "image_resolution": 12,
        "transformer_width": 8,
        "transformer_heads": 2,
        "transformer_layers": 1,
    }
    saved = {
        "model_state_dict": w,
        "config": argparse.Namespace(context_length=60, vocab_size=515, **config),
    }
    torch.save(saved, project.write("out/CLIP_epoch_3.pt", ""))
    project.write("bpe.txt", "#version\nx y</w>\n")
    colours = [(255, 0, 40), (10, 200, 90)]
    for i, colour in enumerate(colours):
        Image.new("RGB", (30, 17), colour).save(f"data/{i}.png")
    project.write_rows(
        "data/rows.jsonl",
        [{"file": "0.png", "caption": "XY"}, {"file": "1.png", "caption": "a &amp;amp;"}],
    )
    source = {"path": "out", "model": {"tokenizer": "bpe.txt"}}
    project.configure(checkpoints=[source], tasks={"r": CLIP_TASKS["r"]})
    evaluate()

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def block(x, prefix, causal):
        name = f"{prefix}transformer.resblocks.0."

        def linear(x, layer):
            return F.linear(x, w[f"{name}{layer}weight"], w[f"{name}{layer}bias"])

        mixed = attention(*linear(norm(x, f"{name}ln_1"), "attn.in_proj_").chunk(3, 1), 2, causal)
        x = x + linear(mixed, "attn.out_proj.")
        inner = linear(norm(x, f"{name}ln_2"), "mlp.c_fc.")
        return x + linear(inner * (1.702 * inner).sigmoid(), "mlp.c_proj.")

    def of_image(colour):
        mean, deviation = torch.tensor(
            [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]]
        )
        patch = w["visual.conv1.weight"].sum((2, 3)) @ (
            (torch.tensor(colour) / 255 - mean) / deviation
        )
        x = (
            torch.stack([w["visual.class_embedding"], *[patch] * 4])
            + w["visual.positional_embedding"]
        )
        return (
            norm(block(norm(x, "visual.ln_pre"), "visual.", False)[0], "visual.ln_post")
            @ w["visual.proj"]
        )

    def of_text(ids):
        x = w["token_embedding.weight"][ids] + w["positional_embedding"][: len(ids)]
        return norm(block(x, "", True)[-1], "ln_final") @ w["text_projection"]

    texts = [[513, 512, 514], [513, 256 + ord("a") - 33, 256 + ord("&") - 33, 514]]
    pair = (
        F.normalize(torch.stack(list(each)))
        for each in (map(of_image, colours), map(of_text, texts))
    )
    logits = w["logit_scale"].exp() * next(pair) @ next(pair).T
    loss = sum(F.cross_entropy(each, torch.arange(2)) for each in (logits, logits.T)) / 2
    assert project.values("r", "loss") == {3: pytest.approx(loss.item(), abs=1e-5)}, project.table(
        "status"
    )


NAMES = {0: "NO", 1: "MAYBE", 2: "YES"}


@pytest.mark.parametrize("kind", ["text", "pair", "image"])
def test_classifiers(project, images, kind):
    torch.manual_seed(1)
    sizes = TOWER | {"id2label": NAMES, "initializer_range": 0.5}
    labels, tokenizer = [i % 3 for i in range(12)], tiny_tokenizer()
    texts = [SENTENCES[i % 6][i:] for i in range(12)]
    rows = [{"file": f"{i}.png", "s": texts[i], "y": NAMES[labels[i]].lower()} for i in range(12)]
    project.write_rows("data/rows.jsonl", rows)
    if kind == "image":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
        )
        reader, task = transformers.ViTImageProcessorPil(size=16), {"image": "file"}
        inputs = [reader(image.convert("RGB"), return_tensors="pt") for image in images]
    else:
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=320, **sizes)
        )
        second = {"text_pair": "the {{ file }}"} if kind == "pair" else {}
        reader, task = tokenizer, {"text": "s", "max_length": 20} | second
        pairs = ((row["s"], f"the {row['file']}" if second else None) for row in rows)
        inputs = [
            reader(*pair, truncation=True, max_length=20, return_tensors="pt") for pair in pairs
        ]
    for part in (model, reader):
        part.save_pretrained("runs/a/checkpoint-1")
    project.configure(
        tasks={"t": {"type": "classification", "data": "data/rows.jsonl", "label": "y"} | task}
    )
    evaluate()
    logits = torch.cat([model.eval()(**each).logits for each in inputs])
    predicted = logits.argmax(1).numpy()
    assert project.values("t", "acc") == {1: pytest.approx(np.mean(predicted == labels))}, (
        project.table("status")
    )
    assert project.values("t", "macro_f1")[1] == pytest.approx(
        f1_score(labels, predicted, average="macro")
    )
    assert math.isclose(
        project.values("t", "loss")[1],
        F.cross_entropy(logits, torch.tensor(labels)).item(),
        rel_tol=1e-4,
    )
    assert ("truncated" in project.states("t", "reason")[1]) == (kind != "image")


def test_a_task_that_does_not_suit_a_model_says_so(project, images):
    save_model("runs/lm/checkpoint-1")
    save_clip("runs/clip/checkpoint-1")
    tasks = {
        "text": {"type": "perplexity", "data": "data/rows.jsonl", "text": "caption"},
        "classes": IMAGE | {"type": "classification", "label": "y"},
        "sums": {"type": "arithmetic"},
        "r": CLIP_TASKS["r"],
    }
    project.configure(tasks=tasks)
    evaluate()
    reasons = {(row["run"], row["task"]): row["reason"] for row in project.table("status")}
    assert [key for key, reason in reasons.items() if not reason] == [("clip", "r"), ("lm", "text")]
    for (run, task), reason in reasons.items():
        assert not reason or reason.startswith(f'the {tasks[task]["type"]} task "{task}" needs')
        assert not reason or task == "sums" or ("Llama" if run == "lm" else "CLIPModel") in reason
    sources = [{"path": "runs/lm", "tasks": "text"}, {"path": "runs/clip", "tasks": "r"}]
    project.configure(checkpoints=sources, tasks=tasks)
    evaluate()
    assert [row["state"] for row in project.table("status")] == ["done", "done"]
