"""Jobs that are queued or running, whichever controller started them."""

import contextlib
import os
import time
from collections.abc import Collection

from ckpteval.control import slurm
from ckpteval.core.records import Job
from ckpteval.core.store import Store, read_record

_ASK_SLURM_EVERY = 5.0
SLURM_LOGS = ".snakemake/slurm_logs/rule_evaluate"
_LONGEST_LAG = 120.0  # of a network file system, between a receipt and the files that it lists


class InFlight:
    def __init__(self, store: Store) -> None:
        self._store = store
        plans = (read_record(store.plan_file(job), Job) for job in store.unfinished_jobs())
        self.packs = {pack.id: pack for pack in plans if pack}
        """Those whose files have not been cleared away. At first, an earlier controller's."""
        self._inherited = set(self.packs)
        self.submitted: set[str] = set()
        """Those in the hands of a Snakemake that is known to be alive, whatever the locks say."""
        self._receipt_seen: dict[str, float] = {}
        self._landed: set[str] = set()
        self._queue: list[slurm.QueuedJob] | None = None
        self._asked = -_ASK_SLURM_EVERY

    def active(self) -> list[Job]:
        """The packs whose results may yet arrive."""
        return [pack for pack in self.packs.values() if self._is_active(pack)]

    def has_landed(self, pack: Job) -> bool:
        """Whether the job has finished, and all that it wrote can be seen from here."""
        if pack.id not in self._landed and (receipt := self._store.receipt(pack)):
            self._store.hashes_reported |= receipt.hashes
            waited = time.monotonic() - self._receipt_seen.setdefault(pack.id, time.monotonic())
            # A result that was read and is now missing is not late: someone has deleted it.
            unread = (file for file in receipt.files if not self._store.reader.has_read(file))
            if all(map(os.path.exists, unread)) or waited > _LONGEST_LAG:
                self._landed.add(pack.id)
        return pack.id in self._landed

    def await_landing(self, pack: Job) -> None:
        while not self.has_landed(pack) and pack.id in self._receipt_seen:
            time.sleep(0.2)

    def clear(self, ended: Collection[Job]) -> None:
        """Remove these jobs' files, unless a Snakemake has yet to look at them."""
        for pack in ended:
            # A cluster job's own Snakemake would wait, on its GPU, for a receipt that is gone.
            unwatched = pack.on_cluster and pack.id in self._inherited
            if not self._is_submitted(pack) and not (unwatched and self._is_queued(pack)):
                self._store.clear_job(pack)
                with contextlib.suppress(OSError):  # it holds the logs of attempts that failed
                    os.rmdir(f"{SLURM_LOGS}/{pack.id}")
                del self.packs[pack.id]
                self._landed.discard(pack.id)
                self._receipt_seen.pop(pack.id, None)

    def _is_active(self, pack: Job) -> bool:
        # Read before the receipt, which a job writes before it lets go of its lock.
        locked = self._is_submitted(pack) or self._store.job_lock(pack.id).holder() is not None
        if self.has_landed(pack):
            return False
        return (
            locked or pack.id in self._receipt_seen or (pack.on_cluster and self._is_queued(pack))
        )

    def _is_submitted(self, pack: Job) -> bool:
        return (
            pack.id in self.submitted or self._store.submission_lock(pack.id).holder() is not None
        )

    def _is_queued(self, pack: Job) -> bool:
        if time.monotonic() - self._asked >= _ASK_SLURM_EVERY:
            self._asked, self._queue = time.monotonic(), slurm.queue()
        return self._queue is None or any(pack.id in job.comment for job in self._queue)
