"""Sets up a job's devices, threads and allocator, before torch is imported."""

import contextlib
import ctypes
import os

from ckpteval.core import gpus
from ckpteval.core.records import Job
from ckpteval.worker.gpu_locks import take_gpus

_DEFAULTS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # without it, cuBLAS is not deterministic
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "NO",  # transformers would download GPU kernels from the Hub, and run them
}
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare(job: Job, stack: contextlib.ExitStack) -> None:
    for name in job.key_variables:  # a scorer may run the model's code, and a script may log them
        os.environ.pop(name, None)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    threads = job.resources.threads
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if isinstance(job.resources.env, dict):
        os.environ.update(job.resources.env)
    if job.shared_gpus and job.needs_weights:
        taken = take_gpus(job.shared_gpus, job.resources.gpu, stack)
        os.environ.update(gpus.variables_for(taken))
    elif job.on_cluster:
        os.environ.update(gpus.corrected_variables())
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks at once, which pages every activation in anew."""
    with contextlib.suppress(AttributeError, OSError):  # other C libraries have no mallopt
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
