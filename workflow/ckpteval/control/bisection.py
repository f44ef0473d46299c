"""`ckpteval bisect`: the two neighbouring checkpoints between which a metric crosses a value."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

from ckpteval.config.project import Project
from ckpteval.control.candidates import candidates, has_all, no_such_metric, tasks_for, why_no_value
from ckpteval.control.on_demand import OnDemand
from ckpteval.core.console import console, say, warn
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.records import Metric
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.table import MetricTable

_MOST_FAILURES = 3


@dataclass(frozen=True)
class Question:
    run: str
    metric: str
    """As task/metric."""
    threshold: float
    first: int = 0
    last: int | None = None


class Search:
    """Halves the steps between two that lie on different sides of the threshold."""

    def __init__(self, steps: Sequence[int], known: dict[int, float], threshold: float) -> None:
        self.steps, self.known, self._threshold = list(steps), dict(known), threshold
        self.evaluated: list[int] = []
        self.skipped: list[int] = []

    def crossings(self) -> list[tuple[int, int]]:
        """Among the values known so far. One that equals the threshold counts as above it."""
        above = {step: value >= self._threshold for step, value in self.known.items()}
        return [(a, b) for a, b in pairwise(sorted(above)) if above[a] != above[b]]

    def run(self, evaluate: Callable[[int], float | None]) -> None:
        """`evaluate` gives None for a checkpoint that has to be passed over."""
        while (step := self._next()) is not None:
            self.evaluated.append(step)
            if (value := evaluate(step)) is not None:
                self.known[step] = value
                continue
            self.steps.remove(step)
            self.skipped.append(step)
            if len(self.skipped) >= _MOST_FAILURES:
                raise UserError(
                    f"the steps {some_of(self.skipped)} gave no value, so the search ends here",
                    "fix the cause and search again; the results so far are kept",
                )

    def _next(self) -> int | None:
        if crossings := self.crossings():
            low, high = crossings[0]
            between = [step for step in self.steps if low < step < high]
            return between[(len(between) - 1) // 2] if between else None
        ends = (*self.steps[-1:], *self.steps[:1])
        return next((step for step in ends if step not in self.known), None)


def bisect(project: Project, question: Question, options: Sequence[str], *, as_json: bool) -> None:
    if not math.isfinite(question.threshold):
        raise UserError(f"--threshold must be a finite number, not {question.threshold}")
    tasks = tasks_for(project, question.metric)
    span = question.first, question.last
    statuses = candidates(project, question.run, tasks, span, needed_by="a search")

    def measured(status: CheckpointStatus) -> Metric | None:
        rows = MetricTable(project.config, []).rows(status)
        metric = next((row.metric for row in rows if row.name == question.metric), None)
        return metric if metric and not math.isnan(metric.value) else None

    metrics = {status.step: metric for status in statuses if (metric := measured(status))}
    if not metrics and (done := next((s for s in statuses if has_all(s, tasks)), None)):
        raise no_such_metric(project, done, question.metric)
    known = {step: metric.value for step, metric in metrics.items()}
    steps = [s.step for s in statuses if s.step in known or not has_all(s, tasks)]
    search = Search(steps, known, question.threshold)
    say(
        f"Searching {count(len(steps), 'checkpoint')} of {question.run}, {len(known):,} of them "
        f"with a stored result. This assumes that {question.metric} crosses "
        f"{question.threshold:g} only once."
    )

    def evaluate(step: int) -> float | None:
        status = evaluator.result(step)
        if metric := measured(status):
            say(f"{status.label}: {_describe(metric)}")
            metrics[step] = metric
            return metric.value
        if has_all(status, tasks) and not metrics:
            raise no_such_metric(project, status, question.metric)
        warn(f"passing over {status.label} ({why_no_value(status, tasks)})")
        return None

    with closing(OnDemand(project, question.run, tasks, options)) as evaluator:
        search.run(evaluate)
    _answer(question, search, metrics, as_json=as_json)


def _describe(metric: Metric) -> str:
    interval = "" if metric.ci_low is None else f" ({metric.ci_low:.4g} to {metric.ci_high:.4g})"
    return f"{metric.value:.6g}{interval}"


def _answer(
    question: Question, search: Search, metrics: dict[int, Metric], *, as_json: bool
) -> None:
    name, threshold, crossings = question.metric, question.threshold, search.crossings()
    if not crossings:
        ends = (
            f"{_describe(metrics[s])} at step {s}" for s in search.steps[:1] + search.steps[-1:]
        )
        raise UserError(
            f"no crossing of {threshold:g} was found: {name} is {' and '.join(ends) or 'unknown'}",
            "if the metric crosses and then returns, narrow the search with --from and --to",
        )
    before, after = crossings[0]
    rises = metrics[after].value >= threshold
    if as_json:
        answer = {"run": question.run, "metric": name, "threshold": threshold, "rises": rises}
        answer |= {"before": before, "after": after, "evaluated": search.evaluated}
        print(json.dumps(answer))
    else:
        verb = "reaches" if rises else "falls below"
        console().print(f"{name} {verb} {threshold:g} at {question.run}@{after}")
        for label, step in (("before", before), ("after", after)):
            console().print(f"  {label + ':':<8}step {step}: {_describe(metrics[step])}")
        console().print(f"It took {count(len(search.evaluated), 'evaluation')}.")
    if len(crossings) > 1:
        later = some_of(f"{a} and {b}" for a, b in crossings[1:])
        warn(f"this is the first of several crossings; there are more between {later}")
    if unknown := [step for step in search.skipped if before < step < after]:
        warn(f"it may have crossed as early as step {min(unknown)}, which gave no value")
    limits = [(metrics[step].ci_low, metrics[step].ci_high) for step in (before, after)]
    if any(low is not None and high is not None and low < threshold < high for low, high in limits):
        say(f"note: {threshold:g} is within a 95% interval, so other data may move the step")
