"""docs/pretraining.md, with its commands and its config taken from the page."""

import re
import shlex

import numpy as np
import pytest
import torch
import transformers
import yaml

from support.project import ROOT

PAGE = (ROOT / "docs/pretraining.md").read_text()
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)


def test_the_example_config_is_the_guides():
    shipped = yaml.safe_load((ROOT / "configs/pretraining.yaml").read_text())
    assert [yaml.safe_load(text) for kind, text in BLOCKS if kind == "yaml"] == [shipped]


def loss_of(ids, *folders):
    """A plain loop over the mean of these checkpoints' weights."""
    models = [transformers.AutoModelForCausalLM.from_pretrained(each) for each in folders]
    states, nats = [model.state_dict() for model in models], 0.0
    models[0].load_state_dict({k: sum(s[k] for s in states) / len(states) for k in states[0]})
    for x, y in zip(ids[:-1].split(64), ids[1:].split(64), strict=True):
        with torch.no_grad():
            logits = models[0](x[None]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, y, reduction="sum").item()
    return pytest.approx(nats / (len(ids) - 1), abs=1e-5)


@pytest.mark.slow
def test_the_guide_works_as_written(project):
    folder, printed = project.root, ""
    for kind, text in BLOCKS:
        if kind == "yaml":
            (folder / re.search(r"Save this as `(.*?)`", PAGE)[1]).write_text(text)
        for words in map(shlex.split, text.splitlines() if kind == "console" else ()):
            if words[0] == "cd":
                folder /= words[1]
            else:
                printed += project.command(*words, cwd=folder).stdout
    assert "warning" not in printed and "Traceback" not in printed
    assert all((folder / path).exists() for path in re.findall(r"`((?:results|runs)/.*?)`", PAGE))
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")

    project.output = folder / "results"
    rows = {(row["run"], int(row["step"])): row for row in project.table("summary")}
    tokens = {("small-batch", step): step * 8 * 64 for step in range(40, 401, 40)}
    for run, first in {"large-batch": 20, "large-batch-avg3": 60}.items():
        tokens |= {(run, step): step * 16 * 64 for step in range(first, 201, 20)}
    assert {key: int(row["tokens"]) for key, row in rows.items()} == tokens
    assert all(row["core/score"] and row["domains/loss.code"] for row in rows.values())
    others = {(r["run"], r["step"], r["state"]) for r in project.table("status") if r["reason"]}
    assert others == {("large-batch", "130", "stale")}

    ids = torch.from_numpy(np.fromfile(folder / "data/val.bin", np.uint16).astype(np.int64))
    loss = {key: float(row["val/loss"]) for key, row in rows.items()}
    first, second = (f"{folder}/runs/large-batch-{job}/checkpoint-" for job in (1, 2))
    assert loss["large-batch", 100] == loss_of(ids, f"{second}100")
    assert loss["large-batch", 100] != loss_of(ids, f"{first}100")
    assert loss["large-batch-avg3", 120] == loss_of(
        ids, f"{first}80", f"{second}100", f"{second}120"
    )
    best = min(value for (run, _), value in loss.items() if run == "large-batch-avg3")
    assert best == loss_of(ids, folder / "best-average")

    signals = (row for row in project.table("signal") if row["run"] == "large-batch")
    snr = {f"{row['task']}/{row['metric']}": float(row["snr"]) for row in signals}
    assert snr["val/loss"] > 2 * max(snr["prose/acc"], snr["code/acc"])
