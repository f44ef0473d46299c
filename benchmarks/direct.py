"""Evaluates a config's pending results with no Snakemake, for machines that do not have it.

Usage: python direct.py CONFIG
"""

import os
import subprocess
import sys
from pathlib import Path

import ckpteval.worker
from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.session import Session
from ckpteval.core.gpus import visible_gpus
from ckpteval.planning.machine import Machine


def main(config):
    project = Project.load(ConfigSource([Path(config)]))
    session = Session(project, Machine(os.cpu_count(), gpus=visible_gpus()), read_only=False)
    launch = Path(ckpteval.worker.__file__).with_name("launch.py")
    plans = [project.store.plan_file(pack.id) for pack in session.plan(session.statuses)]
    workers = [subprocess.Popen([sys.executable, "-P", launch, plan]) for plan in plans]
    failed = [worker.wait() for worker in workers]
    session.look()
    session.publish()
    session.close()
    return int(any(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
