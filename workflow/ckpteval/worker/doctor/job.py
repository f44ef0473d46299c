"""Runs the doctor's checks on a node. Each is saved at once, so a crash loses no earlier one."""

import contextlib
import faulthandler
import importlib
import logging
import os
import platform
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from ckpteval import __version__
from ckpteval.core.diagnosis import Check, DoctorJob, Report, report_file
from ckpteval.core.errors import count
from ckpteval.core.files import read_whole, write_atomically
from ckpteval.core.records import Receipt
from ckpteval.core.store import Store
from ckpteval.worker import environment
from ckpteval.worker.devices import JobError, choose_device
from ckpteval.worker.doctor import file_system

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "accelerate", "peft", "numpy")
_INSTALL = "install ckpteval's dependencies in the jobs' environment; envs/evaluate.yaml lists them"


def examine_node(plan_file: Path) -> int:
    faulthandler.enable()
    job = DoctorJob.model_validate_json(read_whole(plan_file))
    store, checks = Store(job.output), list[Check]()
    with contextlib.ExitStack() as stack:
        for check in _checks(job, store, stack):
            checks.append(check)
            write_atomically(report_file(store), Report(checks=checks).to_json())
    write_atomically(store.receipt_of(job), Receipt(files=[], hashes={}).to_json())
    return 0


def _checks(job: DoctorJob, store: Store, stack: contextlib.ExitStack) -> Iterator[Check]:
    log.info("checking the files on %s", socket.gethostname())
    yield from map(file_system.check_shared, job.shared)
    yield from file_system.check_output(store, job.settle)
    environment.prepare(job, stack)
    log.info("importing the libraries")
    (versions,) = _guarded("versions", _versions, _INSTALL)
    yield versions
    if not versions.ok:
        return
    try:
        device = choose_device(job.resources)
    except JobError as error:
        yield Check(check="device", ok=False, detail=str(error))
        return
    yield from _guarded("device", partial(_device, job, device), "try another node")
    log.info("comparing the fast paths with plain forward passes")
    plain = "set `model.fast: false` to evaluate with plain forward passes, and report this"
    yield from _guarded("fast paths", partial(_fast_paths, device), plain)


def _guarded(name: str, checks: Callable[[], Iterable[Check]], remedy: str) -> Iterator[Check]:
    try:
        yield from checks()
    except (Exception, JobError) as error:
        log.exception("%s could not be checked", name)
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        yield Check(check=name, ok=False, detail=f"{problem}\n{remedy}")


def _versions() -> Iterator[Check]:
    names = [f"{name} {importlib.import_module(name).__version__}" for name in _LIBRARIES]
    python = f"Python {platform.python_version()} ({sys.executable}) on {platform.platform()}"
    detail = f"ckpteval {__version__}, {', '.join(names)}; {python}"
    yield Check(check="versions", ok=True, detail=detail)


def _device(job: DoctorJob, device: str) -> Iterator[Check]:
    import torch

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    node = f"{socket.gethostname()} with {memory / 2**30:.0f} GB of memory"
    if device == "cpu":
        is_gpu_build = torch.version.cuda or torch.version.hip
        has_gpu = job.resources.wants_gpu and (job.on_cluster or job.shared_gpus)
        detail = f"the CPU of {node}, {count(torch.get_num_threads(), 'thread')}"
        if has_gpu and is_gpu_build:
            detail += "\nthe job asked for a GPU and sees none; check that resources.env does not "
            detail += "hide it, or set resources.gpu: 0"
        elif has_gpu:
            detail += "\nthe job has a GPU, but this torch is built for CPUs only; install a CUDA "
            detail += "or ROCm build to use it, or set resources.gpu: 0"
        yield Check(check="device", ok=not (has_gpu and is_gpu_build), detail=detail)
        return
    gpus = []
    for index in range(torch.cuda.device_count()):
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(index))
        gpus.append(f"{torch.cuda.get_device_name(index)} ({free:.0f} of {total:.0f} GB free)")
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    detail = f"{', '.join(gpus)}, {runtime}, on {node}"
    too_few = job.on_cluster and not job.resources.gres and len(gpus) < job.resources.gpu
    if too_few:
        detail += f"\nthe job asked for {job.resources.gpu} GPUs; check that resources.env "
        detail += "does not hide any, and note that a process can use only one MIG instance"
    yield Check(check="device", ok=not too_few, detail=detail)


def _fast_paths(device: str) -> Iterator[Check]:
    from ckpteval.worker.engine.diagnosis import check_fast_paths

    for name, ok, detail in check_fast_paths(device):
        yield Check(check=name, ok=ok, detail=detail)
