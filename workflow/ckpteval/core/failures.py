"""A checkpoint's failures, where several jobs may work on one task at once.

Each of those jobs counts its own deaths, under the key "<task key>/<its share's number>".
"""

from ckpteval.core.records import Failure, Share

Entries = dict[str, Failure]


def by_task(entries: Entries, share: Share | None) -> Entries:
    """Return each task's worst failure. A job with a share does not see the others' deaths."""
    worst: Entries = {}
    # The last one counts: an ordinary error, or else the most deaths.
    for key, failure in sorted(entries.items(), key=lambda e: (not e[1].deaths, e[1].deaths)):
        task_key = key.partition("/")[0]
        if share is None or failure.deaths == 0 or key in (task_key, _key(task_key, share)):
            worst[task_key] = failure
    return worst


def with_failure(
    entries: Entries, task_key: str, failure: Failure | None, share: Share | None
) -> Entries:
    """Replace a task's failure. A job with a share leaves those of the other shares."""

    def stays(key: str, old: Failure) -> bool:
        if key.partition("/")[0] != task_key:
            return True
        is_anothers = share is not None and key not in (task_key, _key(task_key, share))
        return is_anothers and (failure is None or failure.state == old.state)

    others = {key: old for key, old in entries.items() if stays(key, old)}
    return others | ({_key(task_key, share): failure} if failure else {})


def _key(task_key: str, share: Share | None) -> str:
    return f"{task_key}/{share.number}" if share else task_key
