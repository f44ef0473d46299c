"""The controller and the worker in the test's own process, so that torch is imported once."""

import contextlib
from pathlib import Path

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.session import Session
from ckpteval.core.store import Store
from ckpteval.planning.machine import Machine
from ckpteval.worker.runner import Cursor, JobRunner

CONFIG = ConfigSource([Path("configs/config.yaml")])


def open_session(machine=None, *, read_only=False):
    return Session(Project.load(CONFIG), machine or Machine(cores=1), read_only=read_only)


def present(run):
    """The steps of a catalog's run that are whole on disk."""
    return [step for step, each in run.checkpoints.items() if each.is_present]


def incomplete(run):
    """Why each of its other steps on disk is not."""
    return {step: each.incomplete for step, each in run.checkpoints.items() if each.incomplete}


def run_jobs(jobs):
    for job in jobs:
        JobRunner(job, Store(job.output), Cursor(), set()).run()


def evaluate(before_jobs=lambda: None, machine=None):
    """Do what a run of the workflow does, and return its jobs."""
    with contextlib.closing(open_session(machine)) as session:
        jobs = session.plan(session.statuses)
        before_jobs()
        run_jobs(jobs)
        session.look()
        session.publish()
    return jobs
