"""Removing the parts that no job will use again."""

from collections.abc import Callable

from ckpteval.checkpoints.catalog import Key
from ckpteval.control.look import Snapshot
from ckpteval.core.parts import Part, keep_only
from ckpteval.core.records import REVISION, Job
from ckpteval.core.store import checkpoint_id
from ckpteval.planning.status import CheckpointStatus, State


def remove_old_parts(snapshot: Snapshot, jobs_of: Callable[[Key], list[Job]]) -> None:
    """A job removes a task's parts with its result. This removes what changes and kills leave."""
    store = snapshot.project.store
    with_parts = store.checkpoints_with_parts()
    for status in snapshot.statuses if with_parts else ():
        is_idle = not jobs_of(status.key) and not status.stored.activities
        if is_idle and checkpoint_id(*status.key) in with_parts:
            # A job may have ended since the look, so the parts are read again.
            useful = (p for p in store.parts(*status.key) if _is_useful(snapshot, status, p))
            keep_only(store.parts_dir(*status.key), useful)


def _is_useful(snapshot: Snapshot, status: CheckpointStatus, part: Part) -> bool:
    checkpoint, tasks = status.checkpoint, snapshot.project.tasks
    if part.revision != REVISION or (checkpoint.is_gone and not checkpoint.is_held):
        return False
    # An input that is not known yet, such as the hash of touched weights, may prove the same.
    if any(name in checkpoint.inputs for name in part.changed_inputs(checkpoint.inputs)):
        return False
    if names := [name for name, task in tasks.items() if part.has_outputs_for(task)]:
        return not set(names) <= set(status.tasks_in(State.DONE))
    return part.task not in tasks  # a task that is left out of the config may come back
