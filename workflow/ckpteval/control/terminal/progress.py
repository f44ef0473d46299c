"""How far a command's jobs are: a bar on a terminal, and an occasional line anywhere else."""

import atexit
import time

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ckpteval.control.terminal.states import activity
from ckpteval.core.console import announce, console
from ckpteval.core.errors import duration
from ckpteval.planning.status import CheckpointStatus, State, tally
from ckpteval.planning.timings import Outlook

_WIDEST_BAR, _NARROWEST_BAR = 24, 6
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 1800.0
_PAUSE_GROWTH = 3  # so a run of any length prints a few lines, and the first ones soon


class ProgressView:
    def __init__(self) -> None:
        out = console(stderr=True)
        self.has_bar = out.is_interactive
        self._live = Live(console=out, auto_refresh=False, transient=True, redirect_stdout=False)
        self._last_said, self._pause = time.monotonic(), _FIRST_PAUSE

    def update(self, statuses: list[CheckpointStatus], outlook: Outlook) -> None:
        """`statuses` have only the results that this command computes."""
        counts = tally(statuses)
        words = f"{int(100 * outlook.done)}%, {counts[State.DONE]:,} of {counts.total():,} results"
        words += f", {counts[State.FAILED]:,} failed" * bool(counts[State.FAILED])
        if outlook.seconds_left:
            words += f", about {duration(outlook.seconds_left)} left"
        now = activity(statuses) or "waiting for a job to start" * bool(counts[State.PENDING])
        if self.has_bar:
            width = self._live.console.width - len("^C ")  # or Ctrl-C would wrap the line
            if not self._live.is_started:
                self._live.start()
                atexit.register(self.stop)  # after Ctrl-C too, the cursor must come back
            self._live.update(_bar(outlook.done, words, now, width), refresh=True)
        elif time.monotonic() - self._last_said >= self._pause:
            announce(f"{words}; {now}" if now else words)
            self._last_said = time.monotonic()
            self._pause = min(_LONGEST_PAUSE, _PAUSE_GROWTH * self._pause)

    def stop(self) -> None:
        self._live.stop()


def _bar(done: float, words: str, now: str, width: int) -> RenderableType:
    """In a narrow window the bar gives way to the words, which have the time left."""
    text = Text.assemble(words, (f"  {now}", "dim"))
    room = min(_WIDEST_BAR, width - len(words) - 2)
    has_room = room >= _NARROWEST_BAR
    text.truncate(width - has_room * (room + 1), overflow="ellipsis")
    row = Table.grid(padding=(0, 1))
    row.add_row(*[ProgressBar(total=1, completed=done, width=room)] * has_room, text)
    return row
