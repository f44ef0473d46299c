"""The race's method, in seeded simulations. With -s they print the figures of the docs."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from ckpteval.tasks import racing
from ckpteval.tasks.paired import Contributions
from ckpteval.tasks.racing import Leaders, coarse_to_fine, sample_of, sample_sizes, tied_with

# The true accuracy, from the share of training that is done.
CURVES = {
    "rising": lambda x: 0.3 + 0.3 * x,
    "rising, as a logarithm": lambda x: 0.3 + 0.3 * np.log1p(9 * x) / np.log(10),
    "overfitting": lambda x: 0.6 - np.where(x < 0.4, 0.3 * (x / 0.4 - 1) ** 2, 0.25 * (x - 0.4)),
    "flat": lambda x: 0.5 + 0 * x,
}


def simulated(rng, accuracies, examples, right_or_wrong):
    """Each example has a difficulty, and each checkpoint its own luck, a tenth of the variance.

    Two equal checkpoints then disagree on 14% of the examples. The other scores are skewed.
    """
    luck = rng.standard_normal((len(accuracies), examples), np.float32)
    hardness = 0.9**0.5 * rng.standard_normal(examples, np.float32) + 0.1**0.5 * luck
    margin = scipy.stats.norm.ppf(accuracies)[:, None] - hardness
    return 1.0 * (margin > 0) if right_or_wrong else -np.exp(-margin)


def race(scores, right_or_wrong):
    """Return the tied steps, and the share of the examples that was scored."""
    checkpoints, total = scores.shape
    samples = {size: np.array(sample_of(size, total)) for size in sample_sizes(total)}
    order = coarse_to_fine(range(checkpoints))
    leaders, finished, cost = Leaders(1, order, list(samples)), {}, 0
    for step in order:
        own = {}
        for size, sample in samples.items():
            own[size] = Contributions(scores[step, sample], right_or_wrong)
            leaders.enter(step, size, own[size])
            if leaders.drop(step, own):
                break
        else:
            finished[step], size = Contributions(scores[step], right_or_wrong), total
        cost += size
    best = max(finished.values(), key=lambda each: each.mean)
    return tied_with(best, finished, checkpoints), cost / scores.size


def trials(curve, checkpoints, examples, number, right_or_wrong=True):
    rng, accuracies = np.random.default_rng(0), CURVES[curve](np.linspace(0, 1, checkpoints))
    found, costs = [], []
    for _ in range(number):
        tied, cost = race(simulated(rng, accuracies, examples, right_or_wrong), right_or_wrong)
        # Among equals, any one may be the best by a hair, so each of them counts.
        found.append(np.isin(np.flatnonzero(accuracies == accuracies.max()), tied).mean())
        costs.append(cost)
    kind = "right or wrong" if right_or_wrong else "skewed"
    print(f"\n{curve}, {kind}: best kept {np.mean(found):.1%}, cost {np.mean(costs):.1%}")
    return np.mean(found), np.mean(costs)


@pytest.mark.parametrize("right_or_wrong", [True, False])
def test_the_best_of_a_few_equals_is_kept(right_or_wrong):
    assert trials("flat", 3, 2000, 300, right_or_wrong)[0] >= 0.95


def test_a_rising_curve_is_cheap():
    found, cost = trials("rising", 100, 10_000, 5)
    assert found == 1
    assert cost <= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("curve", CURVES)
def test_100_checkpoints_on_10000_examples(curve):
    found, cost = trials(curve, 100, 10_000, 100)
    assert found >= 0.95
    assert cost <= 0.2 or not curve.startswith("rising")


@pytest.mark.parametrize("step", [0, 2, 5])
def test_a_checkpoints_tests_together_risk_four_percent(step, monkeypatch):
    """Bisect for the level of each test that could drop it. Only the worse side counts."""
    sizes = [32, 64, 128]

    def level(rival, size):
        leaders, own = Leaders(1, range(6), sizes), {size: Contributions(np.zeros(size))}
        leaders.enter(rival, size, Contributions(np.ones(size)))

        def is_dropped(p):
            monkeypatch.setattr(racing, "p_value", lambda *_: p)
            return 0.5 - (leaders.drop(step, own) is None)

        return scipy.optimize.bisect(is_dropped, 0, 1, xtol=1e-9)

    levels = [level(rival, size) for rival in range(6) if rival != step for size in sizes]
    assert sum(levels) / 2 == pytest.approx(0.04)


def test_the_final_test_risks_one_percent():
    def is_tied(lost):
        best = Contributions(1.0 * (np.arange(50) < lost), True)
        return tied_with(best, {1: Contributions(np.zeros(50), True)}, 11) == [1]

    # Losing n of n flips has a chance of 1 / 2**n, and there are ten rivals.
    assert 1 / 2**10 < 0.01 / 10 < 1 / 2**9
    assert is_tied(9) and not is_tied(10)


def test_two_checkpoints_never_drop_each_other():
    leaders, rng = Leaders(-1, [0, 1], [32, 64]), np.random.default_rng(0)
    first = {32: Contributions(rng.normal(0, 1, 32)), 64: Contributions(rng.normal(9, 1, 64))}
    second = {32: Contributions(rng.normal(9, 1, 32)), 64: Contributions(rng.normal(0, 1, 64))}
    for step, own in enumerate([first, second]):
        for size, scores in own.items():
            leaders.enter(step, size, scores)
    assert leaders.drop(0, first).leader == 1
    assert leaders.drop(1, second) is None


def test_samples_are_nested_and_every_checkpoint_has_one_turn():
    assert sample_sizes(200) == [32, 64, 128]
    assert sample_sizes(42) == []
    samples = [set(sample_of(size, 1000)) for size in sample_sizes(1000)]
    assert all(small < large for small, large in itertools.pairwise(samples))
    assert max(samples[0]) > 500  # data is often sorted, so the first rows would not do
    assert coarse_to_fine(range(1, 9)) == [8, 4, 6, 2, 7, 3, 5, 1]
    for length in range(1, 70):
        assert sorted(coarse_to_fine(range(length))) == list(range(length))
