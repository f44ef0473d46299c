"""Snakemake's Slurm executor, changed where it fails at real sites and has no setting for that."""

import asyncio
import contextlib
import os
import re
import shlex
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import snakemake_executor_plugin_slurm as plugin

from ckpteval.control import slurm, snakemake_api
from ckpteval.control.launch import OUTPUT_VARIABLE
from ckpteval.core.console import errors_in
from ckpteval.core.files import read_if_present, refresh
from ckpteval.core.store import Store, is_receipt

_FAILED = {
    "BOOT_FAIL",
    "CANCELLED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",  # a job that Slurm requeues is PENDING instead
    "TIMEOUT",
}
_ENDED = {"COMPLETED", *_FAILED}
_LONGEST_PAUSE = 30


def install(workflow: Any) -> None:
    """Call it before Snakemake creates its executor."""
    # Inside a job, the plugin would delete every SLURM_ variable, even SLURM_CONF.
    for name in os.environ.keys() - slurm.clean_environment().keys():
        del os.environ[name]
    settings = workflow.executor_settings
    settings.jobname_prefix = settings.jobname_prefix or "ckpteval"
    # It would delete the empty log folders of other Snakemakes' queued jobs, which then fail.
    settings.delete_logfiles_older_than = 0
    snakemake_api.replace_slurm_executor(workflow, Executor, _gpu_options)


def _gpu_options(job: Any) -> str:
    """The plugin refuses names that Slurm takes, such as a100-80gb, and lists of resources."""
    gres, model = job.resources.get("gres"), job.resources.get("gpu_model")
    count = job.resources.get("gpu", 1 if model and not gres else 0)
    options = [f"--gres={gres}"] if gres else []
    if count:
        options.append(f"--gpus={model}:{count}" if model else f"--gpus={count}")
    return f" {shlex.join(options)}"


