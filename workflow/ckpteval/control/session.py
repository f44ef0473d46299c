"""A command's exclusive use of an output folder, and each thing that the loop does with it."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from ckpteval.checkpoints.catalog import Key
from ckpteval.config.project import Project
from ckpteval.control.active_jobs import ActiveJobs, new_job_id
from ckpteval.control.download_queue import IsDue, nothing_is_due, to_download
from ckpteval.control.look import Observer
from ckpteval.control.old_parts import remove_old_parts
from ckpteval.control.raced import Raced
from ckpteval.control.requests import Holder, forget_served
from ckpteval.control.retention import HoldUpdate, update_hold
from ckpteval.core.console import warn
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import write_atomically
from ckpteval.core.races import Race
from ckpteval.core.records import Job
from ckpteval.planning.job_files import checkpoints_in
from ckpteval.planning.judge_jobs import for_next_job, pack_for_judges
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import weights_of
from ckpteval.planning.packing import Pending, pack
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.planning.timings import Timings
from ckpteval.results.output import write_tables
from ckpteval.results.table import MetricTable
from ckpteval.results.views import update_view

_KEPT_LOGS = 200
_QUICK_COPY = 0.5


class OutputGone(UserError):
    """The output folder is no longer the one that was locked, so nothing may be written to it."""


class Session:
    """With `read_only`, as in a dry run, it takes no lock and writes nothing."""

    def __init__(self, project: Project, machine: Machine, *, read_only: bool) -> None:
        self.machine, self.read_only, self.store = machine, read_only, project.store
        self.extra_tasks: dict[Key, set[str]] = {}
        """Tasks that this command wants for some checkpoints, whatever the selection."""
        self.is_due: IsDue = nothing_is_due
        """The results for which the next look is to download checkpoints from their buckets."""
        self.arriving: set[Key] = set()
        """The downloads that were under way at the last look."""
        self.races: list[Race] = []
        """The races that the next look takes up."""
        self.raced = Raced()
        self._lock = self.store.controller_lock()
        self._mutex = threading.RLock()  # Snakemake runs local rules in threads
        self._jobs_of: dict[Key, list[Job]] = {}
        self._gpu_jobs: set[str] = set()
        # A new output folder is not made until a scan has shown that it lies in no checkpoint.
        used_before = self.store.work.exists()
        if used_before and not read_only:
            self._take_lock(project)
        self._observer, self.jobs = Observer(project), ActiveJobs(self.store)
        self.hold, self.snapshot = self._observer.scanner.hold, self._observer.look(project)
        checkpoints = self.snapshot.catalog.checkpoints()
        self._hold_update = HoldUpdate(held={each.key for each in checkpoints if each.is_held})
        if not machine.open_ended:
            self.snapshot.catalog.require_checkpoints()
        if not read_only:
            if not used_before:
                self._take_lock(project)
            project.freeze_examples()
            self._update_hold()

    @property
    def project(self) -> Project:
        return self.snapshot.project

    @property
    def statuses(self) -> list[CheckpointStatus]:
        return self.snapshot.statuses

    def _take_lock(self, project: Project) -> None:
        try:
            taken = self._lock.acquire(patience=1)
        except OSError as error:
            raise UserError(f"cannot write to {self.store.output}: {error.strerror}") from None
        if not taken:
            raise UserError(
                f"{self.store.output} is in use by {Holder.of(self.store) or 'another command'}",
                "`ckpteval status` shows how far it is",
            )
        watching, slots = self.machine.open_ended, self.machine.slots(project.config.resources)
        host, now = socket.gethostname(), time.strftime("%Y-%m-%d %H:%M:%S")
        holder = Holder(watching=watching, pid=os.getpid(), host=host, since=now, slots=slots)
        self._lock.announce(holder.model_dump_json())

    def require_output(self) -> None:
        if not (self.read_only or self._lock.is_held()):
            raise OutputGone(
                f"{self.store.output}, or its .ckpteval folder, was moved, deleted or replaced "
                "while it was in use",
                "start the command again, with `output` naming the folder that has the results",
            )

    def look(self, project: Project | None = None) -> None:
        """Scan again and update the hold, under a new config if one is given and proves usable."""
        with self._mutex:
            self.require_output()
            for (run, step), reason in self.hold.failed_copies().items():
                self._observer.scanner.note_not_held({(run, step): f"its copy failed: {reason}"})
                warn(f"{run}@{step} could not be copied to the hold: {reason}")
            if project is not None:
                self._observer.log.forget_guesses()
            self.raced = Raced.of(self.store, self.races)
            extra = self.raced.added_to(self.extra_tasks)
            snapshot = self._observer.look(project or self.project, extra)
            if project is not None:
                project.freeze_examples()
            self.snapshot = snapshot
            self._update_hold()

    def _update_hold(self) -> None:
        """The histories are saved first, since a held checkpoint is useless without one."""
        self.require_output()
        self._observer.save(self.snapshot)
        before = self._hold_update
        self._hold_update = update_hold(self.hold, self.snapshot, self.due_downloads())
        self._observer.scanner.note_not_held(self._hold_update.not_held)
        for text in self._hold_update.warnings - before.warnings:
            warn(text)
        self.hold.await_copies(_QUICK_COPY)
        self.arriving = self.hold.arriving()

    def due_downloads(self) -> list[CheckpointStatus]:
        """The work that needs files from a bucket, and that this command or a job is to do."""
        planned = set(checkpoints_in(self.jobs.by_id.values()))
        remote = filter(to_download, self.statuses)
        due = (s if s.key in planned else s.only(self.is_due) for s in remote)
        return list(filter(to_download, due))

    def has_files_for(self, status: CheckpointStatus) -> bool:
        """Whether a job could read the checkpoint. One from a bucket must be whole in the hold."""
        update, needed = self._hold_update, {each.key for each in to_download(status)}
        return needed <= update.held and needed.isdisjoint(self.arriving | update.unready)

    def lacks_downloads(self) -> bool:
        """Whether a store is down, or work that is due has no files and gets none."""
        lacking = not self.arriving and not all(map(self.has_files_for, self.due_downloads()))
        return bool(self.snapshot.catalog.outages) or lacking

    def download(self, is_due: IsDue) -> None:
        """Wait for as many of the checkpoints that these results need as the hold has room for."""
        self.is_due = is_due
        while True:
            self.look()
            if not self.arriving:
                return
            self.hold.await_copies(self.project.config.watch.poll)

    def plan(self, statuses: Iterable[CheckpointStatus], most: int | None = None) -> list[Job]:
        """New jobs for those of these checkpoints that have pending results and no job yet."""
        free = (for_next_job(self.project, s) for s in statuses if not self.jobs_of(s.key))
        todo = [status for status in free if status.tasks_in(State.PENDING)]
        todo = [status for status in todo if self.read_only or self.has_files_for(status)]
        if not todo:
            return []
        if not self.read_only:
            self.project.freeze_examples()  # again, should they have been damaged under a watcher
        active = (job for jobs in self._jobs_of.values() for job in jobs)
        jobs = pack_for_judges(self.project, self.machine, todo, active, new_job_id)[:most]
        todo, room = [s for s in todo if not s.unjudged()], most and most - len(jobs)
        weights = {s.key: weights_of(s.run, s.checkpoint) for s in todo}
        needed = {each.key for status in todo for each in status.checkpoint.to_hold}
        held = {key: self.hold.copy_of(key) for key in needed & self._hold_update.held}
        may_share = most is not None or not self._jobs_of
        races = {key: race.id for key, race in self.raced.remaining.items()}
        pending = Pending(todo, weights, held, Timings(self.statuses), may_share, races)
        if todo and room != 0:
            jobs += pack(self.project, self.machine, pending, new_job_id, room)
        for job in jobs:
            if not self.read_only:
                write_atomically(self.store.plan_file(job.id), job.to_json())
            self.jobs.by_id[job.id] = job
            expects_gpu = job.resources.names_gpu or self.machine.gives_gpu(job.resources)
            if expects_gpu and job.needs_weights:
                self._gpu_jobs.add(job.id)
        self._note_jobs(jobs)
        return jobs

    def jobs_of(self, key: Key) -> list[Job]:
        """The queued or running jobs that have this checkpoint. Several may share it."""
        return self._jobs_of.get(key, [])

    def _note_jobs(self, jobs: list[Job]) -> None:
        for job in jobs:
            for each in job.checkpoints:
                self._jobs_of.setdefault((each.run, each.step), []).append(job)

    def reap(self) -> list[Job]:
        """Forget the jobs that have ended, and return the others. Look again before planning."""
        with self._mutex:
            self.require_output()
            active = self.jobs.active()
            self._jobs_of = {}
            self._note_jobs(active)
            if not self.read_only:
                self.jobs.clear_all_but(active)
            return active

    def publish(self) -> None:
        """Bring the tables and the eval-results directories up to date with the last look."""
        with self._mutex:
            self.require_output()
            # While the user's own Snakemake runs jobs, the directories are its declared outputs.
            for status in () if self.jobs.hosted else self.statuses:
                update_view(self.store, self.snapshot.table, status)
            write_tables(self.project, self.snapshot.table)
            forget_served(self.store, self.statuses)

    def ask_for(self, status: CheckpointStatus) -> CheckpointStatus:
        """Select a checkpoint, with all its run's tasks, if the selection leaves it out."""
        if status.selected:
            return status
        self.extra_tasks[status.key] = tasks = status.run.tasks(self.project.config)
        return self._observer.look_at(self.snapshot, status.run, status.step, tasks)

    def afresh(self, status: CheckpointStatus) -> CheckpointStatus:
        """Read one checkpoint's results again, without a scan."""
        with self._mutex:
            tasks = {*status.selected, *self.extra_tasks.get(status.key, ())}
            return self._observer.look_at(self.snapshot, status.run, status.step, tasks)

    def complete(self, key: Key) -> None:
        with self._mutex:
            jobs = self.jobs_of(key)
        for job in jobs:
            self.jobs.await_results(job)
        with self._mutex:
            self.require_output()
            if before := self.snapshot.by_key.get(key):
                status = self.afresh(before)
                table = MetricTable(self.project.config, [status])
                update_view(self.store, table, status, even_if_empty=True)

    def cpu_warnings(self) -> list[str]:
        """Name the runs whose jobs asked for a GPU in this command, and ran on a CPU."""
        runs: dict[str, dict[str, None]] = defaultdict(dict)
        for status in self.statuses if self._gpu_jobs else ():
            for result in status.results().values():
                made = result.provenance
                if made.job in self._gpu_jobs and made.device == "cpu" and "dtype" in result.inputs:
                    runs[made.versions.get("torch", "")][result.run] = None
        return [
            f"{some_of(names)}: a GPU was asked for, but the results were computed on the CPU, "
            f"with torch {version}\n  install a CUDA or ROCm build of torch on a machine with a "
            "GPU (`ckpteval doctor` checks both), or set resources.gpu: 0"
            for version, names in runs.items()
        ]

    def tidy(self) -> None:
        plans = [self.project.tasks, *(job.tasks for job in self.jobs.by_id.values())]
        self.store.tidy({task.examples_key for plan in plans for task in plan.values()}, _KEPT_LOGS)
        remove_old_parts(self.snapshot, self.jobs_of)

    def close(self) -> None:
        if not self.read_only:
            self.hold.stop_downloads()
            self.hold.await_copies(None)
            if self._lock.is_held():
                self.reap()
                self._observer.save(self.snapshot)
                self.tidy()
            self._lock.release()
