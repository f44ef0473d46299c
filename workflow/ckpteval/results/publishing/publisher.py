"""Starting a sending process for each tracker that has a backlog, and reporting the outcome."""

import pickle
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field

from ckpteval.config.project import Project
from ckpteval.core.console import announce, warn
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.results.publishing.backlog import Backlog, backlogs
from ckpteval.results.publishing.sender import SendRequest, SendResult
from ckpteval.results.table import MetricTable

_COMMAND = [sys.executable, "-P", "-c", f"from {SendRequest.__module__} import main; main()"]
_LONGEST_PAUSE = 300.0


class _SenderThread(threading.Thread):
    """Runs one sending process. It is a thread, so that writing the request never blocks."""

    def __init__(self, request: SendRequest) -> None:
        super().__init__(daemon=True)
        self.request = request
        self.results: list[SendResult] = []

    def run(self) -> None:
        try:
            # A separate session keeps Ctrl-C from ending it between sending and recording that.
            done = subprocess.run(
                _COMMAND,
                input=pickle.dumps(self.request),
                capture_output=True,
                start_new_session=True,
            )
        except OSError as error:
            self.results = [SendResult(problem=f"no process could be started: {error}")]
            return
        lines = (line for line in done.stdout.splitlines() if line.startswith(b"{"))
        self.results = list(map(SendResult.model_validate_json, lines))
        if len(self.results) < len(self.request.runs) and not self.problem():
            self.results.append(SendResult(problem=self._why_it_ended(done)))

    def problem(self) -> str:
        return next((result.problem for result in self.results if result.problem), "")

    def _why_it_ended(self, done: "subprocess.CompletedProcess[bytes]") -> str:
        if done.returncode == -signal.SIGALRM:
            return f"no answer within {self.request.tracker.timeout:g} s"
        if done.returncode < 0:
            return f"the sending process was killed by signal {-done.returncode}"
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"the sending process ended with status {done.returncode}. {last_line}".strip()


@dataclass
class _TrackerState:
    sender: _SenderThread | None = None
    failures: int = 0
    """The number of failures in a row. Only the first gets a warning."""
    not_before: float = 0.0
    settings: object = None
    said: set[str] = field(default_factory=set)

    def is_new(self, text: str) -> bool:
        is_new = text not in self.said
        self.said.add(text)
        return is_new


class Publisher:
    """Sends results to the trackers. A failure raises nothing, and the values are sent later."""

    def __init__(self) -> None:
        self._states: dict[str, _TrackerState] = {}

    def advance(self, project: Project, table: MetricTable) -> None:
        """Report on senders that have ended and start those that are due, without waiting."""
        self._collect(project, wait=False)
        trackers = project.config.trackers()
        for name, tracker in trackers.items():
            state = self._states.setdefault(name, _TrackerState())
            if state.settings != tracker:  # an edit of the config may have fixed the failure
                state.settings, state.failures, state.not_before = tracker, 0, 0.0
        idle = (name for name in trackers if self._states[name].sender is None)
        if due := [name for name in idle if time.monotonic() >= self._states[name].not_before]:
            for name, backlog in backlogs(project, table, due).items():
                self._start(name, backlog)

    def finish(self, project: Project, table: MetricTable) -> None:
        just_failed = self._collect(project, wait=True)
        try:
            found = backlogs(project, table, project.config.trackers().keys() - just_failed)
        except (UserError, OSError) as error:
            warn(f"nothing was published: {error}")
            return
        for name, backlog in found.items():
            if self._start(name, backlog):
                announce(f"Publishing to {backlog.tracker.TITLE}")
        self._collect(project, wait=True)

    def publish(self, project: Project, table: MetricTable, *, again: bool) -> bool:
        """Run `ckpteval publish`, and return whether every tracker took its whole backlog."""
        found = backlogs(project, table)
        for name, backlog in found.items():
            announce(f"{backlog.tracker.TITLE}: sending everything anew" if again else str(backlog))
            if not self._start(name, backlog, again=again, check=backlog.tracker.CHECKS_CHEAPLY):
                for advice in backlog.advice():
                    announce(advice)
        failed = self._collect(project, wait=True)
        held_back = (s.problem or (s.behind and s.tracker.switched_off()) for s in found.values())
        return not failed and not any(held_back)

    def _start(
        self, name: str, backlog: Backlog, *, again: bool = False, check: bool = False
    ) -> bool:
        runs = backlog.runs if again or check else backlog.behind
        state = self._states.setdefault(name, _TrackerState())
        if backlog.problem and state.is_new(backlog.problem):
            warn(backlog.problem)
        if not runs:
            return False
        if reason := backlog.tracker.switched_off():
            if state.is_new(reason):
                warn(f"nothing is sent to {backlog.tracker.TITLE}, since {reason}")
            return False
        state.sender = _SenderThread(
            SendRequest(backlog.tracker, backlog.folder, runs, again, check)
        )
        state.sender.start()
        return True

    def _collect(self, project: Project, *, wait: bool) -> set[str]:
        """Report on the senders that have ended. Returns the trackers that failed."""
        failed, poll = set(), project.config.watch.poll
        for name, state in self._states.items():
            sender = state.sender
            if sender is None or (sender.is_alive() and not wait):
                continue
            sender.join()
            _say_what_arrived(sender, state)
            if sender.problem():
                failed.add(name)
                if not state.failures:
                    warn(_failure(sender, project))
                elif wait:
                    announce(
                        f"{sender.request.tracker.TITLE} still fails; the rest will be sent later"
                    )
            state.failures = state.failures + 1 if name in failed else 0
            pause = min(poll * 2 ** min(state.failures, 20), _LONGEST_PAUSE)
            state.sender, state.not_before = None, time.monotonic() + pause
        return failed


def _say_what_arrived(sender: _SenderThread, state: _TrackerState) -> None:
    title = sender.request.tracker.TITLE
    updated = {result.run for result in sender.results if result.updated}
    targets = [target for training, target in sender.request.runs if training.name in updated]
    if deleted := [result.run for result in sender.results if result.was_deleted]:
        announce(f"{title}: a new run replaces the deleted run of {some_of(deleted)}")
    if updated:
        values = sum(result.values for result in sender.results)
        what = count(values, "value") if values else "new names or summaries"
        places = some_of(dict.fromkeys(target.shown for target in targets), 3)
        announce(f"{title}: sent {what} of {count(len(updated), 'run')} to {places}")
    for target in targets:
        if target.advice and state.is_new(target.advice):
            announce(target.advice)


def _failure(sender: _SenderThread, project: Project) -> str:
    arrived = {result.run for result in sender.results if not result.problem}
    left = {run.name: target for run, target in sender.request.runs if run.name not in arrived}
    places = some_of(dict.fromkeys(target.shown for target in left.values()), 3)
    return (
        f"{sender.request.tracker.TITLE}: could not publish {some_of(left)} to {places}: "
        f"{sender.problem()}\n"
        "  nothing is lost: it is sent at the next try, "
        f"or by `{project.source.command('publish')}`"
    )
