"""Results that the first release stored under a wrong step, or from a wrong model."""

import shutil

import peft
import pytest
import torch
import transformers

from support.inprocess import evaluate
from support.project import ROOT


def loss_by_peft(adapter):
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    ids = torch.tensor([tokenizer.encode("The cat sat on the mat")])
    labels = ids.clone()
    labels[0, : len(tokenizer.encode("The cat sat on the"))] = -100
    loss = peft.PeftModel.from_pretrained(model, adapter)(input_ids=ids, labels=labels).loss
    return pytest.approx(loss.item(), rel=1e-5)


def curve(project, run, metric):
    rows = (row for row in project.table("metrics") if (row["run"], row["metric"]) == (run, metric))
    return {int(row["step"]): float(row["value"]) for row in rows}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_wrong_rows_leave_the_curve_and_no_other_is_computed_again(project):
    shutil.copytree(
        ROOT / "tests/misread/format-1",
        project.root,
        dirs_exist_ok=True,
        symlinks=True,
        copy_function=shutil.copy,
    )
    assert curve(project, "thousands", "w") == {1: 1, 2: 2, 3: 3}
    assert curve(project, "ema", "w") == {1: -1, 2: -2}
    before = project.stored()
    evaluate()
    assert {run: curve(project, run, "w") for run in ("thousands", "score", "before", "ema")} == {
        "thousands": {1000: 1, 2000: 2},
        "score": {1: 1, 2: 2},
        "before": {100: 1, 200: 2},
        "ema": {1: 1},
    }
    assert curve(project, "right", "w") == {1: 1, 2: 2, 3: 3}
    assert curve(project, "sharded", "w") == {1: 5}
    assert curve(project, "files", "n") == {1: 1, 2: 0, 3: 0}
    assert curve(project, "both", "loss") == {1: loss_by_peft("both/both/checkpoint-1")}
    assert curve(project, "olora", "loss") == {
        step: loss_by_peft(f"lora/olora/checkpoint-{step}") for step in (1, 2)
    }

    computed = sorted(path.partition("/.")[0] for path in project.stored() - before)
    assert [each.replace("/eval-results-", "@") for each in computed] == [
        *("before@100", "before@200", "both@1", "ema@1", "ends@1", "files@1", "olora@1"),
        *("score@1", "score@2", "sharded@1", "thousands@1000", "thousands@2000"),
    ]
    rows = [row for row in project.table("status") if row["state"] != "done"]
    assert {row["state"] for row in rows} == {"stale"}
    reasons = {f"{row['run']}@{row['step']}": row["reason"] for row in rows}
    assert "step_3k.pt now gives step 3000" in reasons["thousands@3"]
    assert "acc_91.pt now gives step 1" in reasons["score@91"]
    assert "averaged weights" in reasons["ema@2"]
    assert "adapter beside the model's weights" in reasons["both@2"]

    assert evaluate() == []
    assert [row for row in project.table("status") if row["state"] != "done"] == rows


def test_the_run_says_why(project):
    shutil.copytree(
        ROOT / "tests/misread/format-1", project.root, dirs_exist_ok=True, symlinks=True
    )
    said = " ".join(project.run().split())
    for why in ("gives step 1000", "meta.pt", "OLoRA", "optimizer state", "taken for the raw"):
        assert why in said
