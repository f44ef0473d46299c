"""Starts a sender for each tracker that is owed something, and says how it went."""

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
from ckpteval.results.publishing.sender import Order, Report
from ckpteval.results.table import MetricTable

_COMMAND = [sys.executable, "-P", "-c", f"from {Order.__module__} import main; main()"]
_LONGEST_PAUSE = 300.0


class _Sending(threading.Thread):
    """Tends one sender, so that not even handing over the order keeps the caller waiting."""

    def __init__(self, order: Order) -> None:
        super().__init__(daemon=True)
        self.order = order
        self.reports: list[Report] = []

    def run(self) -> None:
        try:
            # In its own session, where Ctrl-C does not cut it off between sending and noting it.
            done = subprocess.run(
                _COMMAND,
                input=pickle.dumps(self.order),
                capture_output=True,
                start_new_session=True,
            )
        except OSError as error:
            self.reports = [Report(problem=f"no process could be started: {error}")]
            return
        lines = (line for line in done.stdout.splitlines() if line.startswith(b"{"))
        self.reports = list(map(Report.model_validate_json, lines))
        if len(self.reports) < len(self.order.runs) and not self.problem():
            self.reports.append(Report(problem=self._why_it_ended(done)))

    def problem(self) -> str:
        return next((report.problem for report in self.reports if report.problem), "")

    def _why_it_ended(self, done: "subprocess.CompletedProcess[bytes]") -> str:
        if done.returncode == -signal.SIGALRM:
            return f"no answer within {self.order.tracker.timeout:g} s"
        if done.returncode < 0:
            return f"the sending process was killed by signal {-done.returncode}"
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"the sending process ended with status {done.returncode}. {last_words}".strip()


@dataclass
class _Channel:
    """How things stand with one tracker."""

    sending: _Sending | None = None
    failures: int = 0
    """In a row. Only the first is warned of."""
    not_before: float = 0.0
    settings: object = None
    said: set[str] = field(default_factory=set)

    def is_news(self, text: str) -> bool:
        is_new = text not in self.said
        self.said.add(text)
        return is_new


class Publisher:
    """Whatever a tracker does, this raises nothing: what was not sent stays owed."""

    def __init__(self) -> None:
        self._channels: dict[str, _Channel] = {}

    def advance(self, project: Project, table: MetricTable) -> None:
        """Take note of senders that have ended, and start those that are due. Never waits."""
        self._collect(project, wait=False)
        trackers = project.config.trackers()
        for name, tracker in trackers.items():
            channel = self._channels.setdefault(name, _Channel())
            if channel.settings != tracker:  # the edit may be the remedy
                channel.settings, channel.failures, channel.not_before = tracker, 0, 0.0
        idle = (name for name in trackers if self._channels[name].sending is None)
        if due := [name for name in idle if time.monotonic() >= self._channels[name].not_before]:
            for name, backlog in backlogs(project, table, due).items():
                self._start(name, backlog)

    def finish(self, project: Project, table: MetricTable) -> None:
        """Send what is owed, and wait for it."""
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
        """`ckpteval publish`. Returns whether every tracker took all that it was owed."""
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
        channel = self._channels.setdefault(name, _Channel())
        if backlog.problem and channel.is_news(backlog.problem):
            warn(backlog.problem)
        if not runs:
            return False
        if reason := backlog.tracker.switched_off():
            if channel.is_news(reason):
                warn(f"nothing is sent to {backlog.tracker.TITLE}, since {reason}")
            return False
        channel.sending = _Sending(Order(backlog.tracker, backlog.folder, runs, again, check))
        channel.sending.start()
        return True

    def _collect(self, project: Project, *, wait: bool) -> set[str]:
        """Report on the senders that have ended. Returns the trackers that failed."""
        failed, poll = set(), project.config.watch.poll
        for name, channel in self._channels.items():
            sending = channel.sending
            if sending is None or (sending.is_alive() and not wait):
                continue
            sending.join()
            _say_what_arrived(sending, channel)
            if sending.problem():
                failed.add(name)
                if not channel.failures:
                    warn(_failure(sending, project))
                elif wait:
                    announce(f"{sending.order.tracker.TITLE} still fails; the rest stays owed")
            channel.failures = channel.failures + 1 if name in failed else 0
            pause = min(poll * 2 ** min(channel.failures, 20), _LONGEST_PAUSE)
            channel.sending, channel.not_before = None, time.monotonic() + pause
        return failed


def _say_what_arrived(sending: _Sending, channel: _Channel) -> None:
    title = sending.order.tracker.TITLE
    updated = {report.run for report in sending.reports if report.updated}
    targets = [target for training, target in sending.order.runs if training.name in updated]
    if deleted := [report.run for report in sending.reports if report.was_deleted]:
        announce(f"{title}: a successor replaces the deleted run of {some_of(deleted)}")
    if updated:
        values = sum(report.values for report in sending.reports)
        what = count(values, "value") if values else "new names or summaries"
        places = some_of(dict.fromkeys(target.shown for target in targets), 3)
        announce(f"{title}: sent {what} of {count(len(updated), 'run')} to {places}")
    for target in targets:
        if target.advice and channel.is_news(target.advice):
            announce(target.advice)


def _failure(sending: _Sending, project: Project) -> str:
    arrived = {report.run for report in sending.reports if not report.problem}
    left = {run.name: target for run, target in sending.order.runs if run.name not in arrived}
    places = some_of(dict.fromkeys(target.shown for target in left.values()), 3)
    return (
        f"{sending.order.tracker.TITLE}: could not publish {some_of(left)} to {places}: "
        f"{sending.problem()}\n"
        "  nothing is lost: it is sent at the next try, "
        f"or by `ckpteval publish {project.source.name}`"
    )
