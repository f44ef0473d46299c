"""The user is told when a job's GPU does not work, or is not used."""

import socket

import pytest

from ckpteval.planning.machine import Machine
from support.inprocess import open_session, run_jobs
from support.models import save_model, text_task
from support.project import OLD_DRIVER, probe_task, wait_until

slow, slurm = pytest.mark.slow, pytest.mark.slurm


@pytest.mark.parametrize(
    ("verb", "on_slurm"),
    [
        ("run", False),
        pytest.param("watch", False, marks=slow),
        pytest.param("run", True, marks=[slow, slurm]),
        pytest.param("watch", True, marks=[slow, slurm]),
    ],
)
def test_a_gpu_that_does_not_work(project, request, verb, on_slurm):
    options = ["--retries", "0"]
    project.environment["CUDA_VISIBLE_DEVICES"] = "0"
    if on_slurm:
        request.getfixturevalue("cluster")
        options += ["--profile", "slurm"]
    save_model(project.root / "runs/a/checkpoint-1")
    project.configure(tasks={"text": text_task(project)})
    project.in_workers(OLD_DRIVER)
    if verb == "run":
        text = project.ckpteval("run", *options, status=1)
    else:
        watcher = project.watch(*options)
        text = wait_until(lambda: "tried again" in watcher.text() and watcher.text(), 300)
    assert f"cannot use the GPU on {socket.gethostname()}: The NVIDIA driver" in text
    assert project.states("text") == {1: "pending"}
    assert not (project.output / "a/.dtype").exists()


@pytest.mark.parametrize(
    ("machine", "resources", "is_told"),
    [
        (Machine(1), {}, False),
        (Machine(1), {"gpu": 1}, True),
        (Machine(1, gpus=["0"]), {}, True),
        (Machine(1, cluster_jobs=1), {}, True),
        (Machine(1, cluster_jobs=1), {"gpu": 0}, False),
    ],
)
def test_results_from_the_cpu(project, machine, resources, is_told):
    save_model(project.root / "runs/a/checkpoint-1")
    project.save(1, run="no-model")
    sources = [{"path": "runs/a", "tasks": "text"}, {"path": "runs/no-model", "tasks": "probe"}]
    tasks = {"text": text_task(project), "probe": probe_task()}
    project.configure(checkpoints=sources, tasks=tasks, resources=resources)
    session = open_session(machine)
    run_jobs(session.plan(session.statuses))
    session.look()
    session.close()
    if session.store.results("a", 1)[0].provenance.device != "cpu":
        pytest.skip("this machine has a GPU")
    told = [text.partition(", but")[0] for text in session.cpu_warnings()]
    assert told == ["a: a GPU was asked for"] * is_told
