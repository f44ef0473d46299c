"""What real Slurm sites do that the test cluster, left to itself, does not."""

import os
import signal
from pathlib import Path

import pytest

from support.project import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cluster")]

SMALL = {"threads": 1, "mem_mb": 1000, "runtime": 5}
ON_SLURM = ("--profile", "slurm", "--slurm-init-seconds-before-status-checks", "1")


def replace(cluster, name, script):
    """Put a shell script in the place of a Slurm command. $real is the program itself."""
    real = Path(os.environ["CKPTEVAL_TEST_CLUSTER"], "root/usr/bin", name)
    cluster.write(f"site/{name}", f"#!/bin/sh\nreal={real}\n{script}\n").chmod(0o755)
    cluster.environment["PATH"] = f"{cluster.root}/site:{cluster.environment['PATH']}"


def test_from_inside_a_job_at_a_site_that_needs_slurm_conf(cluster):
    """The user's shell also has defaults that would hide the job, and GPUs of its own."""
    for name in ("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo"):
        replace(cluster, name, ': "${SLURM_CONF:?}"; exec $real "$@"')
    cluster.environment |= {
        "SLURM_JOB_ID": "999999",
        "SLURM_MEM_PER_CPU": "100",
        "SLURM_NTASKS": "4",
        "HIP_VISIBLE_DEVICES": "7",
        "SQUEUE_PARTITION": "urgent",
        "SBATCH_PARTITION": "low",
        "SBATCH_ARRAY_INX": "0-2",
    }
    cluster.save(1)
    cluster.write(
        "hook-1.py", "assert not {'HIP_VISIBLE_DEVICES', 'SLURM_MEM_PER_CPU'} & {*os.environ}"
    )
    cluster.configure(resources=SMALL | {"gpu": 2, "gpu_model": "fake", "slurm_account": "lab"})
    cluster.ckpteval("run", *ON_SLURM)
    assert cluster.values() == {1: 1}
    assert cluster.new_calls("CUDA_VISIBLE_DEVICES") == ["0,1"]
    (job,) = cluster.slurm_jobs()
    for expected in ("JobName=ckpteval", "Partition=low", "Account=lab"):
        assert expected in job


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"gpu": 2, "gpu_model": "a100-80gb"}, ["--gpus=a100-80gb:2"]),
        pytest.param(
            {"gres": "gpu:a100-80gb:1"},
            ["--gres=gpu:a100-80gb:1"],
            marks=pytest.mark.slow,
        ),
        pytest.param({"gpu": 0, "gpu_model": "a100"}, [], marks=pytest.mark.slow),
    ],
)
def test_what_sbatch_is_asked_for_and_how_a_refusal_is_told(cluster, resources, expected):
    replace(cluster, "sbatch", 'printf "%s\\n" "$@" > asked; exec $real "$@"')
    cluster.save(1)
    cluster.configure(resources=SMALL | resources | {"slurm_partition": "nowhere"})
    text = cluster.ckpteval("run", *ON_SLURM, "--retries", "0", status=1)
    asked = (cluster.root / "asked").read_text().splitlines()
    assert [word for word in asked if word.startswith(("--gpus", "--gres"))] == expected
    assert "--nodes=1" in asked
    assert "Slurm refused the job: sbatch: error: " in text
    assert "set resources.slurm_partition to one that" in text
    assert cluster.states() == {1: "pending"}


@pytest.mark.slow
def test_a_job_in_a_hidden_partition_is_seen(cluster):
    """Root sees every partition, so the script hides what squeue hides from other users."""
    replace(cluster, "squeue", 'case " $* " in *" --all "*) exec $real "$@";; esac')
    cluster.save(1)
    cluster.configure(resources=SMALL | {"slurm_extra": "--hold"})
    first = cluster.start("ckpteval", "run", "configs/config.yaml", *ON_SLURM)
    job = wait_until(cluster.slurm_jobs)[0].split()[0].removeprefix("JobId=")
    first.kill()
    first.wait()
    second = cluster.start("ckpteval", "run", "configs/config.yaml", *ON_SLURM)
    wait_until(lambda: "Waiting for 1 job" in second.text())
    cluster.command("scontrol", "release", job)
    assert second.wait(timeout=200) == 0
    assert (cluster.values(), len(cluster.slurm_jobs())) == ({1: 1}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("has_accounting", [False, True])
def test_jobs_that_squeue_has_forgotten(cluster, has_accounting):
    """With a short MinJobAge, a job is never seen to end. The first one here is cancelled."""
    replace(cluster, "squeue", '$real "$@" | grep -E "PENDING|RUNNING|COMPLETING"; true')
    recorded = 'for job; do :; done; echo "$job|CANCELLED by 0"'
    replace(cluster, "sacct", recorded if has_accounting else "exit 1")
    cluster.save(1)
    cluster.write("hook-1.py", "if len(open('calls.jsonl').readlines()) == 1: wait_for('never')")
    cluster.configure(resources=SMALL)
    patience = ("--latency-wait", "1000" if has_accounting else "2")
    process = cluster.start("ckpteval", "run", "configs/config.yaml", *ON_SLURM, *patience)
    cluster.command("scancel", wait_until(cluster.calls)[0]["SLURM_JOB_ID"])
    assert process.wait(timeout=300) == 0, process.text()
    assert (cluster.values(), len(cluster.slurm_jobs())) == ({1: 1}, 2)


@pytest.fixture
def partition(cluster):
    def create(*settings):
        cluster.command("scontrol", "create", "PartitionName=odd", "Nodes=ALL", *settings)
        return "odd"

    yield create
    cluster.command("scancel", "--partition=odd")
    wait_until(
        lambda: (
            not cluster.command("scontrol", "delete", "PartitionName=odd", status=None).returncode
        )
    )


@pytest.mark.slow
def test_a_job_over_the_partitions_time_limit_is_not_left_in_the_queue(cluster, partition):
    cluster.save(1)
    cluster.configure(resources=SMALL | {"slurm_partition": partition("MaxTime=2")})
    watcher = cluster.watch(*ON_SLURM, "--retries", "0")
    wait_until(lambda: "tried again" in watcher.text())
    assert "never start the job: PartitionTimeLimit" in watcher.text()
    assert "lower resources.runtime" in watcher.text()
    assert "JobState=CANCELLED" in cluster.slurm_jobs()[0]
    watcher.send_signal(signal.SIGINT)
    watcher.wait(timeout=100)


@pytest.mark.slow
def test_a_job_that_is_preempted_and_not_requeued(cluster, partition):
    cluster.save(1)
    cluster.write("hook-1.py", "if len(open('calls.jsonl').readlines()) == 1: wait_for('never')")
    cluster.configure(resources=SMALL | {"slurm_partition": partition("PreemptMode=CANCEL")})
    process = cluster.start("ckpteval", "run", "configs/config.yaml", *ON_SLURM)
    wait_until(cluster.calls)
    urgent = ("-p", "urgent", "--gpus=2", "-c", "16", "--chdir=runs", "-o", "/dev/null")
    cluster.command("sbatch", *urgent, "--wrap=true")
    assert process.wait(timeout=300) == 0, process.text()
    assert "JobState=PREEMPTED" in cluster.slurm_jobs()[0]
    assert cluster.values() == {1: 1}
