"""Results and run arguments, under the names that the tables give them."""

from collections.abc import Iterable, Iterator

from ckpteval.checkpoints.scan import Scan
from ckpteval.config.schema import Config
from ckpteval.core.records import Metric, Result
from ckpteval.formats.arguments import flattened
from ckpteval.planning.status import CheckpointStatus, State
from ckpteval.results.analysis.curves import Curve, Point
from ckpteval.results.analysis.seeds import Arguments


def metrics_of(
    status: CheckpointStatus, state: State = State.DONE
) -> Iterator[tuple[str, str, Metric, Result]]:
    """Each metric, after the names of task and metric that the tables give it."""
    for task, result in status.results(state).items():
        has_subtasks = result.provenance.definition.get("type") == "lm_eval"
        for name, metric in result.metrics.items():
            if has_subtasks and "/" in name:
                subtask, _, rest = name.partition("/")
                yield f"{task}.{subtask}", rest, metric, result
            else:
                yield task, name, metric, result


def values_of(status: CheckpointStatus) -> dict[str, float]:
    """The checkpoint's current metrics, as task/metric."""
    return {f"{task}/{name}": metric.value for task, name, metric, _ in metrics_of(status)}


def curves_of(config: Config, statuses: Iterable[CheckpointStatus]) -> list[Curve]:
    curves: dict[tuple[str, str, str], Curve] = {}
    for status in statuses:
        run = status.run.name
        for task, name, metric, result in metrics_of(status):
            point = Point(status.step, status.epoch, metric, result)
            if (run, task, name) not in curves:
                told = result.higher_is_better.get(point.stored_name)
                curves[run, task, name] = Curve(run, task, name, config.direction(task, name, told))
            curves[run, task, name].points.append(point)
    primary = {curve.run: curve for curve in curves.values() if curve.name == config.primary}
    for_best = config.tasks_for_best()
    for curve in curves.values() if for_best else ():
        if config.task_behind(curve.task) in for_best:
            curve.chosen_by = primary.get(curve.run) or Curve(curve.run, "", "", None)
    return list(curves.values())


def trained_and_references(
    statuses: list[CheckpointStatus],
) -> tuple[list[CheckpointStatus], list[CheckpointStatus]]:
    trained = [status for status in statuses if not status.run.is_reference]
    return trained, [status for status in statuses if status.run.is_reference]


def run_arguments(scan: Scan) -> Arguments:
    trained = (run for run in scan.runs.values() if run.steps() and not run.is_reference)
    return {run.name: flattened(run.arguments) for run in trained}
