"""Each of the doctor's checks of the file system fails where it should."""

import errno
import fcntl
import os
import shutil
import time

import pytest

from ckpteval.config.project import Project
from ckpteval.control.doctor.plan import make_job
from ckpteval.control.slurm import remedy_for
from ckpteval.core.diagnosis import LOGIN_NODE
from ckpteval.core.store import Store
from ckpteval.planning.machine import Machine
from ckpteval.worker.doctor.file_system import check_output, check_shared
from support.inprocess import CONFIG

UTIME, TIME = os.utime, time.time


def refuse(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def in_whole_seconds(path, ns):
    UTIME(path, tuple(each // 10**9 for each in ns))


@pytest.mark.parametrize(
    ("module", "name", "stand_in", "failing"),
    [
        (os, "utime", in_whole_seconds, []),
        (os, "utime", lambda *_, **__: None, ["times"]),
        (time, "time", lambda: TIME() + 600, ["times"]),
        (os, "link", refuse(errno.EPERM), ["links"]),
        (os, "symlink", refuse(errno.EOPNOTSUPP), ["links"]),
        (os, "rename", refuse(errno.ENOSYS), ["renames"]),
        (fcntl, "flock", refuse(524), ["locks"]),
    ],
)
def test_the_output(tmp_path, monkeypatch, module, name, stand_in, failing):
    store = Store(tmp_path)
    with store.job_lock(LOGIN_NODE), monkeypatch.context() as patch:
        patch.setattr(module, name, stand_in)
        failed = [check for check in check_output(store, 20) if not check.ok]
    assert [check.check for check in failed] == failing
    assert all("\nput `output` on" in check.detail for check in failed)


def test_locks_that_do_not_reach_across_nodes(tmp_path):
    (failed,) = (check for check in check_output(Store(tmp_path), 20) if not check.ok)
    assert "the login node holds" in failed.detail


def test_what_the_node_must_see(project, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.root / "cache"))
    project.write("cache/models--lab--base/refs/main", "")
    project.write("hold/kept", "")
    project.save(1)
    project.configure(hold={"dir": "hold"})
    pack = make_job(Project.load(CONFIG), Machine(1), Store("scratch"))

    def failing():
        return [each.check for each in map(check_shared, pack.shared) if not each.ok]

    shutil.rmtree("runs/a/checkpoint-1")
    project.save(2)
    assert failing() == [], "rotation is no fault"
    shutil.rmtree("cache/models--lab--base")
    assert failing() == ["model cache"]
    shutil.rmtree("runs")
    shutil.rmtree("hold")
    assert failing() == ["checkpoints", "output", "model cache"]


@pytest.mark.parametrize(
    ("refusal", "key"),
    [
        ("Invalid account or account/partition combination specified", "slurm_account"),
        ("Invalid qos specification", "resources.qos"),
        ("Requested time limit is invalid (missing or exceeds some limit)", "runtime"),
        ("QOSMaxWallDurationPerJobLimit; Job violates accounting/QOS policy", "runtime"),
        (
            "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)",
            "--jobs",
        ),
        ("User's group not permitted to use this partition", "slurm_partition"),
        ("/bin/sh: 1: sbatch: not found", "PATH"),
    ],
)
def test_refusals_that_the_test_cluster_cannot_give(refusal, key):
    assert key in remedy_for(refusal)
