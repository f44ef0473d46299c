"""The pretraining trainers' checkpoints, through the real workflow."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from support.models import reference_loss, text_task, tiny_tokenizer
from support.pretrainers import WRITERS, model_of
from support.project import ROOT, probe_task, wait_until
from support.saved import save

FIXTURES = ROOT.parent / "shared/fixtures/pretraining"


def loss_on(model, ids, window):
    windows = [torch.tensor(ids[at : at + window + 1]) for at in range(0, len(ids) - 1, window)]
    with torch.no_grad():
        logits = torch.cat([model(each[None, :-1]).logits[0] for each in windows])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).item()


@pytest.mark.slow
@pytest.mark.skipif(not FIXTURES.is_dir(), reason="no ../shared/fixtures")
def test_the_trainers_own_files_give_their_own_losses_and_can_be_saved(project):
    shutil.copytree(FIXTURES, "all", copy_function=shutil.copyfile)
    fixtures = {
        each.name: json.loads((each / "expected.json").read_text()) for each in FIXTURES.iterdir()
    }
    sources, tasks = [], {}
    for name, expected in fixtures.items():
        model = {"base": f"all/{name}/base"} if name.startswith("torchtitan") else {}
        task = name.replace(".", "")
        sources.append({"path": f"all/{name}/run", "run": name, "model": model, "tasks": [task]})
        data = {"tokens": f"all/{name}/tokens.npy"}
        tasks[task] = {"type": "perplexity", "data": data, "max_length": expected["window"]}
    project.configure(checkpoints=sources, tasks=tasks)
    assert "warning" not in project.run()
    assert len(fixtures) == 11
    for name, expected in fixtures.items():
        losses = {int(step): loss for step, loss in expected["loss"].items()}
        assert project.values(name.replace(".", ""), "loss") == pytest.approx(losses, abs=1e-5)
        ids = np.load(f"all/{name}/tokens.npy").tolist()
        for step, loss in losses.items():
            save(f"{name}@{step}", folder := f"saved/{name}-{step}")
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            assert loss_on(model, ids, expected["window"]) == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_trainers_that_keep_one_checkpoint(project):
    """No result can land before training ends, so each checkpoint but the last is gone by then."""
    model_of().config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    project.write("wait.py", f"{(project.root / 'probe.py').read_text()}\n{WAIT}")
    tasks = {"wait": probe_task() | {"function": "wait.py:wait"}, "text": text_task(project)}
    source = {"path": "runs", "model": {"base": "base"}}
    project.configure(checkpoints=source, tasks=tasks, watch={"poll": 0.2})
    watcher, models, older = project.watch("--cores", "1"), {}, []
    for step in (1, 2, 3):
        models[step] = model_of(seed=step)
        for layout, writer in WRITERS.items():
            writer(project.root / "runs" / layout, step, models[step])
        for folder in older:  # verl leaves the step's folder, with its data.pt
            shutil.rmtree(folder / "actor" if folder.name.startswith("global") else folder)
        older = [f for p in ("*/*", "*/checkpoint/*") for f in project.root.glob(f"runs/{p}{step}")]
        assert len(older) == len(WRITERS)
        wait_until(lambda step=step: count_held(project) == step * len(WRITERS))
    project.write("trained", "")

    def losses():
        rows = (row for row in project.table("metrics") if row["metric"] == "loss")
        return {(row["run"], int(row["step"])): float(row["value"]) for row in rows}

    wait_until(lambda: len(losses()) == 3 * len(WRITERS), 200)
    project.ckpteval("stop")
    assert watcher.wait() == 0, watcher.text()
    expected = {step: reference_loss(model) for step, model in models.items()}
    assert losses() == pytest.approx({(run, step): expected[step] for run, step in losses()})
    assert project.all_done() and project.held() == []


WAIT = """
def wait(ctx):
    wait_for("trained")
    return {"waited": 1}
"""


def count_held(project):
    return sum(name.endswith(".held.json") and ".partial" not in name for name in project.held())
