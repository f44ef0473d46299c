"""What the report shows, as JSON data. Every part has a limit, so that the file stays small."""

import math
from itertools import groupby
from typing import Any

from ckpteval import __version__
from ckpteval.core.errors import abridged, some_of
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus, State, outcomes_in, tally
from ckpteval.results.analysis.ranking import RankedRun, Ranking
from ckpteval.results.analysis.seeds import differing
from ckpteval.results.report.excerpts import excerpts_of
from ckpteval.results.table import Curve, MetricRow, grouped

Json = dict[str, Any]

_MOST_POINTS = 160_000
_MOST_CURVES = 15_000
_MOST_ARGUMENT_CELLS = 30_000
_MOST_DROPS = 300
_MOST_PROBLEMS = 50
_MOST_RANGES = 8
_PROBLEMS = (State.FAILED, State.LOST, State.STALE)


def content_of(store: Store, ranking: Ranking) -> Json:
    table = ranking.table
    config, statuses = table.config, table.statuses
    by_name = grouped(table.curves, lambda curve: curve.name)
    directed = (name for name, curves in by_name.items() if curves[0].direction)
    ranked_by = config.primary if ranking.runs_by(config.primary) else next(directed, None)
    ranked = {each.curve.run: each for each in ranking.runs_by(ranked_by)}
    runs = list(dict.fromkeys([*ranked, *(curve.run for curve in table.curves)]))
    best_steps = {run: ranked[run].best.step if run in ranked else None for run in runs}
    arguments = differing({run: table.arguments[run] for run in runs})
    arguments = arguments[: _MOST_ARGUMENT_CELLS // max(1, len(runs))]
    names = sorted(by_name, key=lambda name: name != ranked_by)
    shown = names[: max(1, _MOST_CURVES // max(1, len(runs)))]
    most = _most_per_curve([curve for name in shown for curve in by_name[name]])
    results = [result for status in statuses for result in status.results().values()]
    counts = tally(statuses)
    counts[State.PENDING] += counts.pop(State.RUNNING, 0)
    return {
        "title": store.output.absolute().name,
        "version": __version__,
        "newest": max((result.provenance.finished for result in results), default=None),
        "checkpoints": sum(bool(s.results()) and not s.run.is_reference for s in statuses),
        "counts": {state.value: counts[state] for state in State if counts[state]},
        "primary": config.primary,
        "rankedBy": ranked_by,
        "arguments": arguments,
        "runs": [_run(run, ranked.get(run), arguments, ranking) for run in runs],
        "metrics": [_metric(by_name[name], best_steps, ranking, most) for name in shown],
        "metricsLeftOut": len(names) - len(shown),
        "thinnedTo": most,
        "problems": _problems(statuses),
        **_drops(ranking),
        "samples": excerpts_of(store, statuses, best_steps) if config.report.samples else [],
    }


def _number(value: float | None, digits: int = 6) -> float | str | None:
    """Round a number for JSON. Infinity becomes a text that JavaScript converts back."""
    if value is None or math.isnan(value):
        return None
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return float(f"{value:.{digits}g}")


def _run(run: str, ranked: RankedRun | None, arguments: list[str], ranking: Ranking) -> Json:
    values = map(ranking.table.arguments[run].get, arguments)
    row: Json = {
        "name": run,
        "setting": ranking.settings[run],
        "arguments": [abridged(each, 80) if isinstance(each, str) else each for each in values],
    }
    if ranked:
        metric, tied = ranked.best.metric, ranking.significance[ranked.curve].tied
        row["best"] = {
            "rank": ranked.rank,
            "step": ranked.best.step,
            "value": _number(metric.value),
            "low": _number(metric.ci_low),
            "high": _number(metric.ci_high),
            "tied": _ranges(ranked.curve, set(tied)),
            "tiedCount": len(tied),
            "of": len(ranked.curve.points),
            "mean": _number(ranked.spread.mean),
            "std": _number(ranked.spread.std),
        }
    return row


def _ranges(curve: Curve, steps: set[int]) -> str:
    """Format the steps, writing neighbouring checkpoints as ranges."""
    groups = groupby((point.step for point in curve.points), key=steps.__contains__)
    stretches = [list(stretch) for is_among, stretch in groups if is_among]
    texts = [f"{s[0]}\N{EN DASH}{s[-1]}" if s[1:] else str(s[0]) for s in stretches]
    return some_of(texts, _MOST_RANGES)


def _most_per_curve(curves: list[Curve]) -> int | None:
    """Return the most points a curve may show, or None if all fit. Short curves stay whole."""
    room, lengths = _MOST_POINTS, sorted(len(curve.points) for curve in curves)
    for index, length in enumerate(lengths):
        if length > (share := room // (len(lengths) - index)):
            return share
        room -= length
    return None


def _metric(
    curves: list[Curve], best_steps: dict[str, int | None], ranking: Ranking, most: int | None
) -> Json:
    name, direction = curves[0].name, curves[0].direction
    references = (curve for curve in ranking.table.reference_curves if curve.name == name)
    lines = []
    for curve in curves:
        points = _thinned(curve, ranking, best_steps[curve.run], most)
        line: Json = {
            "run": curve.run,
            "best": curve.best and curve.best.step,
            "steps": [point.step for point in points],
            "values": [_number(point.value) for point in points],
        }
        if any(point.metric.ci_low is not None for point in points):
            line["lows"] = [_number(point.metric.ci_low, 5) for point in points]
            line["highs"] = [_number(point.metric.ci_high, 5) for point in points]
        lines.append(line)
    return {
        "name": name,
        "sign": direction and direction.sign,
        "inferred": bool(direction and direction.inferred),
        "references": [{"name": c.run, "value": _number(c.points[0].value)} for c in references],
        "curves": lines,
    }


def _thinned(
    curve: Curve, ranking: Ranking, chosen: int | None, most: int | None
) -> list[MetricRow]:
    """Keep evenly spaced points, the run's chosen step, the curve's best and its clearest drops."""
    if not most or len(curve.points) <= most:
        return curve.points
    drops = ranking.significance[curve].drops if curve in ranking.significance else []
    clearest = sorted(drops, key=lambda drop: drop.p_value)[: most // 10]
    kept = {curve.best, *(point for drop in clearest for point in (drop.before, drop.after))}
    # The stride is a power of two, so that seeds of different lengths keep the same steps.
    stride = 2 ** math.ceil(math.log2(len(curve.points) / max(1, most - len(kept))))
    kept.update(curve.points[::stride], curve.points[-1:])
    return [point for point in curve.points if point in kept or point.step == chosen]


def _drops(ranking: Ranking) -> Json:
    drops = [(c, drop) for c, tested in ranking.significance.items() for drop in tested.drops]
    drops.sort(key=lambda each: each[1].p_value)
    rows = [
        {
            "run": curve.run,
            "metric": curve.name,
            "steps": [before.step, after.step],
            "values": [_number(before.value), _number(after.value)],
            "p": _number(p_value, 2),
        }
        for curve, (before, after, p_value) in drops[:_MOST_DROPS]
    ]
    return {"drops": rows, "dropCount": len(drops)}


def _problems(statuses: list[CheckpointStatus]) -> list[Json]:
    """Return a row for each task, state and reason, with the checkpoints that it concerns."""
    rows = []
    for state in _PROBLEMS:
        groups = grouped(outcomes_in(statuses, state), lambda each: (each[1], each[2].reason))
        for (task, reason), own in list(groups.items())[:_MOST_PROBLEMS]:
            where, shown = some_of(status.label for status, _, _ in own), abridged(reason, 500)
            rows.append({"state": state, "task": task, "where": where, "reason": shown})
    return rows