class Executor(plugin.Executor):  # type: ignore[misc]
    def get_account_arg(self, job: Any) -> Iterator[str]:
        """Slurm judges the account. The plugin's own check fails at a site without accounting."""
        accounts = str(job.resources.get("slurm_account") or "").replace(",", " ").split()
        yield f" -A {shlex.quote(accounts[0])}" if accounts else ""

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Yield the jobs that go on. The plugin would wait for ever for one that is not listed."""
        pause = self.workflow.executor_settings.init_seconds_before_status_checks
        if not active_jobs:
            self.next_seconds_between_status_checks = pause
            return
        listed = slurm.queue("--states=all", f"--name={self.run_uuid}", *self._clusters())
        by_id = {job.id: job for job in listed or ()}
        going_on = [
            each
            for each in active_jobs
            if listed is None or not self._report_if_ended(each, by_id.get(each.external_jobid))
        ]
        if len(going_on) == len(active_jobs):
            pause = max(pause, min(self.next_seconds_between_status_checks + 2, _LONGEST_PAUSE))
        self.next_seconds_between_status_checks = pause
        for each in going_on:
            yield each

    async def sleep(self) -> None:
        """Snakemake's exit waits for this to return."""
        until = time.monotonic() + self.next_seconds_between_status_checks
        while self.wait and time.monotonic() < until:
            await asyncio.sleep(0.1)

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """Cancel by name, since the list lacks the jobs that are being submitted or asked about."""
        snakemake_api.stop_submitting(self)
        slurm.cancel("--me", f"--name={self.run_uuid}", *self._clusters())

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        """A receipt is never incomplete, and a cancelled job would leave that mark for good."""
        super().report_job_submission(job_info, register_job and not _receipt_of(job_info.job))

    def report_job_error(self, job_info: Any, msg: str | None = None, **options: Any) -> None:
        """Also write the cause to the job's log, from which the user is told."""
        if _receipt_of(job_info.job) and msg:
            if job_info.external_jobid is None:
                said = re.search(r"(?s)The error message was '(.*)'\.\n +sbatch call", msg)
                refusal = "; ".join(said[1].splitlines()) if said else " ".join(msg.split())
                msg = f"Slurm refused the job: {refusal}\n  {slurm.remedy_for(refusal)}"
            _log_unless_explained(Path(job_info.job.log[0]), msg, job_info)
        super().report_job_error(job_info, msg and f"{msg}\n", **options)

    def print_job_error(self, job_info: Any, msg: str | None = None, **options: Any) -> None:
        if not (job_info.aux or {}).get("goes_on"):
            super().print_job_error(job_info, msg, **options)

    def _clusters(self) -> list[str]:
        names = snakemake_api.clusters_in_use(self)
        return [f"--clusters={','.join(names)}"] if names else []

    def _report_if_ended(self, job_info: Any, listed: slurm.QueuedJob | None) -> bool:
        job, log = job_info.external_jobid, job_info.aux["slurm_logfile"]
        state = listed.state if listed else self._state_of_unlisted(job_info)
        if listed and listed.can_never_start:
            slurm.cancel(job, *self._clusters())
            problem = f"Slurm would never start the job: {listed.reason}"
            self.report_job_error(job_info, f"{problem}\n  {slurm.remedy_for(listed.reason)}")
        # Slurm says OUT_OF_MEMORY if any process was killed, even if the job then finished.
        elif state in _FAILED and not _has_finished(job_info.job):
            job_info.aux["goes_on"] = _goes_on(job_info.job, state)
            self.report_job_error(
                job_info, f"Slurm job {job} ended as {state}", aux_logs=[str(log)]
            )
        elif state in _ENDED:
            if not self.workflow.executor_settings.keep_successful_logs:
                with contextlib.suppress(OSError):
                    log.unlink()
            self.report_job_success(job_info)
        else:
            return False
        return True

    def _state_of_unlisted(self, job_info: Any) -> str | None:
        """squeue forgets a job `MinJobAge` seconds after its end. None while files may be late."""
        if _has_finished(job_info.job):
            return "COMPLETED"
        job = job_info.external_jobid
        state = slurm.recorded_states([job], *self._clusters()).get(job)
        if state in _ENDED:
            return state
        waited = time.monotonic() - job_info.aux.setdefault("unlisted_since", time.monotonic())
        return "FAILED" if waited > self.workflow.execution_settings.latency_wait else None


def _receipt_of(job: Any) -> Path | None:
    """None for the rules of a user's own workflow."""
    return next((Path(file) for file in job.output if is_receipt(file)), None)


def _goes_on(job: Any, state: str) -> bool:
    """Whether nothing has failed: the job ran out of time or was preempted, and has stored parts.

    Progress does not excuse a cancelled attempt, or `scancel` could never end a long task.
    """
    if (receipt := _receipt_of(job)) is None:
        return False
    store = Store(os.environ[OUTPUT_VARIABLE])
    if state == "CANCELLED":
        store.take_progress(receipt.stem)
    return state in ("TIMEOUT", "PREEMPTED") and "parts" in store.progress(receipt.stem)


def _has_finished(job: Any) -> bool:
    if receipt := _receipt_of(job):
        refresh(receipt.parent)
    return receipt is not None and receipt.exists()


def _log_unless_explained(log: Path, problem: str, job_info: Any) -> None:
    """A worker that gives up says why itself. Of one that never ran, only Slurm's log tells."""
    refresh(log.parent)
    written = read_if_present(log)
    if problem.endswith("FAILED") and written and b"error: the " in written:
        return
    if job_info.external_jobid and not written and "\n" not in problem:
        problem = "\n  ".join(
            [
                f"{problem} before its worker started",
                *map(str.strip, errors_in(job_info.aux["slurm_logfile"])),
                "the nodes must see the working directory, `output` and the Python environment",
            ]
        )
    with contextlib.suppress(OSError):
        log.parent.mkdir(exist_ok=True)  # the very first job may be the one that was refused
        with log.open("a", encoding="utf-8") as file:
            file.write(f"error: {problem}\n")
