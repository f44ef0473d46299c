"""Sending the job, waiting for it, and clearing up after it."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project, store_of
from ckpteval.control import slurm
from ckpteval.control.active_jobs import SLURM_LOGS
from ckpteval.control.doctor.plan import make_job
from ckpteval.control.launch import Batch, Launcher
from ckpteval.core.console import console, errors_in, say
from ckpteval.core.diagnosis import LOGIN_NODE, Check, DoctorJob, Report, report_file
from ckpteval.core.errors import UserError, count
from ckpteval.core.files import read_if_present, refresh, write_atomically
from ckpteval.core.record_files import read_record
from ckpteval.core.store import Store

_SNAKEMAKE_FOLDER = Path(".snakemake")
_ASK_SLURM_EVERY = 10.0


def doctor(source: ConfigSource, options: Sequence[str], *, as_json: bool) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
    try:
        checks = _examine(source, options)
    except KeyboardInterrupt:
        say("Cancelled.")
        return 130
    if as_json:
        print(json.dumps([check.model_dump() for check in checks], indent=2))
    else:
        _print(checks)
    return int(not all(check.ok for check in checks))


def _examine(source: ConfigSource, options: Sequence[str]) -> list[Check]:
    try:
        config = source.load()
        store, machine = store_of(config), Launcher.of(options).machine(open_ended=True)
    except UserError as error:
        return [Check(check="config", ok=False, detail=str(error))]
    # The tasks are not prepared, since that may need downloads.
    project = Project(source, config, store, {}, {}, {})
    try:
        with _scratch_store(store) as scratch, scratch.job_lock(LOGIN_NODE):
            job = make_job(project, machine, scratch)
            write_atomically(scratch.plan_file(job.id), job.to_json())
            sent = _send(scratch, job, options)
            refresh(scratch.output)
            report = read_record(report_file(scratch), Report) or Report(checks=[])
            return [_login_node(job), sent, *report.checks]
    except OSError as error:
        problem = f"cannot write to {error.filename or store.output}: {error.strerror}"
        remedy = "choose an `output` and a working directory that you can write to, with free room"
        return [Check(check="output", ok=False, detail=f"{problem}\n{remedy}")]


@contextlib.contextmanager
def _scratch_store(store: Store) -> Iterator[Store]:
    """A store within the real one, which a watcher does not look into."""
    folder = store.work / f"doctor-{uuid.uuid4().hex[:8]}"
    new_folders = [parent for parent in folder.parents if not parent.exists()]
    had_snakemake = _SNAKEMAKE_FOLDER.exists()
    try:
        folder.mkdir(parents=True)
        yield Store(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # One with files in it has a conda environment, or is in use by a run that has begun since.
        if not had_snakemake and not any(map(Path.is_file, _SNAKEMAKE_FOLDER.rglob("*"))):
            shutil.rmtree(_SNAKEMAKE_FOLDER, ignore_errors=True)
        for parent in new_folders:
            with contextlib.suppress(OSError):
                parent.rmdir()


def _send(store: Store, job: DoctorJob, options: Sequence[str]) -> Check:
    started, request = time.monotonic(), _request(job)
    say(f"Sending one job: {request}")
    batch = Launcher.of([*options, "--retries", "0"]).start(store, [job])
    try:
        _follow(store, job, batch)
        if store.receipt(job):
            detail = f"{request}; it took {time.monotonic() - started:.0f} s"
            return Check(check="job", ok=True, detail=detail)
        return Check(check="job", ok=False, detail=_why_it_failed(store, job, batch))
    finally:
        batch.cancel()
        batch.process.wait()
        shutil.rmtree(f"{SLURM_LOGS}/{job.id}", ignore_errors=True)


def _follow(store: Store, job: DoctorJob, batch: Batch) -> None:
    said, asked = "", time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            batch.process.wait(1)
            return
        lines = (read_if_present(store.log_file(job.id)) or b"").decode(errors="replace")
        own = [line[9:] for line in lines.splitlines() if line[:8].replace(":", "").isdecimal()]
        doing = own[-1] if own else said
        if not own and job.on_cluster and time.monotonic() - asked > _ASK_SLURM_EVERY:
            asked = time.monotonic()
            for queued in slurm.queue() or ():
                if job.id in queued.comment and queued.state == "PENDING":
                    doing = f"job {queued.id} is in the queue ({queued.reason}); Ctrl-C cancels it"
        if doing != said:
            say(f"  {(said := doing)}", "dim")


def _why_it_failed(store: Store, job: DoctorJob, batch: Batch) -> str:
    errors = errors_in(store.log_file(job.id)) or errors_in(batch.log)
    lines = [line.strip().removeprefix("error: ") for line in errors]
    if not any(line.startswith("  ") for line in errors):  # no remedy came with it
        lines.append("check Snakemake's options, the jobs' environment and resources.mem_mb")
    return "\n".join([*lines, f"it asked for: {_request(job)}"])


def _request(job: DoctorJob) -> str:
    resources = job.resources
    if not job.on_cluster:
        gpus = min(resources.gpu, len(job.shared_gpus))
        return f"{count(gpus, 'GPU')} and {count(resources.threads, 'thread')} of this machine"
    unsaid = {"env", "batch_tokens", "checkpoints_per_job", "max_mem_mb", "max_runtime"}
    unsaid |= {"gpu", "gpu_model"} if resources.gres else set()
    stated = resources.model_dump(exclude=unsaid, exclude_none=True)
    return ", ".join(f"{key} {value}" for key, value in stated.items())


def _login_node(job: DoctorJob) -> Check:
    packages = ["snakemake", *["snakemake-executor-plugin-slurm"] * job.on_cluster]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    versions += slurm.version() if job.on_cluster else []
    detail = f"{socket.gethostname()}, in {os.getcwd()}; {', '.join(versions)}"
    return Check(check="login node", ok=True, detail=detail)


def _print(checks: list[Check]) -> None:
    out, width = console(), max(len(check.check) for check in checks)
    for check in checks:
        first, *more = check.detail.splitlines() or [""]
        mark = ("ok     ", "green") if check.ok else ("FAILED ", "bold red")
        out.print(Text.assemble(mark, f"{check.check:{width}}  {first}"))
        for line in more:
            out.print(f"{'':{width + 9}}{line.strip()}")
    failed = sum(not check.ok for check in checks)
    out.print(f"\n{count(failed, 'check')} failed." if failed else "\nThis site works.")
