"""Choosing the points of long curves that the report keeps."""

import math
import statistics
from collections.abc import Sequence

from ckpteval.results.table import Curve, MetricRow, grouped


def most_per_curve(curves: Sequence[Curve], room: int) -> int | None:
    """Return the most points a curve may have, or None if all fit. Short curves stay whole."""
    lengths = sorted(len(curve.points) for curve in curves)
    for index, length in enumerate(lengths):
        if length > (share := room // (len(lengths) - index)):
            return share
        room -= length
    return None


def shared_steps(seeds: Sequence[Curve], most: int) -> set[int]:
    """Choose at most `most` steps for all the seeds of a setting, so that they can be averaged.

    The steps are cut into equal stretches. Each stretch keeps the step at which a seed lies
    furthest above its own median there, and the step at which one lies furthest below.
    """
    steps = sorted({point.step for curve in seeds for point in curve.points})
    count = max(1, (most - 2) // 2)
    stretch_of = {step: index * count // len(steps) for index, step in enumerate(steps)}
    deviations: dict[int, list[tuple[float, int]]] = {}
    for curve in seeds:
        for stretch, points in grouped(_finite(curve), lambda p: stretch_of[p.step]).items():
            median = statistics.median(point.value for point in points)
            deviations.setdefault(stretch, []).extend((p.value - median, p.step) for p in points)
    extremes = (pick(each)[1] for each in deviations.values() for pick in (min, max))
    return {steps[0], steps[-1], *extremes}


def landmarks(curve: Curve) -> set[int]:
    """The steps that a curve always keeps: its ends, its extremes, and where it overflows."""
    by_value = sorted(_finite(curve), key=lambda point: point.value)
    overflows = [point for point in curve.points if not math.isfinite(point.value)]
    ends = (curve.points[0], curve.points[-1], *by_value[:1], *by_value[-1:])
    return {point.step for point in (*ends, *curve.ranked[:1], *overflows[:1])}


def _finite(curve: Curve) -> list[MetricRow]:
    return [point for point in curve.points if math.isfinite(point.value)]
