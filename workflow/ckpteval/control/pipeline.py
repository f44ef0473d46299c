"""What the rules `all` and `complete` call, in the Snakemake process that the user started."""

import gc
import os
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from ckpteval.config.file import DEFAULT_CONFIG, ConfigSource
from ckpteval.config.project import Project, store_of
from ckpteval.control.session import Session
from ckpteval.control.terminal.progress import Progress
from ckpteval.control.terminal.states import totals
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.console import errors_in, explain_unfinished, say, warn
from ckpteval.core.errors import UserError, count, some_of, user_errors
from ckpteval.core.records import Job
from ckpteval.jobs import CONFIG_VARIABLE, Jobs
from ckpteval.planning.machine import Machine, visible_gpus
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.results.publishing.publisher import Publisher
from ckpteval.trackers.settings import TrackerSettings

# Snakemake's scheduling is quadratic in its jobs. Past this many, the packs alone are targets.
_MOST_TARGETS = 200
_MOST_CAUSES = 3
# A look makes many lasting objects. At Python's default of 700, they are searched again and again.
_ALLOCATIONS_PER_COLLECTION = 100_000


class Pipeline(Jobs):
    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        self._environment = dict(os.environ)
        self._source = _config_source(workflow, config)
        with user_errors():
            loaded = self._source.load()
            super().__init__(workflow, store_of(loaded), loaded.resource_keys())
        self._packs: list[Job] = []
        self._progress: Progress | None = None
        self._by_path: set[Path] | None = set()
        """The checkpoints that were asked for by path; None where all were."""

    @cached_property
    def _session(self) -> Session:
        """Opened by the first input function: only then is it known whether this is a dry run."""
        workflow = self._workflow
        executing = workflow.execution_settings is not None and workflow.executor_plugin is not None
        if executing:
            self._take_part()
        cores = workflow.global_resources["_cores"].value or 1
        remote = executing and not workflow.local_exec
        machine = (
            Machine(cores, workflow.nodes or 1) if remote else Machine(cores, gpus=visible_gpus())
        )
        with user_errors():
            project = Project.load(self._source)
            session = Session(project, machine, read_only=not executing or workflow.dryrun)
            _await_earlier_jobs(session)
        return session

    @cached_property
    def _by_folder(self) -> dict[str, CheckpointStatus]:
        store, statuses = self.store, self._session.statuses
        runs = {name: os.path.realpath(store.run_dir(name)) for name in self._session.scan.runs}
        return {f"{runs[status.run.name]}@{status.step}": status for status in statuses}

    def pack(self, job: str) -> Job:
        return self._session.jobs.packs[job]

    def targets(self, wildcards: Any) -> list[str]:
        session, self._by_path = self._session, None
        with user_errors():
            self._packs += session.plan(session.statuses)
        members = [member for pack in self._packs for member in pack.checkpoints]
        if session.read_only:
            say(f"Results: {totals(session.statuses)}.")
        files = list(map(self.store.receipt_of, self._packs))
        if len(members) <= _MOST_TARGETS:
            files += [self.store.metrics_file(member.run, member.step) for member in members]
        return list(map(str, files))

    def tables(self, wildcards: Any) -> list[str]:
        """They may be outdated although no job is needed."""
        self._workflow.dag.forcefiles.add(str(self.store.table_file("metrics")))
        return self.targets(wildcards)

    def write_tables(self) -> None:
        for pack in self._packs:
            self._session.jobs.await_landing(pack)
        self._session.look()
        self._session.publish(views=False)

    def receipts(self, wildcards: Any) -> list[str]:
        """The receipt of the job that evaluates this checkpoint, which is planned if need be."""
        session = self._session
        with user_errors():
            status = self._status_of(wildcards)
            if not session.pack_of(status):
                self._packs += session.plan([session.ask_for(status)])
        if self._by_path is not None:
            self._by_path.add(self.store.results_dir(status.run.name, status.step))
        # Snakemake cannot tell an outdated metrics.json from a current one.
        self._workflow.dag.forcefiles.add(
            f"{wildcards.folder}/eval-results-{wildcards.step}/metrics.json"
        )
        pack = session.pack_of(status)
        return [str(self.store.receipt_of(pack))] if pack in self._packs else []

    def complete(self, wildcards: Any) -> None:
        status = self._status_of(wildcards)
        self._session.complete(status.run.name, status.step)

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
        if self._packs:
            checkpoints = count(sum(len(pack.checkpoints) for pack in self._packs), "checkpoint")
            jobs = count(len(self._packs), "job")
            say(f"Evaluating {checkpoints} in {jobs}; logs are in {self.store.log_file('').parent}")
            self._progress = Progress(self._session)
            self._progress.start()

    def finish(self, *, jobs_failed: bool) -> None:
        """Write the tables, whatever has happened. A failed result makes the exit status 1."""
        session = self._session
        if self._progress:
            self._progress.stop()
        with user_errors():
            session.require_output()
            unfinished = [pack for pack in self._packs if not self.store.receipt(pack)]
            logs = [self.store.log_file(pack.id) for pack in unfinished]
            if jobs_failed:
                by_cause = {cause: log for log in logs if (cause := tuple(errors_in(log)))}
                for log in list(by_cause.values())[:_MOST_CAUSES]:
                    explain_unfinished(log)
            if self._packs:
                for pack in self._packs:
                    session.jobs.await_landing(pack)
                session.look()
            session.publish()
            if not jobs_failed and self._has_chosen_the_best():
                for text in session.scan.events:
                    warn(text)
                session.close()
                self._run_again()
            print_summary(session.scan, session.table, session.hold, session.cpu_warnings())
            session.close()
        if not session.read_only:
            Publisher().finish(session.project, session.table)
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

    def _has_chosen_the_best(self) -> bool:
        """Whether this run's results have given work to a task with `select: {best}`."""
        planned = {
            (m.run, m.step, t) for pack in self._packs for m in pack.checkpoints for t in m.tasks
        }
        waiting = self._session.project.config.tasks_for_best()
        pending = outcomes_in(self._session.statuses, State.PENDING)
        chosen = {
            (status.run.name, status.step, task) for status, task, _ in pending if task in waiting
        }
        return self._by_path is None and bool(planned and chosen - planned)

    def _run_again(self) -> NoReturn:
        """Snakemake cannot add jobs to a run that has ended."""
        say("Going on with the tasks for the best checkpoints")
        command = [sys.executable, "-m", "snakemake", *sys.argv[1:]]
        sys.exit(subprocess.call(command, cwd=self._workflow.workdir_init, env=self._environment))


