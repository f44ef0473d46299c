"""The metrics and their curves, as the page's data."""

from collections.abc import Mapping

from ckpteval.results.analysis.ranking import Ranking
from ckpteval.results.analysis.signal import Signal
from ckpteval.results.report.thinning import landmarks, most_per_curve, shared_steps
from ckpteval.results.report.values import Json, number
from ckpteval.results.table import Curve, MetricRow, MetricTable, grouped
from ckpteval.tasks.composite import Composite

_MOST_POINTS = 160_000
_MOST_CURVES = 15_000
_MOST_DROPS = 300


def curves_of(ranking: Ranking, ranked_by: str | None, best: Mapping[str, int | None]) -> Json:
    """`best` has each run's best step, in the order of the page's runs."""
    by_name = grouped(ranking.table.curves, lambda curve: curve.name)
    is_category = {n: bool(ranking.table.category_of(c[0].points[0])) for n, c in by_name.items()}
    names = sorted(by_name, key=lambda name: (name != ranked_by, is_category[name]))
    shown = names[: max(1, _MOST_CURVES // max(1, len(best)))]
    most = most_per_curve([curve for name in shown for curve in by_name[name]], _MOST_POINTS)
    references = grouped(ranking.table.reference_curves, lambda curve: curve.name)
    places = {run: place for place, run in enumerate(best)}
    metrics = []
    for name in shown:
        settings = grouped(by_name[name], lambda curve: ranking.settings[curve.run])
        lines = [
            {"run": places[curve.run], **line, **_signal(ranking.signals[curve])}
            for seeds in settings.values()
            for curve, line in zip(seeds, _lines(seeds, ranking, best, most), strict=True)
        ]
        metrics.append(
            _metric(ranking.table, by_name[name][0], references.get(name, [])) | {"curves": lines}
        )
    return {"metrics": metrics, "metricsLeftOut": len(names) - len(shown), "thinnedTo": most}


def _signal(signal: Signal) -> Json:
    return {} if signal.snr is None else {"signal": list(map(number, signal))}


def _metric(table: MetricTable, curve: Curve, references: list[Curve]) -> Json:
    direction, first = curve.direction, curve.points[0]
    task = table.config.tasks[first.stored_as[0]]
    whole, category = task.split_metric(curve.metric)
    return {
        "name": curve.name,
        "task": curve.task,
        "needs": sorted({row.stored_as[0] for row in first.stored_rows}),
        "formula": task.formula() if isinstance(task, Composite) else None,
        "examples": first.metric.n,
        "category": category,
        "categoryOf": category and f"{curve.task}/{whole}",
        "metric": curve.metric,
        "sign": direction and direction.sign,
        "inferred": bool(direction and direction.inferred),
        "references": [{"name": each.run, **_line(each.points)} for each in references],
    }


def _lines(
    seeds: list[Curve], ranking: Ranking, best: Mapping[str, int | None], most: int | None
) -> list[Json]:
    """The curves of one setting. The steps under `unshared` are left out of the seeds' mean."""
    if not most or all(len(curve.points) <= most for curve in seeds):
        return [_line(curve.points, curve.best) for curve in seeds]
    own = [landmarks(c) | _clearest_drops(c, ranking, most // 10) | {best[c.run]} for c in seeds]
    shared = shared_steps(seeds, most - max(map(len, own)) + 2)
    lines = []
    for curve, steps in zip(seeds, own, strict=True):
        is_short = len(curve.points) <= most
        points = [p for p in curve.points if is_short or p.step in shared or p.step in steps]
        unshared = [point.step for point in points if point.step not in shared]
        lines.append(_line(points, curve.best) | {"unshared": unshared})
    return lines


def _line(points: list[MetricRow], best: MetricRow | None = None) -> Json:
    line: Json = {
        "best": best and best.step,
        "steps": [point.step for point in points],
        "values": [number(point.value) for point in points],
    }
    if any(point.metric.ci_low is not None for point in points):
        line["lows"] = [number(point.metric.ci_low) for point in points]
        line["highs"] = [number(point.metric.ci_high) for point in points]
    return line


def _clearest_drops(curve: Curve, ranking: Ranking, most: int) -> set[int]:
    drops = ranking.significance[curve].drops if curve in ranking.significance else []
    clearest = sorted(drops, key=lambda drop: drop.p_value)[:most]
    return {point.step for drop in clearest for point in (drop.before, drop.after)}


def drops_of(ranking: Ranking) -> Json:
    drops = [(c, drop) for c, tested in ranking.significance.items() for drop in tested.drops]
    drops.sort(key=lambda each: each[1].p_value)
    rows = [
        {"run": curve.run, "metric": curve.name, "p": number(p_value), **_line([before, after])}
        for curve, (before, after, p_value) in drops[:_MOST_DROPS]
    ]
    return {"drops": rows, "dropCount": len(drops)}
