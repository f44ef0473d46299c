"""What the rules of a job need. Cluster jobs parse the Snakefile again, so this stays light."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

from ckpteval import SNAKEFILE
from ckpteval.core.files import read_whole
from ckpteval.core.records import Job
from ckpteval.core.settings import Resources
from ckpteval.core.store import Store

# Jobs inherit the environment, and so learn of the output without a path in their wildcards.
OUTPUT_VARIABLE = "CKPTEVAL_OUTPUT"
CONFIG_VARIABLE = "CKPTEVAL_CONFIG"
JOBS_VARIABLE = "CKPTEVAL_JOBS"

_PACKAGE = Path(__file__).parent
# Not by PATH: where conda's base is active, a venv's Python stays ahead of the job's environment.
_CONDA_PYTHON = ("sh", "-c", 'exec "${CONDA_PREFIX:?}/bin/python" "$@"', "python")
_SITE_KEYS = (
    "gpu_model",
    "gres",
    "slurm_partition",
    "slurm_account",
    "qos",
    "constraint",
    "slurm_extra",
)
_ONE_PROCESS = {
    # Slurm could otherwise give a job its GPUs on several nodes.
    "nodes": 1,
    # With this key, whatever its value, the job runs without srun. The Slurm plugin calls srun
    # without SLURM_CONF, which some sites need, and repeats the request in words that may clash.
    "mpi": 0,
}


def workflow_root() -> Path:
    """The folder of the Snakefile and the profiles: inside the wheel, or the checkout."""
    return Path(SNAKEFILE).parent


def connect(workflow: Any, config: dict[str, Any]) -> "Jobs":
    if not workflow.is_main_process:
        return Jobs(workflow, Store(os.environ[OUTPUT_VARIABLE]), _SITE_KEYS)
    from ckpteval.control.terminal.snakemake_log import keep_printable

    keep_printable()
    if given := os.environ.pop(JOBS_VARIABLE, None):
        return GivenJobs(workflow, Store(os.environ[OUTPUT_VARIABLE]), given.split())
    from ckpteval.control.pipeline import Pipeline

    return Pipeline(workflow, config)


class Jobs:
    """All that a job is told comes from its frozen plan."""

    def __init__(self, workflow: Any, store: Store, resource_keys: Collection[str]) -> None:
        self._workflow, self.store = workflow, store
        self._site_keys = [key for key in _SITE_KEYS if key in resource_keys]
        self._read_plan = cache(
            lambda job: Job.model_validate_json(read_whole(store.plan_file(job)))
        )
        os.environ[OUTPUT_VARIABLE] = str(store.output)

    def pack(self, job: str) -> Job:
        return self._read_plan(job)

    def targets(self, wildcards: Any) -> list[str]:
        return []

    def receipts(self, wildcards: Any) -> list[str]:
        return []

    def attachments(self) -> list[str]:
        """For `snakemake --report`. A run rewrites the report, so there it must be no input."""
        report = self.store.report_file()
        return (
            [str(report)] if self._workflow.execution_settings is None and report.exists() else []
        )

    def start(self) -> None:
        pass

    def finish(self, *, jobs_failed: bool) -> None:
        pass

    def tables(self, wildcards: Any) -> list[str]:
        return []

    def _take_part(self) -> None:
        """Call it once the Snakefiles are parsed. Snakemake ignores a module's own handlers."""
        workflow = self._workflow
        # `run:` rules then share this process, in place of a new Snakemake for each.
        workflow.execution_settings.use_threads = True
        if workflow.executor_plugin and workflow.executor_plugin.name == "slurm":
            from ckpteval.control import executor

            executor.install(workflow)
        # Snakemake's exit waits a second for the timer of its default limit on submissions,
        # and then for a collection that frees nothing of use.
        limit = workflow.scheduling_settings.max_jobs_per_timespan
        if workflow.local_exec and limit and (limit.max_jobs, limit.timespan) == (100, 1):
            workflow.scheduling_settings.max_jobs_per_timespan = None
        atexit.register(gc.freeze)
        handlers: dict[str, Callable[[], None]] = {
            "_onstart": self.start,
            "_onsuccess": partial(self.finish, jobs_failed=False),
            "_onerror": partial(self.finish, jobs_failed=True),
        }
        for name, ours in handlers.items():
            setattr(workflow, name, partial(_in_turn, ours, getattr(workflow, name)))

    def describe(self, wildcards: Any) -> str:
        members = self.pack(wildcards.job).checkpoints
        if not members:
            return "the site"
        first = f"{members[0].run}@{members[0].step}"
        return first + (f" and {len(members) - 1:,} more" if len(members) > 1 else "")

    def priority(self, wildcards: Any) -> int:
        return -self.pack(wildcards.job).rank

    def threads(self, wildcards: Any) -> int:
        return self.pack(wildcards.job).resources.threads

    def resources(self) -> dict[str, int | Callable[..., int | str | None]]:
        """Site keys that the config leaves out are left to the profile's default-resources."""
        keys = ("gpu", "mem_mb", "runtime", *self._site_keys)
        return {**_ONE_PROCESS, **{key: self._resource(key) for key in keys}}

    def _resource(self, key: str) -> Callable[..., int | str | None]:
        def value(wildcards: Any, attempt: int) -> int | str | None:
            return _for_attempt(self.pack(wildcards.job).resources, key, attempt)

        return value

    def conda_environment(self, wildcards: Any) -> str:
        named = self.pack(wildcards.job).resources.env
        if not isinstance(named, str):
            return str(workflow_root() / "envs/evaluate.yaml")
        return os.path.abspath(named) if os.path.exists(named) else named

    def worker(self, wildcards: Any) -> list[str]:
        """The command that evaluates a pack. A person can run it too."""
        methods = {method.name for method in self._workflow.deployment_settings.deployment_method}
        return [
            *(_CONDA_PYTHON if "CONDA" in methods else [sys.executable]),
            "-P",
            str(_PACKAGE / "worker/launch.py"),
            *([] if self.pack(wildcards.job).checkpoints else ["--doctor"]),
            str(self.store.plan_file(wildcards.job)),
        ]


class GivenJobs(Jobs):
    """Runs packs that a watcher has planned. The watcher sees to the tables."""

    def __init__(self, workflow: Any, store: Store, jobs: list[str]) -> None:
        super().__init__(workflow, store, ())
        self._packs = list(map(self.pack, jobs))
        self._site_keys = [
            k for k in _SITE_KEYS if any(getattr(p.resources, k) for p in self._packs)
        ]

    def targets(self, wildcards: Any) -> list[str]:
        self._take_part()
        return [str(self.store.receipt_of(pack)) for pack in self._packs]

    def finish(self, *, jobs_failed: bool) -> None:
        # The watcher keeps this Snakemake's output, and prunes it with the other logs.
        for log in self._workflow.logger_manager.get_logfile():
            Path(log).unlink(missing_ok=True)


def _in_turn(ours: Callable[[], None], users: Callable[[Any], None], log: Any) -> None:
    try:
        ours()
    finally:
        users(log)


def _for_attempt(resources: Resources, key: str, attempt: int) -> int | str | None:
    """A job that was killed asks for more memory and time, up to their caps."""
    value: int | str | None = getattr(resources, key)
    if key in ("mem_mb", "runtime") and isinstance(value, int):
        return max(value, min(value * attempt, getattr(resources, f"max_{key}") or sys.maxsize))
    return None if resources.gres and key in ("gpu", "gpu_model") else value
