"""The state of every result: the one place that decides what is done, owed or outdated."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from ckpteval.checkpoints.runs import Run
from ckpteval.checkpoints.scan import Scan
from ckpteval.config.schema import Config
from ckpteval.core.digest import digest
from ckpteval.core.errors import count, some_of
from ckpteval.core.records import Failure, PlannedTask, Result
from ckpteval.corrections.faults import corrected_reading, outdated_among

_MOST_NAMED = 20


class State(StrEnum):
    DONE = "done"
    PENDING = "pending"
    RUNNING = "running"
    INCOMPLETE = "incomplete"
    FAILED = "failed"
    LOST = "lost"
    STALE = "stale"


@dataclass(frozen=True, slots=True)
class Outcome:
    state: State
    reason: str = ""
    result: Result | None = None
    """The current result where done; the outdated one where stale."""
    details: str = ""
    work: str | None = None
    """What a job must do: "evaluate", "rescore" (stored outputs) or "hash" (only the weights)."""


@dataclass(frozen=True, slots=True)
class CheckpointStatus:
    run: Run
    step: int
    epoch: float | None
    path: str
    outcomes: dict[str, Outcome]
    outdated: tuple[str, ...] = ()
    """The keys of its stored results that a correction has outdated."""
    damaged: tuple[str, ...] = ()
    """The files of its stored results that are damaged or missing."""

    @property
    def label(self) -> str:
        return f"{self.run.name}@{self.step}"

    @property
    def key(self) -> tuple[str, int]:
        return self.run.name, self.step

    @property
    def has_work(self) -> bool:
        return any(outcome.work for outcome in self.outcomes.values())

    def results(self, state: State = State.DONE) -> dict[str, Result]:
        return {t: o.result for t, o in self.outcomes.items() if o.state == state and o.result}

    def tasks_in(self, state: State) -> list[str]:
        return [task for task, outcome in self.outcomes.items() if outcome.state == state]


def assess_all(scan: Scan) -> list[CheckpointStatus]:
    """By run, then by step. A checkpoint that is neither selected nor evaluated has no outcomes."""
    statuses = [status for run in scan.runs.values() for status in _assess_run(scan, run)]
    if damaged := [path for status in statuses for path in status.damaged]:
        scan.warnings.append(
            f"damaged or missing: {some_of(damaged, _MOST_NAMED)}\n  such a result is computed "
            "again if its checkpoint is selected and can be read; otherwise restore the file "
            "from a backup, or delete its folder to drop the result"
        )
    return statuses


def _assess_run(scan: Scan, run: Run) -> Iterable[CheckpointStatus]:
    statuses, config = {step: assess(scan, run, step) for step in run.steps()}, scan.project.config
    if not (run.eligible and config.primary):
        return statuses.values()
    task = config.task_behind(config.primary.partition("/")[0])
    ranked = [status.step for status in best_first(config, statuses.values())]
    is_decided = not any(s.outcomes[task].work for s in statuses.values() if task in s.outcomes)
    for later, steps in run.eligible.items():
        for step in [s for s in ranked if s in steps][: config.tasks_for_best()[later]]:
            if is_decided:
                run.wanted[step] = run.wanted.get(step, set()) | {later}
                statuses[step] = assess(scan, run, step)
            elif later not in statuses[step].results():
                run.best_so_far.add(step)
    return statuses.values()


def assess(scan: Scan, run: Run, step: int) -> CheckpointStatus:
    return _Assessment(scan, run, step).status()


def best_first(config: Config, statuses: Iterable[CheckpointStatus]) -> list[CheckpointStatus]:
    """Those that have `primary`, ranked by it. None, where its direction is unknown."""
    if config.primary is None:
        return []
    shown, _, metric = config.primary.partition("/")
    task, name = config.stored_as(shown, metric)
    done = ((status, status.results().get(task)) for status in statuses)
    scored = [(status, result) for status, result in done if result and name in result.metrics]
    told = scored[0][1].higher_is_better.get(name) if scored else None
    if (direction := config.direction(shown, metric, told)) is None:
        return []
    return [s for s, _ in direction.ranked(scored, lambda pair: pair[1].metrics[name].value)]


def tally(statuses: Iterable[CheckpointStatus]) -> Counter[State]:
    return Counter(outcome.state for status in statuses for outcome in status.outcomes.values())


def outcomes_in(
    statuses: Iterable[CheckpointStatus], state: State
) -> Iterator[tuple[CheckpointStatus, str, Outcome]]:
    return ((s, task, s.outcomes[task]) for s in statuses for task in s.tasks_in(state))


def failure_state(run: Run, step: int) -> str:
    """A failure stands until this changes."""
    settings = run.model.model_dump(exclude_defaults=True)
    base = run.base(step)
    stamps = [run.history.weights_stamp(step), base and base.stamp]
    return digest([stamps, run.history.steps[step].inputs, settings])


class _Assessment:
    def __init__(self, scan: Scan, run: Run, step: int) -> None:
        self._scan, self._run, self._step = scan, run, step
        self._store = scan.project.store
        self._sighting = run.history.steps.get(step)
        readings = self._store.readings(run.name, step) if self._sighting else []
        self._results: list[Result] = [each.result for each in readings if each.result]
        self._damaged = tuple(path for each in readings for path in each.damaged)
        self._damage = {r.result.key: r.damaged[0] for r in readings if r.result and r.damaged}
        if run.dtype is None and any("dtype" in each.inputs for each in self._results):
            run.recover_dtype(self._store)
        self._inputs = run.inputs(step) if self._sighting else {}
        self._corrected = outdated_among(scan, run, self._results)
        self._sound = (
            [each for each in self._results if each.key not in self._corrected]
            if self._corrected
            else self._results
        )

    def status(self) -> CheckpointStatus:
        outcomes = {}
        for name, task in self._scan.project.tasks.items():
            if outcome := self._outcome(task):
                outcomes[name] = outcome
        known = self._sighting or self._run.unfinished[self._step]
        return CheckpointStatus(
            self._run,
            self._step,
            known.epoch,
            known.path,
            outcomes,
            tuple(self._corrected),
            self._damaged,
        )

    def _outcome(self, task: PlannedTask) -> Outcome | None:
        run, step = self._run, self._step
        current = task.result_among(self._sound, self._inputs)
        wanted = task.name in run.wanted.get(step, ())
        if step in run.superseded and not (wanted and step in run.unfinished):
            old = current or self._outdated(task)
            reason = run.why_superseded(step)
            return Outcome(State.STALE, reason, old) if old else None
        damaged = self._damage.get(current.key) if current and self._damage else None
        if damaged and wanted and run.is_readable(step):
            return self._owed(task, "evaluate", f"{damaged} is damaged or missing")
        if current:
            return Outcome(State.DONE, self._remarks(current), current)
        old = self._outdated(task)
        if old and (why := self._correction(task, old)):
            self._scan.project.correction_log.to_replace[run.name, step][task.name] = why
        whole = [each for each in self._sound if each.key not in self._damage]
        if task.outputs_among(whole, self._inputs) and (wanted or old):
            return self._owed(task, "rescore", "the stored outputs will be scored again")
        if run.is_readable(step) and wanted:
            return self._owed(task, "evaluate", self._why_outdated(task, old) if old else "")
        if old and run.awaits_hash(step) and not self._correction(task, old):
            return self._owed(task, "hash", self._why_outdated(task, old))
        if step in run.unfinished and wanted:
            return Outcome(State.INCOMPLETE, run.unfinished[step].reason)
        if old:
            obstacle = "is gone" if step in run.gone and step not in run.held else "is not selected"
            reason = f"{self._why_outdated(task, old)}, and the checkpoint {obstacle}"
            return Outcome(State.STALE, reason, old)
        return Outcome(State.LOST, self._why_lost(task)) if wanted else None

    def _owed(self, task: PlannedTask, work: str, reason: str) -> Outcome:
        failure = self._failure(task)
        if self._activity is not None and not (failure and failure.deaths == 0):
            return Outcome(State.RUNNING, self._activity, work=work)
        if failure and failure.final:
            return Outcome(State.FAILED, failure.reason, details=failure.details)
        return Outcome(State.PENDING, failure.reason if failure else reason, work=work)

    @cached_property
    def _activity(self) -> str | None:
        return self._store.checkpoint_lock(self._run.name, self._step).holder()

    @cached_property
    def _failures(self) -> dict[str, Failure]:
        return self._store.failures(self._run.name, self._step)

    def _failure(self, task: PlannedTask) -> Failure | None:
        if task.key not in self._failures:
            return None
        return task.failure_among(self._failures, failure_state(self._run, self._step))

    def _outdated(self, task: PlannedTask) -> Result | None:
        """The newest result that this task's name ever had here."""
        keys = self._scan.task_names.keys[task.name]
        mine = (
            r
            for r in reversed(self._results)
            if r.task == task.name or r.task_key in keys or task.has_key_of(r)
        )
        return next(mine, None)

    def _correction(self, task: PlannedTask, old: Result) -> str | None:
        return self._corrected.get(old.key) or corrected_reading(self._scan, task, old)

    def _why_outdated(self, task: PlannedTask, old: Result) -> str:
        if correction := self._correction(task, old):
            return correction
        changed = ["task"] * (not task.has_key_of(old)) + old.changed_inputs(self._inputs)
        if set(changed) <= {"weights", "base_weights"} and self._run.awaits_hash(self._step):
            return "the weight files changed on disk; their content will be compared"
        return f"the {' and '.join(changed).replace('_', ' ')} changed"

    def _why_lost(self, task: PlannedTask) -> str:
        if self._damaged:
            return f"the checkpoint is gone, and {self._damaged[0]} is damaged or missing"
        failure = self._failures.get(task.key)
        earlier = f"; before that: {failure.reason}" if failure else ""
        unheld = self._sighting and self._sighting.not_held
        why = f", and was not held: {unheld}" if unheld else ""
        return f"the checkpoint was deleted before it had this result{why}{earlier}"

    def _remarks(self, result: Result) -> str:
        remarks = []
        if result.truncated:
            remarks.append(f"{count(result.truncated, 'input')} truncated to fit the window")
        if unfinished := self._run.unfinished.get(self._step):
            remarks.append(f"as it was when last whole; now {unfinished.reason}")
        for twin in self._run.twins.get(self._step, ()):
            remarks.append(f"{twin} has the same step and is not used")
        return "; ".join(remarks)
