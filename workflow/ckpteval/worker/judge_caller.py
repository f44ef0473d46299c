"""The process that calls one judge's URL. It runs beside the controller, and in no job."""

import logging
import os
import sys
import threading
from functools import cache, partial

from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.records import Failure, Job, PlannedCheckpoint
from ckpteval.core.replies import Replies
from ckpteval.core.store import Store
from ckpteval.tasks.judge import judge_of
from ckpteval.worker.judge.remote import Outage, RemoteJudge, Unavailable
from ckpteval.worker.judge.results import judged_result
from ckpteval.worker.runner import failure_from, load_task

log = logging.getLogger(__name__)


class Caller:
    """It takes no checkpoint's lock, since an API's pace must not keep a job waiting."""

    def __init__(self, job: Job, store: Store) -> None:
        self._job, self._store = job, store
        self._task = cache(partial(load_task, job, store))
        self.stopped = threading.Event()

    def run(self) -> None:
        """Raises `Unavailable` if the judge has left results pending."""
        work = [(planned, name) for planned in self._job.checkpoints for name in planned.to_judge]
        key, judge = self._job.replies_key, judge_of(self._task(work[0][1])[0])
        assert key and judge
        # The lock makes a process wait for the last replies of one that is being stopped.
        with self._store.judge_lock(key):
            remote = RemoteJudge(judge, Replies(self._store.replies_dir(key)), self.stopped)
            outages = list[Outage]()
            for planned, name in work:
                # One prompt may be the cause of an outage, so another result is tried.
                if self.stopped.is_set() or len(outages) > 1:
                    break
                try:
                    self._attempt(planned, name, remote)
                except Outage as outage:
                    outages.append(outage)
            if outages:
                raise outages[-1]

    def _attempt(self, planned: PlannedCheckpoint, name: str, remote: RemoteJudge) -> None:
        store, task, label = self._store, self._job.tasks[name], f"{planned.run}@{planned.step}"
        set_failure = partial(store.set_failure, planned.run, planned.step, task.key)
        try:
            result, scores = judged_result(
                store, self._job.id, planned, (task, *self._task(name)), remote.replies, remote.ask
            )
            with store.draft(self._job.id) as draft:
                store.commit(draft, result.beside(planned.outdated), scores.samples)
        except InputsChanged as change:
            log.warning("%s %s: left for the next run: %s", label, name, change)
        except Unavailable as error:
            if not self.stopped.is_set():  # `status` shows the reason, and the result stays pending
                set_failure(Failure(state=planned.state, reason=str(error), deaths=1))
            raise
        except UserError as error:
            log.error("%s %s failed: %s", label, name, error)
            set_failure(failure_from(error, planned, task))
        else:
            # A job may be writing this checkpoint's failures too, so they are rarely touched here.
            if task.key in store.failures(planned.run, planned.step):
                set_failure(None)


def call_judge() -> int:
    """Serve the controller, which writes a job to our input and keeps that open.

    The input closes however the controller ends, and then no further request is sent.
    """
    job = Job.model_validate_json(sys.stdin.buffer.readline())
    caller = Caller(job, Store(job.output))

    def stop_at_the_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        caller.stopped.set()

    threading.Thread(target=stop_at_the_end_of_input, daemon=True).start()
    try:
        caller.run()
    except (UserError, OSError) as error:
        log.error("error: %s", error)
        return 1
    return 0
