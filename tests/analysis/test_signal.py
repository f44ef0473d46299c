"""signal.csv."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from scored_runs import configure, save

from ckpteval.config.directions import Direction
from ckpteval.results.analysis.signal import Signal, signal_of
from ckpteval.results.table import Curve
from support.inprocess import evaluate


def of(values, sign=1):
    points = [SimpleNamespace(value=float(value)) for value in values]
    return signal_of(Curve("a", "t", "m", Direction(sign), points))


def test_a_planted_noisy_metric_comes_last_and_a_short_run_is_empty(project):
    rng, rise = np.random.default_rng(0), np.linspace(0, 1, 24)
    for step, x in enumerate(rise):
        jitter = rng.normal(0, [0.5, 0.002, 0.05])
        save(project, step, f1=x + jitter[0], loss=3 - x + jitter[1], acc=x + jitter[2])
    save(project, 1, "short", acc=1)
    configure(project)
    evaluate()
    *rows, short = project.table("signal")
    assert [row["metric"] for row in rows] == ["loss", "acc", "f1"]
    assert float(rows[0]["trend"]) == 1
    empty = dict.fromkeys(["noise", "signal", "snr", "trend"], "")
    assert list(short.items()) == [
        ("run", "short"),
        ("task", "t"),
        ("metric", "acc"),
        *empty.items(),
    ]


def test_the_figures_equal_their_definitions():
    values = np.random.default_rng(0).integers(0, 9, 40) + np.arange(40) // 4
    means = [values[i : i + 3].mean() for i in range(38)]
    noise, signal = np.diff(values[-10:]).std(ddof=1) / 2**0.5, max(means) - min(means)
    trend = scipy.stats.spearmanr(range(40), values).statistic
    assert of(values, sign=-1) == pytest.approx((noise, signal, signal / noise, -trend))


def test_pure_noise_gets_about_2_and_drift_is_not_noise():
    rng = np.random.default_rng(0)
    ratios = [of(rng.normal(size=40)).snr for _ in range(300)]
    assert 1.5 < np.median(ratios) < 2.5
    assert np.mean(np.less(ratios, 4)) > 0.9
    drifting = [of(np.arange(200) * 5 + rng.normal(size=200)).noise for _ in range(50)]
    assert np.mean(drifting) == pytest.approx(1, abs=0.06)


def test_constant_saturated_and_diverged_curves():
    assert of([3] * 9) == (0, 0, 0, 0)
    assert of([0, 0, 0, 1, 1, 1, 1, 1]).snr == np.inf
    assert of([np.inf, 1, 2, 3, 4, np.nan]) == Signal()
