"""The one loop: look, hold, plan, start jobs, publish.

The commands that evaluate differ only in which results are due, and in when they stop.
"""

import math
import time
from collections.abc import Callable

from ckpteval.control.dispatch import Dispatcher
from ckpteval.control.download_queue import IsDue, nothing_is_due
from ckpteval.control.judges import RemoteJudges
from ckpteval.control.launch import Launcher
from ckpteval.control.session import Session
from ckpteval.core.files import stamp
from ckpteval.planning.status import CheckpointStatus

_TICK = 0.1


class Controller:
    def __init__(self, session: Session, launcher: Launcher) -> None:
        self.session, self.dispatcher = session, Dispatcher(session, launcher)
        self.judges = RemoteJudges(session.store, session.machine)

    def step(self, is_due: IsDue) -> None:
        self.dispatcher.reap()
        self.judges.reap()
        if is_due is not nothing_is_due:
            self.session.is_due = lambda *each: (
                is_due(*each) and not self.session.raced.waits(*each)
            )
        self._look()
        self.dispatcher.note_unfinished()
        if is_due is not nothing_is_due:
            waits = self.session.raced.waits
            self.dispatcher.start(self._due(lambda *r: is_due(*r) and not waits(*r)))
        self.judges.start(self.session.snapshot, self._due(is_due))
        self.session.publish()

    def _due(self, is_due: IsDue) -> list[CheckpointStatus]:
        return [status.only(is_due) for status in self.session.statuses if status.has_work]

    def run_until(self, is_done: Callable[[], bool], is_due: IsDue) -> None:
        while True:
            started, before = time.monotonic(), self._signs_of_change()
            self.step(is_due)
            if is_done():
                return
            self._wait(started, before)

    def compute(self, is_due: IsDue, after_step: Callable[[], object] = lambda: None) -> None:
        """Go on until the results that are due are there, or a job has failed to make them."""
        dispatcher = self.dispatcher

        def is_done() -> bool:
            after_step()
            has_work = any(status.only(is_due).has_work for status in self.session.statuses)
            is_downloading = self.session.arriving and not dispatcher.backoffs
            is_busy = dispatcher.batches or self.judges.is_busy or is_downloading
            return not is_busy and not (has_work and dispatcher.active)

        try:
            self.run_until(is_done, is_due)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def cancel(self) -> None:
        """End the jobs that this command has started, and wait for that."""
        self.dispatcher.cancel()
        for batch in self.dispatcher.batches:
            batch.process.wait()

    def _look(self) -> None:
        self.session.look()

    def _wait(self, started: float, before: object, latest: float = math.inf) -> None:
        """Sleep until the next poll, or until a job or another command has done something.

        Where a turn takes long, as on a large output, the pauses grow with it.
        """
        spent = time.monotonic() - started
        next_poll = min(latest, started + max(self.session.project.config.watch.poll, 2 * spent))
        while (now := time.monotonic()) < next_poll and not self._is_interrupted():
            if now >= started + max(2 * _TICK, 5 * spent) and self._signs_of_change() != before:
                return
            time.sleep(min(_TICK, next_poll - now))

    def _is_interrupted(self) -> bool:
        return False

    def _signs_of_change(self) -> object:
        return (
            [stamp(folder) for folder in self.session.store.busy_folders()],
            [batch.process.poll() for batch in self.dispatcher.batches],
            self.session.hold.copies(),
            self.judges.signs_of_change(),
            self.session.hold.downloads.ended,
        )
