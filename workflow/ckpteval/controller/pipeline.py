"""What the rules `all` and `complete` call, in the Snakemake process that the user started."""

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpteval.controller.config_file import DEFAULT_CONFIG, ConfigSource
from ckpteval.controller.display import print_summary, say, totals
from ckpteval.controller.machine import Machine, visible_gpus
from ckpteval.controller.progress import Progress
from ckpteval.controller.project import Project, store_of
from ckpteval.controller.session import Session
from ckpteval.controller.status import CheckpointStatus, State, tally
from ckpteval.core.errors import UserError, count, report_error, some_of, user_errors
from ckpteval.core.records import Pack
from ckpteval.jobs import CONFIG_VARIABLE, Jobs

# Snakemake's scheduling is quadratic in its jobs. Past this many, the packs alone are targets.
_MOST_TARGETS = 200


class Pipeline(Jobs):
    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        self._source = _config_source(workflow, config)
        with user_errors():
            loaded = self._source.load()
            super().__init__(workflow, store_of(loaded), loaded.resource_keys())
        self._progress: Progress | None = None
        self._by_path: set[Path] | None = set()
        """The checkpoints that were asked for by path; None where all were."""

    @cached_property
    def _session(self) -> Session:
        """Opened by the first input function: only then is it known whether this is a dry run."""
        workflow = self._workflow
        executing = workflow.execution_settings is not None and workflow.executor_plugin is not None
        if executing:
            # `run:` rules then share this process, in place of a new Snakemake for each.
            workflow.execution_settings.use_threads = True
        cores = workflow.global_resources["_cores"].value or 1
        remote = executing and not workflow.local_exec
        machine = Machine(cores, workflow.nodes or 1) if remote else Machine(cores, gpus=visible_gpus())
        with user_errors():
            project = Project.load(self._source)
            return Session(project, machine, read_only=not executing or workflow.dryrun)

    @cached_property
    def _by_folder(self) -> dict[str, CheckpointStatus]:
        store, statuses = self.store, self._session.statuses
        runs = {name: os.path.realpath(store.run_dir(name)) for name in self._session.scan.runs}
        return {f"{runs[status.run.name]}@{status.step}": status for status in statuses}

    def pack(self, job: str) -> Pack:
        return self._session.packs[job]

    def targets(self, wildcards: Any) -> list[str]:
        session, self._by_path = self._session, None
        with user_errors():
            session.plan(session.statuses)
        members = [member for pack in session.packs.values() for member in pack.members]
        if session.read_only:
            say(f"Results: {totals(session.statuses)}.")
        files = [session.receipt_file(pack) for pack in session.packs.values()]
        if len(members) <= _MOST_TARGETS:
            files += [self.store.metrics_file(member.run, member.step) for member in members]
        return list(map(str, files))

    def receipts(self, wildcards: Any) -> list[str]:
        """The receipt of the job that evaluates this checkpoint, which is planned if need be."""
        session = self._session
        with user_errors():
            status = self._status_of(wildcards)
            if not session.pack_of(status):
                session.plan([session.ask_for(status)])
        if self._by_path is not None:
            self._by_path.add(self.store.results_dir(status.run.name, status.step))
        # Snakemake cannot tell an outdated metrics.json from a current one.
        self._workflow.dag.forcefiles.add(f"{wildcards.folder}/eval-results-{wildcards.step}/metrics.json")
        pack = session.pack_of(status)
        return [str(session.receipt_file(pack))] if pack else []

    def complete(self, wildcards: Any) -> None:
        status = self._status_of(wildcards)
        patience = self._workflow.execution_settings.latency_wait
        self._session.complete(status.run.name, status.step, patience)

    def _status_of(self, wildcards: Any) -> CheckpointStatus:
        folder = os.path.realpath(wildcards.folder)
        if status := self._by_folder.get(f"{folder}@{wildcards.step}"):
            return status
        steps = [s.step for key, s in self._by_folder.items() if key.rpartition("@")[0] == folder]
        folders = (self.store.run_dir(run) for run in self._session.scan.runs)
        raise UserError(
            f"{wildcards.folder}/eval-results-{wildcards.step} belongs to no known checkpoint",
            f"that run has the steps {some_of(steps, 20)}"
            if steps
            else f"the runs' folders are {some_of(folders, 20)}",
        )

    def start(self) -> None:
        packs = list(self._session.packs.values())
        if packs:
            checkpoints = count(sum(len(pack.members) for pack in packs), "checkpoint")
            say(f"Evaluating {checkpoints} in {count(len(packs), 'job')}; logs: {self.store.log_file('*')}")
        self._progress = Progress(self.store, packs)
        self._progress.start()

    def finish(self, *, jobs_failed: bool) -> None:
        """Write the tables, whatever has happened. A failed result makes the exit status 1."""
        session = self._session
        if self._progress:
            self._progress.stop()
        with user_errors():
            session.refresh()
            print_summary(session.scan, session.statuses)
            if jobs_failed:
                self._explain_failed_jobs()
            session.close()
        asked = [
            status
            for status in session.statuses
            if self._by_path is None
            or self.store.results_dir(status.run.name, status.step) in self._by_path
        ]
        if tally(asked)[State.PENDING]:
            say("Some results are still pending: run the same command again.")
        if tally(asked)[State.FAILED]:
            sys.exit(1)

    def _explain_failed_jobs(self) -> None:
        unfinished = (pack for pack in self._session.packs.values() if not self.store.receipt(pack))
        logs = (log for pack in unfinished if (log := self.store.log_file(pack.id)).exists())
        if log := next(logs, None):
            ending = log.read_text(errors="replace").splitlines()[-5:]
            report_error(UserError(f"a job did not finish. The end of {log}:", *ending))


def _config_source(workflow: Any, config: dict[str, Any]) -> ConfigSource:
    files = [Path(os.path.relpath(file)) for file in workflow.overwrite_configfiles or ()]
    # Jobs get a frozen plan. Were they told of the file, a bad edit would kill those still queued.
    workflow.config_settings.configfiles = []
    if named := os.environ.pop(CONFIG_VARIABLE, None):
        files.insert(0, Path(named))
    overrides = dict(workflow.config_settings.config)
    if not files and "tasks" in config and "tasks" not in overrides:  # given to a Snakemake module
        return ConfigSource([], config)
    return ConfigSource(files or [DEFAULT_CONFIG], overrides)
