"""`ckpteval race` with real jobs and a real model: alone, beside a watcher and on Slurm."""

import json
import signal

import pytest
import torch
import yaml

from support.models import SENTENCES, reference_loss, tiny_model, tiny_tokenizer
from support.project import wait_until

pytestmark = pytest.mark.slow

ASK = ("--run", "a", "--metric", "text/loss", "--json")
TEXTS = [f"{SENTENCES[i % 6][i // 36 :].strip()} {SENTENCES[i // 6 % 6]}" for i in range(100)]
TASKS = {"text": {"type": "perplexity", "data": "rows.jsonl"}}
# The more an untrained model's logits are scaled up, the worse it is.
SCALES = {1: 90, 2: 1, 3: 50, 4: 20}


def set_up(project, **config):
    """Return the best checkpoint's loss, by transformers."""
    project.write_rows("rows.jsonl", [{"text": text} for text in TEXTS])
    for step, scale in SCALES.items():
        model = tiny_model()
        with torch.no_grad():
            model.get_output_embeddings().weight.mul_(scale)
        for part in (model, tiny_tokenizer()):
            part.save_pretrained(project.root / f"runs/a/checkpoint-{step}")
    project.configure(**{"tasks": TASKS, "watch": {"poll": 0.2}} | config)
    return reference_loss(tiny_model(), texts=TEXTS)


def answer(printed):
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert (found["best"], found["tied"], found["examples_in_all"]) == (2, [2], 400)
    return found


def test_ctrl_c_and_a_second_start(project):
    loss = set_up(project)
    project.in_workers(
        "import os, time\n"
        "from ckpteval.worker.racer import Racer\n"
        "drops = Racer.drops\n"
        "def held(self, step, tasks):\n"
        "    while step == 1 and not os.path.exists('go'): time.sleep(0.05)\n"
        "    return drops(self, step, tasks)\n"
        "Racer.drops = held\n"
    )
    first = project.start("ckpteval", "race", "configs/config.yaml", *ASK, "--cores", "1")
    wait_until(lambda: "Dropped 3: worse than step 2 on 32 examples" in first.text())
    first.send_signal(signal.SIGINT)
    assert first.wait() == 130
    assert "Traceback" not in first.text()
    project.write("go", "")
    printed = project.ckpteval("race", *ASK, "--cores", "1")
    assert "Starting 1 job for 1 checkpoint" in printed
    assert answer(printed)["examples_scored"] == 264
    assert list(project.values("text", "loss")) == [2, 4]
    assert project.values("text", "loss")[2] == pytest.approx(loss, rel=1e-5)


def test_a_watcher_serves_it_and_refuses_another_config(project):
    set_up(project, checkpoints=[{"path": "runs", "select": {"steps": [9]}}])
    watcher = project.watch("--cores", "1")
    other = ("--set", "tasks.text.limit=90")
    assert "the watcher's config differs for a or text" in project.ckpteval(
        "race", *ASK, *other, status=1
    )
    assert answer(project.ckpteval("race", *ASK))["examples_scored"] == 264
    wait_until(lambda: list(project.values("text", "loss")) == [2, 4])
    project.ckpteval("stop")
    assert watcher.wait() == 0
    assert "tried again" not in watcher.text()


def test_a_harness_task(project, monkeypatch):
    task = {"task": "whole", "dataset_path": "json", "test_split": "test", "doc_to_text": ""}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_target": "text"}
    files = {"test": str(project.root / "rows.jsonl")}
    task["dataset_kwargs"] = {"data_files": files, "cache_dir": str(project.root / "cache")}
    project.write(
        "tasks/whole.yaml", yaml.safe_dump(task | {"metric_list": [{"metric": "bits_per_byte"}]})
    )
    set_up(project, tasks={"h": {"type": "lm_eval", "include_path": "tasks", "tasks": ["whole"]}})
    printed = project.ckpteval("race", *ASK, "--metric", "h.whole/bits_per_byte", "--cores", "1")
    assert answer(printed)["examples_scored"] == 264


@pytest.mark.slurm
def test_on_slurm(cluster):
    loss = set_up(cluster, resources={"mem_mb": 1500, "threads": 1})
    assert (
        answer(cluster.ckpteval("race", *ASK, "--profile", "slurm", "--jobs", "1"))[
            "examples_scored"
        ]
        < 400
    )
    assert cluster.values("text", "loss")[2] == pytest.approx(loss, rel=1e-5)
