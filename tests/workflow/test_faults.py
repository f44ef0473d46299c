"""After any fault, the same command carries on: no unlocking, no duplicate job, nothing redone."""

import os
import signal
import subprocess
import time

import pytest

from support.project import wait_until

pytestmark = pytest.mark.slow

STEPS = {1: 1, 2: 2, 3: 3}
RESOURCES = {"checkpoints_per_job": 3, "threads": 1, "mem_mb": 1000, "runtime": 5}
WATCH = ("watch", "--until-idle", "2")
ONCE = "if not Path('hit').exists():\n    Path('hit').touch()\n    "


def prepare(project, hook, **resources):
    """One job that evaluates step 3, then runs the hook at step 2."""
    for step in STEPS:
        project.save(step)
    project.write("hook-2.py", hook)
    project.configure(resources=RESOURCES | resources, watch={"poll": 0.5})


def start(project, verb, *options):
    return project.start("ckpteval", verb[0], "configs/config.yaml", *verb[1:], *options)


def reach_hook(project):
    return wait_until(lambda: [call for call in project.calls() if call["step"] == 2], 200)[0]


def ended_well(project, process):
    assert process.wait(timeout=400) == 0, process.text() + project.logs()
    assert project.values() == STEPS
    assert project.held() == []


def job_ended_by_itself(cluster):
    assert len(cluster.slurm_jobs()) == 1
    wait_until(lambda: "JobState=COMPLETED" in cluster.slurm_jobs()[0], 60)


@pytest.mark.parametrize("verb", [("run",), WATCH], ids=["run", "watch"])
@pytest.mark.parametrize(
    "on_slurm", [False, pytest.param(True, marks=pytest.mark.slurm)], ids=["local", "slurm"]
)
def test_controller_killed_while_its_job_runs(project, request, verb, on_slurm):
    options = (
        ("--profile", "slurm")
        if on_slurm and request.getfixturevalue("cluster")
        else ("--cores", "1")
    )
    prepare(project, "wait_for('go')")
    first = start(project, verb, *options)
    reach_hook(project)
    first.kill()
    first.wait()

    second = start(project, verb, *options)
    wait_until(lambda: "Waiting for 1 job" in second.text() or "running" in second.text())
    project.write("go", "")
    ended_well(project, second)
    assert project.new_calls() == [1, 2, 3]
    assert len({call["pid"] for call in project.calls()}) == 1
    if on_slurm:
        job_ended_by_itself(project)


@pytest.mark.slurm
def test_controller_killed_while_its_job_is_queued(cluster):
    prepare(cluster, "")
    blocker = cluster.command(
        "sbatch", "--parsable", "--gpus=2", "--chdir=runs", "-o", "/dev/null", "--wrap=sleep 300"
    )
    first = start(cluster, ("run",), "--profile", "slurm")
    wait_until(cluster.slurm_jobs)
    first.kill()
    first.wait()
    second = start(cluster, ("run",), "--profile", "slurm")
    wait_until(lambda: "Waiting for 1 job" in second.text())
    cluster.command("scancel", blocker.stdout.strip())
    ended_well(cluster, second)
    job_ended_by_itself(cluster)


