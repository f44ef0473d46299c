"""A 2 GB checkpoint is evaluated in little more memory than its loaded weights take."""

import json
import shutil
import sys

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
import json, re
import transformers.models.qwen2.modeling_qwen2
import ckpteval.worker.engines, ckpteval.worker.models
from ckpteval.worker import environment
from support.inprocess import evaluate

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

environment._keep_freed_memory()
imports = peak()
evaluate()
print(json.dumps(peak() - imports))
"""


@pytest.fixture(scope="module")
def model():
    """Its tied embedding is over a quarter of it, so one more copy of that would show."""
    return random_model("qwen2.5-0.5b", torch.float32, "cpu").eval()


def save(model, layout, folder):
    folder.mkdir(parents=True)
    if layout == "dcp":
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder)
    elif layout == "zero3":
        save_as_zero3(dict(model.named_parameters()), folder, ranks=2)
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
    project.environment["PYTHONPATH"] = f"{ROOT}/tests:{ROOT}/workflow"
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 1e-2)):
        settings = {"base": "base", "dtype": str(dtype).removeprefix("torch.")}
        project.configure(
            checkpoints=[{"path": "runs", "settle": 0, "model": settings}],
            tasks={"t": text_task(project)},
            hold={"mode": "none"},
        )
        peak = json.loads(project.command(sys.executable, "-c", MEASURE).stdout.splitlines()[-1])
        ratio = peak / (model.num_parameters() * dtype.itemsize)
        print(f"{layout} as {dtype}: {ratio:.2f} times the weights")
        assert project.values("t", "loss") == {
            1: pytest.approx(reference_loss(model), rel=tolerance)
        }
        assert 0.9 < ratio <= 1.3
    shutil.rmtree(project.root / "runs")
