"""Checkpoints that the upstream projects wrote, against the values that they compute."""

import hashlib
import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from ckpteval.tasks.equations import END, VOCABULARY, equations
from support.inprocess import evaluate
from support.models import hub_model
from support.project import ROOT
from support.saved import save

FIXTURES = ROOT.parent / "shared/fixtures"
pytestmark = pytest.mark.skipif(not FIXTURES.is_dir(), reason="no ../shared/fixtures")

EMBED = """
import json, torch
def evaluate(ctx):
    texts = json.load(open("texts.json"))
    ids = ctx.tokenizer(texts, truncation=True, max_length=77)["input_ids"]
    embed = ctx.model.get_text_features
    vectors = [embed(torch.tensor([i])).pooler_output[0].tolist() for i in ids]
    json.dump([ids, vectors], open(ctx.output_dir / "texts.json", "w"))
    return {"texts": len(texts)}
"""


def use(project, fixture, config, **tasks):
    shutil.copytree(
        FIXTURES / fixture, project.root, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    settings = yaml.safe_load((ROOT / f"configs/{config}.yaml").read_text())
    project.configure(**settings | {"tasks": settings["tasks"] | tasks})
    return json.loads((project.root / "expected.json").read_text())


def test_grok(project):
    expected = use(project, "grok", "grok")
    evaluate()
    assert project.all_done()
    rows = {(r["checkpoint"], r["task"], r["metric"]): r for r in project.table("metrics")}
    assert len(rows) == 6 * 4
    for run in expected["runs"].values():
        for each in run["checkpoints"]:
            loss, acc = (rows[each["path"], "validation", metric] for metric in ("loss", "acc"))
            assert int(acc["n"]) == run["val_rows"]
            assert float(loss["value"]) == pytest.approx(each["val_loss"], abs=1e-4)
            correct = float(acc["value"]) * run["val_rows"]
            assert correct == pytest.approx(each["val_correct"], abs=each["val_near_ties"] + 1e-6)
            loss, acc = (float(rows[each["path"], "train", m]["value"]) for m in ("loss", "acc"))
            assert loss == pytest.approx(each["full_train_loss"], abs=1e-4)
            assert 100 * acc == pytest.approx(each["full_train_acc"], abs=0.02)
            row = rows[each["path"], "validation", "loss"]
            first = project.samples(row["run"], row["step"], "validation")[:20]
            assert [f"{END} {s['prompt']} {s['target']} {END}" for s in first] == run[
                "first_20_val_equations"
            ]
            means = [sum(pair) / 2 for pair in each["first_20_losses"]]
            assert [sample["loss"] for sample in first] == pytest.approx(means, abs=1e-4)
            assert [100 * sample["acc"] for sample in first] == each["first_20_accuracies"]


def test_groks_data_sets():
    vocabulary, data_sets = list(
        json.loads((FIXTURES / "grok/datasets.json").read_text()).values()
    )[-2:]
    assert list(VOCABULARY) == vocabulary
    assert len(data_sets) == 18
    for operator, expected in data_sets.items():
        text = "\n".join(
            f"{END} {question} {answer} {END}" for question, answer in equations(operator)
        )
        assert hashlib.sha256(text.encode()).hexdigest() == expected["sha256"], operator


def test_mistral_finetune(project):
    project.write_rows(
        "ask.jsonl",
        [{"q": "The red fox hides in the barn. Where is the fox?", "a": "It is in the barn."}],
    )
    ask = {"type": "generation", "data": "ask.jsonl", "prompt": "q", "target": "a", "chat": True}
    expected = use(project, "mistral-finetune", "mistral", ask=ask | {"max_new_tokens": 20})
    text = project.run()
    for each in expected["checkpoints"]:
        for task in ("instruct", "pretrain"):
            assert project.values(task, "loss")[each["step"]] == pytest.approx(
                each[task]["loss"], abs=1e-4
            )
            samples = project.samples("tiny-lora", each["step"], task)
            assert [sample["tokens"] for sample in samples] == expected["scored_tokens"][task]
            losses = [-sample["logprob"] / sample["tokens"] for sample in samples]
            assert losses == pytest.approx(each[task]["line_losses"], abs=1e-4)
        logged = project.values("trainer", "eval_loss")[each["step"]]
        assert logged == each["logged_by_trainer_bfloat16"]["eval_loss"]
    assert project.samples("tiny-lora", 300, "ask")[0]["output"].startswith("It ")
    files = (file for file in project.output.rglob("*") if file.is_file())
    assert "FAKE-KEY" not in text + "".join(file.read_text(errors="replace") for file in files)


@pytest.mark.slow
def test_mistral_finetunes_base_and_the_mean_of_its_adapters_and_merged_model(project):
    use(project, "mistral-finetune", "mistral")
    task = {"type": "perplexity", "data": "data/eval_pretrain.jsonl", "limit": 3}
    source = {"path": "runs", "start": "base", "average": {"last": 3}, "select": {"latest": 1}}
    project.configure(checkpoints=[source], tasks={"t": task}, references={"base": "base"})
    evaluate()
    assert project.all_done()
    assert project.values("t", "loss")[0] == project.values("t", "loss", "references")[0]
    labels = ("tiny-lora@100", "tiny-lora@200", "tiny-lora@300", "tiny-lora-avg3@300")
    for label in labels:
        save(label, label, "float32")
    *members, average = (load_file(f"{label}/model.safetensors") for label in labels)
    assert_close(average, {name: sum(each[name] for each in members) / 3 for name in average})


def test_graphcore_clip(project):
    project.write("embed.py", EMBED)
    embed = {"type": "python", "function": "embed.py:evaluate"}
    expected = use(project, "graphcore-clip", "clip", embed=embed)
    captions = [
        line.split("\t")[1] for line in (project.root / "captions.tsv").read_text().splitlines()
    ]
    cases = expected["tokeniser_cases"]
    project.write("texts.json", json.dumps(captions + [case["text"] for case in cases]))
    evaluate()
    assert project.all_done()
    for each in expected["checkpoints"]:
        step = each["epoch"]
        assert project.values("zero_shot", "acc")[step] == pytest.approx(each["top1"])
        assert project.values("zero_shot", "top5_acc")[step] == pytest.approx(each["top5"])
        samples = project.samples("ckpt", step, "zero_shot")
        assert [sample["predicted"] for sample in samples] == each["predictions"]
        file = project.output / f"ckpt/eval-results-{step}/embed/files/texts.json"
        ids, vectors = json.loads(file.read_text())
        assert ids == expected["caption_ids"] + [case["ids"] for case in cases]
        for ours, theirs in zip(vectors, each["text_embeddings"], strict=False):
            assert ours == pytest.approx(theirs, abs=1e-4)
        loss = contrastive_loss(each, captions, project.root / each["path"])
        assert project.values("retrieval", "loss")[step] == pytest.approx(loss, abs=1e-4)


def contrastive_loss(expected, captions, path):
    """From upstream's embeddings, which checks ours of the images too."""
    import torch

    scale = torch.load(path, weights_only=False)["model_state_dict"]["logit_scale"].float().exp()
    images, texts = (
        torch.nn.functional.normalize(torch.tensor(expected[f"{kind}_embeddings"]))
        for kind in ("image", "text")
    )
    distinct = list(dict.fromkeys(captions))
    logits = scale * images @ texts[[captions.index(text) for text in distinct]].T
    own = torch.tensor([distinct.index(text) for text in captions])
    by_text = [-logits[:, i].softmax(0)[own == i].sum().log() for i in own]
    return (torch.nn.functional.cross_entropy(logits, own) + sum(by_text) / len(own)).item() / 2


@pytest.mark.slow
def test_the_published_sst2_score(project, shared_data):
    shutil.copytree(
        hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        "runs/a/checkpoint-1",
    )
    task = {"type": "classification", "data": str(shared_data / "sst2/dev.tsv"), "text": "sentence"}
    project.configure(tasks={"t": task | {"label": "label"}})
    evaluate()
    assert project.values("t", "acc") == {1: pytest.approx(794 / 872)}
