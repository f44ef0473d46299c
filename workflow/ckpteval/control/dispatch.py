"""Which of a watcher's pending checkpoints start now, within its job slots."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ckpteval.checkpoints.hold import Key
from ckpteval.control.session import Session
from ckpteval.control.waves import MOST_WAVES, Wave
from ckpteval.core.console import announce, explain_unfinished
from ckpteval.core.errors import count, some_of
from ckpteval.core.files import write_atomically
from ckpteval.core.records import Job
from ckpteval.planning.memory import most_needed
from ckpteval.planning.status import CheckpointStatus, State, failure_state

_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 1800.0


@dataclass(frozen=True)
class _Setback:
    """A job left this checkpoint's work undone. Trying again at once could go on without end."""

    work: tuple[str, frozenset[str]]
    pause: float
    until: float


class Dispatcher:
    def __init__(self, session: Session, options: Sequence[str]) -> None:
        self._session, self._store, self._options = session, session.store, options
        self.waves: list[Wave] = []
        self.active: list[Job] = []
        self.setbacks: dict[Key, _Setback] = {}
        self._wave_of: dict[str, Wave] = {}
        self._ended: list[tuple[Job, Wave]] = []
        self._gave_way: set[str] = set()

    def reap(self) -> None:
        """Note which jobs have ended. The session must look again before `review` and `start`."""
        self.waves = [wave for wave in self.waves if wave.process.poll() is None]
        self._session.jobs.submitted = {pack.id for wave in self.waves for pack in wave.packs}
        before, self.active = self.active, self._session.reap()
        for pack in before:
            if pack not in self.active and (wave := self._wave_of.pop(pack.id, None)):
                self._ended += [] if pack.id in self._gave_way else [(pack, wave)]
                self._gave_way.discard(pack.id)

    def review(self) -> None:
        pending = {s.key: s for s in self._session.statuses if s.has_work}
        self.setbacks = {key: each for key, each in self.setbacks.items() if key in pending}
        while self._ended:
            pack, wave = self._ended.pop()
            stuck = []
            for member in pack.checkpoints:
                if status := pending.get((member.run, member.step)):
                    state, keys = work = self._work_of(status)
                    given = {pack.tasks[name].key for name in (*member.tasks, *member.hash_for)}
                    if state == member.state and keys <= given:
                        stuck.append((status.label, self._set_back(status.key, work)))
            if stuck:
                explain_unfinished(self._store.log_file(pack.id), wave.log)
                labels = some_of(label for label, _ in stuck)
                announce(f"{labels} will be tried again in {stuck[0][1]:g} s")

    def has_fresh_work(self) -> bool:
        """Whether any job is more than another try at what has not worked before."""
        members = (member for pack in self.active for member in pack.checkpoints)
        return any((member.run, member.step) not in self.setbacks for member in members)

    def start(self) -> None:
        session = self._session
        ready = [status for status in session.statuses if self._is_ready(status)]
        config, size = session.project.config, most_needed(session.hold, ready, on_gpu=False)
        asked = (config.resources_for(source) for source in config.checkpoints)
        free = min(session.machine.slots(resources, size) for resources in asked) - len(self.active)
        if free <= 0:
            self._make_way(ready)
        elif len(self.waves) < MOST_WAVES and (packs := session.plan(ready, most=free)):
            wave = Wave.start(self._store, packs, self._options)
            self.waves.append(wave)
            self.active += packs
            self._wave_of |= {pack.id: wave for pack in packs}
            checkpoints = count(sum(len(pack.checkpoints) for pack in packs), "checkpoint")
            announce(f"Starting {count(len(packs), 'job')} for {checkpoints}")

    def _is_ready(self, status: CheckpointStatus) -> bool:
        if not status.tasks_in(State.PENDING) or self._session.hold.is_copying(status.key):
            return False
        setback = self.setbacks.get(status.key)
        waiting = setback is not None and time.monotonic() < setback.until
        return not (setback and waiting and setback.work == self._work_of(status))

    def _work_of(self, status: CheckpointStatus) -> tuple[str, frozenset[str]]:
        tasks = self._session.project.tasks
        keys = frozenset(tasks[name].key for name, each in status.outcomes.items() if each.work)
        return failure_state(status.run, status.step), keys

    def _set_back(self, key: Key, work: tuple[str, frozenset[str]]) -> float:
        before = self.setbacks.get(key)
        pause = min(_LONGEST_PAUSE, 2 * before.pause) if before else _FIRST_PAUSE
        self.setbacks[key] = _Setback(work, pause, time.monotonic() + pause)
        return pause

    def _make_way(self, ready: list[CheckpointStatus]) -> None:
        """For a request that no job will serve, one job ends after its present checkpoint."""
        store, session = self._store, self._session
        if not any(s.step in s.run.requested and not session.pack_of(s) for s in ready):
            return
        running = [pack for pack in self.active if store.job_lock(pack.id).holder() is not None]
        if running and not any(store.give_way_file(pack.id).exists() for pack in running):
            write_atomically(store.give_way_file(running[0].id), b"", durable=False)
            self._gave_way.add(running[0].id)
