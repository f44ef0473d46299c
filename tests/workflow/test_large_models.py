"""A 2 GB checkpoint is evaluated in little more memory than its loaded weights take."""

import copy
import json
import os
import shutil
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model

from shapes import random_model
from support.models import reference_loss, text_task, tiny_tokenizer
from support.project import ROOT
from support.zero3 import save_as_zero3

pytestmark = pytest.mark.slow

MEASURE = """
import json, re, sys
import peft
import transformers.models.qwen2.modeling_qwen2
import ckpteval.worker.engines, ckpteval.worker.models
from ckpteval.worker import environment
from support.inprocess import open_session, run_jobs

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

environment._keep_freed_memory()
imports = peak()
session = open_session()
run_jobs(session.plan(s for s in session.statuses if s.label == sys.argv[1]))
session.look()
session.publish()
session.close()
print(json.dumps(peak() - imports))
"""


@pytest.fixture(scope="module")
def model():
    """Its tied embedding is over a quarter of it, so one more copy of that would show."""
    return random_model("qwen2.5-0.5b", torch.float32, "cpu").eval()


def peak_of(project, label):
    """The bytes that a job for this checkpoint takes at most, above the imports."""
    project.environment["PYTHONPATH"] = f"{ROOT}/tests:{ROOT}/workflow"
    return json.loads(project.command(sys.executable, "-c", MEASURE, label).stdout.splitlines()[-1])


def save(model, layout, folder):
    folder.mkdir(parents=True)
    if layout == "dcp":
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder)
    elif layout == "zero3":
        save_as_zero3(dict(model.named_parameters()), folder, ranks=2)
    elif layout.startswith("lora"):
        model.save_pretrained("base")
        whole = ["embed_tokens", "lm_head"] if layout == "lora_and_embeddings" else None
        config = peft.LoraConfig(target_modules="all-linear", modules_to_save=whole)
        peft.get_peft_model(model, config).save_pretrained(folder)
    elif layout == "torch":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        save_model(model, folder / "model.safetensors")


@pytest.mark.parametrize("layout", ["dcp", "zero3", "torch", "safetensors"])
def test_peak_memory_is_near_the_weights(project, model, layout):
    with torch.no_grad():
        save(model, layout, project.root / "runs/a/global_step1")
    model.config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 1e-2)):
        settings = {"base": "base", "dtype": str(dtype).removeprefix("torch.")}
        project.configure(
            checkpoints=[{"path": "runs", "settle": 0, "model": settings}],
            tasks={"t": text_task(project)},
            hold={"mode": "none"},
        )
        peak = peak_of(project, "a@1")
        ratio = peak / (model.num_parameters() * dtype.itemsize)
        print(f"{layout} as {dtype}: {ratio:.2f} times the weights")
        assert project.values("t", "loss") == {
            1: pytest.approx(reference_loss(model), rel=tolerance)
        }
        assert 0.9 < ratio <= 1.3
    shutil.rmtree(project.root / "runs")


@pytest.mark.parametrize(
    "layout", ["dcp", "zero3", "torch", "safetensors", "lora", "lora_and_embeddings"]
)
def test_an_average_takes_little_more_memory_than_one_checkpoint(project, model, layout):
    """In bfloat16, where sums in float32 would show most. Links serve as the other checkpoints."""
    run = project.root / "runs/a"
    with torch.no_grad():
        save(copy.deepcopy(model).bfloat16(), layout, run / "global_step1")
    for step in (2, 3):
        shutil.copytree(run / "global_step1", run / f"global_step{step}", copy_function=os.link)
    model.config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    settings = {"base": "base", "dtype": "bfloat16"}
    project.configure(
        checkpoints=[{"path": "runs", "settle": 0, "model": settings, "average": {"last": 3}}],
        tasks={"t": text_task(project, limit=1)},
    )
    one, average = peak_of(project, "a@3"), peak_of(project, "a-avg3@3")
    print(f"{layout}: {average / one:.2f} times one checkpoint's {one / 1e9:.2f} GB")
    losses = [float(row["t/loss"]) for row in project.table("summary")]
    assert losses == pytest.approx([losses[0]] * 2, rel=1e-2)
    assert 0.9 < average / one <= 1.3
    for folder in ("runs", "base", "results"):
        shutil.rmtree(project.root / folder)
