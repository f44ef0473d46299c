"""Keeping the hold and the tables current while a plain run waits, and saying how far it is."""

import threading
import time

from ckpteval.control.session import Session
from ckpteval.control.terminal.states import activity, totals
from ckpteval.core.console import announce, warn
from ckpteval.core.errors import UserError

_BUSY_SHARE = 0.2  # of the time, at most, goes into scanning a large output


class Progress:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _follow(self) -> None:
        session, last = self._session, ""
        pause = poll = session.project.config.watch.poll
        while not self._stopped.wait(pause):
            started = time.monotonic()
            try:
                session.look()
                session.publish(views=False)  # those are Snakemake's outputs while it runs
                doing = activity(session.statuses) or "waiting for jobs"
                line = f"{totals(session.statuses)}; {doing}"
                report = announce
            except (UserError, OSError) as error:
                line, report = str(error), warn
            if line != last:
                report(last := line)
            pause = max(poll, (time.monotonic() - started) / _BUSY_SHARE)
