"""`ckpteval watch`: looks, holds and starts jobs, again and again."""

import signal
import time
from collections.abc import Sequence
from types import FrameType

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.dispatch import Dispatcher
from ckpteval.control.notices import notices
from ckpteval.control.session import OutputGone, Session
from ckpteval.control.terminal.live import LiveView
from ckpteval.control.terminal.summary import print_summary
from ckpteval.control.waves import machine_for
from ckpteval.core.console import announce, warn
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import stamp
from ckpteval.planning.status import State, tally
from ckpteval.results.publishing.publisher import Publisher

_TICK = 0.2
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Watcher:
    def __init__(
        self, source: ConfigSource, options: Sequence[str], until_idle: float | None
    ) -> None:
        self._source, self._until_idle = source, until_idle
        self._session = Session(Project.load(source), machine_for(options), read_only=False)
        self._store = self._session.store
        self._jobs = Dispatcher(self._session, options)
        self._publisher = Publisher()
        self._signal: int | None = None
        self._problem = self._config_problem = ""
        self._warned: set[str] = set()
        self._last_busy = time.monotonic()

    def run(self) -> int:
        """Returns the exit status."""
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        self._store.stop_file().unlink(missing_ok=True)
        paths = (source.path for source in self._session.project.config.checkpoints)
        announce(f"Watching {some_of(paths)}")
        self._warn_once()
        with LiveView() as view:
            while True:
                started, before = time.monotonic(), self._signs_of_news()
                self._cycle(view)
                if self._should_end():
                    break
                self._wait(started, before)
        return self._finish()

    def _cycle(self, view: LiveView) -> None:
        """Only the loss of its output ends a watcher. A full disk or a bad edit may be mended."""
        session, jobs = self._session, self._jobs
        try:
            was_busy = jobs.has_fresh_work()
            jobs.reap()
            self._look()
            self._warn_once()
            if self._signal is None:
                jobs.review()
            if not self._is_stopping():
                jobs.start()
            if (
                was_busy
                or jobs.has_fresh_work()
                or any(r.has_news for r in session.scan.runs.values())
            ):
                self._last_busy = time.monotonic()
            session.publish()
            session.tidy()
            view.update(session.table, len(jobs.active))
            self._publisher.advance(session.project, session.table)
            self._problem = ""
        except OutputGone:
            for wave in jobs.waves:
                wave.cancel()
            raise
        except (UserError, OSError) as error:
            if str(error) != self._problem:
                warn(f"{error}\n  trying again at every poll")
            self._problem = str(error)

    def _warn_once(self) -> None:
        session = self._session
        about_results = (*notices(session.scan, session.statuses), *session.cpu_warnings())
        for text in (*session.scan.warnings, *about_results):
            if text not in self._warned:
                self._warned.add(text)
                warn(text)

    def _look(self) -> None:
        """Under the config as it is now, if that can be used. A bad one is tried at each look."""
        if changed := self._session.project.changed_files():
            try:
                self._session.look(Project.load(self._source, self._store))
            except UserError as error:
                self._session.require_output()
                if str(error) != self._config_problem:
                    warn(f"{error}\n  going on with the last good config")
                self._config_problem = str(error)
            else:
                self._config_problem = ""
                self._jobs.setbacks.clear()
                announce(f"Took up the change to {some_of(changed)}")
                return
        self._session.look()

    def _is_stopping(self) -> bool:
        return self._signal is not None or self._store.stop_file().exists()

    def _should_end(self) -> bool:
        if self._signal == signal.SIGTERM:
            announce("Ending. Jobs that have been started go on, and the next run takes them up.")
            return True
        if self._jobs.waves or (self._jobs.active and self._signal is None):
            return False
        idle = time.monotonic() >= self._idle_at() and not self._session.hold.copies()
        return idle or self._is_stopping()

    def _idle_at(self) -> float:
        return float("inf") if self._until_idle is None else self._last_busy + self._until_idle

    def _wait(self, started: float, before: object) -> None:
        """Until the next poll; or sooner, once a job or another command has done something."""
        now = time.monotonic()
        spent = now - started
        next_poll = started + max(self._session.project.config.watch.poll, 2 * spent)
        if self._idle_at() > now:
            next_poll = min(next_poll, self._idle_at())
        while (now := time.monotonic()) < next_poll and self._signal != signal.SIGTERM:
            if now >= started + max(_TICK, 5 * spent) and self._signs_of_news() != before:
                return
            time.sleep(min(_TICK / 2, next_poll - now))

    def _signs_of_news(self) -> object:
        return (
            [stamp(folder) for folder in self._store.busy_folders()],
            [wave.process.poll() for wave in self._jobs.waves],
            self._session.hold.copies(),
            self._signal,
        )

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C does not wait for the jobs to be cancelled.
        self._signal = signal.SIGTERM if self._signal else number
        if self._signal == signal.SIGINT:
            for wave in self._jobs.waves:
                wave.cancel()

    def _finish(self) -> int:
        session = self._session
        print_summary(session.scan, session.table, session.hold, session.cpu_warnings())
        self._store.stop_file().unlink(missing_ok=True)
        session.close()
        if self._signal is not None:
            return 128 + self._signal
        for number in _SIGNALS:  # all else is done, so they may cut the wait for a tracker short
            signal.signal(number, signal.SIG_DFL)
        self._publisher.finish(session.project, session.table)
        return int(
            bool(tally(session.statuses)[State.FAILED] or self._problem or self._jobs.setbacks)
        )
