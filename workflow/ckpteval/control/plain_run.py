"""The loop under a plain `snakemake`, where the user's own Snakemake runs the first jobs."""

import threading
import time

from ckpteval.checkpoints.catalog import Key
from ckpteval.control.controller import Controller
from ckpteval.control.download_queue import IsDue, nothing_is_due
from ckpteval.control.launch import Launcher
from ckpteval.control.session import Session
from ckpteval.control.terminal.progress import ProgressView
from ckpteval.core.console import say, warn
from ckpteval.core.errors import UserError, count
from ckpteval.planning.status import CheckpointStatus
from ckpteval.planning.timings import Timings, outlook

_BAR_PAUSE = 1.0
# On a large output, at most these shares of the time go into scans and into the progress bar.
_SCANNING_SHARE, _BAR_SHARE = 0.2, 0.02


class PlainRun(Controller):
    def __init__(self, session: Session, launcher: Launcher) -> None:
        super().__init__(session, launcher)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._stopped, self._last_warning = threading.Event(), ""
        self.progress = ProgressView()
        self._given: set[tuple[Key, str]] = set()
        """The results that this command's jobs were to compute."""
        self._shown: list[CheckpointStatus] = []
        self._others: list[CheckpointStatus] = []
        self._is_due: IsDue = nothing_is_due

    def step(self, is_due: IsDue) -> None:
        super().step(is_due)
        if self.dispatcher.active:
            self._take_statuses()
            self._show_progress()

    def await_earlier_jobs(self) -> None:
        """A controller that was killed has left its jobs running. They must not get duplicates."""
        had_jobs = bool(self.session.jobs.by_id)
        if (earlier := self.session.reap()) and not self.session.read_only:
            say(f"Waiting for {count(len(earlier), 'job')} that an earlier command started")
            self.run_until(lambda: not self.dispatcher.active, nothing_is_due)
        elif had_jobs and not self.session.read_only:
            self.session.look()

    def follow_in_background(self, is_due: IsDue) -> None:
        """While Snakemake waits for its jobs, keep the hold and the tables current, and judge."""
        self._is_due = is_due
        self._thread.start()

    def stop_following(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _follow(self) -> None:
        """The bar moves between the scans, by reading only this command's unfinished results."""
        poll = self.session.project.config.watch.poll
        pause, next_scan = _BAR_PAUSE, time.monotonic() + poll
        self._take_statuses()
        while not self._stopped.wait(min(pause, next_scan - time.monotonic())):
            started = time.monotonic()
            try:
                if started >= next_scan:
                    next_scan = started + poll
                    self.step(nothing_is_due)
                    self.judges.start(self.session.snapshot, self._due(self._is_due))
                    spent = time.monotonic() - started
                    next_scan = time.monotonic() + max(poll, spent / _SCANNING_SHARE)
                elif self.progress.has_bar:
                    self._shown = [self.session.afresh(s) if s.has_work else s for s in self._shown]
                    self._show_progress()
                    pause = max(_BAR_PAUSE, (time.monotonic() - started) / _BAR_SHARE)
            except (UserError, OSError) as error:
                if str(error) != self._last_warning:
                    warn(str(error))
                self._last_warning = str(error)

    def _take_statuses(self) -> None:
        planned = (each for job in self.session.jobs.by_id.values() for each in job.checkpoints)
        self._given |= {
            ((c.run, c.step), task) for c in planned for task in (*c.tasks, *c.hash_for)
        }
        keys = {key for key, _ in self._given}
        self._shown = [status for status in self.session.statuses if status.key in keys]
        self._others = [status for status in self.session.statuses if status.key not in keys]

    def _show_progress(self) -> None:
        session = self.session
        own = [status.only(lambda *result: result in self._given) for status in self._shown]
        slots = session.machine.slots(session.project.config.resources)
        self.progress.update(own, outlook(own, slots, Timings([*self._others, *self._shown])))

    def _signs_of_change(self) -> object:
        """An earlier command's job may be killed without a trace in the folders."""
        return super()._signs_of_change(), len(self.session.jobs.active())
