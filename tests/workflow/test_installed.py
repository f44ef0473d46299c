"""Outside the checkout: `init`, the workflow as a module, installs, and conda."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.inprocess import evaluate
from support.models import save_model
from support.project import BIN, ROOT, probe_task

# A task that imports all that a job may need, and notes which environment it runs in.
WHERE = """
import importlib, pkgutil, sys
from pathlib import Path
import ckpteval.worker

LAZY = "PIL accelerate ftfy google.protobuf peft rapidfuzz sacrebleu sentencepiece tiktoken".split()

def evaluate(ctx):
    own = pkgutil.walk_packages(ckpteval.worker.__path__, "ckpteval.worker.")
    for name in (*LAZY, *(module.name for module in own)):
        importlib.import_module(name)
    Path(f"prefix-{ctx.step}").write_text(sys.prefix)
    return {"norm": 1}
"""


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
    from ckpteval.control.starter import init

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


@pytest.mark.parametrize("limit", [[], ["--max-jobs-per-timespan", "50/1s"]])
def test_a_local_run_limits_its_submissions_only_on_request(project, limit):
    project.save(1)
    project.configure(checkpoints="runs", tasks={"probe": probe_task()})
    handler = 'onsuccess:\n    print("limited:", workflow.scheduler.job_rate_limiter is not None)\n'
    project.write("own.smk", f'include: "{ROOT}/workflow/Snakefile"\n{handler}')
    said = project.command("snakemake", "--cores", "1", "-s", "own.smk", *limit, "all").stdout
    assert f"limited: {bool(limit)}" in said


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
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_in_a_clean_environment(project, tmp_path_factory, source):
    """The git URL gives the last commit, not the working tree."""
    place = tmp_path_factory.mktemp("installed")
    if source == "wheel":
        build = (sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", place)
        project.command(*build, cwd=ROOT)
        (package,) = place.glob("*.whl")
    elif (ROOT / ".git").exists():
        commit = project.command("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
        package = f"git+{ROOT.as_uri()}@{commit}"
    else:
        pytest.skip("this is not a git checkout")
    project.environment.pop("PYTHONPATH", None)
    project.command(sys.executable, "-m", "venv", place / "venv")
    pins = ("--constraint", ROOT / "envs/requirements.txt")
    project.command(place / "venv/bin/pip", "install", "--quiet", "--no-compile", *pins, package)
    project.environment["PATH"] = f"{place}/venv/bin:/usr/bin:/bin"
    save_model("runs/a/checkpoint-1")
    project.command("ckpteval", "init", "runs")
    assert str(ROOT) not in project.command("snakemake", "--cores", "2").stdout
    assert list(project.values("text", "loss")) == [1]
    assert "<script" in (project.output / "report.html").read_text()
    assert "Evaluating" not in project.run()

    for extra, section in {
        "lm-eval": {"tasks": {"harness": {"type": "lm_eval", "tasks": ["arc_easy"]}}},
        "mlflow": {"mlflow": {"tracking_uri": "sqlite:///mlflow.db", "experiment_name": "e"}},
    }.items():
        project.configure(**section)
        assert re.search(rf"pip install \S*\[{extra}\]", project.run(status=1))
    shutil.rmtree(place)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("conda"), reason="there is no conda on PATH")
def test_jobs_in_conda_environments(project):
    project.environment["CONDA_OVERRIDE_CUDA"] = ""  # torch's CUDA builds take several GB
    project.environment["CONDA_CHANNELS"] = "conda-forge"
    # As when this venv is activated in a shell that has conda's base active.
    base = project.command("conda", "info", "--base").stdout.strip()
    project.environment |= {"CONDA_PREFIX": base, "CONDA_SHLVL": "1"}
    project.environment["PATH"] = f"{BIN}:{base}/bin:{project.environment['PATH']}"
    save_model("runs/a/checkpoint-1")
    project.command("ckpteval", "init", "runs")
    project.write("configs/evaluate.py", WHERE)
    project.command("snakemake", "--cores", "2", "--sdm", "conda")
    built = Path((project.root / "prefix-1").read_text())
    assert built.parent == project.root / ".snakemake/conda"
    packages = [json.loads(file.read_text()) for file in built.glob("conda-meta/*.json")]
    assert packages and all("conda-forge" in package["channel"] for package in packages)

    # An existing environment, by its name and by its path.
    project.write("named/.keep", "")
    (project.root / "named/mine").symlink_to(built)
    project.environment["CONDA_ENVS_PATH"] = str(project.root / "named")
    config = project.root / "configs/config.yaml"
    starter = config.read_text()
    for step, name in ((2, "mine"), (3, "named/mine")):
        save_model(f"runs/a/checkpoint-{step}")
        config.write_text(starter.replace("\nresources:\n", f"\nresources:\n  env: {name}\n"))
        project.command("snakemake", "--cores", "2", "--sdm", "conda")
        assert (project.root / f"prefix-{step}").read_text() == str(project.root / "named/mine")
    assert list(project.values("text", "loss")) == [1, 2, 3]
    shutil.rmtree(built)
