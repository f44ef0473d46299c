"""The process that talks to one tracker. Its libraries can hang, prompt, print and grow.

It reads an order from its input, since that holds secrets, and writes a report for each run. It
keeps the ledger and its own deadline, so it ends well even if whoever started it is gone.
"""

import os
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote

from ckpteval.core.errors import UserError
from ckpteval.core.records import Record
from ckpteval.results.publishing.ledger import Ledger, description, values_in
from ckpteval.trackers.base import Client, Point, RunDeleted, Target, Tracker, Training

_VALUES_PER_CALL = 1000
_LONGEST_MESSAGE = 500
_TIME_TO_EXIT = 2.0


@dataclass(frozen=True)
class Order:
    tracker: Tracker
    folder: Path
    runs: list[tuple[Training, Target]]
    again: bool = False
    """Whether to send even what the ledger says has arrived."""
    check: bool = False
    """Whether to open even the runs that are owed nothing."""


class Report(Record):
    run: str = ""
    values: int = 0
    updated: bool = False
    was_deleted: bool = False
    """Whether the tracker had lost the run, which has a successor now."""
    problem: str = ""


class Sender:
    def __init__(self, order: Order) -> None:
        self._order, self._ledger = order, Ledger(order.folder)
        self._timeout = order.tracker.timeout
        self._last_progress = time.monotonic()

    def send_all(self) -> Iterator[Report]:
        with self._ledger.lock():
            if self._order.again:
                self._doubt_everything()
            client = self._order.tracker.connect(self._order.folder)
            self._note_progress()
            for training, target in sorted(self._order.runs, key=self._attempts):
                try:
                    report = self._send(client, training, target)
                except Exception as error:  # a library can raise anything
                    yield Report(run=training.name, problem=explain(error, self._order.tracker))
                    # A quick refusal may concern that run alone. A slow failure would recur.
                    if time.monotonic() - self._last_progress > self._timeout / 4:
                        return
                else:
                    self._note_progress()
                    yield report

    def _doubt_everything(self) -> None:
        """Before any is sent, so that whatever is not reached stays owed."""
        for training, target in self._order.runs:
            page = self._ledger.page(training)
            page.account(training, target).doubt_everything()
            self._ledger.save(page)

    def _attempts(self, run: tuple[Training, Target]) -> int:
        return self._ledger.page(run[0]).account(*run).attempts

    def _send(self, client: Client, training: Training, target: Target) -> Report:
        page, described = self._ledger.page(training), description(training, target)
        account = page.account(training, target)
        is_news = bool(account.owed(training.points)) or account.described != described
        if not (is_news or self._order.check):  # another sender was first
            return Report(run=training.name)
        page.arguments = training.arguments
        account.attempts += 1
        self._ledger.save(page)

        was_deleted, known = False, bool(account.described)
        try:
            remote = client.open(training, target, page.id_in(account), known=known)
        except RunDeleted:
            was_deleted, account = True, page.succeed(target)
            self._ledger.save(page)
            self._note_progress()
            remote = client.open(training, target, page.id_in(account), known=False)

        points = account.owed(training.points)
        account.offer(points, training)
        self._ledger.save(page)
        for batch in _batches(points):
            remote.log(batch)
            self._note_progress()
        remote.close()
        account.confirm(points, described)
        self._ledger.save(page)
        return Report(
            run=training.name,
            values=values_in(points),
            updated=is_news or was_deleted,
            was_deleted=was_deleted,
        )

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()
        _end_in(self._timeout)


def _end_in(seconds: float) -> None:
    """The kernel ends the process, whatever call it is stuck in."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _batches(points: list[Point]) -> Iterator[list[Point]]:
    batch: list[Point] = []
    size = 0
    for _, group in groupby(points, key=lambda point: point.step):
        at_step = list(group)
        batch += at_step
        size += values_in(at_step)
        if size >= _VALUES_PER_CALL:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def explain(error: Exception, tracker: Tracker) -> str:
    text = str(error).strip() or type(error).__name__
    secrets = {form for secret in tracker.secrets() for form in (secret, unquote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text if isinstance(error, UserError) else " ".join(text.split())[:_LONGEST_MESSAGE]


def main() -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    # What a library prints may hold a secret, and a prompt must find no one to ask.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        for report in Sender(order).send_all():
            reports.write(report.to_json() + b"\n")
    except Exception as error:
        reports.write(Report(problem=explain(error, order.tracker)).to_json() + b"\n")
    finally:
        _end_in(_TIME_TO_EXIT)  # a library's exit hooks may wait for the server too
