import contextlib
import gc
import os
import shutil
from pathlib import Path

# Before any library reads them. Models are fetched by `hub_model`, in a process of its own.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["WANDB_MODE"] = "disabled"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Every Python process that a test starts runs support/startup/sitecustomize.py.
if "PYTEST_XDIST_WORKER" not in os.environ:
    folders = [str(Path(__file__).parent / name) for name in ("support/startup", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), *folders]))

import fork_client
import hypothesis
import pytest

from support import fork_server
from support.project import ROOT, Project

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# These take longest, or mostly wait. They start first, so that all workers end at about one time.
FIRST = ("test_against_harness.py", "test_corrections.py", "/workflow/", "/trackers/")


def pytest_configure(config):
    """xdist's workers inherit the variable, and so share the servers."""
    if fork_client.FOLDER_VARIABLE not in os.environ:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ[fork_client.FOLDER_VARIABLE] = stack.enter_context(fork_server.started())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes a million lasting objects. The GC can skip them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [part not in item.nodeid for part in FIRST])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def forking(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ("unforked", "slow", "gpu"))):
        monkeypatch.delenv(fork_client.FOLDER_VARIABLE)
    else:  # only a power cut would show the difference, and waiting for the disk takes a while
        monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture
def project(tmp_path, monkeypatch, forking):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    made = Project(tmp_path)
    yield made
    made.end_processes()


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the public evaluation sets are not in ../shared/data")
    return folder


@pytest.fixture
def cluster(project):
    """Puts the test cluster's commands in reach of this project, and of nothing else."""
    folder = os.environ.get("CKPTEVAL_TEST_CLUSTER")
    if not folder:
        pytest.skip("no test cluster has been started: see tests/cluster.sh")
    project.environment["PATH"] = f"{folder}/bin:{project.environment['PATH']}"
    project.environment["SLURM_CONF"] = f"{folder}/slurm.conf"
    project.environment.pop("CUDA_VISIBLE_DEVICES", None)
    project.make_checkout()
    yield project
    project.end_processes()
    # Other tests may be using the cluster too, so only the jobs from this folder are cancelled.
    queued = project.command("squeue", "--noheader", "--format=%i %Z/").stdout.splitlines()
    if own := [line.split()[0] for line in queued if f" {project.root}/" in line]:
        project.command("scancel", *own)


@pytest.fixture(scope="session")
def trainer_run(tmp_path_factory):
    """A run of the real Hugging Face Trainer, with checkpoints at steps 2, 4 and 6."""
    from support.models import train

    folder = tmp_path_factory.mktemp("trained") / "run"
    train(folder, steps=6, save_steps=2, hub_token="hf_secret_token")
    return folder


@pytest.fixture
def trained(project, trainer_run):
    return Path(shutil.copytree(trainer_run, project.root / "runs/a"))