def _await_earlier_jobs(session: Session) -> None:
    """A controller that was killed has left its jobs running. They must not get duplicates."""
    had_jobs = bool(session.jobs.packs)
    if (earlier := session.reap()) and not session.read_only:
        say(f"Waiting for {count(len(earlier), 'job')} that an earlier command started")
        progress = Progress(session)
        progress.start()
        while session.jobs.active():
            time.sleep(0.5)
        progress.stop()
        session.reap()
    if had_jobs and not session.read_only:
        session.look()


def _config_source(workflow: Any, config: dict[str, Any]) -> ConfigSource:
    files = [Path(os.path.relpath(file)) for file in workflow.overwrite_configfiles or ()]
    # Jobs get a frozen plan. Were they told of the file, a bad edit would kill those still queued.
    workflow.config_settings.configfiles = []
    # Nor may a tracker's key or password reach their command lines.
    given = workflow.config_settings.config_args or ()
    workflow.config_settings.config_args = [
        each for each in given if each.partition("=")[0] not in TrackerSettings.model_fields
    ]
    if named := os.environ.pop(CONFIG_VARIABLE, None):
        files.insert(0, Path(named))
    overrides = dict(workflow.config_settings.config)
    if not files and "tasks" in config and "tasks" not in overrides:  # given to a Snakemake module
        return ConfigSource([], config)
    return ConfigSource(files or [DEFAULT_CONFIG], overrides)
