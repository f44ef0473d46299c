"""`ckpteval watch`: looks, holds and starts jobs, again and again."""

import signal
import time
from collections.abc import Sequence
from types import FrameType

from ckpteval.controller.config_file import ConfigSource
from ckpteval.controller.display import announce, explain_unfinished, print_summary, warn
from ckpteval.controller.live import LiveView
from ckpteval.controller.packing import largest_weights
from ckpteval.controller.project import Project
from ckpteval.controller.session import Session
from ckpteval.controller.status import CheckpointStatus, State, tally
from ckpteval.controller.waves import MOST_WAVES, Wave, machine_for
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.files import changed_files, stamp, write_atomically
from ckpteval.core.records import Pack

_TICK = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 1800.0  # after jobs that achieved nothing


class Watcher:
    def __init__(
        self, source: ConfigSource, options: Sequence[str], until_idle: float | None
    ) -> None:
        self._source, self._options, self._until_idle = source, options, until_idle
        project = Project.load(source)
        self._session = Session(project, machine_for(options), read_only=False)
        self._store = project.store
        self._watched_files = project.stamps
        self._waves: list[Wave] = []
        self._active: list[Pack] = []
        self._signal: int | None = None
        self._stopping = False
        self._last_problem = ""
        self._pause = self._resume_at = 0.0
        self._last_busy = time.monotonic()
        self._scans = -1

    def run(self) -> int:
        """Returns the exit status."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._store.stop_file().unlink(missing_ok=True)
        session = self._session
        announce(
            f"Watching {some_of(source.path for source in session.project.config.checkpoints)}"
        )
        for text in session.scan.empty_sources:
            warn(text)
        with LiveView() as view:
            while True:
                started, before = time.monotonic(), self._signs_of_news()
                self._cycle(view)
                if self._should_end():
                    break
                self._wait(started, before)
        return self._finish()

    def _cycle(self, view: LiveView) -> None:
        """No error ends a watcher: a full disk or a bad edit may be put right."""
        session = self._session
        try:
            ended = [wave for wave in self._waves if wave.process.poll() is not None]
            self._waves = [wave for wave in self._waves if wave not in ended]
            landed = {p.id for wave in ended for p in wave.packs if session.jobs.has_landed(p)}
            self._active = session.reap()
            self._look()
            for wave in ended:
                self._review(wave, landed)
            self._dispatch()
            session.publish()
            session.tidy()
            view.update(session.statuses, len(self._active))
            self._last_problem = ""
        except (UserError, OSError) as error:
            if str(error) != self._last_problem:
                self._last_problem = str(error)
                warn(f"{error}\n  trying again at every poll")
        scans = sum(run.history.scans for run in session.scan.runs.values())
        if self._active or scans != self._scans:
            self._scans, self._last_busy = scans, time.monotonic()

    def _look(self) -> None:
        if changed := changed_files(self._watched_files):
            self._watched_files = self._watched_files | changed
            try:
                project = Project.load(self._source, self._store)
                self._session.look(project)
            except UserError as error:
                warn(f"{error}\n  going on with the last good config")
            else:
                self._watched_files = project.stamps
                self._pause = self._resume_at = 0.0
                announce(f"Took up the change to {some_of(changed)}")
                return
        self._session.look()

    def _review(self, wave: Wave, landed: set[str]) -> None:
        """Jobs that die for a reason of the site's would otherwise be submitted without end."""
        unfinished = [pack for pack in wave.packs if pack.id not in landed]
        if unfinished and wave.process.returncode and self._signal is None:
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause or _FIRST_PAUSE)
            self._resume_at = time.monotonic() + self._pause
            explain_unfinished(self._store.log_file(unfinished[0].id), wave.log)
            announce(f"No new jobs for {self._pause:g} s")
        else:
            self._pause = 0.0

    def _dispatch(self) -> None:
        session = self._session
        self._stopping |= self._signal is not None or self._store.stop_file().exists()
        if self._stopping or time.monotonic() < self._resume_at or len(self._waves) >= MOST_WAVES:
            return
        ready = [
            status
            for status in session.statuses
            if status.tasks_in(State.PENDING)
            and not session.hold.is_copying((status.run.name, status.step))
        ]
        config, size = session.project.config, largest_weights(ready)
        slots = min(
            session.machine.slots(config.resources_for(s), size) for s in config.checkpoints
        )
        if len(self._active) >= slots:
            self._make_way(ready)
        elif packs := session.plan(ready, most=slots - len(self._active)):
            self._waves.append(Wave.start(self._store, packs, self._options))
            self._active += packs
            checkpoints = count(sum(len(pack.members) for pack in packs), "checkpoint")
            announce(f"Starting {count(len(packs), 'job')} for {checkpoints}")

    def _make_way(self, ready: list[CheckpointStatus]) -> None:
        """For a request that no job will serve, one job ends after its present checkpoint."""
        store, session = self._store, self._session
        if not any(s.step in s.run.requested and not session.pack_of(s) for s in ready):
            return
        running = [pack for pack in self._active if store.job_lock(pack.id).holder() is not None]
        if running and not any(store.give_way_file(pack.id).exists() for pack in running):
            write_atomically(store.give_way_file(running[0].id), b"", durable=False)

    def _should_end(self) -> bool:
        if self._signal == signal.SIGTERM:
            announce(
                "Ending now. Jobs that have been started go on, and the next run takes them up."
            )
            return True
        if self._signal == signal.SIGINT:
            return not self._waves
        idle = (
            self._until_idle is not None and time.monotonic() - self._last_busy >= self._until_idle
        )
        copying = any(map(self._session.hold.is_copying, self._session.hold.keys()))
        return not (self._active or self._waves) and (self._stopping or (idle and not copying))

    def _wait(self, started: float, before: object) -> None:
        """Until the next poll; or sooner, once a job or another command has done something."""
        spent = time.monotonic() - started
        next_poll = started + max(self._session.project.config.watch.poll, 2 * spent)
        if self._until_idle is not None and not self._active:
            next_poll = min(next_poll, self._last_busy + self._until_idle)
        soonest = started + max(_TICK, 5 * spent)
        time.sleep(_TICK)
        while time.monotonic() < next_poll and self._signal != signal.SIGTERM:
            if time.monotonic() >= soonest and self._signs_of_news() != before:
                return
            time.sleep(min(_TICK, max(0, next_poll - time.monotonic())))

    def _signs_of_news(self) -> object:
        hold = self._session.hold
        return (
            [stamp(folder) for folder in self._store.busy_folders()],
            [wave.process.poll() for wave in self._waves],
            sum(map(hold.is_copying, hold.keys())),
            self._signal,
        )

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C does not wait for the jobs to be cancelled.
        self._signal = signal.SIGTERM if self._signal else number
        if self._signal == signal.SIGINT:
            for wave in self._waves:
                wave.cancel()

    def _finish(self) -> int:
        session = self._session
        print_summary(session.scan, session.statuses, session.hold)
        self._store.stop_file().unlink(missing_ok=True)
        session.close()
        if self._signal is not None:
            return 128 + self._signal
        counts = tally(session.statuses)
        return int(
            bool(
                counts[State.FAILED]
                or self._last_problem
                or (self._pause and counts[State.PENDING])
            )
        )
