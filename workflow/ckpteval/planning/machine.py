"""How many jobs can run at once, here or on a cluster."""

import os
from dataclasses import dataclass, field

from ckpteval.core.settings import Resources

_USABLE_SHARE = 0.75  # of the memory: activations and other programs need room too


@dataclass(frozen=True)
class Machine:
    cores: int
    cluster_jobs: int | None = None
    """The limit on submitted jobs; None where they run on this machine."""
    gpus: list[str] = field(default_factory=list)
    open_ended: bool = False
    """Whether more jobs may follow at any time, as under `watch`."""
    memory: int = field(
        default_factory=lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )

    def slots(self, resources: Resources, memory_per_job: int = 0) -> int:
        if self.cluster_jobs is not None:
            return self.cluster_jobs
        stated = "threads" in resources.model_fields_set
        by_cores = max(1, self.cores // resources.threads)
        if self._uses_gpus(resources):
            return min(max(1, len(self.gpus) // resources.gpu), by_cores if stated else self.cores)
        if stated:
            return by_cores
        # Two processes get more out of few cores than two threads, which wait for each other.
        by_memory = int(self.memory * _USABLE_SHARE / max(1, memory_per_job))
        return max(1, min(max(by_cores, 2), self.cores, by_memory))

    def threads(self, resources: Resources, slots: int, jobs: int) -> int:
        """Unless the config says how many, local jobs divide the cores among them."""
        if self.cluster_jobs is not None or "threads" in resources.model_fields_set:
            return resources.threads
        more_may_come = self._uses_gpus(resources) or self.open_ended
        return max(1, self.cores // (slots if more_may_come else min(jobs, slots)))

    def gives_gpu(self, resources: Resources) -> bool:
        return self._uses_gpus(resources) if self.cluster_jobs is None else resources.wants_gpu

    def _uses_gpus(self, resources: Resources) -> bool:
        return bool(self.gpus and resources.gpu)
