"""`ckpteval doctor`, here and on Slurm."""

import json
import signal
import socket
import subprocess

import pytest

from support.project import OLD_DRIVER, snapshot, wait_until

ON_SLURM = ("--profile", "slurm")
SMALL = {"threads": 1, "mem_mb": 3000, "runtime": 10}
OF_THE_FILES = {"checkpoints", "output", "model cache", "links", "locks", "renames", "times"}
on_slurm = [pytest.mark.slurm, pytest.mark.xdist_group("cluster")]


@pytest.fixture(params=["local", pytest.param("slurm", marks=[*on_slurm, pytest.mark.slow])])
def options(request):
    if request.param == "local":
        return ()
    request.getfixturevalue("cluster")
    return ON_SLURM


def doctor(project, *options):
    """The details of the checks that passed, and of those that failed."""
    command = ["ckpteval", "doctor", "--json", *options]
    done = subprocess.run(command, env=project.environment, capture_output=True, timeout=500)
    checks = json.loads(done.stdout)
    assert {tuple(each) for each in checks} == {("check", "ok", "detail")}
    passed, failed = (
        {c["check"]: c["detail"] for c in checks if c["ok"] is ok} for ok in (True, False)
    )
    assert done.returncode == bool(failed)
    return passed, failed


def test_a_new_site_passes_and_keeps_no_trace(project, options, tmp_path_factory):
    """No checkpoint exists yet, and neither the data nor the base model could be had."""
    project.configure(
        checkpoints=[{"path": "runs/*/checkpoint-*", "model": {"base": "lab/absent"}}],
        tasks={"text": {"type": "perplexity", "data": "absent.txt"}},
        resources=SMALL,
    )
    project.environment["TMPDIR"] = str(tmp_path_factory.mktemp("tmp"))  # torch has a cache there
    before = snapshot(project.root).keys()
    passed, failed = doctor(project, *options)
    assert failed == {}
    assert passed.keys() >= {"job", "versions", "device", *OF_THE_FILES}
    assert ["matched" in passed[name] for name in passed if "fast paths" in name] == [True] * 6
    assert snapshot(project.root).keys() == before
    if options:
        (job,) = project.slurm_jobs()
        for asked in ("JobName=ckpteval", "MinMemoryNode=3000M", "TimeLimit=00:10:00", "gpu:1"):
            assert asked in job


def test_a_torch_that_cannot_use_its_gpu_beside_a_watcher(project, options):
    project.save(1)
    project.configure(resources=SMALL, watch={"poll": 0.5})
    project.environment["CUDA_VISIBLE_DEVICES"] = "0"
    watcher = project.watch(*options)
    wait_until(project.values)
    project.in_workers(OLD_DRIVER)
    passed, failed = doctor(project, "configs/config.yaml", *options)
    assert list(failed) == ["device"]
    for expected in (socket.gethostname(), "driver on your system is too old", "Install a torch"):
        assert expected in failed["device"]
    assert "the newest checkpoint of 1 run" in passed["checkpoints"]
    assert watcher.poll() is None
    assert "warning" not in watcher.text()
    assert list(project.output.glob(".ckpteval/doctor*")) == []


@pytest.mark.parametrize(
    ("resources", "said", "remedy"),
    [
        ({"slurm_partition": "gpu"}, "invalid partition specified: gpu", "slurm_partition"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"gres": "nvme:1"}, "Invalid generic resource", "gpu, gpu_model or gres"),
                ({"gpu": 3}, "node configuration is not available", "gpu"),
                ({"mem_mb": 10**6}, "Memory specification", "mem_mb"),
                ({"constraint": "hopper"}, "Invalid feature", "constraint"),
                ({"slurm_extra": "--nonsense"}, "unrecognized option", "slurm_extra"),
            ]
        ),
    ],
)
@pytest.mark.slurm
@pytest.mark.xdist_group("cluster")
def test_a_job_that_slurm_refuses(cluster, resources, said, remedy):
    cluster.configure(resources=resources)
    text = cluster.ckpteval("doctor", *ON_SLURM, status=1)
    assert "FAILED job" in text
    assert f"resources.{remedy}" in text.partition(said)[2]
    assert not cluster.output.exists()


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_cancels_the_job(cluster, number):
    cluster.configure(resources=SMALL | {"slurm_extra": "--hold"})
    process = cluster.start("ckpteval", "doctor", *ON_SLURM)
    wait_until(lambda: "in the queue (JobHeldUser)" in process.text())
    process.send_signal(number)
    assert process.wait(timeout=60) == 130
    assert "JobState=CANCELLED" in cluster.slurm_jobs()[0]
    assert not cluster.output.exists()
    assert not (cluster.root / ".snakemake").exists()


@pytest.mark.slow
@pytest.mark.slurm
def test_a_node_that_does_not_see_the_output(cluster):
    cluster.configure(resources=SMALL | {"slurm_extra": "--hold"})
    process = cluster.start("ckpteval", "doctor", *ON_SLURM)
    job = wait_until(cluster.slurm_jobs)[0].split()[0].removeprefix("JobId=")
    next(cluster.output.rglob("plans/*.json")).unlink()
    cluster.command("scontrol", "release", job)
    assert process.wait(timeout=200) == 1
    assert "FileNotFoundError" in process.text()
    assert "the nodes must see the working directory, `output`" in process.text()


@pytest.mark.slow
def test_a_job_that_crashes_keeps_its_earlier_checks(project):
    project.configure()
    project.in_workers(
        "import os\n"
        "sys.meta_path.insert(0, type('Crash', (), {\n"
        "    'find_spec': lambda name, *_: os.abort() if name == 'torch' else None}))"
    )
    passed, failed = doctor(project)
    assert passed.keys() >= OF_THE_FILES
    assert "Aborted" in failed["job"]


def test_a_bad_config_is_a_failed_check(project):
    project.configure(resources={"gpus": 1})
    assert 'did you mean "gpu"' in doctor(project)[1]["config"]
