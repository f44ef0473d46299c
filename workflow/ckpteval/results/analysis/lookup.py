"""Finding the runs, checkpoints and metrics that a command names. Nothing here writes."""

from ckpteval.config.project import Project
from ckpteval.core.errors import UserError, did_you_mean, some_of
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.table import Curve, MetricTable, grouped


class Lookup:
    """Looks names up in the current results, which may be newer than the CSV files."""

    def __init__(self, project: Project, statuses: list[CheckpointStatus]) -> None:
        self.project, self.table = project, MetricTable(project.config, statuses)
        self._runs = grouped(statuses, lambda status: status.run.name)

    def statuses(self, run: str) -> list[CheckpointStatus]:
        if run not in self._runs:
            raise UserError(f'there is no run "{run}"', did_you_mean(run, self._runs))
        return self._runs[run]

    def curves_named(self, name: str, runs: list[str]) -> list[Curve]:
        """Return these runs' curves of a task/metric. It is an error if there is none."""
        if problem := self.project.config.why_no_metric(name):
            raise UserError(problem)
        curves = self.table.curves_of([status for run in runs for status in self.statuses(run)])
        if found := [curve for curve in curves if curve.name == name]:
            return found
        task = name.partition("/")[0]
        others = {curve.name for curve in curves if curve.task == task}
        raise UserError(
            f"there is no result with {name} for {some_of(runs) or 'any run'}",
            did_you_mean(name, others) if others else "`ckpteval status` shows what is missing",
        )

    def checkpoint(self, label: str) -> CheckpointStatus:
        """Find the evaluated checkpoint that RUN@STEP, RUN@best, RUN@latest or a reference is."""
        if any(status.run.name == label for status in self.table.references):
            label += "@0"
        name, _, which = label.rpartition("@")
        if not name or not (which.isdecimal() or which in ("best", "latest")):
            raise UserError(f'"{label}" must look like RUN@STEP, RUN@best or RUN@latest')
        statuses = {status.step: status for status in self.statuses(name)}
        evaluated = [step for step, status in statuses.items() if status.scored()]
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
                if step in statuses and statuses[step].checkpoint.is_readable
                else "",
            )
        return statuses[step]

    def _best_step(self, run: str) -> int:
        if (primary := self.project.config.primary) is None:
            raise UserError(f"{run}@best needs `primary: TASK/METRIC` in the config")
        if (best := self.curves_named(primary, [run])[0].best) is None:
            raise UserError(f"{run}@best needs `higher_is_better` on the task of {primary}")
        return best.step
