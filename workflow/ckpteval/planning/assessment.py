"""Deciding whether each result is done, pending, failed, lost or stale."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.config.project import Project
from ckpteval.config.task_names import TaskNames
from ckpteval.core.errors import count
from ckpteval.core.parts import share_done, usable
from ckpteval.core.records import PlannedTask, Result
from ckpteval.corrections.faults import corrected_reading
from ckpteval.planning.selection import Selection
from ckpteval.planning.status import (
    CheckpointStatus,
    Outcome,
    State,
    Stored,
    Work,
    awaits_primary,
    best_first,
)


def assess(
    project: Project, names: TaskNames, run: Run, selection: Selection, stored: Mapping[int, Stored]
) -> list[CheckpointStatus]:

    def status_of(step: int) -> CheckpointStatus:
        assessment = Assessment(project, names, run, run.checkpoints[step], stored[step])
        return assessment.status(wanted.get(step, ()), is_requested=step in selection.requested)

    config, wanted = project.config, dict(selection.tasks)
    statuses = {step: status_of(step) for step in run.checkpoints}
    if not (selection.candidates_for_best and config.primary):
        return list(statuses.values())
    # A task with `select: {best}` waits until no result of the primary task is still to come.
    ranked = [status.step for status in best_first(config, statuses.values())]
    is_decided = not any(awaits_primary(config, status) for status in statuses.values())
    for task, candidates in selection.candidates_for_best.items():
        for step in [s for s in ranked if s in candidates][: config.tasks_for_best()[task]]:
            if is_decided:
                wanted[step] = {*wanted.get(step, ()), task}
                statuses[step] = status_of(step)
            elif task not in statuses[step].results():
                statuses[step] = replace(statuses[step], is_best_so_far=True)
    return list(statuses.values())


@dataclass(frozen=True, slots=True)
class Assessment:
    project: Project
    names: TaskNames
    run: Run
    checkpoint: Checkpoint
    stored: Stored

    def status(self, wanted: Collection[str], *, is_requested: bool = False) -> CheckpointStatus:
        stored, outcomes = self.stored, {}
        sound = [r for r in stored.results if not stored.corrected or r.key not in stored.corrected]
        for name, task in self.project.tasks.items():
            outcome_of = self._outcome_with_judge if task.judge else self._outcome
            if outcome := outcome_of(task, sound, is_wanted=name in wanted):
                outcomes[name] = outcome
        return CheckpointStatus(self.run, self.checkpoint, stored, outcomes, wanted, is_requested)

    def _outcome_with_judge(
        self, task: PlannedTask, sound: list[Result], *, is_wanted: bool
    ) -> Outcome | None:
        judged = task.judged
        current = judged.result_among(sound, self.checkpoint.inputs)
        if current and not (is_wanted and current.key in self.stored.damaged_results):
            return self._outcome(judged, sound, is_wanted=is_wanted)
        others = [each for each in sound if each is not current]
        outcome = self._outcome(task, others, is_wanted=is_wanted)
        if not (outcome and outcome.state == State.DONE):
            return outcome
        if not is_wanted:  # a judge may cost money
            reason = "this judge has not graded it, and the checkpoint is not selected"
            is_own = any(each.task == task.name for each in sound)  # not just another task's text
            return Outcome(State.STALE, reason, self._newest_result(task)) if is_own else None
        waiting = self._needs(judged, "judge", "the stored outputs wait for the judge")
        return replace(waiting, unjudged=outcome.result)

    def _outcome(
        self, task: PlannedTask, sound: list[Result], *, is_wanted: bool
    ) -> Outcome | None:
        """`sound` are the stored results that no correction has outdated."""
        checkpoint, damaged = self.checkpoint, self.stored.damaged_results
        current = task.result_among(sound, checkpoint.inputs)
        if checkpoint.superseded and not (is_wanted and checkpoint.incomplete):
            old = current or self._newest_result(task)
            is_its_task = task.name in self.run.tasks(self.project.config)
            is_named = old or (checkpoint.is_present and is_its_task)
            return Outcome(State.STALE, checkpoint.superseded, old) if is_named else None
        if current:
            if damaged and current.key in damaged and is_wanted and checkpoint.is_readable:
                return self._needs(
                    task, "evaluate", f"{damaged[current.key]} is damaged or missing"
                )
            return Outcome(State.DONE, self._remarks(current), current)
        old = self._newest_result(task)
        correction, why_outdated = None, ""
        if old:
            correction = self.stored.corrected.get(old.key) or corrected_reading(
                self.project, task, old
            )
            why_outdated = correction or self._what_changed(task, old)
        whole = [each for each in sound if each.key not in damaged]
        if task.outputs_among(whole, checkpoint.inputs) and (is_wanted or old):
            return self._needs(
                task, "rescore", "the stored outputs will be scored again", correction
            )
        if checkpoint.is_readable and is_wanted:
            return self._needs(task, "evaluate", why_outdated, correction)
        if old and checkpoint.awaits_hash and not correction:
            return self._needs(task, "hash", why_outdated)
        if checkpoint.incomplete and is_wanted:
            return Outcome(State.INCOMPLETE, checkpoint.incomplete)
        if old:
            is_gone = checkpoint.is_gone and not checkpoint.is_held
            obstacle = "is gone" if is_gone else "is not selected"
            return Outcome(State.STALE, f"{why_outdated}, and the checkpoint {obstacle}", old)
        return Outcome(State.LOST, self._why_lost(task)) if is_wanted else None

    def _needs(
        self, task: PlannedTask, work: Work, reason: str, correction: str | None = None
    ) -> Outcome:
        """The outcome of a result that needs work: it is running, has failed or is pending."""
        if work == "evaluate" and not self.project.config.tasks[task.name].NEEDS_WEIGHTS:
            work = "read"
        failures, activities, failure = self.stored.failures, self.stored.activities, None
        if task.key in failures:
            failure = task.failure_among(failures, self.run.failure_state(self.checkpoint))
        parts = usable(self.stored.parts, task, self.checkpoint.inputs)
        state = State.PENDING
        if activities and not (failure and failure.deaths == 0):
            state, reason = State.RUNNING, ", ".join(filter(None, map(str, activities)))
        elif failure and failure.final:
            return Outcome(State.FAILED, failure.reason, details=failure.details, parts=parts)
        elif failure:
            reason = failure.reason
        elif parts:
            reason = f"{math.floor(100 * share_done(parts))}% of its examples are scored"
        return Outcome(state, reason, work=work, correction=correction, parts=parts)

    def _newest_result(self, task: PlannedTask) -> Result | None:
        for result in reversed(self.stored.results):
            had_name = result.task == task.name or result.task_key in self.names.keys[task.name]
            if had_name or task.has_key_of(result):
                return result
        return None

    def _what_changed(self, task: PlannedTask, old: Result) -> str:
        changed = ["task"] * (not task.has_key_of(old))
        changed += task.changed_inputs(old.inputs, self.checkpoint.inputs)
        if set(changed) <= {"weights", "base_weights"} and self.checkpoint.awaits_hash:
            return "the weight files changed on disk; their content will be compared"
        return f"the {' and '.join(changed).replace('_', ' ')} changed"

    def _why_lost(self, task: PlannedTask) -> str:
        if damaged := self.stored.damaged_files:
            return f"the checkpoint is gone, and {damaged[0]} is damaged or missing"
        failure, not_held = self.stored.failures.get(task.key), self.checkpoint.record.not_held
        deleted = "the checkpoint"
        if gone := next((m for m in self.checkpoint.members if not m.is_readable), None):
            deleted, not_held = f"{gone.run}@{gone.step}", gone.record.not_held
        earlier = f"; before that: {failure.reason}" if failure else ""
        why = f", and was not held: {not_held}" if not_held else ""
        subject = "the average" if gone else "it"
        return f"{deleted} was deleted before {subject} had this result{why}{earlier}"

    def _remarks(self, result: Result) -> str:
        remarks = []
        if result.truncated:
            remarks.append(f"{count(result.truncated, 'input')} truncated to fit the window")
        if self.checkpoint.incomplete:
            remarks.append(f"from before its files changed; now {self.checkpoint.incomplete}")
        remarks += (f"{p} has the same step and is not used" for p in self.checkpoint.duplicates)
        return "; ".join(remarks)
