"""The commands that users type, through real Snakemake."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import transformers
import yaml

from support.models import SENTENCES, reference_loss, text_task
from support.project import ROOT, probe_task, snapshot, wait_until

AWKWARD_NAMES = [
    "lr=1e-3,bs=8",
    "{x}",
    "two words",
    'it\'s "q"',
    "naïve",
    "=cmd",
    "$(touch hit)",
    "metrics.csv",
]


def test_trainer_run_to_tables(project, trained):
    project.write_rows(
        "qa.jsonl", [{"q": s[:20], "a": s[21:], "all": [s[21:], "no"], "n": 0} for s in SENTENCES]
    )
    qa = {"data": "qa.jsonl", "prompt": "{{ q }}"}
    project.configure(
        tasks={
            "text": text_task(project),
            "pick": qa | {"type": "multiple_choice", "choices": "all", "answer": "n"},
            "say": qa | {"type": "generation", "target": "{{ a }}", "max_new_tokens": 90},
        },
        primary="text/loss",
    )
    project.make_checkout()
    before = snapshot(trained)

    printed = project.command("snakemake", "--cores", "2").stdout

    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = {step: reference_loss(load(trained / f"checkpoint-{step}")) for step in (2, 4, 6)}
    assert project.values("text", "loss") == pytest.approx(expected, abs=1e-5)
    first = project.table("metrics")[0]
    assert list(first) == [
        "run",
        "step",
        "epoch",
        "task",
        "metric",
        "value",
        "stderr",
        "ci_low",
        "ci_high",
        "n",
        "dtype",
        "checkpoint",
    ]
    assert [first[k] for k in ("run", "step", "epoch", "n", "dtype")] == [
        "a",
        "2",
        "1.0",
        "6",
        "float32",
    ]
    assert first["checkpoint"] == "runs/a/checkpoint-2"
    assert float(first["ci_low"]) < float(first["value"]) < float(first["ci_high"])
    assert [float(row["text/loss"]) for row in project.table("summary")] == pytest.approx(
        list(expected.values())
    )
    folder = project.output / "a/eval-results-6"
    view = json.loads((folder / "metrics.json").read_text())
    assert (view["format"], view["run"], view["step"]) == (1, "a", 6)
    assert view["metrics"]["text/loss"] == pytest.approx(expected[6])
    provenance = view["provenance"]["text"]
    assert (provenance["device"], provenance["definition"]["type"]) == ("cpu", "perplexity")
    assert provenance["versions"]["transformers"] == transformers.__version__
    assert len(provenance["inputs"]["weights"]) == 32
    assert len((folder / "say/samples.jsonl").read_text().splitlines()) == 6
    for text in ("a@6", "results/metrics.csv", "Best text/loss", "say: 6 inputs truncated"):
        assert text in printed
    assert "using the CPU" in project.logs()
    assert snapshot(trained) == before


def test_dry_run_and_check_write_nothing(project):
    project.save(1)
    project.configure()
    assert "results/a/eval-results-1/metrics.json" in project.run("-n")
    assert "1 result for 1 checkpoint" in project.ckpteval("check")
    assert not project.output.exists()

    project.run()
    project.save(2)
    project.configure(tasks={"probe": probe_task(factor=2)})
    before = snapshot(project.output)
    assert "eval-results-1/metrics.json" in project.run("-n")
    rows = json.loads(project.ckpteval("status", "--json"))
    assert [(row["step"], row["state"]) for row in rows] == [(1, "pending"), (2, "pending")]
    assert snapshot(project.output) == before


def test_one_checkpoint_by_its_path(project):
    for step in (1, 2, 3):
        project.save(step)
    source = {"path": "runs", "select": {"steps": [1, 2]}}
    project.configure(checkpoints=[source])
    target = "results/a/eval-results-2/metrics.json"
    project.run(target)
    assert project.values() == {2: 2}

    project.configure(checkpoints=[source], tasks={"probe": probe_task(factor=10)})
    project.run(target, str(project.root / target.replace("-2", "-3")))
    assert json.loads((project.root / target).read_text())["metrics"] == {"probe/value": 20}
    assert project.new_calls() == [2, 2, 3]
    assert "that run has the steps 1, 2, 3" in project.run(target.replace("-2", "-9"), status=1)


def test_configfile_replaces_the_default(project):
    project.save(1)
    project.configure(tasks={"other": probe_task()}, output="elsewhere")
    (project.root / "configs/config.yaml").rename(project.root / "mine.yaml")
    project.configure()
    project.make_checkout()
    project.command(
        "snakemake", "--cores", "1", "--configfile", "mine.yaml", "--config", "output=results"
    )
    assert [row["task"] for row in project.table("metrics")] == ["other"]


def test_invalid_config_stops_before_any_job(project):
    project.save(1)
    project.configure(
        tasks={"probe": probe_task(), "text": {"type": "perplexity", "data": "none.txt"}}
    )
    assert "tasks.text: none.txt does not exist" in project.run(status=1)
    project.configure(outptu="x")
    assert 'did you mean "output"?' in project.run(status=1)
    project.configure(checkpoints=["runs/*/ckpt-*"])
    assert "runs/* matches runs/a, which holds: checkpoint-1" in project.run(status=1)
    assert not project.output.exists()
    assert project.calls() == []


def test_awkward_names(project):
    for value, name in enumerate(AWKWARD_NAMES):
        project.save(1, value, run=name)
    project.configure(tasks={"+a {b}": probe_task()})
    project.run()
    expected = {
        ("'" * name.startswith("=") + name): value for value, name in enumerate(AWKWARD_NAMES)
    }
    assert {row["run"]: float(row["'+a {b}/value"]) for row in project.table("summary")} == expected
    assert len(list(project.output.glob("*/eval-results-1/metrics.json"))) == len(AWKWARD_NAMES)
    assert not (project.root / "hit").exists()


def test_parallel_jobs_get_their_own_gpus(project):
    for step in range(4):
        project.save(step)
    project.configure()
    project.write("hook-all.py", "wait_for('go')")
    project.environment["CUDA_VISIBLE_DEVICES"] = "5,7"
    process = project.start("ckpteval", "run", "configs/config.yaml", "--cores", "2", forked=False)
    wait_until(lambda: len(project.calls()) == 2)
    assert project.new_calls() == [2, 3], "the newest go first"
    states = [row["state"] for row in json.loads(project.ckpteval("status", "--json"))]
    assert states == ["pending", "pending", "running", "running"]
    assert f"in use by a run: process {process.pid}" in project.run(status=1)
    project.write("go", "")
    assert process.wait() == 0
    assert sorted(call["CUDA_VISIBLE_DEVICES"] for call in project.calls()) == ["5", "5", "7", "7"]


def test_controller_never_imports_torch(project, trained):
    project.configure(tasks={"text": text_task(project), "probe": probe_task()})
    project.write("probe.py", "import torch\ndef evaluate(ctx): pass")
    script = (
        "import sys, ckpteval.cli, ckpteval.control.pipeline as p, pathlib\n"
        "config = p.ConfigSource([pathlib.Path('configs/config.yaml')])\n"
        "session = p.Session(p.Project.load(config), p.Machine(1), read_only=False)\n"
        "assert session.plan(session.statuses); session.publish()\n"
        "print(sorted({'torch', 'transformers', 'ckpteval.worker'} & set(sys.modules)))"
    )
    assert project.command(sys.executable, "-c", script).stdout.strip() == "[]"


@pytest.mark.unforked
def test_worker_imports_neither_the_controller_nor_needless_torch(project):
    project.save(1)
    project.configure()
    project.write(
        "hook-1.py", "import sys; assert not {'torch', 'ckpteval.control'} & set(sys.modules)"
    )
    project.run()
    assert project.states() == {1: "done"}


def test_a_job_needs_only_the_packages_of_the_conda_environment():
    """Users' own environments were built from earlier lists, so newer packages must be optional."""
    listed = yaml.safe_load((ROOT / "envs/evaluate.yaml").read_text())["dependencies"]
    names = {re.split("[>=]", each)[0] for each in listed}
    present = {{"pytorch": "torch", "python-xxhash": "xxhash"}.get(name, name) for name in names}
    present |= {"huggingface-hub", "rich", "typer"}  # transformers brings them
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {re.split("[>=]", each)[0] for each in declared} - present | {"scipy"}
    modules = [m for m, owners in packages_distributions().items() if absent & set(owners)]
    assert {"scipy", "pandas", "snakemake"} <= set(modules)
    imports = "ckpteval.worker.supervisor, ckpteval.worker.engine.language"
    block = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    subprocess.run([sys.executable, "-c", f"{block}; import {imports}"], check=True)


def test_wheel_carries_the_workflow(project):
    project.command(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project.root, cwd=ROOT
    )
    shutil.unpack_archive(next(project.root.glob("*.whl")), project.root / "site", "zip")
    project.environment["PYTHONPATH"] = str(project.root / "site")
    project.save(1)
    project.configure()
    assert f"site{os.sep}ckpteval/bundled/profiles/default" in project.run("--verbose")
    assert project.values() == {1: 1}
