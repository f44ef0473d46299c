"""Reading the state of every checkpoint, for the commands that change nothing."""

from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.scan import scan
from ckpteval.config.project import Project
from ckpteval.planning.status import CheckpointStatus, assess_all


def statuses_of(project: Project) -> list[CheckpointStatus]:
    """Raises UserError if the config's sources have no checkpoint."""
    found = scan(project, Hold(project.store))
    found.require_checkpoints()
    return assess_all(found)
