"""What `check`, `status` and the end of a run say about the tasks and their data."""

from ckpteval.controller.checkpoints.scan import Scan
from ckpteval.controller.status import CheckpointStatus


def notices(scan: Scan, statuses: list[CheckpointStatus]) -> list[str]:
    return list(scan.project.warnings)
