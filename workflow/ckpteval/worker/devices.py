"""Chooses between the GPU and the CPU, and tells a faulty GPU from a faulty checkpoint."""

import glob
import logging
import os
import socket
import warnings
from typing import Any

from ckpteval.core.settings import Resources

log = logging.getLogger(__name__)

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_NO_DEVICES = ("", "-1", "NoDevFiles")
_ASSIGNED_BY_SLURM = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NVIDIA_DEVICE_FILES = "/dev/nvidia[0-9]*"
# CUDA's own words for the errors that no model or input can cause.
_HARDWARE_FAULTS = (
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "busy or unavailable",
    "system not yet initialized",
    "driver shutting down",
)


class JobError(BaseException):
    """The node or the installation is at fault, so no checkpoint must be blamed."""


def choose_device(resources: Resources) -> str:
    """Set up the GPU and return "cuda:0", or return "cpu".

    A job whose GPU does not work raises `JobError`. On the CPU it would take days, and would fix
    the run's dtype at float32.
    """
    import torch

    with warnings.catch_warnings(record=True, action="always") as complaints:
        is_available = torch.cuda.is_available()
    if is_available:
        try:
            _set_up_cuda(torch)
        except Exception as error:
            raise gpu_error(error) from None
        log.info("using %d x %s", torch.cuda.device_count(), torch.cuda.get_device_name(0))
        return "cuda:0"
    is_gpu_build = _is_gpu_build(torch)
    if is_gpu_build and _was_given_gpu(resources):
        raise gpu_error(complaints[0].message if complaints else _why_unavailable(torch))
    why = "no CUDA device found" if is_gpu_build else f"torch {torch.__version__} has no CUDA"
    log.info("%s; using the CPU with %d threads", why, torch.get_num_threads())
    return "cpu"


def is_gpu_fault(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _HARDWARE_FAULTS)


def gpu_error(cause: object) -> JobError:
    import torch

    node, first_line = socket.gethostname(), (str(cause).strip() or repr(cause)).splitlines()[0]
    return JobError(
        f"torch {torch.__version__} cannot use the GPU on {node}: {first_line.rstrip('.')}. "
        "Install a torch that suits the node's driver and GPU (nvidia-smi shows both), avoid a "
        f'broken node with `slurm_extra: "--exclude={node}"`, or set `resources.gpu: 0` for the CPU'
    )


def _set_up_cuda(torch: Any) -> None:
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False  # TF32 would silently lower the precision
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    # A GPU that this build has no kernels for counts as available, and fails only when it is used.
    for index in range(torch.cuda.device_count()):
        ones = torch.ones(8, 8, device=f"cuda:{index}")
        (ones @ ones).sum().item()


def _is_gpu_build(torch: Any) -> bool:
    return bool(torch.version.cuda or torch.version.hip or torch.backends.cuda.is_built())


def _was_given_gpu(resources: Resources) -> bool:
    visible = [os.environ[name] for name in _VISIBLE_DEVICES if name in os.environ]
    if any(devices.strip() in _NO_DEVICES for devices in visible):
        return False
    if any(map(os.environ.get, _ASSIGNED_BY_SLURM)):
        return True
    # With a broken driver nvidia-smi lists no GPU, but the device files are still there.
    has_gpu = visible or glob.glob(_NVIDIA_DEVICE_FILES)
    return bool(has_gpu and (resources.gpu or resources.gres))


def _why_unavailable(torch: Any) -> object:
    try:
        torch.cuda.init()
    except Exception as error:
        return error
    return "it finds no device"
