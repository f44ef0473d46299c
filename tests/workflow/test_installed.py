"""Outside the checkout: `init`, the workflow as a module, and the wheel."""

import json
import re
import shutil
import sys

import pytest

from support.inprocess import evaluate
from support.models import save_model
from support.project import ROOT, probe_task


def test_init_writes_a_project_that_runs_and_overwrites_nothing(project, trained):
    project.write("profiles/slurm/config.yaml", "mine")
    said = project.command("ckpteval", "init", "runs").stdout
    assert "Found 3 checkpoints in 1 run" in said
    assert "Kept your own profiles/slurm/config.yaml" in said
    assert (project.root / "slurm/config.yaml").read_text() == "mine"
    project.command("snakemake", "--cores", "1")
    assert (
        list(project.values("text", "loss")) == list(project.values("weights", "norm")) == [2, 4, 6]
    )
    assert "Wrote" not in project.command("ckpteval", "init").stdout


def test_init_for_a_model_that_is_unknown_and_for_no_runs(project):
    from ckpteval.controller.starter import init

    assert (
        "nowhere does not exist" in project.command("ckpteval", "init", "nowhere", status=1).stdout
    )
    init(None)
    project.save(1, 3.0).joinpath("config.json").unlink()
    evaluate()
    assert project.values("weights", "norm") == {1: 3}
    assert not (project.root / "data").exists()


def test_the_workflow_as_the_documented_module(project):
    shown = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL
    )
    project.write(
        "Snakefile", f'configfile: "own.json"\n{shown[1]}\nonsuccess:\n    print("own handler")\n'
    )
    inner = {"checkpoints": "runs", "tasks": {"probe": probe_task()}}
    project.write("own.json", json.dumps({"evaluation": inner}))
    for step in (1, 2):
        project.save(step)
        said = project.command("snakemake", "--cores", "1").stdout
        assert "own handler" in said and "Results: " in said
        assert (project.root / "copy.csv").read_text().count("\n") == 1 + step
    assert project.new_calls() == [1, 2]


@pytest.mark.slurm
@pytest.mark.slow
def test_inits_project_on_slurm(cluster):
    for name in ("Snakefile", "workflow", "profiles", "slurm"):
        (cluster.root / name).unlink()
    cluster.save(1, 3.0)
    cluster.command("ckpteval", "init")
    config = cluster.root / "configs/config.yaml"
    config.write_text(config.read_text().replace("mem_mb: 16000", "mem_mb: 2000\n  threads: 1"))
    cluster.command("snakemake", "--profile", "slurm")
    assert cluster.values("weights", "norm") == {1: 3}
    assert len(cluster.slurm_jobs()) == 1


@pytest.mark.slow
def test_the_wheel_in_a_clean_environment(project, tmp_path_factory):
    place = tmp_path_factory.mktemp("installed")
    project.command(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", place, cwd=ROOT
    )
    project.command(sys.executable, "-m", "venv", place / "venv")
    pins = ("--constraint", ROOT / "envs/requirements.txt")
    project.command(
        place / "venv/bin/pip", "install", "--quiet", "--no-compile", *pins, *place.glob("*.whl")
    )
    project.environment = {k: v for k, v in project.environment.items() if k != "PYTHONPATH"}
    project.environment["PATH"] = f"{place}/venv/bin:/usr/bin:/bin"
    save_model("runs/a/checkpoint-1")
    project.command("ckpteval", "init", "runs")
    assert str(ROOT) not in project.command("snakemake", "--cores", "2").stdout
    assert list(project.values("text", "loss")) == [1]
    assert "<script" in (project.output / "report.html").read_text()
    assert "Evaluating" not in project.run()
    shutil.rmtree(place)
