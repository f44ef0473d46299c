"""This machine's GPUs, NVIDIA's or AMD's, found without torch."""

import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

_CUDA, _ROCR, _HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
VISIBLE_VARIABLES = (_CUDA, _ROCR, _HIP, "GPU_DEVICE_ORDINAL")

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_AMD_DEVICES = Path("/dev/dri")


@dataclass(frozen=True)
class Gpu:
    id: str
    """Its name in CUDA_VISIBLE_DEVICES; for AMD, in ROCR_VISIBLE_DEVICES."""
    identity: str
    """Identifies it across processes. An index does not, as Slurm renumbers each job's GPUs."""
    memory: int | None = None
    """In bytes."""


def visible_gpus() -> list[str]:
    if not _is_amd():
        named = _named_in(_CUDA)
        found = [each for gpu, parts in _nvidia_gpus().items() for each in parts or [gpu]]
        return [gpu.id for gpu in found] if named is None else named
    # ROCR_VISIBLE_DEVICES applies first. HIP's variable, or else CUDA's, counts among what is left.
    outer, inner = _named_in(_ROCR), _named_in(_HIP if _HIP in os.environ else _CUDA)
    if outer is None:
        return [gpu.id for gpu in _amd_gpus()] if inner is None else inner
    if inner is None or inner == outer:  # Slurm may give all these variables the same list
        return outer
    return [outer[int(index)] for index in inner if index.isdecimal() and int(index) < len(outer)]


def identify(device: str) -> Gpu:
    """Find the GPU that an index, a UUID or a UUID's prefix names."""
    whole = _amd_gpus() if _is_amd() else list(_nvidia_gpus())
    parts = [part for each in _nvidia_gpus().values() for part in each]
    if device.isdecimal():
        found = whole[int(device) :]
    else:
        found = [gpu for gpu in (*whole, *parts) if gpu.identity.startswith(device)]
    if found:
        return found[0]
    # With no driver to ask, an index is known to name one device only within one allocation.
    allocation = os.environ.get("SLURM_JOB_ID") if device.isdecimal() else None
    return Gpu(device, f"{allocation}-{device}" if allocation else device)


def variables_for(devices: list[str]) -> dict[str, str]:
    if not _is_amd():
        return {_CUDA: ",".join(devices)}
    indices = ",".join(map(str, range(len(devices)))) or "-1"
    return {_ROCR: ",".join(devices), _HIP: indices, _CUDA: indices}


def corrected_variables() -> dict[str, str]:
    """Fix Slurm's listing of AMD GPUs in two variables, where one would filter the other."""
    return variables_for(visible_gpus()) if _ROCR in os.environ and _amd_gpus() else {}


def _named_in(variable: str) -> list[str] | None:
    if variable not in os.environ:
        return None
    names = os.environ[variable].replace(",", " ").split()
    return list(takewhile(lambda name: name not in ("-1", "NoDevFiles"), names))


def _is_amd() -> bool:
    named = _CUDA not in os.environ and (_ROCR in os.environ or _HIP in os.environ)
    return bool(named or _amd_gpus()) and not _nvidia_gpus()


@cache
def _nvidia_gpus() -> dict[Gpu, list[Gpu]]:
    """Each GPU with its MIG instances. Under Slurm, nvidia-smi lists only the allocation's."""
    gpus: dict[Gpu, list[Gpu]] = {}
    table = _nvidia_smi("--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits")
    listing = _nvidia_smi("-L") if table else ""
    for uuid, mebibytes in re.findall(r"(?m)^(GPU-[\w-]+)(?:, (\d+))?", table):
        below = listing.partition(f"{uuid})")[2].partition("\nGPU ")[0]
        instances = re.findall(r"MIG \S*?(\d+)gb.*\(UUID: (MIG-[^)]+)\)", below)
        gpu = Gpu(uuid, uuid, int(mebibytes) << 20 if mebibytes else None)
        gpus[gpu] = [Gpu(name, name, int(size) << 30) for size, name in instances]
    return gpus


def _nvidia_smi(*options: str) -> str:
    try:
        # Its status is not checked: it still lists the working GPUs when one has failed.
        command = ["nvidia-smi", *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


@cache
def _amd_gpus() -> list[Gpu]:
    """List AMD GPUs from the kernel's topology, in ROCm's order. Without ROCm none is usable."""
    gpus: list[Gpu] = []
    nodes = sorted(_AMD_NODES.glob("[0-9]*"), key=lambda node: int(node.name))
    for node in nodes if nodes and _has_rocm() else ():
        with contextlib.suppress(OSError):  # the GPUs of other allocations cannot be opened
            fields = _properties(node)
            if fields.get("simd_count"):
                minor = fields["drm_render_minor"]
                os.close(os.open(_AMD_DEVICES / f"renderD{minor}", os.O_RDWR))
                banks = (_properties(bank)["size_in_bytes"] for bank in node.glob("mem_banks/*"))
                # The partitions of one card share its unique_id.
                identity = f"GPU-{fields.get('unique_id', 0):016x}-{minor}"
                gpus.append(Gpu(str(len(gpus)), identity, sum(banks) or None))
    return gpus


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"(?m)^(\w+) (\d+)$", (folder / "properties").read_text())
    return {name: int(value) for name, value in pairs}


def _has_rocm() -> bool:
    """Whether ROCm's tools are installed, or a ROCm build of torch, which bundles its own."""
    builds = importlib.metadata.distributions(name="torch")
    has_tools = any(map(shutil.which, ("amd-smi", "rocm-smi", "rocminfo")))
    return has_tools or any("rocm" in build.version for build in builds)
