"""How many jobs can run at once, here or on a cluster."""

import os
import subprocess
from dataclasses import dataclass, field

from ckpteval.core.settings import Resources


@dataclass(frozen=True)
class Machine:
    cores: int
    cluster_jobs: int | None = None
    """The limit on submitted jobs; None where they run on this machine."""
    gpus: list[str] = field(default_factory=list)
    """The devices that local jobs share."""

    def slots(self, resources: Resources) -> int:
        if self.cluster_jobs is not None:
            return self.cluster_jobs
        by_cores = max(1, self.cores // resources.threads)
        if not self._uses_gpus(resources):
            return by_cores
        by_gpus = max(1, len(self.gpus) // resources.gpu)
        return min(by_gpus, by_cores if "threads" in resources.model_fields_set else self.cores)

    def threads(self, resources: Resources, jobs: int) -> int:
        """Unless the config says how many, local jobs divide the cores among them."""
        if self.cluster_jobs is not None or "threads" in resources.model_fields_set:
            return resources.threads
        slots = self.slots(resources)
        return max(1, self.cores // (slots if self._uses_gpus(resources) else min(jobs, slots)))

    def _uses_gpus(self, resources: Resources) -> bool:
        return bool(self.gpus and resources.gpu)


def visible_gpus() -> list[str]:
    """The ids that CUDA_VISIBLE_DEVICES would accept, found without torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        try:
            listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            return []
    return [device for device in listed.replace(",", " ").split() if device != "-1"]
