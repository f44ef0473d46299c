"""What `ckpteval doctor` tells its job, and what the job answers."""

from pathlib import Path

from ckpteval.core.records import Job, Record
from ckpteval.core.store import Store

LOGIN_NODE = "login-node"
"""The command holds the job lock of this name for as long as its job lasts."""


class Check(Record):
    check: str
    ok: bool
    detail: str
    """For a failure: what is wrong, and on the next line what to do."""


class Report(Record):
    checks: list[Check]


class SharedPaths(Record):
    """Paths that a node must see as the login node does."""

    check: str
    summary: str
    remedy: str
    folders: dict[str, list[str]]
    """Each with some of the names in it, which tell it from a node's own folder of that path."""
    files: list[str]


class DoctorJob(Job):
    """A pack with no checkpoints, so that its job is sent just as any other is."""

    shared: list[SharedPaths]
    settle: float
    """The most that clocks may disagree."""


def report_file(store: Store) -> Path:
    return store.output / "checks.json"
