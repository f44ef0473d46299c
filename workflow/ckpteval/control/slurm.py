"""Asking Slurm about jobs, and explaining why it refuses one."""

import os
import re
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from ckpteval.core.gpus import VISIBLE_VARIABLES

# These say where the cluster is. Every other SLURM_ variable describes the job that we are in.
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# A user's defaults of this kind would hide jobs, spare them, multiply them or block sbatch.
_UNWANTED_DEFAULTS = ("SQUEUE_", "SCANCEL_", "SACCT_", "SBATCH_ARRAY_INX", "SBATCH_WAIT")

# Slurm leaves a job in the queue for ever if it exceeds these limits, or if its launch has failed.
_NEVER_STARTS = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
    r"|.*failed.requeued.held|JobHoldMaxRequeue"
)
# The first whose pattern is found in what Slurm said applies.
_REMEDIES = {
    "sbatch: (command )?not found": "run this where Slurm's commands are on PATH",
    "configuration source|contact slurm controller": "check that `sinfo` works in this shell",
    "requeue": 'a node could not launch it; if that repeats, set slurm_extra: "--exclude=NODE"',
    "invalid partition": "set resources.slurm_partition to one that `sinfo --all -s` lists",
    r"account\b": "set resources.slurm_account to an account of yours that may use the partition; "
    "`sacctmgr show associations user=$USER` lists them",
    r"time ?limit\b|WallDuration": "lower resources.runtime, and set max_runtime to the limit "
    "that `sinfo -o '%P %l'` or the QOS has",
    "memory|MaxMem": "lower resources.mem_mb or max_mem_mb, or choose larger nodes; "
    "`sinfo -o '%P %m'` lists their memory",
    "gres|gpu": "set resources.gpu, gpu_model or gres to what `sinfo -o '%P %G'` lists, "
    "or gpu: 0 where there are no GPUs",
    "node configuration|PartitionConfig|processors|cpu": "no node of the partition has all that "
    "resources.gpu, gpu_model, gres, threads, mem_mb and constraint ask for; compare them with "
    "`sinfo -o '%P %G %c %m %f'`, or set resources.slurm_partition",
    "feature|constraint": "set resources.constraint to a feature that `sinfo -o '%P %f'` lists",
    "qos policy|(QOS|Assoc)M": "lower `resources` or --jobs to what `sacctmgr show qos` allows",
    "qos": "set resources.qos to one that `sacctmgr show associations user=$USER` lists",
    "partition": "set resources.slurm_partition to one that you may use; see `sinfo --all -s`",
    "option": "correct resources.slurm_extra",
}


class QueuedJob(NamedTuple):
    id: str
    state: str
    reason: str
    partitions: str
    comment: str
    """Snakemake puts our job's id in it."""

    @property
    def can_never_start(self) -> bool:
        """With several partitions, the reason may hold for just one of them."""
        hopeless = self.state == "PENDING" and _NEVER_STARTS.fullmatch(self.reason)
        return bool(hopeless) and "," not in self.partitions


def clean_environment() -> dict[str, str]:
    """This process's environment without what would mislead Slurm's commands, or a new job."""
    in_job = "SLURM_JOB_ID" in os.environ

    def misleads(name: str) -> bool:
        of_outer_job = in_job and name.startswith("SLURM_") and name not in _OF_THE_SITE
        return of_outer_job or name in VISIBLE_VARIABLES or name.startswith(_UNWANTED_DEFAULTS)

    return {name: value for name, value in os.environ.items() if not misleads(name)}


def queue(*options: str) -> list[QueuedJob] | None:
    """This user's jobs, in hidden partitions too. None if Slurm does not answer."""
    command = ("squeue", "--me", "--all", "--array", "--noheader", "--format=%i|%T|%r|%P|%k")
    lines = _ask(*command, *options)
    if lines is None:
        return None
    return [QueuedJob(*line.split("|", 4)) for line in lines if line.count("|") >= 4]


def recorded_states(ids: Collection[str], *options: str) -> dict[str, str]:
    """The states in the accounting database, which a site may not have."""
    command = ("sacct", "--allocations", "--noheader", "--parsable2", "--format=JobID,State")
    rows = (line.partition("|") for line in _ask(*command, "-j", ",".join(ids), *options) or ())
    return {job: state.partition(" ")[0] for job, _, state in rows}  # "CANCELLED by 1000"


def version() -> list[str]:
    return _ask("sbatch", "--version") or []


def cancel(*options: str) -> None:
    _ask("scancel", *options)


def remedy_for(refusal: str) -> str:
    """What to do about an error of sbatch, or a reason for which a job can never start."""
    known = (remedy for words, remedy in _REMEDIES.items() if re.search(f"(?i){words}", refusal))
    remedy = next(known, "check the config's `resources` against your site's rules")
    if defaults := sorted(name for name in os.environ if name.startswith("SBATCH_")):
        return f"{remedy} (sbatch also reads {', '.join(defaults)} from your environment)"
    return remedy


def _ask(*command: str) -> list[str] | None:
    environment = clean_environment()
    if clusters := environment.get("SBATCH_CLUSTERS"):  # only sbatch reads this one
        environment["SLURM_CLUSTERS"] = clusters
    try:
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=60,
            check=True,
        )
    except FileNotFoundError:  # a machine without Slurm has no jobs
        return []
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.splitlines()
