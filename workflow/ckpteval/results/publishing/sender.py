"""The process that talks to one tracker. It is separate because a library may hang or prompt.

It reads its request, which holds secrets, from standard input, and prints a result for each run.
It writes the ledger and has its own timeout, so it ends cleanly even if its parent is gone.
"""

import os
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ckpteval.core.errors import UserError
from ckpteval.core.records import Record
from ckpteval.results.publishing.ledger import Ledger, metadata_digest, values_in
from ckpteval.trackers.base import Client, Point, RunDeleted, Target, Tracker, TrainingRun

_VALUES_PER_CALL = 1000
_LONGEST_MESSAGE = 500
_TIME_TO_EXIT = 2.0


@dataclass(frozen=True)
class SendRequest:
    tracker: Tracker
    folder: Path
    runs: list[tuple[TrainingRun, Target]]
    again: bool = False
    check: bool = False


class SendResult(Record):
    run: str = ""
    values: int = 0
    updated: bool = False
    was_deleted: bool = False
    """Whether the run had been deleted in the tracker, so that a new one was made."""
    problem: str = ""


class Sender:
    def __init__(self, request: SendRequest) -> None:
        self._request, self._ledger = request, Ledger(request.folder)
        self._timeout = request.tracker.timeout
        self._last_progress = time.monotonic()

    def send_all(self) -> Iterator[SendResult]:
        with self._ledger.lock():
            if self._request.again:
                self._unconfirm_all()
            client = self._request.tracker.connect(self._request.folder)
            self._note_progress()
            for training, target in sorted(self._request.runs, key=self._attempts):
                try:
                    result = self._send(client, training, target)
                except Exception as error:  # a library can raise anything
                    yield SendResult(
                        run=training.name, problem=explain(error, self._request.tracker)
                    )
                    # A quick refusal may concern that run alone. A slow failure would recur.
                    if time.monotonic() - self._last_progress > self._timeout / 4:
                        return
                else:
                    self._note_progress()
                    yield result

    def _unconfirm_all(self) -> None:
        """Mark every run before any is sent, so that an interruption leaves the rest as unsent."""
        for training, target in self._request.runs:
            entry = self._ledger.entry(training)
            delivery = entry.delivery(training, target)
            delivery.unconfirmed = set(delivery.offered)
            self._ledger.save(entry)

    def _attempts(self, run: tuple[TrainingRun, Target]) -> int:
        return self._ledger.entry(run[0]).delivery(*run).attempts

    def _send(self, client: Client, training: TrainingRun, target: Target) -> SendResult:
        entry, described = self._ledger.entry(training), metadata_digest(training, target)
        delivery = entry.delivery(training, target)
        has_changes = bool(delivery.unsent(training.points)) or delivery.described != described
        if not (has_changes or self._request.check):  # another process has sent it meanwhile
            return SendResult(run=training.name)
        entry.arguments = training.arguments
        delivery.attempts += 1
        self._ledger.save(entry)

        was_deleted, known = False, bool(delivery.described)
        try:
            remote = client.open(training, target, entry.id_in(delivery), known=known)
        except RunDeleted:
            was_deleted, delivery = True, entry.start_new_run(target)
            self._ledger.save(entry)
            self._note_progress()
            remote = client.open(training, target, entry.id_in(delivery), known=False)

        points = delivery.unsent(training.points)
        delivery.mark_sent(points, training)
        self._ledger.save(entry)
        for batch in _batches(points):
            remote.log(batch)
            self._note_progress()
        remote.close()
        delivery.confirm(points, described)
        self._ledger.save(entry)
        updated = has_changes or was_deleted
        return SendResult(
            run=training.name, values=values_in(points), updated=updated, was_deleted=was_deleted
        )

    def _note_progress(self) -> None:
        """Restart the timeout. Its signal ends the process, whatever call it is stuck in."""
        self._last_progress = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, self._timeout)


def _batches(points: list[Point]) -> Iterator[list[Point]]:
    """Split the points into calls of about equal size. A step's points stay together."""
    batch, size = list[Point](), 0
    for point in points:
        if size >= _VALUES_PER_CALL and point.step != batch[-1].step:
            yield batch
            batch, size = [], 0
        batch.append(point)
        size += len(point.values)
    if batch:
        yield batch


def explain(error: Exception, tracker: Tracker) -> str:
    text = str(error).strip() or type(error).__name__
    secrets = {form for secret in tracker.secrets() for form in (secret, unquote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text if isinstance(error, UserError) else " ".join(text.split())[:_LONGEST_MESSAGE]


def main() -> None:
    request: SendRequest = pickle.load(sys.stdin.buffer)
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    # A library's output may hold a secret, and its prompts must not wait for an answer.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        for result in Sender(request).send_all():
            results.write(result.to_json() + b"\n")
    except Exception as error:
        results.write(SendResult(problem=explain(error, request.tracker)).to_json() + b"\n")
    finally:
        signal.setitimer(signal.ITIMER_REAL, _TIME_TO_EXIT)  # a library's exit hooks may hang too
