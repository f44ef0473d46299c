"""Finding and sharing GPUs, with stand-ins for nvidia-smi and for the kernel's AMD topology."""

import contextlib
import os
import tempfile

import pytest

from ckpteval.core import gpus
from ckpteval.worker import gpu_locks

SMI = """#!/bin/sh
case $1 in
-L) cat "$0.list";;
*) sed -n 's/^GPU.*UUID: \\(.*\\))/\\1, 40960/p' "$0.list";;
esac
"""
A, B = (f"GPU {i}: NVIDIA A100-SXM4-40GB (UUID: GPU-{name}-01)\n" for i, name in enumerate("ab"))
INSTANCES = (
    "  MIG 3g.20gb     Device  0: (UUID: MIG-c-01)\n  MIG 1g.5gb      Device  1: (UUID: MIG-d-01)\n"
)


def forget():
    gpus._nvidia_gpus.cache_clear()
    gpus._amd_gpus.cache_clear()


@pytest.fixture(autouse=True)
def bare_machine(project, monkeypatch):
    for name in (*gpus.VISIBLE_VARIABLES, "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{project.root}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(tempfile, "tempdir", str(project.root))
    monkeypatch.setattr(gpus, "_AMD_NODES", project.root / "nodes")
    monkeypatch.setattr(gpus, "_AMD_DEVICES", project.root / "dri")
    nvidia(project, "")
    yield
    forget()


def nvidia(project, listing):
    project.write("bin/nvidia-smi", SMI).chmod(0o755)
    project.write("bin/nvidia-smi.list", listing)
    forget()


def amd(project, allowed):
    """A CPU and twelve GPUs, of which only some may be opened."""
    project.write("bin/rocm-smi", "").chmod(0o755)
    project.write("nodes/0/properties", "cpu_cores_count 64\nsimd_count 0\n")
    for index in range(12):
        fields = f"simd_count 440\ndrm_render_minor {128 + index}\nunique_id {255 + index}\n"
        project.write(f"nodes/{index + 1}/properties", fields)
        project.write(f"nodes/{index + 1}/mem_banks/0/properties", f"size_in_bytes {64 << 30}\n")
        (project.root / f"dri/renderD{128 + index}").unlink(missing_ok=True)
    for index in allowed:
        project.write(f"dri/renderD{128 + index}", "")
    forget()


def test_nvidia_and_mig(project, monkeypatch):
    assert gpus.visible_gpus() == []
    nvidia(project, A + INSTANCES + B)
    assert gpus.visible_gpus() == ["MIG-c-01", "MIG-d-01", "GPU-b-01"]
    assert [gpus.identify(each).memory >> 30 for each in gpus.visible_gpus()] == [20, 5, 40]
    assert {gpus.identify(each).identity for each in ("1", "GPU-b", "GPU-b-01")} == {"GPU-b-01"}
    for value, expected in {"1,-1,0": ["1"], "": [], "NoDevFiles": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert gpus.visible_gpus() == expected
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")  # Slurm sets it for any kind of GPU
    assert gpus.variables_for(["1"]) == {"CUDA_VISIBLE_DEVICES": "1"}
    assert gpus.corrected_variables() == {}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["0", "1", "2"]),
        ({"ROCR": "2,1"}, ["2", "1"]),
        ({"HIP": "2"}, ["2"]),
        ({"CUDA": "1"}, ["1"]),
        ({"ROCR": "1,2", "HIP": "1"}, ["2"]),
        ({"ROCR": "1,2", "CUDA": "1,2"}, ["1", "2"]),
    ],
)
def test_amd(project, monkeypatch, variables, expected):
    amd(project, [1, 2, 10])
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert gpus.visible_gpus() == expected
    assert gpus.identify("2") == gpus.Gpu("2", "GPU-0000000000000109-138", 64 << 30)
    for name, value in gpus.variables_for(expected[-1:]).items():
        monkeypatch.setenv(name, value)
    assert os.environ["HIP_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    assert gpus.visible_gpus() == [os.environ["ROCR_VISIBLE_DEVICES"]] == expected[-1:]


def test_a_laptops_display_is_no_gpu(project):
    amd(project, [0])
    (project.root / "bin/rocm-smi").unlink()
    assert gpus.visible_gpus() == []


@pytest.mark.parametrize("kind", ["nvidia", "amd", "unknown"])
def test_two_allocations_that_both_have_a_gpu_0(project, monkeypatch, kind):
    def enter(allocation):
        monkeypatch.setenv("SLURM_JOB_ID", str(allocation))
        if kind == "nvidia":
            nvidia(project, (A, B)[allocation])
        elif kind == "amd":
            amd(project, [allocation])

    def would_wait(seconds):
        raise TimeoutError

    monkeypatch.setattr(gpu_locks, "time", type("Clock", (), {"sleep": would_wait}))
    with contextlib.ExitStack() as stack:
        for allocation in (0, 1):
            enter(allocation)
            assert gpu_locks.take_gpus(["0"], 1, stack) == ["0"]
        with pytest.raises(TimeoutError):
            gpu_locks.take_gpus(["GPU-b-01" if kind == "nvidia" else "0"], 1, stack)
