"""The loop under a plain `snakemake`, where the user's own Snakemake runs the first jobs."""

import threading
import time

from ckpteval.control.controller import Controller, IsDue, nothing_is_due
from ckpteval.control.launch import Launcher
from ckpteval.control.session import Session
from ckpteval.control.terminal.states import activity, totals
from ckpteval.core.console import announce, say, warn
from ckpteval.core.errors import UserError, count

_BUSY_SHARE = 0.2  # of the time, at most, goes into scanning a large output


class PlainRun(Controller):
    def __init__(self, session: Session, launcher: Launcher) -> None:
        super().__init__(session, launcher)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._stopped, self._last_line = threading.Event(), ""
        self._last_said = time.monotonic()

    def step(self, is_due: IsDue) -> None:
        super().step(is_due)
        statuses, poll = self.session.statuses, self.session.project.config.watch.poll
        if self.dispatcher.active and time.monotonic() - self._last_said >= poll:
            line = f"{totals(statuses)}; {activity(statuses) or 'waiting for jobs'}"
            if line != self._last_line:
                announce(line)
            self._last_line, self._last_said = line, time.monotonic()

    def await_earlier_jobs(self) -> None:
        """A controller that was killed has left its jobs running. They must not get duplicates."""
        had_jobs = bool(self.session.jobs.by_id)
        if (earlier := self.session.reap()) and not self.session.read_only:
            say(f"Waiting for {count(len(earlier), 'job')} that an earlier command started")
            self.run_until(lambda: not self.dispatcher.active, nothing_is_due)
        elif had_jobs and not self.session.read_only:
            self.session.look()

    def follow_in_background(self) -> None:
        """Keep the hold and the tables current while Snakemake waits for its jobs."""
        self._thread.start()

    def stop_following(self) -> None:
        self._last_said = time.monotonic()
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _follow(self) -> None:
        pause = poll = self.session.project.config.watch.poll
        while not self._stopped.wait(pause):
            started = time.monotonic()
            try:
                self.step(nothing_is_due)
            except (UserError, OSError) as error:
                if str(error) != self._last_line:
                    warn(str(error))
                self._last_line = str(error)
            pause = max(poll, (time.monotonic() - started) / _BUSY_SHARE)

    def _signs_of_change(self) -> object:
        """An earlier command's job may be killed without a trace in the folders."""
        return super()._signs_of_change(), len(self.session.jobs.active())
