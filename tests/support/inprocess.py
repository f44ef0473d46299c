"""The controller and the worker in the test's own process, so that torch is imported once."""

import contextlib
from pathlib import Path

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.session import Session
from ckpteval.planning.machine import Machine
from ckpteval.worker.runner import Cursor, JobRunner

CONFIG = ConfigSource([Path("configs/config.yaml")])


def open_session(machine=None, *, read_only=False):
    return Session(Project.load(CONFIG), machine or Machine(cores=1), read_only=read_only)


def run_jobs(session, packs):
    for pack in packs:
        JobRunner(pack, session.store, Cursor(), set()).run()


def evaluate(before_jobs=lambda: None):
    """Do what a run of the workflow does, and return its packs."""
    with contextlib.closing(open_session()) as session:
        packs = session.plan(session.statuses)
        before_jobs()
        run_jobs(session, packs)
        session.look()
        session.publish()
    return packs
