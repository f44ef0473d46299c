"""Finding the runs, checkpoints and metrics that a command names. Nothing here writes."""

from collections.abc import Iterable

from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.runs import Run
from ckpteval.checkpoints.scan import scan
from ckpteval.config.project import Project
from ckpteval.core.errors import UserError, did_you_mean, some_of
from ckpteval.planning.status import CheckpointStatus, assess
from ckpteval.results.analysis.curves import Curve
from ckpteval.results.values import curves_of


class Lookup:
    """The results as they are now, which may be ahead of the tables."""

    def __init__(self, project: Project) -> None:
        self.project, self.scan = project, scan(project, Hold(project.store))

    def run(self, name: str) -> Run:
        if name not in self.scan.runs:
            self.scan.require_checkpoints()
            raise UserError(f'there is no run "{name}"', did_you_mean(name, self.scan.runs))
        return self.scan.runs[name]

    def statuses(self, name: str) -> list[CheckpointStatus]:
        run = self.run(name)
        return [assess(self.scan, run, step) for step in run.steps()]

    def curves(self, runs: Iterable[str]) -> list[Curve]:
        return curves_of(self.project.config, (s for run in runs for s in self.statuses(run)))

    def curves_named(self, name: str, runs: Iterable[str]) -> list[Curve]:
        """At least one curve of this task/metric."""
        if problem := self.project.config.why_no_metric(name):
            raise UserError(problem)
        curves = self.curves(chosen := list(runs))
        if found := [curve for curve in curves if curve.name == name]:
            return found
        task = name.partition("/")[0]
        others = {curve.name for curve in curves if curve.task == task}
        raise UserError(
            f"there is no result with {name} for {some_of(chosen) or 'any run'}",
            did_you_mean(name, others) if others else "`ckpteval status` shows what is missing",
        )

    def checkpoint(self, label: str) -> CheckpointStatus:
        """RUN@STEP, RUN@best, RUN@latest, or a reference's name. It has results."""
        if label in self.scan.runs and self.scan.runs[label].is_reference:
            label += "@0"
        name, _, which = label.rpartition("@")
        if not name or not (which.isdecimal() or which in ("best", "latest")):
            raise UserError(f'"{label}" must look like RUN@STEP, RUN@best or RUN@latest')
        statuses = {status.step: status for status in self.statuses(name)}
        evaluated = [step for step, status in statuses.items() if status.results()]
        if not evaluated:
            raise UserError(f"{name} has no results", "`ckpteval status` shows what is missing")
        if which == "latest":
            return statuses[evaluated[-1]]
        step = self._best_step(name) if which == "best" else int(which)
        if step not in evaluated:
            nearest = sorted(sorted(evaluated, key=lambda each: abs(each - step))[:6])
            raise UserError(
                f"{label} has no results" if step in statuses else f"{name} has no step {step}",
                f"the nearest steps with results are {some_of(nearest)}",
                "`ckpteval eval` evaluates a checkpoint that the selection leaves out"
                if self.run(name).is_readable(step)
                else "",
            )
        return statuses[step]

    def _best_step(self, run: str) -> int:
        if (primary := self.project.config.primary) is None:
            raise UserError(f"{run}@best needs `primary: TASK/METRIC` in the config")
        if (best := self.curves_named(primary, [run])[0].best) is None:
            raise UserError(f"{run}@best needs `higher_is_better` on the task of {primary}")
        return best.step
