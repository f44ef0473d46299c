"""Getting one result at a time from the workflow, whatever the selection."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace

from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.scan import Scan, scan
from ckpteval.config.project import Project
from ckpteval.control.requests import Holder, Request
from ckpteval.control.session import Session
from ckpteval.control.waves import Wave, machine_for
from ckpteval.core.console import explain_unfinished, say
from ckpteval.core.errors import UserError
from ckpteval.core.records import Job
from ckpteval.planning.status import CheckpointStatus, assess

_SHORTEST_PAUSE = 0.3


class OnDemand:
    """Asks the watcher, if there is one. Otherwise it is the controller until it is closed."""

    def __init__(self, project: Project, run: str, task: str, options: Sequence[str]) -> None:
        self._project, self._store = project, project.store
        self._run, self._task, self._options = run, task, options
        self._session: Session | None = None
        self._awaited: Holder | None = None

    def result(self, step: int) -> CheckpointStatus:
        """The checkpoint, once the task is done there or cannot be."""
        while self._session is None:
            holder = Holder.of(self._store)
            if holder is None:
                self._session = self._take_control()
                break
            if holder != self._awaited:
                say(f"{'Leaving requests for' if holder.watching else 'Waiting for'} {holder}")
                self._awaited = holder
            if holder.watching and (status := self._from_watcher(step)):
                return status
            time.sleep(_SHORTEST_PAUSE)
        return self._from_own_job(self._session, step)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _take_control(self) -> Session:
        machine = replace(machine_for(self._options), open_ended=False)
        return Session(self._project, machine, read_only=False)

    def _status(self, found: Scan, step: int) -> CheckpointStatus:
        """As if this task, and no other, were selected there."""
        run = found.runs[self._run]
        status = assess(found, replace(run, wanted={step: {self._task}}), step)
        return replace(
            status, outcomes={t: o for t, o in status.outcomes.items() if t == self._task}
        )

    def _from_watcher(self, step: int) -> CheckpointStatus | None:
        """None if the watcher ends first."""
        request = self._store.request_file(self._run, step)
        stood_before = request.exists()
        Request(run=self._run, step=step).leave(self._store)
        try:
            while (holder := Holder.of(self._store)) and holder.watching:
                started, served = time.monotonic(), not request.exists()
                status = self._status(scan(self._project, Hold(self._store)), step)
                if not status.has_work:
                    return status
                if served:
                    raise UserError(
                        f"the watcher has served {status.label}, but not with this {self._task}",
                        "use the config file that it uses, or end it with `ckpteval stop`",
                    )
                time.sleep(max(_SHORTEST_PAUSE, 4 * (time.monotonic() - started)))
            return None
        finally:
            if not stood_before:
                request.unlink(missing_ok=True)

    def _from_own_job(self, session: Session, step: int) -> CheckpointStatus:
        while (status := self._status(session.scan, step)).has_work:
            session.reap()
            wave = self._run_jobs(session, packs) if (packs := session.plan([status])) else None
            if wave is None:  # a job of an earlier command has it
                time.sleep(1)
            session.reap()
            session.look()
            session.publish()
            if wave and self._status(session.scan, step).has_work:
                explain_unfinished(self._store.log_file(wave.packs[0].id), wave.log)
                raise UserError(f"{status.label} got no result; the results so far are kept")
        return status

    def _run_jobs(self, session: Session, packs: list[Job]) -> Wave:
        wave = Wave.start(self._store, packs, self._options)
        try:
            while wave.process.poll() is None:
                try:
                    wave.process.wait(self._project.config.watch.poll)
                except subprocess.TimeoutExpired:
                    session.look()  # it keeps the hold, as the trainer may still be rotating
        except KeyboardInterrupt:
            wave.cancel()
            wave.process.wait()
            raise
        for pack in packs:
            session.jobs.await_landing(pack)
        return wave
