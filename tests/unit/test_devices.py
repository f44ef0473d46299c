"""A GPU that does not work stops the job, and leaves no trace in the results."""

import socket
import warnings

import pytest
import torch

from ckpteval.core.settings import Resources
from ckpteval.worker import devices
from ckpteval.worker.devices import JobError, choose_device
from support.inprocess import evaluate
from support.models import reference_loss, save_model, text_task

OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old"


@pytest.fixture
def cuda_build(monkeypatch, tmp_path):
    """A CUDA build of torch on a node whose driver is too old: it warns, and finds no device."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: bool(warnings.warn(OLD_DRIVER, stacklevel=1))
    )
    monkeypatch.setattr(devices, "_NVIDIA_DEVICE_FILES", f"{tmp_path}/nvidia[0-9]*")
    for name in (*devices._VISIBLE_DEVICES, *devices._ASSIGNED_BY_SLURM):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize(
    ("environment", "resources", "was_given"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, {}, True),
        ({"ROCR_VISIBLE_DEVICES": "1"}, {"gpu": 0, "gres": "gpu:mi250:1"}, True),
        ({"SLURM_JOB_GPUS": "3"}, {"gpu": 0, "slurm_extra": "--gpus-per-node=1"}, True),
        ({}, {}, False),
        ({"CUDA_VISIBLE_DEVICES": ""}, {}, False),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, {}, False),
        ({"CUDA_VISIBLE_DEVICES": "0"}, {"gpu": 0}, False),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_GPUS": "3"}, {"gpu": 0}, False),
    ],
)
def test_only_a_job_that_was_given_a_gpu_needs_it(cuda_build, environment, resources, was_given):
    for name, value in environment.items():
        cuda_build.setenv(name, value)
    if was_given:
        with pytest.raises(JobError, match=f"{socket.gethostname()}: {OLD_DRIVER}"):
            choose_device(Resources(**resources))
    else:
        assert choose_device(Resources(**resources)) == "cpu"


def test_a_gpu_that_nvidia_smi_cannot_list_is_not_passed_over(cuda_build, tmp_path):
    (tmp_path / "nvidia0").touch()
    with pytest.raises(JobError, match=OLD_DRIVER):
        choose_device(Resources())


def test_a_gpu_that_fails_at_its_first_use_is_named(cuda_build):
    def no_kernel(_):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with DSA")

    cuda_build.setattr(torch.cuda, "is_available", lambda: True)
    cuda_build.setattr(devices, "_set_up_cuda", no_kernel)
    with pytest.raises(JobError, match=r"no kernel image is available\. Install"):
        choose_device(Resources())


def break_the_driver(patch):
    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(torch.cuda, "is_available", lambda: False)


def break_the_memory(patch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    patch.setattr(torch.nn.Embedding, "forward", fail)


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="it simulates a CUDA build")
@pytest.mark.parametrize("damage", [break_the_driver, break_the_memory])
def test_a_broken_gpu_fails_no_result_and_fixes_no_dtype(project, monkeypatch, damage):
    model = save_model(project.root / "runs/a/checkpoint-1")
    project.configure(tasks={"t": text_task(project)})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with monkeypatch.context() as patch, pytest.raises(JobError, match=socket.gethostname()):
        damage(patch)
        evaluate()
    assert not project.stored()
    assert not list(project.output.rglob(".dtype"))
    assert not list(project.output.glob(".ckpteval/failures/*"))
    evaluate()  # a CPU-only torch goes on with the CPU
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(model))}
