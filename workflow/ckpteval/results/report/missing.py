"""The results that are missing: why, what to do about them, and where they break a curve."""

from ckpteval.config.project import Project
from ckpteval.core.errors import abridged, some_of
from ckpteval.core.store import PROBLEMS
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in
from ckpteval.results.report.values import Json, ranges, stretches
from ckpteval.results.table import grouped

_MOST_ROWS = 1000
_MOST_NAMED = 40
_MOST_GAPS = 20_000
_GAPS = (State.FAILED, State.INCOMPLETE, State.LOST)
_REMEDIES = {
    State.FAILED: "Fix the cause, then try again:",
    State.INCOMPLETE: "If the trainer is still saving it, wait: it is evaluated once it is whole. "
    "Otherwise restore its files, or delete it.",
    State.LOST: "Restore it from a backup and run again. To lose no more, keep a watcher running "
    "during training, with room in the hold:",
    State.STALE: "The old values are in stale.csv. To replace them, restore or select the "
    "checkpoint and run again.",
}
_VERBS = {State.FAILED: "retry", State.LOST: "watch"}


def missing_of(project: Project, statuses: list[CheckpointStatus]) -> Json:
    """Return a row for each state and cause, with the checkpoints and tasks that it concerns."""
    steps = {run: [s.step for s in own] for run, own in grouped(statuses, _run_of).items()}
    rows = []
    for state in _REMEDIES:
        by_cause = grouped(outcomes_in(statuses, state), lambda each: each[2].reason)
        for cause, outcomes in by_cause.items():
            tasks_at = grouped(outcomes, lambda each: each[0].key).values()
            for tasks, alike in grouped(tasks_at, lambda own: tuple(o[1] for o in own)).items():
                rows.append((state, cause, tasks, [own[0][0] for own in alike]))
    shown = [
        {
            "state": state,
            "checkpoints": _named(own, steps),
            "tasks": some_of(tasks, _MOST_NAMED),
            "cause": abridged(cause, 500),
            **_remedy(project, state, own[0]),
        }
        for state, cause, tasks, own in rows[:_MOST_ROWS]
    ]
    return {"missing": shown, "missingLeftOut": len(rows) - len(shown)}


def _named(statuses: list[CheckpointStatus], steps: dict[str, list[int]]) -> str:
    names = (
        f"{run}@{text}"
        for run, own in grouped(statuses, _run_of).items()
        for text in ranges(steps[run], {status.step for status in own})
    )
    return some_of(names, _MOST_NAMED)


def _remedy(project: Project, state: State, first: CheckpointStatus) -> Json:
    remedy = {"remedy": _REMEDIES[state]}
    if state in _VERBS:
        remedy["command"] = project.source.command(_VERBS[state])
    if state == State.FAILED:
        remedy["log"] = str(project.store.results_dir(*first.key) / PROBLEMS)
    return remedy


def gaps_of(statuses: list[CheckpointStatus]) -> list[Json]:
    """Return each stretch of a run's checkpoints at which a task should have a value."""
    gaps = []
    for run, own in grouped(statuses, _run_of).items():
        for state in _GAPS:
            for task, lacking in grouped(outcomes_in(own, state), lambda each: each[1]).items():
                steps = (status.step for status in own if task in status.outcomes)
                gaps += [
                    {"run": run, "task": task, "state": state, "first": each[0], "last": each[-1]}
                    for each in stretches(steps, {status.step for status, _, _ in lacking})
                ]
    return gaps[:_MOST_GAPS]


def _run_of(status: CheckpointStatus) -> str:
    return status.run.name
