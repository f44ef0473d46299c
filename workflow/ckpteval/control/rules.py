"""The functions that workflow/rules/ calls to describe a job. They read only the job's file."""

import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ckpteval.control import snakemake_api
from ckpteval.control.launch import OUTPUT_VARIABLE, WORKFLOW_ROOT
from ckpteval.core.console import say
from ckpteval.core.files import read_whole
from ckpteval.core.records import Job
from ckpteval.core.settings import Resources
from ckpteval.core.store import Store, is_receipt

_PACKAGE = Path(__file__).parents[1]
# Not by PATH: where conda's base is active, a venv's Python stays ahead of the job's environment.
_CONDA_PYTHON = ("sh", "-c", 'exec "${CONDA_PREFIX:?}/bin/python" "$@"', "python")
SITE_KEYS = (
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


class Rules:
    """This class alone serves the Snakemake inside a cluster job."""

    def __init__(self, workflow: Any, store: Store, resource_keys: Collection[str]) -> None:
        self._workflow, self.store = workflow, store
        self._site_keys = [key for key in SITE_KEYS if key in resource_keys]
        self._jobs: dict[str, Job] = {}
        os.environ[OUTPUT_VARIABLE] = str(store.output)

    def job(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            self._jobs[job_id] = Job.model_validate_json(read_whole(self.store.plan_file(job_id)))
        return self._jobs[job_id]

    def targets(self, wildcards: Any) -> list[str]:
        return []

    def receipts(self, wildcards: Any) -> list[str]:
        return []

    def tables(self, wildcards: Any) -> list[str]:
        return []

    def attachments(self) -> list[str]:
        """For `snakemake --report`. A run rewrites the report, so there it must be no input."""
        report = self.store.report_file()
        is_reporting = self._workflow.execution_settings is None
        return [str(report)] if is_reporting and report.exists() else []

    def start(self) -> None:
        pass

    def finish(self, *, jobs_failed: bool) -> None:
        pass

    def _take_over(self, *, with_users: bool) -> None:
        """Call it once the Snakefiles are parsed."""
        workflow = self._workflow
        snakemake_api.avoid_delays(workflow)
        snakemake_api.add_handlers(workflow, self.start, self.finish, with_users=with_users)
        snakemake_api.before_retry(workflow, self._attempts_used)
        if workflow.executor_plugin.name == "slurm":
            from ckpteval.control import executor

            executor.install(workflow)
            snakemake_api.withhold_variables(
                lambda: {name for job in list(self._jobs.values()) for name in job.key_variables}
            )

    def _attempts_used(self, outputs: list[str], used: int, retries: int) -> int:
        """Say how many attempts count against a job that has just failed.

        One that stored parts does not count, so a long task gets as many time limits as it needs.
        One that stored results counts, so the next asks for more, but it is never the last.
        """
        job = next((Path(file).stem for file in outputs if is_receipt(file)), None)
        stored = self.store.take_progress(job) if job else set()
        if "parts" in stored:
            say(f"Job {job} was stopped after it had made progress; the next one does the rest.")
            return used - 1
        return min(used, retries) if stored and retries else used

    def describe(self, wildcards: Any) -> str:
        checkpoints = self.job(wildcards.job).checkpoints
        if not checkpoints:
            return "the site"
        first = f"{checkpoints[0].run}@{checkpoints[0].step}"
        if share := checkpoints[0].share:
            return f"{first}, share {share.number + 1} of {share.count}"
        return first + (f" and {len(checkpoints) - 1:,} more" if len(checkpoints) > 1 else "")

    def priority(self, wildcards: Any) -> int:
        return -self.job(wildcards.job).rank

    def threads(self, wildcards: Any) -> int:
        return self.job(wildcards.job).resources.threads

    def resources(self) -> dict[str, int | Callable[..., int | str | None]]:
        """Site keys that the config leaves out are left to the profile's default-resources."""
        keys = ("gpu", "mem_mb", "runtime", *self._site_keys)
        return {**_ONE_PROCESS, **{key: self._resource(key) for key in keys}}

    def _resource(self, key: str) -> Callable[..., int | str | None]:
        def value(wildcards: Any, attempt: int) -> int | str | None:
            return _for_attempt(self.job(wildcards.job).resources, key, attempt)

        return value

    def conda_environment(self, wildcards: Any) -> str:
        named = self.job(wildcards.job).resources.env
        if not isinstance(named, str):
            return str(WORKFLOW_ROOT / "envs/evaluate.yaml")
        return os.path.abspath(named) if os.path.exists(named) else named

    def worker(self, wildcards: Any) -> list[str]:
        """The command that runs a job. A person can run it too."""
        methods = {method.name for method in self._workflow.deployment_settings.deployment_method}
        return [
            *(_CONDA_PYTHON if "CONDA" in methods else [sys.executable]),
            "-P",
            str(_PACKAGE / "worker/launch.py"),
            *([] if self.job(wildcards.job).checkpoints else ["--doctor"]),
            str(self.store.plan_file(wildcards.job)),
        ]


class PlannedRules(Rules):
    """For a child Snakemake, which runs the jobs that its controller has planned."""

    def __init__(self, workflow: Any, store: Store, job_ids: list[str]) -> None:
        super().__init__(workflow, store, ())
        asked = [Rules.job(self, each).resources for each in job_ids]
        self._site_keys = [key for key in SITE_KEYS if any(getattr(r, key) for r in asked)]
        self._has_begun = False

    def job(self, job_id: str) -> Job:
        if not self._has_begun:
            self._has_begun = True
            self._take_over(with_users=False)
        return super().job(job_id)

    def finish(self, *, jobs_failed: bool) -> None:
        # The controller keeps this Snakemake's output, and prunes it with the other logs.
        for log in self._workflow.logger_manager.get_logfile():
            Path(log).unlink(missing_ok=True)


def _for_attempt(resources: Resources, key: str, attempt: int) -> int | str | None:
    """A job that was killed asks for more memory and time, up to their caps."""
    value: int | str | None = getattr(resources, key)
    if key in ("mem_mb", "runtime") and isinstance(value, int):
        return max(value, min(value * attempt, getattr(resources, f"max_{key}") or sys.maxsize))
    return None if resources.gres and key in ("gpu", "gpu_model") else value
