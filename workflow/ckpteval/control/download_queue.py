"""Choosing which checkpoints to download from their buckets next. Jobs read only the hold."""

from collections.abc import Callable, Collection, Iterable, Iterator

from ckpteval.checkpoints.catalog import Checkpoint, Key
from ckpteval.checkpoints.hold import Hold
from ckpteval.core.errors import some_of
from ckpteval.planning.status import CheckpointStatus

IsDue = Callable[[Key, str], bool]
"""Whether this command is to compute a task's result for a checkpoint, should that be pending."""


def nothing_is_due(key: Key, task: str) -> bool:
    return False


def to_download(status: CheckpointStatus) -> list[Checkpoint]:
    """The checkpoints from buckets that the hold must have before a job can do this work."""
    remote = [each for each in status.checkpoint.to_hold if each.is_remote and each.is_readable]
    reads_files = remote and any(o.work in ("evaluate", "hash") for o in status.outcomes.values())
    return remote if reads_files else []


def under_way(statuses: Iterable[CheckpointStatus]) -> set[Key]:
    """The checkpoints whose work has all its files in the hold, or on the way there."""
    groups = map(to_download, statuses)
    return {each.key for group in groups if all(c.is_held for c in group) for each in group}


def admitted(
    hold: Hold, statuses: Iterable[CheckpointStatus], placed: Collection[Key], room: float
) -> list[Key]:
    """Fill the room with further checkpoints. An average gets all its members at once, or none.

    Work that has a part of its files comes first, and then the newest.
    """
    drafts = hold.downloads.drafts()

    def urgency(status: CheckpointStatus) -> tuple[bool, bool, int]:
        is_begun = any(
            each.is_held or (drafts and hold.downloads.draft_of(each) in drafts)
            for each in to_download(status)
        )
        return not status.is_requested, not is_begun, -status.step

    taken: dict[Key, None] = {}
    for status in sorted(statuses, key=urgency):
        group = [c for c in to_download(status) if c.key not in placed and c.key not in taken]
        size = sum(each.record.needed_size for each in group)
        if size <= room and all(each.is_held or hold.downloads.may_start(each) for each in group):
            room -= size
            taken |= {each.key: None for each in group}
    return list(taken)


def too_large(statuses: Iterable[CheckpointStatus], room: float, max_gb: float) -> Iterator[str]:
    """Warn of work that never fits into the room that the hold has for downloads."""
    sizes = {s.label: sum(each.record.needed_size for each in to_download(s)) for s in statuses}
    if over := {label: size for label, size in sizes.items() if size > max(room, 0)}:
        kept = f", of which {max(room, 0) / 1e9:.3g} GB are free" if room < max_gb * 1e9 else ""
        yield (
            f"{some_of(over)} cannot be downloaded: that takes up to "
            f"{max(over.values()) / 1e9:.3g} GB at once, and hold.max_gb is {max_gb:g}{kept}\n"
            "  raise hold.max_gb; hold.dir can put the hold on a larger disk"
        )
