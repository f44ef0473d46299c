"""Starting Snakemake: in place of this process, or as a child that runs some planned jobs.

A watcher starts a new child for each batch of jobs. One lasting Snakemake would keep every job
that it ever ran, and slow down with each.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ckpteval import SNAKEFILE
from ckpteval.control import snakemake_api
from ckpteval.core.errors import UserError
from ckpteval.core.gpus import visible_gpus
from ckpteval.core.records import Job
from ckpteval.core.store import Store
from ckpteval.planning.machine import Machine

# Jobs inherit the environment, and so learn of the output without a path in their wildcards.
OUTPUT_VARIABLE = "CKPTEVAL_OUTPUT"
CONFIG_VARIABLE = "CKPTEVAL_CONFIG"
OPTIONS_VARIABLE = "CKPTEVAL_OPTIONS"
JOBS_VARIABLE = "CKPTEVAL_JOBS"

WORKFLOW_ROOT = Path(SNAKEFILE).parent
"""The folder of the Snakefile and the profiles: inside the wheel, or the checkout."""

_SETS_CAPACITY = re.compile(r"--(cores|jobs|profile|executor)(=.*)?|-[a-zA-Z]*[cje](\d+|all)?")
_CHILD = (sys.executable, "-m", snakemake_api.__name__)


def run_workflow(
    config: Path, options: Sequence[str], overrides: Sequence[str], tasks: Sequence[str] = ()
) -> NoReturn:
    """Become Snakemake, so that signals and the exit status are its own."""
    sys.stdout.flush()
    command = [*_CHILD, *Launcher.of(options).arguments]
    # Not --configfile: Snakemake would read the file first, and explain a mistake less well.
    ours = {CONFIG_VARIABLE: str(config), OPTIONS_VARIABLE: json.dumps([overrides, tasks])}
    os.execve(sys.executable, command, os.environ | ours | {snakemake_api.WHOLE_VARIABLE: "1"})


def _refuse_dotted_config(options: Sequence[str]) -> None:
    """Snakemake's --config takes only top-level keys, and ends in a traceback on any other."""
    is_in_config = False
    for word in options:
        if word.startswith("-"):
            is_in_config = bool(re.match(r"--config(=|$)|-C", word))
            word = re.sub(r"^(--config=?|-C)", "", word)
        if is_in_config and re.match(r"[\w-]+[.\[][^=]*=", word):
            key = word.partition("=")[0]
            raise UserError(f"--config cannot change {key}", f"write --set {key}=VALUE instead")


@dataclass(frozen=True)
class Batch:
    jobs: list[Job]
    process: "subprocess.Popen[bytes]"
    log: Path

    def cancel(self) -> None:
        """Do what Ctrl-C does. A child in our own process group has had the terminal's already."""
        with contextlib.suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGINT)


@dataclass(frozen=True)
class Launcher:
    arguments: Sequence[str]
    folder: str | None = None
    is_detached: bool = True
    """Whether the child gets a process group of its own, and so can outlive this command."""

    @classmethod
    def of(cls, options: Sequence[str]) -> "Launcher":
        """For the shipped workflow, with a user's options. Its profiles are found by name."""
        _refuse_dotted_config(options)
        arguments = []
        for option in options:
            arguments += option.split("=", 1) if option.startswith("--profile=") else [option]
        for index, name in enumerate(arguments[1:], 1):
            shipped = WORKFLOW_ROOT / "profiles" / name
            if (
                arguments[index - 1] == "--profile"
                and not os.path.exists(name)
                and shipped.is_dir()
            ):
                arguments[index] = str(shipped)
        if (
            not any(map(_SETS_CAPACITY.fullmatch, options))
            and "SNAKEMAKE_PROFILE" not in os.environ
        ):
            arguments = ["--cores", "all", *arguments]
        return cls(["--snakefile", SNAKEFILE, *arguments])

    def machine(self, *, open_ended: bool) -> Machine:
        done = subprocess.run([*_CHILD, *self.arguments], capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().splitlines()[-1]
            raise UserError(f"Snakemake refuses the options: {cause}")
        executor, cores, jobs, has_targets = json.loads(done.stdout.splitlines()[-1])
        if has_targets:
            remedy = "see `ckpteval check` and `eval`"
            raise UserError("this command takes no targets and has no dry run", remedy)
        if executor in (None, "local"):
            return Machine(cores or jobs or 1, gpus=visible_gpus(), open_ended=open_ended)
        if not jobs:
            raise UserError("say how many jobs may be in the queue at once, with --jobs N")
        return Machine(cores or 1, cluster_jobs=jobs, open_ended=open_ended)

    def start(self, store: Store, jobs: list[Job]) -> Batch:
        log = store.log_file(f"{jobs[0].id}-snakemake")
        log.parent.mkdir(parents=True, exist_ok=True)
        variables = {
            OUTPUT_VARIABLE: str(store.output),
            JOBS_VARIABLE: " ".join(job.id for job in jobs),
            snakemake_api.TARGETS_VARIABLE: json.dumps([str(store.receipt_of(j)) for j in jobs]),
        }
        with contextlib.ExitStack() as stack:
            # Snakemake inherits these, so a later controller knows of it should this one die.
            locks = [stack.enter_context(store.submission_lock(j.id).to_hand_over()) for j in jobs]
            output = stack.enter_context(log.open("wb"))
            process = subprocess.Popen(
                [*_CHILD, *self.arguments],
                cwd=self.folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=locks,
                start_new_session=self.is_detached,
            )
        return Batch(jobs, process, log)
