"""Jobs that are queued or running, whichever controller started them."""

import contextlib
import os
import time
import uuid
from collections.abc import Collection

from ckpteval.checkpoints.catalog import Key
from ckpteval.control import slurm
from ckpteval.core.record_files import read_record
from ckpteval.core.records import Job
from ckpteval.core.store import Store

_ASK_SLURM_EVERY = 5.0
SLURM_LOGS = ".snakemake/slurm_logs/rule_evaluate"
_LONGEST_LAG = 120.0  # of a network file system, between a receipt and the files that it lists


def new_job_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


class ActiveJobs:
    def __init__(self, store: Store) -> None:
        self._store = store
        plans = (read_record(store.plan_file(job), Job) for job in store.unfinished_jobs())
        self.by_id = {job.id: job for job in plans if job}
        """The jobs whose files have not been cleared away. At first, an earlier controller's."""
        self._inherited = set(self.by_id)
        self.submitted: set[str] = set()
        """The ids of the jobs that a living child Snakemake runs, whatever the locks say."""
        self.hosted: set[str] = set()
        """The ids of the jobs that the Snakemake in this very process runs."""
        self._receipt_seen: dict[str, float] = {}
        self._finished: set[str] = set()
        self.failures_seen: dict[str, set[tuple[Key, str]]] = {}
        """By job id, the checkpoints and tasks. `retry` may remove one before its job has ended."""
        self._queue: list[slurm.QueuedJob] | None = None
        self._asked = -_ASK_SLURM_EVERY

    def active(self) -> list[Job]:
        return [job for job in self.by_id.values() if self._is_active(job)]

    def has_all_results(self, job: Job) -> bool:
        """Whether the job has finished, and all that it wrote can be seen from here."""
        if job.id not in self._finished and (receipt := self._store.receipt(job)):
            self._store.hashes_reported |= receipt.hashes
            waited = time.monotonic() - self._receipt_seen.setdefault(job.id, time.monotonic())
            unread = (file for file in receipt.files if not self._was_read(job, file))
            if all(map(os.path.exists, unread)) or waited > _LONGEST_LAG:
                self._finished.add(job.id)
        return job.id in self._finished

    def _was_read(self, job: Job, file: str) -> bool:
        """A file that was read and is now missing is not late: someone has deleted it."""
        store = self._store
        path = store.output / os.path.relpath(file, job.output)  # a job's paths are absolute
        failed = (store.failures_file(*key) for key, _ in self.failures_seen.get(job.id, ()))
        return store.reader.has_read(str(path)) or path in failed

    def note_failures(self, failed: Collection[tuple[Key, str]]) -> None:
        """Remember which of these failed results the jobs were to compute."""
        for job in self.by_id.values():
            given = {((c.run, c.step), task) for c in job.checkpoints for task in c.tasks}
            if seen := given.intersection(failed):
                self.failures_seen.setdefault(job.id, set()).update(seen)

    def await_results(self, job: Job) -> None:
        while not self.has_all_results(job) and job.id in self._receipt_seen:
            time.sleep(0.2)

    def clear_all_but(self, active: Collection[Job]) -> None:
        """Remove the other jobs' files, unless a Snakemake has yet to look at them."""
        for job in [self.by_id[each] for each in self.by_id.keys() - {job.id for job in active}]:
            # A cluster job's own Snakemake would wait, on its GPU, for a receipt that is gone.
            unwatched = job.on_cluster and job.id in self._inherited
            if not self._is_submitted(job) and not (unwatched and self._is_queued(job)):
                self._store.clear_job(job)
                with contextlib.suppress(OSError):  # it holds the logs of attempts that failed
                    os.rmdir(f"{SLURM_LOGS}/{job.id}")
                del self.by_id[job.id]
                self._finished.discard(job.id)
                self._receipt_seen.pop(job.id, None)

    def _is_active(self, job: Job) -> bool:
        # Read before the receipt, which a job writes before it lets go of its lock.
        locked = self._is_submitted(job) or self._store.job_lock(job.id).holder() is not None
        if self.has_all_results(job):
            return False
        return locked or job.id in self._receipt_seen or (job.on_cluster and self._is_queued(job))

    def _is_submitted(self, job: Job) -> bool:
        is_ours = job.id in self.submitted or job.id in self.hosted
        return is_ours or self._store.submission_lock(job.id).holder() is not None

    def _is_queued(self, job: Job) -> bool:
        if time.monotonic() - self._asked >= _ASK_SLURM_EVERY:
            self._asked, self._queue = time.monotonic(), slurm.queue()
        return self._queue is None or any(job.id in each.comment for each in self._queue)
