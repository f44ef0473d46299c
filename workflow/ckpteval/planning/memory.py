"""How much memory a checkpoint's weights take once loaded, going by its files' headers."""

import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.core.gpus import identify
from ckpteval.core.settings import Resources
from ckpteval.layouts.sizes import bytes_of, count_values

_WHILE_LOADING = 1.3  # times the loaded weights
_LIBRARIES = 2 << 30
_ACTIVATIONS = 2 << 30


class Weights(NamedTuple):
    """What a job loads for one checkpoint, with an adapter's base."""

    values: int
    dtype: str | None
    """The dtype that is stated or fixed for the run."""
    saved_bytes: int
    """The size that most values have in the files."""
    built_on_host: bool
    """Whether a user's factory first makes the whole model, in float32."""

    @classmethod
    def of(cls, by_width: Counter[int], dtype: str | None, *, built_on_host: bool) -> "Weights":
        # Narrower values are quantised, and are widened as they are loaded.
        width = max(2, max(by_width, key=by_width.__getitem__, default=4))
        return cls(by_width.total(), dtype, width, built_on_host)

    def loaded(self, *, on_gpu: bool) -> int:
        default = self.saved_bytes if on_gpu else 4
        return self.values * (bytes_of(self.dtype) if self.dtype else default)

    def host_memory(self, *, on_gpu: bool) -> int:
        """On a GPU, this much lets the next checkpoint wait in the page cache."""
        built = 4 * self.values * self.built_on_host
        return int(_WHILE_LOADING * self.loaded(on_gpu=on_gpu)) + built + _LIBRARIES


def weights_of(run: Run, checkpoint: Checkpoint) -> Weights:
    """This reads the files' headers, so its answers are an input of `pack`."""
    checkpoint = checkpoint.read_from[-1]  # an average is built a tensor at a time
    record, base = checkpoint.record, checkpoint.base
    folder = record.folder if checkpoint.is_present else checkpoint.held_in or record.folder
    if checkpoint.is_remote and checkpoint.held_in and os.path.exists(checkpoint.held_in):
        folder = checkpoint.held_in
    own = {os.path.join(folder, name): stamp for name, stamp in record.weights.items()}
    by_width = count_values(run.name, own, run.model.weights_key)
    if base:
        by_width = by_width + count_values(base.stamp, base.weights, None)
    return Weights.of(by_width, run.dtype, built_on_host=run.model.factory is not None)


def most_needed(weights: Iterable[Weights], *, on_gpu: bool) -> int:
    return max((each.host_memory(on_gpu=on_gpu) for each in weights), default=0)


def mem_mb_for(resources: Resources, needed: int) -> int:
    """Unless the config states it: enough for the weights, and never less than the default."""
    if "mem_mb" in resources.model_fields_set:
        return resources.mem_mb
    wanted = math.ceil((needed + _ACTIVATIONS) / (1000 << 20)) * 1000
    return max(resources.mem_mb, min(wanted, resources.max_mem_mb or wanted))


def why_it_cannot_fit(
    weights: Weights, resources: Resources, gpus: list[str], memory: int
) -> Iterator[str]:
    """`gpus` and `memory` are this machine's. They count unless jobs may go to Slurm."""
    has_slurm = shutil.which("sbatch") is not None
    on_gpu = resources.wants_gpu and bool(gpus or has_slurm or resources.names_gpu)
    loaded = weights.loaded(on_gpu=on_gpu)
    dtype = weights.dtype or ("their saved dtype" if on_gpu else "float32")
    size = f"its weights take {_gigabytes(loaded)} in {dtype} on a {'GPU' if on_gpu else 'CPU'}"
    needed = weights.host_memory(on_gpu=on_gpu)
    enough = mem_mb_for(Resources(), needed)
    stated = "mem_mb" in resources.model_fields_set
    key, limit = ("mem_mb", resources.mem_mb) if stated else ("max_mem_mb", resources.max_mem_mb)
    if limit and mem_mb_for(resources, needed) << 20 < loaded:
        risk = "it may be killed for memory" if on_gpu else "it cannot fit"
        yield (
            f"{size}, and resources.{key} is {limit}, so {risk}\n"
            f"  raise it, or leave it out: a job then asks for {enough}"
        )
    on_cpu = weights.loaded(on_gpu=False)
    if not has_slurm and not (on_gpu and gpus) and on_cpu > memory:
        yield (
            f"its weights take {_gigabytes(on_cpu)} on a CPU, so it cannot fit this machine's "
            f"memory of {_gigabytes(memory)}\n  use a larger machine or a GPU"
            + _narrower(weights, on_cpu)
        )
    room = _gpu_memory(resources, [] if has_slurm else gpus) if on_gpu else None
    if room and loaded > room:
        yield (
            f"{size}, so it cannot fit the {_gigabytes(room)} of a job's GPUs\n"
            f"  raise resources.gpu, or use larger GPUs{_narrower(weights, loaded)}"
        )


def _narrower(weights: Weights, size: int) -> str:
    return ", or set model.dtype: bfloat16" if size > 2 * weights.values else ""


def _gpu_memory(resources: Resources, gpus: list[str]) -> int | None:
    """Of all a job's GPUs. On a cluster only a name such as a100-80gb tells."""
    if gpus:
        sizes = [identify(gpu).memory or 0 for gpu in gpus]
        return sum(sorted(sizes, reverse=True)[: resources.gpu]) if all(sizes) else None
    name = resources.gres or f"{resources.gpu_model}:{resources.gpu}"
    found = re.search(r"(?i)(\d+)gb[^:,]*(?::(\d+))?", name)
    return int(found[1]) * int(found[2] or 1) << 30 if found else None


def _gigabytes(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GB"
