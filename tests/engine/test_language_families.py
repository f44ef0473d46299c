"""grok and mistral-finetune, on inputs made here, against plain implementations."""

import base64
import json

import pytest
import sentencepiece
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from ckpteval.core.errors import UserError
from ckpteval.tasks.equations import END, VOCABULARY, equations
from support.inprocess import evaluate
from support.models import SENTENCES
from support.plain_layers import attention, random_weights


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
