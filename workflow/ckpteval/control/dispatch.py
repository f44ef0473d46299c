"""Starting jobs for pending checkpoints as job slots come free, and noticing those that fail."""

import time
from dataclasses import dataclass
from pathlib import Path

from ckpteval.checkpoints.catalog import Key
from ckpteval.control.launch import Batch, Launcher
from ckpteval.control.session import Session
from ckpteval.core.console import announce, explain_unfinished
from ckpteval.core.errors import count, some_of
from ckpteval.core.files import write_atomically
from ckpteval.core.races import RaceFolder
from ckpteval.core.records import Job
from ckpteval.planning.job_files import checkpoints_in
from ckpteval.planning.judge_jobs import for_next_job
from ckpteval.planning.memory import most_needed, weights_of
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in

_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 1800.0
_MOST_BATCHES = 12  # each one's Snakemake takes some 150 MB of the login node's memory


@dataclass(frozen=True)
class _Backoff:
    """A job left this checkpoint's work undone. Trying again at once could go on without end."""

    work: tuple[str, frozenset[str]]
    pause: float
    until: float


class Dispatcher:
    def __init__(self, session: Session, launcher: Launcher) -> None:
        self._session, self._store, self._launcher = session, session.store, launcher
        self._retries = session.machine.open_ended
        """A watcher tries again after a pause. Other commands start nothing after a failed job."""
        self.batches: list[Batch] = []
        self.active: list[Job] = []
        self._is_cancelled = False
        self.backoffs: dict[Key, _Backoff] = {}
        self._batch_of: dict[str, Batch] = {}
        """By job id. A job that was told to end early is left out, since it has not failed."""

    def reap(self) -> None:
        """Note which jobs have ended. The session must look again before the other methods."""
        self.batches = [batch for batch in self.batches if batch.process.poll() is None]
        self._session.jobs.submitted = {job.id for batch in self.batches for job in batch.jobs}
        self.active = self._session.reap()

    def cancel(self) -> None:
        self._is_cancelled = True
        for batch in self.batches:
            batch.cancel()

    def note_unfinished(self) -> None:
        """Explain each job that has ended with its work undone, and put that work off."""
        failed = outcomes_in(self._session.statuses, State.FAILED)
        self._session.jobs.note_failures({(status.key, task) for status, task, _ in failed})
        for_jobs = (for_next_job(self._session.project, s) for s in self._session.statuses)
        pending = {status.key: status for status in for_jobs if status.has_work}
        self.backoffs = {key: each for key, each in self.backoffs.items() if key in pending}
        active = {job.id for job in self.active}
        for job_id in sorted(self._batch_of.keys() - active):
            if (batch := self._batch_of.get(job_id)) is None:
                continue
            # The jobs that share a checkpoint are judged together, once the last has ended.
            jobs = _with_its_group(batch, job_id)
            if any(job.id in active for job in jobs):
                continue
            for job in jobs:
                self._batch_of.pop(job.id, None)
            stuck = [
                (status.label, self._back_off(status.key, self._work_of(status)))
                for key in checkpoints_in(jobs)
                if (status := pending.get(key)) and self._is_undone(status, jobs, batch)
            ]
            if stuck and not self._is_cancelled:
                explain_unfinished(*self._logs_of(jobs), batch.log)
                if self._retries:
                    labels = some_of(label for label, _ in stuck)
                    announce(f"{labels} will be tried again in {stuck[0][1]:g} s")
        seen = self._session.jobs.failures_seen
        for job_id in seen.keys() - self._batch_of.keys() - active:
            del seen[job_id]

    def _is_undone(self, status: CheckpointStatus, jobs: list[Job], batch: Batch) -> bool:
        """Whether these jobs have left their work on a checkpoint.

        Their parts may only need joining, unless Snakemake has given up, as after `scancel`.
        """
        ids, (state, keys) = {job.id for job in jobs}, self._work_of(status)
        parts = (part for outcome in status.outcomes.values() for part in outcome.parts)
        if not batch.process.poll() and any(part.provenance.job in ids for part in parts):
            return False
        planned = [c for job in jobs for c in job.checkpoints if (c.run, c.step) == status.key]
        if (race := planned[0].race) and RaceFolder.of(self._store, race).has_dropped(status.step):
            return False
        names = {name for each in planned for name in (*each.tasks, *each.hash_for)}
        # A task that failed, and is pending again after `retry`, was not left undone.
        failed = (each for job in ids for each in self._session.jobs.failures_seen.get(job, ()))
        names -= {name for key, name in failed if key == status.key}
        given = {jobs[0].tasks[name].key for name in names}
        # A watcher's checkpoint may have got further tasks, which are worth a job now.
        return state == planned[0].state and (
            keys <= given if self._retries else bool(keys & given)
        )

    def _logs_of(self, jobs: list[Job]) -> list[Path]:
        """Those of the jobs that failed come first. They have kept an attempt's log."""
        log_of = self._store.log_file
        ranked = sorted(jobs, key=lambda job: not log_of(f"{job.id}-attempt1").exists())
        return [log_of(job.id) for job in ranked]

    def has_fresh_work(self) -> bool:
        """Whether any job is more than another try at what has not worked before."""
        planned = (each for job in self.active for each in job.checkpoints)
        return any((each.run, each.step) not in self.backoffs for each in planned)

    def start(self, statuses: list[CheckpointStatus]) -> None:
        session, config = self._session, self._session.project.config
        ready = list(filter(self._is_ready, statuses))
        size = most_needed((weights_of(s.run, s.checkpoint) for s in ready), on_gpu=False)
        asked = (config.resources_for(source) for source in config.checkpoints)
        in_slots = sum(job.needs_weights for job in self.active)
        free = min(session.machine.slots(resources, size) for resources in asked) - in_slots
        if free <= 0:
            self._make_way([status for status in ready if status.needs_weights])
            # Work without weights takes no job slot. One such job runs at a time.
            is_taken = in_slots < len(self.active)
            ready, free = [s for s in ready if not (is_taken or s.needs_weights)], 1
        if len(self.batches) < _MOST_BATCHES and (jobs := session.plan(ready, most=free)):
            self.batches.append(batch := self._launcher.start(self._store, jobs))
            self.active += jobs
            self._batch_of |= {job.id: batch for job in jobs}
            checkpoints = count(len(checkpoints_in(jobs)), "checkpoint")
            announce(f"Starting {count(len(jobs), 'job')} for {checkpoints}")

    def _is_ready(self, status: CheckpointStatus) -> bool:
        if not self._retries:
            return not self.backoffs
        is_copying = any(self._session.hold.is_copying(c.key) for c in status.checkpoint.to_hold)
        if not status.tasks_in(State.PENDING) or is_copying:
            return False
        backoff = self.backoffs.get(status.key)
        is_waiting = backoff is not None and time.monotonic() < backoff.until
        return not (backoff and is_waiting and backoff.work == self._work_of(status))

    def _work_of(self, status: CheckpointStatus) -> tuple[str, frozenset[str]]:
        project = self._session.project
        work = for_next_job(project, status).outcomes.items()
        keys = frozenset(each.key_for(project.tasks[name]) for name, each in work if each.work)
        return status.run.failure_state(status.checkpoint), keys

    def _back_off(self, key: Key, work: tuple[str, frozenset[str]]) -> float:
        before = self.backoffs.get(key)
        pause = min(_LONGEST_PAUSE, 2 * before.pause) if before else _FIRST_PAUSE
        self.backoffs[key] = _Backoff(work, pause, time.monotonic() + pause)
        return pause

    def _make_way(self, ready: list[CheckpointStatus]) -> None:
        """For a request that no job will serve, one job ends after its present checkpoint."""
        store, session = self._store, self._session
        if not any(status.is_requested and not session.jobs_of(status.key) for status in ready):
            return
        running = [job for job in self.active if store.job_lock(job.id).holder() is not None]
        if running and not any(store.give_way_file(job.id).exists() for job in running):
            write_atomically(store.give_way_file(running[0].id), b"", durable=False)
            if not running[0].checkpoints[0].share:  # such a job has no later checkpoint to leave
                self._batch_of.pop(running[0].id, None)


def _with_its_group(batch: Batch, job_id: str) -> list[Job]:
    """A job, and the others that share its checkpoint."""

    def group_of(job: Job) -> str:
        return next((each.share.group for each in job.checkpoints if each.share), job.id)

    group = next(group_of(job) for job in batch.jobs if job.id == job_id)
    return [job for job in batch.jobs if group_of(job) == group]