@pytest.mark.parametrize("verb", [("run",), WATCH], ids=["run", "watch"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_controller_told_to_end(project, verb, number):
    prepare(project, "wait_for('go')")
    first = start(project, verb, "--cores", "1")
    reach_hook(project)
    (os.killpg if number == signal.SIGINT else os.kill)(first.pid, number)
    if number == signal.SIGINT:
        assert first.wait(timeout=60) != 0
        assert project.states() == {1: "pending", 2: "pending", 3: "done"}
    project.write("go", "")
    first.wait(timeout=60)
    ended_well(project, start(project, verb, "--cores", "1"))
    assert project.new_calls() == ([1, 2, 2, 3] if number == signal.SIGINT else [1, 2, 3])


@pytest.mark.slurm
def test_ctrl_c_cancels_the_clusters_jobs(cluster):
    prepare(cluster, ONCE + "wait_for('never')")
    first = start(cluster, WATCH, "--profile", "slurm")
    reach_hook(cluster)
    first.send_signal(signal.SIGINT)
    first.wait(timeout=200)
    wait_until(lambda: "JobState=CANCELLED" in cluster.slurm_jobs()[0])
    ended_well(cluster, start(cluster, WATCH, "--profile", "slurm"))
    assert cluster.new_calls() == [1, 2, 2, 3]


@pytest.mark.slurm
def test_a_queued_job_outlasts_the_snakemake_of_an_earlier_one(cluster):
    cluster.save(1)
    cluster.write("hook-1.py", "wait_for('go')")
    cluster.configure(resources=RESOURCES | {"gpu": 2}, watch={"poll": 0.5})
    process = start(cluster, WATCH, "--profile", "slurm")
    wait_until(cluster.calls)
    cluster.save(2)
    queued = wait_until(lambda: cluster.slurm_jobs()[1:])[0].split()[0].removeprefix("JobId=")
    cluster.command("scontrol", "hold", queued)
    cluster.write("go", "")
    wait_until(lambda: len(list(cluster.output.glob(".ckpteval/plans/*"))) == 1)
    cluster.command("scontrol", "release", queued)
    assert process.wait(timeout=400) == 0
    assert cluster.values() == {1: 1, 2: 2}
    assert ["JobState=COMPLETED" in job for job in cluster.slurm_jobs()] == [True, True]
    assert list(cluster.root.glob(".snakemake/slurm_logs/*/*")) == []


@pytest.mark.slurm
def test_scancel(cluster):
    prepare(cluster, ONCE + "wait_for('never')")
    process = start(cluster, ("run",), "--profile", "slurm")
    cluster.command("scancel", reach_hook(cluster)["SLURM_JOB_ID"])
    ended_well(cluster, process)
    assert cluster.new_calls() == [1, 2, 2, 3]


@pytest.mark.slurm
def test_time_limit(cluster):
    prepare(cluster, ONCE + "wait_for('never')", runtime=1, max_mem_mb=1500)
    ended_well(cluster, start(cluster, ("run",), "--profile", "slurm"))
    assert [call["step"] for call in cluster.calls()] == [3, 2, 1, 2], "the slow one goes last"
    first, second = cluster.slurm_jobs()
    assert "JobState=TIMEOUT" in first
    assert "TimeLimit=00:02:00" in second
    assert "MinMemoryNode=1500M" in second


@pytest.mark.slurm
def test_preemption(cluster):
    prepare(cluster, ONCE + "wait_for('never')", slurm_partition="low")
    process = start(cluster, WATCH, "--profile", "slurm")
    reach_hook(cluster)
    cluster.command(
        "sbatch",
        "-p",
        "urgent",
        "--gpus=2",
        "-c",
        "16",
        "--chdir=runs",
        "-o",
        "/dev/null",
        "--wrap=true",
    )
    ended_well(cluster, process)
    assert cluster.new_calls() == [1, 2, 2, 3]
    assert "Restarts=1" in cluster.slurm_jobs()[0]


@pytest.mark.slurm
def test_worker_killed_for_memory(cluster):
    """The test cluster enforces no limit, so the hook does what the kernel would."""
    memory = "os.popen('squeue -h -o %m -j $SLURM_JOB_ID').read().strip()"
    prepare(cluster, f"if {memory} == '1000M': os.kill(os.getpid(), 9)")
    ended_well(cluster, start(cluster, ("run",), "--profile", "slurm"))
    assert [call["step"] for call in cluster.calls()] == [3, 2, 1, 2]


@pytest.mark.slurm
def test_a_checkpoint_that_always_kills_its_worker_fails_alone(cluster):
    prepare(cluster, "os.kill(os.getpid(), 9)")
    assert start(cluster, ("run",), "--profile", "slurm").wait(timeout=400) == 1
    assert cluster.states() == {1: "done", 2: "failed", 3: "done"}
    assert cluster.new_calls() == [1, 2, 2, 2, 3]
    cluster.ckpteval("run", "--profile", "slurm", status=1)
    assert len(cluster.slurm_jobs()) == 3


@pytest.fixture
def small_disk(project):
    project.output.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", project.output]
    ).returncode:
        pytest.skip("a small file system cannot be mounted here")
    yield
    project.end_processes()
    subprocess.run(["umount", "--lazy", project.output], check=True)


def test_full_disk(project, small_disk):
    prepare(project, "os.system('cat /dev/zero >> results/filler 2> /dev/null')")
    assert "No space left on device" in project.run(status=1)
    assert "No space left on device" in project.run(status=1)
    assert list(project.output.rglob(".partial-*")) == []
    (project.output / "filler").unlink()
    project.write("hook-2.py", "")
    project.run()
    assert project.values() == STEPS
    assert project.new_calls().count(3) == 1


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_clock_skew(project, skew):
    """The file server's clock, which stamps checkpoints and results, is a day off."""
    prepare(project, "")
    for _ in range(2):
        for path in [*project.root.glob("runs/**/*"), *project.output.rglob("*")]:
            os.utime(path, (time.time() + skew,) * 2)
        project.run()
        project.run("results/a/eval-results-1/metrics.json")
    assert (project.values(), project.new_calls()) == (STEPS, [1, 2, 3])


# Once the receipt is being written, hides step 3's result and its hash for 30 seconds.
# The command is paused until then: a result that it has read and then misses counts as deleted.
LAG = """
import os, subprocess, sys
if any("launch.py" in word for word in sys.orig_argv):
    os.system("kill -STOP $(cat command.pid)")
    def lag(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(".evaluated"):
            os.system("rm -r results/.ckpteval/hashes; mv results/a/eval-results-3/.results late")
            os.system("kill -CONT $(cat command.pid)")
            show = "sleep 30; d=results/a/eval-results-3; mkdir -p $d; mv late $d/.results"
            subprocess.Popen(show, shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    sys.addaudithook(lag)
"""


@pytest.mark.parametrize("verb", [("run",), WATCH], ids=["run", "watch"])
def test_a_result_that_shows_up_late(project, verb):
    prepare(project, "")
    project.write("lag/sitecustomize.py", LAG)
    project.environment["PYTHONPATH"] = str(project.root / "lag")
    process = start(project, verb, "--cores", "1")
    project.write("command.pid", str(process.pid))
    ended_well(project, process)
    assert not (project.root / "late").exists()
    assert project.new_calls() == [1, 2, 3]
    assert project.logs().count(": 3 checkpoints") == 1
