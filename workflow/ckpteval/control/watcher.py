"""`ckpteval watch`: the loop, until it is stopped or has been idle for long enough."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import nullcontext
from types import FrameType

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.controller import Controller
from ckpteval.control.download_queue import IsDue
from ckpteval.control.launch import Launcher
from ckpteval.control.notices import notices
from ckpteval.control.raced import races_to_serve
from ckpteval.control.session import OutputGone, Session
from ckpteval.control.terminal.live import LiveView
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.console import announce, warn
from ckpteval.core.errors import UserError, some_of
from ckpteval.planning.status import State, tally
from ckpteval.results.publishing.publisher import Publisher

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Watcher(Controller):
    def __init__(
        self, source: ConfigSource, options: Sequence[str], until_idle: float | None
    ) -> None:
        project, launcher = Project.load(source), Launcher.of(options)
        machine = launcher.machine(open_ended=True)
        super().__init__(Session(project, machine, read_only=False), launcher)
        self._until_idle = math.inf if until_idle is None else until_idle
        self._store, self._publisher, self._view = project.store, Publisher(), LiveView()
        self._signal: int | None = None
        self._starts_jobs = True
        self._problem = self._config_problem = ""
        self._warned: set[str] = set()
        self._outages: set[str] = set()
        self._last_busy = time.monotonic()

    def run(self) -> int:
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        self._store.stop_file().unlink(missing_ok=True)
        announce(
            f"Watching {some_of(each.path for each in self.session.project.config.checkpoints)}"
        )
        self._warn_once()
        with self._view.live if self._view.live.console.is_terminal else nullcontext():
            self.run_until(self._should_end, lambda key, task: self._starts_jobs)
        return self._finish()

    def step(self, is_due: IsDue) -> None:
        """Only the loss of its output ends a watcher. A full disk or a bad edit may be mended."""
        session, dispatcher = self.session, self.dispatcher
        try:
            was_busy = dispatcher.has_fresh_work() or self.judges.has_fresh_work()
            super().step(is_due)
            has_news = any(run.has_new_weights for run in session.snapshot.catalog.runs.values())
            if was_busy or has_news or dispatcher.has_fresh_work():
                self._last_busy = time.monotonic()
            session.tidy()
            self._view.update(session.snapshot.table, len(dispatcher.active))
            self._publisher.advance(session.project, session.snapshot.table)
            self._problem = ""
        except OutputGone:
            dispatcher.cancel()
            raise
        except (UserError, OSError) as error:
            if str(error) != self._problem:
                warn(f"{error}\n  trying again at every poll")
            self._problem = str(error)

    def _look(self) -> None:
        if not self._look_under_new_config():
            self.session.look()
        # A race may need the task that an edit has only just added, so it is judged afterwards.
        if (races := races_to_serve(self.session.snapshot)) != self.session.races:
            self.session.races = races
            self.session.look()
        self._warn_once()
        self._starts_jobs = not self._is_stopping()

    def _look_under_new_config(self) -> bool:
        """False if the config is unchanged or cannot be used. A bad one is tried at each look."""
        if not (changed := self.session.project.changed_files()):
            return False
        try:
            self.session.look(Project.load(self.session.project.source, self._store))
        except UserError as error:
            self.session.require_output()
            if str(error) != self._config_problem:
                warn(f"{error}\n  going on with the last good config")
            self._config_problem = str(error)
            return False
        self._config_problem = ""
        self.dispatcher.backoffs.clear()
        self.judges.try_again()
        announce(f"Reloaded after a change to {some_of(changed)}")
        return True

    def _warn_once(self) -> None:
        snapshot = self.session.snapshot
        if self._outages and not snapshot.catalog.outages:
            announce("The store answers again")
            self._warned -= self._outages
            self._outages.clear()
        self._outages.update(snapshot.catalog.outages)
        for text in (*snapshot.warnings, *notices(snapshot), *self.session.cpu_warnings()):
            if text not in self._warned:
                self._warned.add(text)
                warn(text)

    def _is_stopping(self) -> bool:
        return self._signal is not None or self._store.stop_file().exists()

    def _should_end(self) -> bool:
        if self._signal == signal.SIGTERM:
            announce("Stopping. Started jobs go on, and the next run collects their results.")
            return True
        if self.dispatcher.batches or (self.dispatcher.active and self._signal is None):
            return False
        if self.judges.is_busy:  # its replies are stored, so a stop need not wait for it
            return self._is_stopping()
        is_idle = time.monotonic() >= self._last_busy + self._until_idle
        is_copying = self.session.hold.copies() or self.session.arriving
        return (is_idle and not is_copying) or self._is_stopping()

    def _wait(self, started: float, before: object, latest: float = math.inf) -> None:
        idle_at = self._last_busy + self._until_idle
        super()._wait(started, before, idle_at if idle_at > time.monotonic() else latest)

    def _is_interrupted(self) -> bool:
        return self._signal == signal.SIGTERM

    def _signs_of_change(self) -> object:
        return super()._signs_of_change(), self._signal

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C does not wait for the jobs to be cancelled.
        self._signal = signal.SIGTERM if self._signal else number
        if self._signal == signal.SIGINT:
            self.dispatcher.cancel()

    def _finish(self) -> int:
        session = self.session
        self.judges.close()
        print_summary(session.snapshot, session.hold, session.cpu_warnings())
        self._store.stop_file().unlink(missing_ok=True)
        session.close()
        if self._signal is not None:
            return 128 + self._signal
        for number in _SIGNALS:  # all else is done, so they may cut the wait for a tracker short
            signal.signal(number, signal.SIG_DFL)
        self._publisher.finish(session.project, session.snapshot.table)
        is_stuck = self.dispatcher.backoffs or self.judges.has_failed or session.lacks_downloads()
        return int(bool(tally(session.statuses)[State.FAILED] or self._problem or is_stuck))
