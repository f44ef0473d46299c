"""Setting up a job's process before torch is imported: its devices, threads and allocator."""

import contextlib
import ctypes
import logging
import os
import tempfile
import time
from pathlib import Path

from ckpteval.core.locks import Lock
from ckpteval.core.names import safe_name
from ckpteval.core.records import Pack

log = logging.getLogger(__name__)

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


def prepare(pack: Pack, stack: contextlib.ExitStack) -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    threads = pack.resources.threads
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if isinstance(pack.resources.env, dict):
        os.environ.update(pack.resources.env)
    if pack.shared_gpus and pack.needs_weights:
        wanted = min(pack.resources.gpu, len(pack.shared_gpus))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_take_gpus(pack.shared_gpus, wanted, stack))
    _keep_freed_memory()


def _take_gpus(devices: list[str], wanted: int, stack: contextlib.ExitStack) -> list[str]:
    """Wait until that many are free of this user's other jobs. All or none, so none deadlocks."""
    folder = Path(tempfile.gettempdir(), f"ckpteval-{os.getuid()}")
    locks = {device: Lock(folder / f"gpu-{safe_name(device)}") for device in devices}
    waited = False
    while True:
        taken: list[str] = []
        with Lock(folder / "choosing"):
            for device in devices:
                if len(taken) < wanted and locks[device].acquire():
                    taken.append(device)
            for device in taken:
                if len(taken) == wanted:
                    stack.callback(locks[device].release)
                else:
                    locks[device].release()
        if len(taken) == wanted:
            return taken
        if not waited:
            log.info("waiting for a free GPU")
        waited = True
        time.sleep(0.5)


def _keep_freed_memory() -> None:
    """glibc gives large blocks back at once, so every activation would be paged in anew."""
    with contextlib.suppress(AttributeError, OSError):  # other C libraries have no mallopt
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
