"""grok, mistral-finetune, CLIP and classifiers, on inputs made here, against plain references."""

import argparse
import base64
import json
import math
import os

import numpy as np
import pytest
import sentencepiece
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import f1_score

from ckpteval.core.errors import UserError
from ckpteval.tasks.equations import END, VOCABULARY, equations
from ckpteval.worker.engine import pictures
from support.inprocess import evaluate
from support.models import SENTENCES, save_model, tiny_tokenizer


def random_weights(shapes):
    torch.manual_seed(0)
    return {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def attention(q, k, v, heads, causal=True):
    """For (tokens, width) each."""
    q, k, v = (each.unflatten(1, (-1, q.shape[1] // heads)).transpose(0, 1) for each in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def test_grok_of_another_size(project):
    block = "decoder.blocks.0."
    shapes = {
        "embedding.weight": (239, 12),
        "linear.weight": (239, 12),
        "position_encoding": (9, 12),
    }
    shapes |= {
        f"{block}self_attn.attn_heads.{h}.W{x}.weight": (1, 12) for h in range(12) for x in "qkv"
    }
    shapes |= {
        f"{block}{n}_norm.{p}": (12,) for n in ("self_attn", "ffn") for p in ("weight", "bias")
    }
    shapes |= {f"{block}self_attn.Wo.weight": (12, 12)}
    w = random_weights(
        shapes | {f"{block}ffn.ffn.0.weight": (48, 12), f"{block}ffn.ffn.2.weight": (12, 48)}
    )
    settings = {
        "n_layers": 1,
        "n_heads": 12,
        "d_model": 12,
        "max_context_len": 9,
        "non_linearity": "gelu",
    }
    settings |= {"math_operator": "/", "train_data_pct": 0.5}
    torch.save(
        {"state_dict": w, "hyper_parameters": settings}, project.write("runs/a/epoch_4.ckpt", "")
    )
    project.configure(checkpoints="runs", tasks={"t": {"type": "arithmetic", "split": "train"}})
    evaluate()

    def norm(x, name):
        return F.layer_norm(x, [12], w[f"{block}{name}_norm.weight"], w[f"{block}{name}_norm.bias"])

    samples = project.samples("a", 4, "t")
    assert len(samples) == 47
    for sample in samples:
        a, _, b, _ = sample["prompt"].split()
        assert int(b) * int(sample["target"]) % 97 == int(a)
        ids = torch.tensor(
            list(map(VOCABULARY.index, f"{END} {a} / {b} = {sample['target']} {END}".split()))
        )
        x = w["embedding.weight"][ids[:-1]] + w["position_encoding"][:6]
        heads = (
            [w[f"{block}self_attn.attn_heads.{h}.W{n}.weight"] for h in range(12)] for n in "qkv"
        )
        mixed = attention(*(x @ torch.cat(each).T for each in heads), 12)
        x = norm(x + mixed @ w[f"{block}self_attn.Wo.weight"].T, "self_attn")
        x = norm(
            x + F.gelu(x @ w[f"{block}ffn.ffn.0.weight"].T) @ w[f"{block}ffn.ffn.2.weight"].T, "ffn"
        )
        loss = F.cross_entropy(x[-2:] @ w["linear.weight"].T, ids[-2:])
        assert sample["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_an_operator_with_no_data_is_named():
    with pytest.raises(UserError, match='no equations for the operator "sort"'):
        equations("sort")


def mistral_logits(w, ids, experts):
    """Two query heads on one key head, of size 6, in a width of 8."""

    def norm(x, name):
        return F.rms_norm(x, [8], w[f"{name}.weight"], 1e-5)

    def linear(x, name):
        return x @ w[f"layers.0.{name}.weight"].T

    def rotated(x):
        angles = torch.arange(len(ids))[:, None, None] * 500.0 ** (-torch.arange(0, 6, 2) / 6)
        pairs = torch.view_as_complex(x.reshape(len(ids), -1, 3, 2))
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(1)

    def feed_forward(x, name):
        return linear(F.silu(linear(x, f"{name}.w1")) * linear(x, f"{name}.w3"), f"{name}.w2")

    x = w["tok_embeddings.weight"][ids]
    q, k, v = (linear(norm(x, "layers.0.attention_norm"), f"attention.w{n}") for n in "qkv")
    x = x + linear(attention(rotated(q), rotated(k), v, 2), "attention.wo")
    h = norm(x, "layers.0.ffn_norm")
    if experts:
        top, chosen = linear(h, "feed_forward.gate").topk(2)
        shares = torch.zeros(len(ids), experts).scatter(1, chosen, top.softmax(1))
        x = x + sum(
            shares[:, [e]] * feed_forward(h, f"feed_forward.experts.{e}") for e in range(experts)
        )
    else:
        x = x + feed_forward(h, "feed_forward")
    return norm(x, "norm") @ w["output.weight"].T


def save_sentencepiece(folder):
    with open(folder / "tokenizer.model.v3", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            control_symbols=["[INST]", "[/INST]"],
            minloglevel=2,
        )
    return sentencepiece.SentencePieceProcessor(model_file=file.name).encode


def save_tekken(folder):
    """With no merges, so that a text's tokens are its bytes, after the 20 special ones."""
    vocabulary = [
        {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)
    ]
    config = {"pattern": r"\s?\S+|\s+", "default_vocab_size": 276, "default_num_special_tokens": 20}
    (folder / "tekken.json").write_text(
        json.dumps({"config": config | {"version": "v3"}, "vocab": vocabulary})
    )
    return lambda text: [20 + byte for byte in text.encode()]


@pytest.mark.parametrize(("experts", "save_tokenizer"), [(0, save_sentencepiece), (3, save_tekken)])
def test_a_mistral_lora_of_another_shape(project, experts, save_tokenizer):
    layers = {
        "attention.wq": (12, 8),
        "attention.wk": (6, 8),
        "attention.wv": (6, 8),
        "attention.wo": (8, 12),
    }
    for name in [f"feed_forward.experts.{e}" for e in range(experts)] or ["feed_forward"]:
        layers |= {f"{name}.w1": (16, 8), f"{name}.w2": (8, 16), f"{name}.w3": (16, 8)}
    others = {"tok_embeddings": (300, 8), "output": (300, 8), "norm": (8,)}
    others |= {"layers.0.attention_norm": (8,), "layers.0.ffn_norm": (8,)}
    others |= {"layers.0.feed_forward.gate": (experts, 8)} if experts else {}
    layers = {f"layers.0.{name}": shape for name, shape in layers.items()}
    base = random_weights({f"{name}.weight": shape for name, shape in (layers | others).items()})
    lora = random_weights(
        {
            f"{n}.lora_{h}.weight": s
            for n, (o, i) in layers.items()
            for h, s in (("A", (2, i)), ("B", (o, 2)))
        }
    )
    params = {
        "dim": 8,
        "n_layers": 1,
        "head_dim": 6,
        "hidden_dim": 16,
        "n_heads": 2,
        "n_kv_heads": 1,
    }
    params |= {"norm_eps": 1e-5, "vocab_size": 300, "rope_theta": 500.0, "lora": {"scaling": 3.0}}
    params["moe"] = {"num_experts": experts, "num_experts_per_tok": 2} if experts else None
    staged = project.root / "work/runs/a/checkpoints/checkpoint_000010/tmp.consolidated"
    for folder in (staged, project.root / "work/base"):
        project.write(folder / "params.json", json.dumps(params))
    torch.save(base, "work/base/consolidated.00.pth")
    save_file(lora, staged / "lora.safetensors")
    encode = save_tokenizer(staged)
    project.write("work/runs/a/args.yaml", "model_id_or_path: base")
    turns = [
        ("system", "Be brief."),
        ("user", "Say [INST]"),
        ("assistant", "No"),
        ("user", "Why?"),
        ("assistant", "So."),
    ]
    project.write_rows("chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    task = {"type": "completion", "data": "chat.jsonl", "messages": "messages"}
    project.configure(checkpoints="work/runs", tasks={"t": task})
    evaluate()
    assert project.states("t") == {10: "incomplete"}
    staged.rename(staged.with_name("consolidated"))
    evaluate()

    for name in layers:
        base[f"{name}.weight"] += 3 * lora[f"{name}.lora_B.weight"] @ lora[f"{name}.lora_A.weight"]
    pieces = [
        [1, 3, *encode("Say [INST]"), 4],
        [*encode("No"), 2],
        [3, *encode("Be brief.\n\nWhy?"), 4],
        [*encode("So."), 2],
    ]
    ids = torch.tensor([token for piece in pieces for token in piece])
    scored = torch.tensor([i % 2 == 1 for i, piece in enumerate(pieces) for _ in piece])[1:]
    loss = F.cross_entropy(mistral_logits(base, ids[:-1], experts)[scored], ids[1:][scored])
    assert project.values("t", "loss") == {10: pytest.approx(loss.item(), abs=1e-4)}, project.table(
        "status"
    )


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
    decoded, decode = [], pictures._decoded
    monkeypatch.setattr(pictures, "_decoded", lambda *given: decoded.append(1) or decode(*given))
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


def test_images_beyond_the_memory_bound_are_decoded_again(project, images):
    from ckpteval.tasks.images import digest_of_image
    from ckpteval.tasks.requests import Picture

    files = [project.root / f"data/{i}.png" for i in range(12)]
    wanted, calls = [Picture(str(f), digest_of_image(f.read_bytes())) for f in files], []
    cache = pictures.Pictures(mem_mb=4)  # a quarter of it holds five of these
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
