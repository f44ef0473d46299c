"""How far the work is and how long the rest will take, going by results, parts and jobs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from ckpteval.core.activity import Activity
from ckpteval.core.parts import share_done
from ckpteval.planning.status import CheckpointStatus, State

_START_UP = 20.0  # seconds of a job, which no result counts


class Timings:
    def __init__(self, statuses: Iterable[CheckpointStatus]) -> None:
        seconds, guesses = defaultdict(list), defaultdict(list)
        for status in statuses:
            for task, result in status.results().items():
                seconds[status.run.name, task].append(result.provenance.seconds)
            for task in status.outcomes if status.stored.parts or status.stored.activities else ():
                if (guess := _seconds_at_present_speed(status, task)) is not None:
                    guesses[status.run.name, task].append(guess)
        self._by_run = {key: fmean(values[-10:]) for key, values in (guesses | seconds).items()}
        self._slowest: dict[str, float] = {}
        for (_, task), mean in self._by_run.items():
            self._slowest[task] = max(mean, self._slowest.get(task, 0))

    def whole(self, status: CheckpointStatus, task: str) -> float | None:
        """The seconds that one job needs for all of a task. None until it has been timed."""
        return self._by_run.get((status.run.name, task), self._slowest.get(task))

    def of_task(self, status: CheckpointStatus, task: str) -> float | None:
        """The seconds that one job needs for the rest of a task."""
        whole = _seconds_at_present_speed(status, task) or self.whole(status, task)
        return None if whole is None else whole * (1 - task_done(status, task))

    def seconds(self, status: CheckpointStatus) -> float | None:
        tasks = (task for task, outcome in status.outcomes.items() if outcome.work == "evaluate")
        estimates = [self.of_task(status, task) for task in tasks]
        return None if None in estimates else sum(filter(None, estimates))


@dataclass(frozen=True)
class Outlook:
    done: float
    """From 0 to 1. Each result counts by its time, or else all count alike."""
    seconds_left: float | None
    """None while a pending task has never been timed. Time in a queue is left out."""
    jobs: int
    """How many jobs are taken to work at once."""


def outlook(
    statuses: list[CheckpointStatus], slots: int, timings: Timings | None = None
) -> Outlook:
    """Sum up these checkpoints' done, running and pending results.

    To leave some results out, pass `status.only(...)`, with the `timings` of all.
    """
    timings, backlog = timings or Timings(statuses), [s for s in statuses if s.has_work]
    running = sum(len(status.stored.activities) for status in backlog)
    jobs = max(1, running, min(len(backlog), slots))
    results = [result for status in statuses for result in status.results().values()]
    work = [(s, task) for s in backlog for task, outcome in s.outcomes.items() if outcome.work]
    estimates = list(map(timings.seconds, backlog))
    if None in estimates:
        done = len(results) + sum(task_done(*each) for each in work)
        return Outlook(done / (len(results) + len(work)), None, jobs)
    if not backlog:
        return Outlook(1.0, 0.0, jobs)
    left = [each or 0.0 for each in estimates]
    spent = sum(result.provenance.seconds for result in results)
    spent += sum((timings.whole(*each) or 0) * task_done(*each) for each in work)
    # The last checkpoint to end may leave the other job slots idle.
    longest = max(t / (len(s.stored.activities) or 1) for s, t in zip(backlog, left, strict=True))
    seconds = max(sum(left) / jobs, longest) + (0 if running else _START_UP)
    return Outlook(spent / (spent + sum(left) or 1), seconds, jobs)


def task_done(status: CheckpointStatus, task: str) -> float:
    """How much of a task is scored, from 0 to 1. Running jobs are ahead of their parts."""
    if status.outcomes[task].state == State.DONE:
        return 1.0
    announced = sum(_extent(each) * (each.done or 0) for each in _activities(status, task))
    return min(1.0, max(announced, share_done(status.outcomes[task].parts)))


def _seconds_at_present_speed(status: CheckpointStatus, task: str) -> float | None:
    """The time for all of an unfinished task, by what its jobs announce or else by its parts."""
    announced = [
        each.seconds_left / rest
        for each in _activities(status, task)
        if each.seconds_left is not None and (rest := _extent(each) * (1 - (each.done or 0)))
    ]
    if announced:
        return max(announced)
    if parts := status.outcomes[task].parts:
        examples = sum(len(each.indices) for each in parts)
        return sum(each.scoring_seconds for each in parts) / examples * parts[0].total
    return None


def _activities(status: CheckpointStatus, task: str) -> list[Activity]:
    return [each for each in status.stored.activities if each.task == task]


def _extent(activity: Activity) -> float:
    return activity.share.end - activity.share.start if activity.share else 1.0
