"""Which metrics can tell a run's checkpoints apart. docs/statistics.md defines the figures."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpteval.results.table import Curve

FEWEST_CHECKPOINTS = 5
_SMOOTHED_OVER = 3


class Signal(NamedTuple):
    """All four are None for a curve with too few checkpoints."""

    noise: float | None = None
    """How much the metric jitters between neighbouring late checkpoints, in its own units."""
    signal: float | None = None
    """How far the smoothed curve moves over the whole run, in the same units."""
    snr: float | None = None
    trend: float | None = None
    """From 1, if every checkpoint is better than the one before, to -1."""


def signal_of(curve: Curve) -> Signal:
    values = np.array([point.value for point in curve.points if math.isfinite(point.value)])
    if len(values) < FEWEST_CHECKPOINTS:
        return Signal()
    if values.min() == values.max():
        return Signal(0.0, 0.0, 0.0, 0.0)
    late = values[-max(FEWEST_CHECKPOINTS, len(values) // 4) :]
    # The spread of the changes leaves out a steady drift. Each change has two checkpoints' noise.
    noise = math.hypot(*(np.diff(late) - np.diff(late).mean())) / math.sqrt(2 * (len(late) - 2))
    signal = float(np.ptp(np.convolve(values, np.ones(_SMOOTHED_OVER) / _SMOOTHED_OVER, "valid")))
    sign = curve.direction.sign if curve.direction else 1
    return Signal(noise, signal, signal / noise if noise else math.inf, sign * _spearman(values))


def _spearman(values: NDArray[np.float64]) -> float:
    """The rank correlation of the values with their order. Importing SciPy's takes a second."""
    _, place, equals = np.unique(values, return_inverse=True, return_counts=True)
    middle = (len(values) - 1) / 2
    ranks = (np.cumsum(equals) - (equals + 1) / 2)[place] - middle
    order = np.arange(len(values)) - middle
    return float(ranks @ order) / math.sqrt((ranks @ ranks) * (order @ order))
