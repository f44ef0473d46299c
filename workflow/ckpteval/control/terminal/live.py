"""What a watcher shows: a line for each event, and on a terminal a table below them."""

from rich.console import Group
from rich.live import Live
from rich.text import Text

from ckpteval.control.terminal.states import activity, runs_table, totals
from ckpteval.core.console import announce, console
from ckpteval.core.errors import count, some_of
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.results.table import MetricTable, grouped

_MOST_LINES = 10
_MOST_RUNS = 15
_WORST_FIRST = (State.FAILED, State.PENDING, State.LOST, State.STALE, State.INCOMPLETE, State.DONE)


class LiveView:
    def __init__(self) -> None:
        self.live = Live(console=console(stderr=True), auto_refresh=False, transient=True)
        self._states: dict[tuple[str, int], State] | None = None

    def update(self, table: MetricTable, jobs: int) -> None:
        statuses = table.statuses
        known = [status for status in statuses if status.outcomes]
        states = {status.key: _overall(status) for status in known}
        if self._states is None:
            announce(f"Results: {totals(statuses)}")
        else:
            news = (each for each in known if self._states.get(each.key) != states[each.key])
            for state, changed in grouped(news, _overall).items():
                _report(table, state, changed)
        self._states = states
        if self.live.console.is_terminal:
            now = activity(statuses) or f"waiting for {'the queue' if jobs else 'checkpoints'}"
            footer = Text(f"{count(jobs, 'job')}; {now}", style="dim")
            self.live.update(Group(Text(), runs_table(statuses, _MOST_RUNS), footer), refresh=True)


def _overall(status: CheckpointStatus) -> State:
    states = {
        State.PENDING if o.state == State.RUNNING else o.state for o in status.outcomes.values()
    }
    return next(state for state in _WORST_FIRST if state in states)


def _report(table: MetricTable, state: State, changed: list[CheckpointStatus]) -> None:
    if state == State.INCOMPLETE:  # every checkpoint is, for a moment
        return
    if state == State.PENDING or len(changed) > _MOST_LINES:
        announce(f"{state}: {some_of(status.label for status in changed)}")
        return
    for status in changed:
        if state == State.DONE:
            values = table.overall_values(status).items()
            detail = some_of((f"{name} {value:.4g}" for name, value in values), 4)
        else:
            task = status.tasks_in(state)[0]
            detail = f"{task}: {status.outcomes[task].reason}"
        announce(f"{state}: {status.label}: {detail}")
