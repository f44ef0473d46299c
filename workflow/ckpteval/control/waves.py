"""A watcher's jobs: each batch of packs is handed to a short-lived Snakemake of its own.

One lasting Snakemake would keep every job that it ever ran, and slow down with each.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpteval.control.launch import snakemake_command
from ckpteval.core.errors import UserError
from ckpteval.core.records import Job
from ckpteval.core.store import Store
from ckpteval.jobs import JOBS_VARIABLE, OUTPUT_VARIABLE
from ckpteval.planning.machine import Machine, visible_gpus

MOST_WAVES = 12
"""Each Snakemake takes some 150 MB of the login node's memory."""

_READ_OPTIONS = """
import json, sys
from snakemake.cli import parse_args
args = parse_args(sys.argv[1:])[1]
print(json.dumps([args.executor, args.cores, args.jobs, bool(args.dryrun or args.targets)]))
"""


def machine_for(options: Sequence[str]) -> Machine:
    """What Snakemake makes of these options and their profiles."""
    arguments = snakemake_command(options)[3:]
    done = subprocess.run(
        [sys.executable, "-c", _READ_OPTIONS, *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise UserError(f"Snakemake refuses the options: {done.stderr.strip().splitlines()[-1]}")
    executor, cores, jobs, partial = json.loads(done.stdout.splitlines()[-1])
    if partial:
        raise UserError(
            "this command takes no targets and has no dry run", "see `ckpteval check` and `eval`"
        )
    if executor in (None, "local"):
        return Machine(cores or jobs or 1, gpus=visible_gpus(), open_ended=True)
    if not jobs:
        raise UserError("say how many jobs may be in the queue at once, with --jobs N")
    return Machine(cores or 1, cluster_jobs=jobs, open_ended=True)


@dataclass(frozen=True)
class Wave:
    packs: list[Job]
    process: "subprocess.Popen[bytes]"
    log: Path

    @classmethod
    def start(cls, store: Store, packs: list[Job], options: Sequence[str]) -> "Wave":
        log = store.log_file(f"{packs[0].id}-snakemake")
        log.parent.mkdir(parents=True, exist_ok=True)
        told = {OUTPUT_VARIABLE: str(store.output), JOBS_VARIABLE: " ".join(p.id for p in packs)}
        with contextlib.ExitStack() as stack:
            # Snakemake inherits these, so a later controller knows of it should this one die.
            locks = [stack.enter_context(store.submission_lock(p.id).to_hand_over()) for p in packs]
            output = stack.enter_context(log.open("wb"))
            process = subprocess.Popen(
                snakemake_command(options),
                env=os.environ | told,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=locks,
                start_new_session=True,
            )
        return cls(packs, process, log)

    def cancel(self) -> None:
        """As Ctrl-C does to a plain run."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
