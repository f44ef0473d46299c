"""What the rules `all` and `complete` call, in the Snakemake process that the user started."""

import gc
import json
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpteval.checkpoints.catalog import Key
from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project, store_of
from ckpteval.control import snakemake_api
from ckpteval.control.download_queue import to_download
from ckpteval.control.launch import CONFIG_VARIABLE, OPTIONS_VARIABLE, Launcher
from ckpteval.control.plain_run import PlainRun
from ckpteval.control.rules import Rules
from ckpteval.control.session import Session
from ckpteval.control.terminal.states import totals
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.console import errors_in, explain_unfinished, say
from ckpteval.core.errors import UserError, count, some_of, user_errors
from ckpteval.core.gpus import visible_gpus
from ckpteval.core.names import DEFAULT_CONFIG
from ckpteval.planning.job_files import checkpoints_in
from ckpteval.planning.machine import Machine
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.results.publishing.publisher import Publisher

# Snakemake's scheduling is quadratic in its jobs. Past this many, the jobs alone are targets.
_MOST_TARGETS = 200
_MOST_CAUSES = 3
# A look makes many lasting objects. At Python's default of 700, they are searched again and again.
_ALLOCATIONS_PER_COLLECTION = 100_000


class Pipeline(Rules):
    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        overrides, tasks = json.loads(os.environ.pop(OPTIONS_VARIABLE, "[[], []]"))
        self._source = _config_source(workflow, config, overrides)
        with user_errors():
            loaded = self._source.load()
            self._tasks = loaded.tasks_named(tasks)
            super().__init__(workflow, store_of(loaded), loaded.resource_keys())
        self._by_path: set[Key] | None = set()
        """The checkpoints that were asked for by path; None where all were."""

    @cached_property
    def _controller(self) -> PlainRun:
        """Made by the first input function: only then is it known whether this is a dry run."""
        workflow = self._workflow
        if executing := snakemake_api.is_executing(workflow):
            self._take_over(with_users=True)
        cores = workflow.resource_settings.cores or 1
        remote = executing and not workflow.local_exec
        machine = (
            Machine(cores, workflow.nodes or 1) if remote else Machine(cores, gpus=visible_gpus())
        )
        launcher = Launcher(sys.argv[1:], workflow.workdir_init, is_detached=False)
        with user_errors():
            project = Project.load(self._source)
            session = Session(project, machine, read_only=not executing or workflow.dryrun)
            controller = PlainRun(session, launcher)
            controller.await_earlier_jobs()
        self._first_found = {s.key for s in session.statuses if s.checkpoint.is_readable}
        return controller

    @property
    def _session(self) -> Session:
        return self._controller.session

    @cached_property
    def _by_folder(self) -> dict[str, CheckpointStatus]:
        store, statuses = self.store, self._session.statuses
        runs = {
            name: os.path.realpath(store.run_dir(name))
            for name in self._session.snapshot.catalog.runs
        }
        return {f"{runs[status.run.name]}@{status.step}": status for status in statuses}

    def _asked(self, statuses: list[CheckpointStatus]) -> list[CheckpointStatus]:
        """With only the tasks that `run --task` names."""
        if len(self._tasks) == len(self._session.project.config.tasks):
            return statuses
        return [status.only(lambda _, task: task in self._tasks) for status in statuses]

    def _is_asked(self, key: Key, task: str) -> bool:
        return task in self._tasks and (self._by_path is None or key in self._by_path)

    def _plan(self, statuses: list[CheckpointStatus]) -> None:
        self._jobs |= {job.id: job for job in self._session.plan(self._asked(statuses))}
        self._session.jobs.hosted = set(self._jobs)

    def targets(self, wildcards: Any) -> list[str]:
        session, self._by_path = self._session, None
        session.is_due = lambda key, task: key in self._first_found and task in self._tasks
        with user_errors():
            self._plan(session.statuses)
        planned = checkpoints_in(self._jobs.values())
        if session.read_only:
            say(f"Results: {totals(session.statuses)}.")
        files = list(map(self.store.receipt_of, self._jobs.values()))
        if len(planned) <= _MOST_TARGETS:
            files += [self.store.metrics_file(*key) for key in planned]
        return list(map(str, files))

    def tables(self, wildcards: Any) -> list[str]:
        """The tables may be outdated although no job is needed."""
        snakemake_api.force(self._workflow, str(self.store.table_file("metrics")))
        return self.targets(wildcards)

    def write_tables(self) -> None:
        self._take_in_results(go_on=True)

    def receipts(self, wildcards: Any) -> list[str]:
        """The receipts of the jobs that evaluate this checkpoint, which are planned if need be."""
        session = self._session
        with user_errors():
            status = self._status_of(wildcards)
            if not session.jobs_of(status.key):
                self._plan([self._downloaded(session.ask_for(status))])
        if self._by_path is not None:
            self._by_path.add(status.key)
        # Snakemake cannot tell an outdated metrics.json from a current one.
        file = f"{wildcards.folder}/eval-results-{wildcards.step}/metrics.json"
        snakemake_api.force(self._workflow, file)
        jobs = session.jobs_of(status.key)
        return [str(self.store.receipt_of(job)) for job in jobs if job.id in self._jobs]

    def _downloaded(self, status: CheckpointStatus) -> CheckpointStatus:
        """A checkpoint that is asked for by path needs its job now, and that job its files."""
        session = self._session
        if session.read_only or session.has_files_for(status):
            return status
        say(f"Downloading {status.label}")
        session.download(lambda key, task: key == status.key and task in self._tasks)
        if not session.has_files_for(status := session.snapshot.by_key[status.key]):
            raise UserError(
                f"{status.label} could not be downloaded into the hold",
                *session.snapshot.catalog.outages,
                "checkpoints that are named by path must all fit into hold.max_gb at once",
            )
        return status

    def complete(self, wildcards: Any) -> None:
        self._session.complete(self._status_of(wildcards).key)

    def _status_of(self, wildcards: Any) -> CheckpointStatus:
        folder = os.path.realpath(wildcards.folder)
        if status := self._by_folder.get(f"{folder}@{wildcards.step}"):
            return status
        steps = [s.step for key, s in self._by_folder.items() if key.rpartition("@")[0] == folder]
        folders = (self.store.run_dir(run) for run in self._session.snapshot.catalog.runs)
        raise UserError(
            f"{wildcards.folder}/eval-results-{wildcards.step} belongs to no known checkpoint",
            f"that run has the steps {some_of(steps, 20)}"
            if steps
            else f"the runs' folders are {some_of(folders, 20)}",
        )

    def start(self) -> None:
        if jobs := self._jobs.values():
            checkpoints = count(len(checkpoints_in(jobs)), "checkpoint")
            logs = self.store.log_file("").parent
            in_slots = sum(job.needs_weights for job in jobs)
            how = f"in {count(in_slots, 'job')}" if in_slots else "on this machine, with no weights"
            say(f"Evaluating {checkpoints} {how}; logs are in {logs}")
            self._controller.follow_in_background(self._is_asked)

    def finish(self, *, jobs_failed: bool) -> None:
        """Write the tables, whatever has happened. A failed result makes the exit status 1."""
        session = self._session
        self._controller.stop_following()
        with user_errors():
            session.require_output()
            if jobs_failed and not snakemake_api.interrupted.is_set():
                self._explain_failed_jobs()
            session.jobs.hosted = set()
            try:
                self._take_in_results(go_on=not jobs_failed)
            except KeyboardInterrupt:  # the loop has cancelled its jobs
                snakemake_api.interrupted.set()
                session.look()
                session.publish()
            self._controller.progress.stop()
            self._controller.judges.close()
            print_summary(session.snapshot, session.hold, session.cpu_warnings(), self._by_path)
            session.close()
        if not session.read_only:
            Publisher().finish(session.project, session.snapshot.table)
        statuses = self._asked(session.statuses)
        asked = tally(s for s in statuses if self._by_path is None or s.key in self._by_path)
        if asked[State.PENDING] and session.lacks_downloads():
            say("Some results are still pending, as their checkpoints could not be downloaded.")
        elif asked[State.PENDING]:
            say("Some results are still pending: run the same command again.")
        controller = self._controller
        is_stuck = bool(controller.dispatcher.backoffs or controller.judges.has_failed)
        is_stuck = is_stuck or snakemake_api.interrupted.is_set()
        if asked[State.FAILED] or is_stuck or session.lacks_downloads():
            sys.exit(1)

    def _explain_failed_jobs(self) -> None:
        unfinished = (job for job in self._jobs.values() if not self.store.receipt(job))
        logs = (self.store.log_file(job.id) for job in unfinished)
        by_cause = {cause: log for log in logs if (cause := tuple(errors_in(log)))}
        for log in list(by_cause.values())[:_MOST_CAUSES]:
            explain_unfinished(log)

    def _take_in_results(self, *, go_on: bool) -> None:
        """Publish what the jobs have made. With `go_on`, compute what their results make pending.

        Snakemake cannot add jobs to a running workflow, so the loop starts those itself.
        """
        session, jobs = self._session, self._jobs.values()
        self._controller.stop_following()
        for job in jobs:
            session.jobs.await_results(job)
        if jobs:
            session.look()
        tried = {((c.run, c.step), t) for job in jobs for c in job.checkpoints for t in c.tasks}
        # On a file system that lags, each job of a checkpoint may have missed another's last part.
        shared = {(c.run, c.step) for job in jobs for c in job.checkpoints if c.share}
        tried = {(key, task) for key, task in tried if key not in shared}
        planned = [each for job in jobs for each in job.checkpoints]
        unjudged = {(status.key, task) for status in session.statuses for task in status.unjudged()}
        unjudged -= {((each.run, each.step), task) for each in planned for task in each.to_judge}
        remote = list(filter(to_download, session.statuses))
        has_sequel = unjudged or remote or any(each.tasks for each in planned)
        may_go_on = self._by_path is None and bool(has_sequel)

        def is_due(key: Key, task: str) -> bool:
            """Later checkpoints are left out, or a run beside a trainer might never end."""
            is_new = may_go_on and key in self._first_found and (key, task) not in tried
            return (is_new or (key, task) in unjudged) and self._is_asked(key, task)

        pending = outcomes_in(session.statuses, State.PENDING)
        tasks = {task: None for status, task, _ in pending if is_due(status.key, task)}
        remote = [status for status in remote if to_download(status.only(is_due))]
        if go_on and (tasks or session.arriving):
            if remote:
                say(f"Downloading and evaluating {count(len(remote), 'checkpoint')}")
            elif tasks:
                say(f"Going on with {some_of(tasks)}")
            self._controller.compute(is_due)
        else:
            session.publish()


def _config_source(workflow: Any, config: dict[str, Any], assignments: list[str]) -> ConfigSource:
    files = [Path(os.path.relpath(file)) for file in workflow.overwrite_configfiles or ()]
    if named := os.environ.pop(CONFIG_VARIABLE, None):
        files.insert(0, Path(named))
    overrides = dict(workflow.config_settings.config)
    if not files and "tasks" in config and "tasks" not in overrides:  # given to a Snakemake module
        return ConfigSource([], config)
    return ConfigSource(files or [DEFAULT_CONFIG], overrides, assignments)
