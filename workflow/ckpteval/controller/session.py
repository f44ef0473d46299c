"""One controller's turn at an output folder: it holds the lock, plans jobs and keeps the tables."""

import os
import socket
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from ckpteval.controller.machine import Machine
from ckpteval.controller.packing import Timings, make_packs
from ckpteval.controller.project import Project
from ckpteval.controller.scan import Scan, scan
from ckpteval.controller.status import CheckpointStatus, State, assess, assess_all
from ckpteval.controller.tables import write_tables
from ckpteval.controller.views import update_view
from ckpteval.core.errors import UserError
from ckpteval.core.files import write_atomically
from ckpteval.core.records import Pack
from ckpteval.core.store import checkpoint_id

_KEPT_LOGS = 200


class Session:
    """With `read_only`, as in a dry run, it takes no lock and writes nothing."""

    def __init__(self, project: Project, machine: Machine, *, read_only: bool) -> None:
        self.project, self.machine, self.read_only = project, machine, read_only
        self.store = project.store
        self.packs: dict[str, Pack] = {}
        self._pack_of: dict[tuple[str, int], Pack] = {}
        self._lock = self.store.controller_lock()
        self._mutex = threading.RLock()  # Snakemake runs local rules in threads
        self.asked: dict[tuple[str, int], set[str]] = {}
        # A new output folder is not made until the scan has shown that it lies in no checkpoint.
        used_before = self.store.work.exists()
        if used_before and not read_only:
            self._take_lock()
        self.scan: Scan = scan(project)
        self.scan.require_checkpoints()
        if not read_only:
            if not used_before:
                self._take_lock()
            project.freeze_examples()
            self.scan.save()
        self.statuses = assess_all(self.scan)

    def _take_lock(self) -> None:
        try:
            taken = self._lock.acquire(patience=1)
        except OSError as error:
            raise UserError(f"cannot write to {self.store.output}: {error.strerror}") from None
        if not taken:
            raise UserError(
                f"{self.store.output} is in use by {self._lock.holder() or 'another command'}",
                "wait for it to end; `ckpteval status` shows how far it is",
            )
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        self._lock.announce(f"process {os.getpid()} on {socket.gethostname()}, since {since}")

    def plan(self, statuses: Iterable[CheckpointStatus]) -> list[Pack]:
        """New packs for those of these checkpoints that have pending results and no pack yet."""
        pending = [s for s in statuses if s.tasks_in(State.PENDING) and not self.pack_of(s)]
        packs = make_packs(self.project, self.machine, pending, Timings(self.statuses))
        for pack in packs:
            self.packs[pack.id] = pack
            self._pack_of |= {(member.run, member.step): pack for member in pack.members}
            if not self.read_only:
                write_atomically(self.store.plan_file(pack.id), pack.to_json())
        return packs

    def pack_of(self, status: CheckpointStatus) -> Pack | None:
        return self._pack_of.get((status.run.name, status.step))

    def receipt_file(self, pack: Pack) -> Path:
        return self.store.receipt_file(pack.id, needs_weights=pack.needs_weights)

    def ask_for(self, status: CheckpointStatus) -> CheckpointStatus:
        """Select a checkpoint that the selection leaves out."""
        run = status.run
        if not run.wanted.get(status.step):
            named = (source.tasks or self.project.tasks for source in run.sources)
            self.asked[run.name, status.step] = run.wanted[status.step] = set().union(*named)
        return assess(self.scan, run, status.step)

    def complete(self, run_name: str, step: int, patience: float) -> None:
        """Bring one eval-results directory up to date, once its job has ended."""
        pack = self._pack_of.get((run_name, step))
        if pack and (receipt := self.store.receipt(pack)):
            _await_files(receipt.files.get(checkpoint_id(run_name, step), []), patience)
        with self._mutex:
            run = self.scan.runs[run_name]
            if step in run.history.steps:
                run.learn_digest(step, self.store)
            run.read_dtype(self.store)
            update_view(self.store, assess(self.scan, run, step), even_if_empty=True)

    def refresh(self) -> None:
        """Look at the disk again, and bring every view and table up to date."""
        with self._mutex:
            self.scan = scan(self.project, self.scan)
            for (run, step), tasks in self.asked.items():
                self.scan.runs[run].wanted[step] = tasks
            self.scan.save()
            self.statuses = assess_all(self.scan)
            for status in self.statuses:
                update_view(self.store, status)
            write_tables(self.store, self.statuses)

    def close(self) -> None:
        for pack in self.packs.values():
            self.store.clear_job(pack)
        self.store.tidy({task.key for task in self.project.tasks.values()}, _KEPT_LOGS)
        self._lock.release()


def _await_files(paths: list[str], patience: float) -> None:
    """A network file system can show a job's receipt before its results."""
    deadline = time.monotonic() + patience
    while not all(map(os.path.exists, paths)) and time.monotonic() < deadline:
        time.sleep(0.5)
