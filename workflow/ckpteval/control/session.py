"""One controller's turn at an output folder: it holds the lock, plans jobs and keeps the tables."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.scan import Scan, scan
from ckpteval.config.project import Project
from ckpteval.control.inflight import InFlight
from ckpteval.control.requests import Holder, forget_served
from ckpteval.core.console import warn
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import write_atomically
from ckpteval.core.records import Job
from ckpteval.planning.machine import Machine
from ckpteval.planning.packing import Timings, make_packs
from ckpteval.planning.retention import update_hold
from ckpteval.planning.status import CheckpointStatus, State, assess, assess_all
from ckpteval.results.output import write_tables
from ckpteval.results.table import MetricTable
from ckpteval.results.views import update_view

_KEPT_LOGS = 200
_QUICK_COPY = 0.5


class OutputGone(UserError):
    """The output folder is no longer the one that was locked, so nothing may be written to it."""


class Session:
    """With `read_only`, as in a dry run, it takes no lock and writes nothing."""

    scan: Scan
    statuses: list[CheckpointStatus]

    def __init__(self, project: Project, machine: Machine, *, read_only: bool) -> None:
        self.project, self.machine, self.read_only = project, machine, read_only
        self.store = project.store
        self._lock = self.store.controller_lock()
        self._mutex = threading.RLock()  # Snakemake runs local rules in threads
        self._pack_of: dict[tuple[str, int], Job] = {}
        self._asked: dict[tuple[str, int], set[str]] = {}
        self._warnings: set[str] = set()
        self._gpu_jobs: set[str] = set()
        # A new output folder is not made until a scan has shown that it lies in no checkpoint.
        used_before = self.store.work.exists()
        if used_before and not read_only:
            self._take_lock()
        self.hold, self.jobs = Hold(self.store), InFlight(self.store)
        self._assess(scan(project, self.hold))
        if not machine.open_ended:
            self.scan.require_checkpoints()
        if not read_only:
            if not used_before:
                self._take_lock()
            project.freeze_examples()
            self._secure()

    def _take_lock(self) -> None:
        try:
            taken = self._lock.acquire(patience=1)
        except OSError as error:
            raise UserError(f"cannot write to {self.store.output}: {error.strerror}") from None
        if not taken:
            raise UserError(
                f"{self.store.output} is in use by {Holder.of(self.store) or 'another command'}",
                "`ckpteval status` shows how far it is",
            )
        holder = Holder(
            watching=self.machine.open_ended,
            pid=os.getpid(),
            host=socket.gethostname(),
            since=time.strftime("%Y-%m-%d %H:%M:%S"),
            slots=self.machine.slots(self.project.config.resources),
        )
        self._lock.announce(holder.model_dump_json())

    def require_output(self) -> None:
        if not (self.read_only or self._lock.is_held()):
            raise OutputGone(
                f"{self.store.output}, or its .ckpteval folder, was moved, deleted or replaced "
                "while it was in use",
                "start the command again, with `output` naming the folder that has the results",
            )

    def look(self, project: Project | None = None) -> None:
        """Scan the disk again, under a new config if one is given and proves usable."""
        with self._mutex:
            self.require_output()
            for (name, step), reason in self.hold.failed_copies().items():
                self.scan.runs[name].history.steps[step].not_held = f"its copy failed: {reason}"
                warn(f"{name}@{step} could not be copied to the hold: {reason}")
            self._assess(scan(project or self.project, self.hold, self.scan))
            if project is not None:
                project.freeze_examples()
                self.project = project
            self._secure()

    def _assess(self, found: Scan) -> None:
        for (run, step), tasks in self._asked.items():
            found.runs[run].wanted[step] = tasks
        self.scan, self.statuses = found, assess_all(found)
        self.table = MetricTable(found.project.config, self.statuses)

    def _secure(self) -> None:
        """Hold what is owed. What was seen is saved first: a held checkpoint is known by that."""
        self.require_output()
        self.scan.save()
        warnings = update_hold(self.hold, self.scan, self.statuses)
        for text in warnings - self._warnings:
            warn(text)
        self._warnings = warnings
        self.hold.await_copies(_QUICK_COPY)

    def publish(self, *, views: bool = True) -> None:
        """Bring the tables, and the eval-results directories, up to date with the last look."""
        with self._mutex:
            self.require_output()
            for status in self.statuses if views else ():
                update_view(self.store, self.table, status)
            self.scan.project.correction_log.save()
            write_tables(self.scan.project, self.table)
            forget_served(self.store, self.statuses)

    def plan(self, statuses: Iterable[CheckpointStatus], most: int | None = None) -> list[Job]:
        """New packs for those of these checkpoints that have pending results and no pack."""
        pending = [s for s in statuses if s.tasks_in(State.PENDING) and not self.pack_of(s)]
        if not pending:
            return []
        if not self.read_only:
            self.project.freeze_examples()  # again, should they have been damaged under a watcher
        packs = make_packs(
            self.scan, self.hold, self.machine, pending, Timings(self.statuses), most
        )
        for pack in packs:
            if not self.read_only:
                write_atomically(self.store.plan_file(pack.id), pack.to_json())
            self.jobs.packs[pack.id] = pack
            expects_gpu = pack.resources.names_gpu or self.machine.gives_gpu(pack.resources)
            if expects_gpu and pack.needs_weights:
                self._gpu_jobs.add(pack.id)
            self._pack_of |= {(member.run, member.step): pack for member in pack.checkpoints}
        return packs

    def cpu_warnings(self) -> list[str]:
        """About the models that this session's jobs ran on a CPU although they asked for a GPU."""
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

    def pack_of(self, status: CheckpointStatus) -> Job | None:
        return self._pack_of.get(status.key)

    def reap(self) -> list[Job]:
        """Forget the jobs that have ended, and return the others. Look again before planning."""
        self.require_output()
        active = self.jobs.active()
        ids = {pack.id for pack in active}
        self._pack_of = {(m.run, m.step): pack for pack in active for m in pack.checkpoints}
        if not self.read_only:
            self.jobs.clear([pack for pack in self.jobs.packs.values() if pack.id not in ids])
        return active

    def ask_for(self, status: CheckpointStatus) -> CheckpointStatus:
        """Select a checkpoint that the selection leaves out."""
        run, step = self.scan.runs[status.run.name], status.step
        if not run.wanted.get(step):
            self._asked[run.name, step] = run.wanted[step] = run.tasks(self.project.config)
        return assess(self.scan, run, step)

    def complete(self, run_name: str, step: int) -> None:
        """Bring one eval-results directory up to date, once its job has ended."""
        if pack := self._pack_of.get((run_name, step)):
            self.jobs.await_landing(pack)
        with self._mutex:
            self.require_output()
            run = self.scan.runs[run_name]
            if step in run.history.steps:
                run.learn_digest(step, self.store)
            run.read_dtype(self.store)
            status = assess(self.scan, run, step)
            table = MetricTable(self.project.config, [status])
            update_view(self.store, table, status, even_if_empty=True)

    def tidy(self) -> None:
        plans = [self.project.tasks, *(pack.tasks for pack in self.jobs.packs.values())]
        self.store.tidy({task.key for plan in plans for task in plan.values()}, _KEPT_LOGS)

    def close(self) -> None:
        if not self.read_only:
            self.hold.await_copies(None)
            if self._lock.is_held():
                self.reap()
                self.scan.save()
                self.tidy()
            self._lock.release()
