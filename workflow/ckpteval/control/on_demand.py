"""Getting results from the workflow, whatever the selection."""

import time
from collections.abc import Sequence

from ckpteval.checkpoints.catalog import Key
from ckpteval.config.project import Project
from ckpteval.control.controller import Controller
from ckpteval.control.launch import Launcher
from ckpteval.control.look import Snapshot, look
from ckpteval.control.requests import Holder, Request
from ckpteval.control.session import Session
from ckpteval.core.console import say
from ckpteval.core.errors import UserError, some_of
from ckpteval.planning.status import CheckpointStatus

_SHORTEST_PAUSE = 0.3


def pause_after(started: float) -> None:
    """Wait between two looks, and longer where the last took long."""
    time.sleep(max(_SHORTEST_PAUSE, 4 * (time.monotonic() - started)))


class OnDemand:
    """Asks the watcher, if there is one. Otherwise it is the controller until it is closed."""

    def __init__(self, project: Project, run: str, tasks: set[str], options: Sequence[str]) -> None:
        self._project, self._store = project, project.store
        self._run, self._tasks, self._launcher = run, tasks, Launcher.of(options)
        self._controller: Controller | None = None
        self._awaited: Holder | None = None

    def result(self, step: int) -> CheckpointStatus:
        """The checkpoint, once the tasks are done there or cannot be."""
        while (controller := self.turn()) is None:
            if status := self._from_watcher(step):
                return status
        return self._from_own_job(controller, (self._run, step))

    def turn(self) -> Controller | None:
        """Wait for any plain run. Return None if a watcher has the output, else take it over."""
        while self._controller is None:
            holder = Holder.of(self._store)
            if holder is None:
                machine = self._launcher.machine(open_ended=False)
                session = Session(self._project, machine, read_only=False)
                self._controller = Controller(session, self._launcher)
                break
            if holder != self._awaited:
                say(f"{'Leaving requests for' if holder.watching else 'Waiting for'} {holder}")
                self._awaited = holder
            if holder.watching:
                break
            time.sleep(_SHORTEST_PAUSE)
        return self._controller

    def close(self) -> None:
        if self._controller:
            self._controller.judges.close()
            self._controller.session.close()

    def _status(self, snapshot: Snapshot, key: Key) -> CheckpointStatus:
        return snapshot.by_key[key].only(lambda _, task: task in self._tasks)

    def _from_watcher(self, step: int) -> CheckpointStatus | None:
        """None if the watcher ends first."""
        key, request = (self._run, step), self._store.request_file(self._run, step)
        stood_before = request.exists()
        Request(run=self._run, step=step).leave(self._store)
        try:
            while (holder := Holder.of(self._store)) and holder.watching:
                started, served = time.monotonic(), not request.exists()
                status = self._status(look(self._project, {key: self._tasks}), key)
                if not status.has_work:
                    return status
                if served:
                    raise UserError(
                        f"the watcher has evaluated {status.label}, but its config differs for "
                        f"{some_of(sorted(self._tasks))}",
                        "use the watcher's config file, or end the watcher with `ckpteval stop`",
                    )
                pause_after(started)
            return None
        finally:
            if not stood_before:
                request.unlink(missing_ok=True)

    def _from_own_job(self, controller: Controller, key: Key) -> CheckpointStatus:
        controller.session.extra_tasks = {key: self._tasks}
        controller.compute(lambda each, task: each == key and task in self._tasks)
        if (status := self._status(controller.session.snapshot, key)).has_work:
            raise UserError(f"{status.label} got no result; the results so far are kept")
        return status
