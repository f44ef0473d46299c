"""Each mapped option, against the forward pass of the trainer's own model."""

import json
import os
import sys
from pathlib import Path

import pytest

from support.inprocess import evaluate
from support.models import text_task, tiny_tokenizer
from support.project import ROOT

# A folder of their own, so that ckpteval cannot import them.
PACKAGES = Path(os.environ.get("CKPTEVAL_TEST_TRAINERS", ROOT / ".venv/trainers"))


@pytest.mark.slow
@pytest.mark.skipif(not PACKAGES.is_dir(), reason="`make test-slow` installs the trainers")
@pytest.mark.parametrize("trainer", ["litgpt", "olmo_core", "megatron", "torchtitan"])
def test_the_loss_is_that_of_the_trainers_own_model(project, trainer):
    project.environment["PYTHONPATH"] += f":{ROOT / 'tests'}:{PACKAGES}"
    project.environment |= {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    project.command(sys.executable, "-m", "support.real_trainers", trainer)
    tiny_tokenizer().save_pretrained("tokenizer")
    source = {"path": "runs", "model": {"tokenizer": "tokenizer"}}
    project.configure(checkpoints=source, tasks={"t": text_task(project)})
    evaluate()
    assert [row for row in project.table("status") if row["state"] != "done"] == []
    losses = {
        r["run"]: float(r["value"]) for r in project.table("metrics") if r["metric"] == "loss"
    }
    assert losses == pytest.approx(json.loads(Path("expected.json").read_text()), abs=1e-5)
