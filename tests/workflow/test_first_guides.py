"""docs/first-run.md and docs/cluster.md, with their files and commands taken from the pages."""

import json
import re
import shlex

import pytest
import torch
import transformers

from support.project import ROOT, wait_until

pytestmark = pytest.mark.slow

STEPS = range(100, 601, 100)


def steps_of(project, page):
    """Yield each command's words. A file is written when the reader would reach it."""
    for name, kind, text in re.findall(
        r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", page, re.S
    ):
        if name:
            project.write(name, text)
        elif kind == "console":
            yield from map(shlex.split, text.splitlines())


def plain_loss(project, checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    rows = map(json.loads, (project.root / "data/demo/sums.jsonl").read_text().splitlines())
    ids = torch.tensor([tokenizer.encode("{a} + {b} = {sum}".format(**row)) for row in rows])
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, -2], ids[:, -1])
    return pytest.approx(loss.item(), abs=1e-5)


def losses(project):
    return {(r["run"], int(r["step"])): float(r["answer/loss"]) for r in project.table("summary")}


def test_the_first_run(project):
    page = (ROOT / "docs/first-run.md").read_text()
    printed = "".join(project.command(*words).stdout for words in steps_of(project, page))
    assert "warning" not in printed
    assert project.all_done()
    assert losses(project)["lr-high", 600] == plain_loss(
        project, "runs/demo/lr-high/checkpoint-600"
    )
    assert all((project.root / path).exists() for path in re.findall(r"`(\w+/\S*[/.]\S+)`", page))

    def without_numbers(text):
        """The scores depend on the processor."""
        return " ".join(re.sub(r"\d[\d.e-]*|─+", "0", text).split())

    for shown in re.findall(r"```text\n(.*?)```", page, re.S):
        assert without_numbers(shown) in without_numbers(printed)


@pytest.mark.slurm
@pytest.mark.xdist_group("cluster")
def test_the_cluster_guide(cluster):
    page = (ROOT / "docs/cluster.md").read_text()
    page = page.replace("gpu_model: a100", "gpu_model: fake")
    page = page.replace("slurm_partition: gpu", "slurm_partition: main")
    for words in steps_of(cluster, page):
        if words[-1] == "&":
            watcher = cluster.start(*words[: words.index(">")])
            wait_until(lambda started=watcher: "Results: 12 done" in started.text())
            continue
        if words[1] == "stop":
            wait_until(lambda: len(cluster.table("summary")) == 18, seconds=200)
        cluster.command(*words)
    assert watcher.wait(90) == 0
    found = losses(cluster)
    assert found["lr-low", 300] == plain_loss(cluster, "runs/demo/lr-low/checkpoint-300")
    assert [found["new", s] for s in STEPS] == pytest.approx([found["lr-high", s] for s in STEPS])
    assert "gpu:fake:1" in cluster.slurm_jobs()[-1]
