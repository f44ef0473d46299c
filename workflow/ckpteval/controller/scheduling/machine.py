"""How many jobs can run at once, here or on a cluster."""

import os
import subprocess
from dataclasses import dataclass, field

from ckpteval.core.settings import Resources

# Half-precision weights are copied and then widened on a CPU, and other programs need room too.
_MEMORY_PER_WEIGHT_BYTE = 6
_MEMORY_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Machine:
    cores: int
    cluster_jobs: int | None = None
    """The limit on submitted jobs; None where they run on this machine."""
    gpus: list[str] = field(default_factory=list)
    """The devices that local jobs share."""
    open_ended: bool = False
    """Whether more jobs may follow at any time, as under `watch`."""
    memory: int = field(
        default_factory=lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )

    def slots(self, resources: Resources, weights_size: int = 0) -> int:
        if self.cluster_jobs is not None:
            return self.cluster_jobs
        stated = "threads" in resources.model_fields_set
        by_cores = max(1, self.cores // resources.threads)
        if self._uses_gpus(resources):
            return min(max(1, len(self.gpus) // resources.gpu), by_cores if stated else self.cores)
        if stated:
            return by_cores
        # Two processes get more out of few cores than two threads, which wait for each other.
        by_memory = self.memory // (_MEMORY_PER_WEIGHT_BYTE * weights_size + _MEMORY_PER_JOB)
        return max(1, min(max(by_cores, 2), self.cores, by_memory))

    def threads(self, resources: Resources, slots: int, jobs: int) -> int:
        """Unless the config says how many, local jobs divide the cores among them."""
        if self.cluster_jobs is not None or "threads" in resources.model_fields_set:
            return resources.threads
        more_may_come = self._uses_gpus(resources) or self.open_ended
        return max(1, self.cores // (slots if more_may_come else min(jobs, slots)))

    def _uses_gpus(self, resources: Resources) -> bool:
        return bool(self.gpus and resources.gpu)


def visible_gpus() -> list[str]:
    """The ids that CUDA_VISIBLE_DEVICES would accept, found without torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        try:
            listed = subprocess.run(
                query, capture_output=True, text=True, timeout=30, check=True
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return []
    return [device for device in listed.replace(",", " ").split() if device != "-1"]
