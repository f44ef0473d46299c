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
    check: str
    summary: str
    remedy: str
    folders: dict[str, list[str]]
    """Some names in each folder, to tell it from a node's local folder of the same path."""
    files: list[str]


class DoctorJob(Job):
    """A job with no checkpoints, which is submitted just as any other is."""

    shared: list[SharedPaths]
    settle: float
    """The most seconds by which the clocks may disagree."""


def report_file(store: Store) -> Path:
    return store.output / "checks.json"
