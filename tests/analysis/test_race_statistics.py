"""The race's method, in seeded simulations. With -s they print the figures of the docs."""

import itertools

import numpy as np
import pytest
import scipy.stats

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
    leaders, finished, cost = Leaders(1, checkpoints, len(samples)), {}, 0
    for step in coarse_to_fine(range(checkpoints)):
        own = {}
        for size, sample in samples.items():
            own[size] = Contributions(scores[step, sample], right_or_wrong)
            leaders.enter(step, size, own[size])
            if leaders.drop(own):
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
        # Among equals, any one may be the best by a hair.
        found.append(rng.choice(np.flatnonzero(accuracies == accuracies.max())) in tied)
        costs.append(cost)
    kind = "right or wrong" if right_or_wrong else "skewed"
    print(f"\n{curve}, {kind}: best kept {np.mean(found):.1%}, cost {np.mean(costs):.1%}")
    return np.mean(found), np.mean(costs)


@pytest.mark.parametrize("right_or_wrong", [True, False])
def test_the_best_of_a_few_equals_is_kept(right_or_wrong):
    """The correction has the least to spare here."""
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
    assert cost <= 0.2 or curve != "rising"


def test_the_level_is_divided_among_rivals_and_rounds():
    def is_dropped(lost, checkpoints, rounds):
        leaders, own = Leaders(1, checkpoints, rounds), {32: Contributions(np.zeros(32), True)}
        leaders.enter(1, 32, Contributions(1.0 * (np.arange(32) < lost), True))
        leaders.enter(2, 32, own[32])
        return leaders.drop(own) is not None

    # Losing n of n flips has p = 2 / 2**n.
    for checkpoints, rounds, needed in [(2, 1, 6), (11, 1, 9), (11, 8, 12)]:
        assert 2 / 2**needed < 0.05 / (checkpoints - 1) / rounds < 4 / 2**needed
        assert is_dropped(needed, checkpoints, rounds)
        assert not is_dropped(needed - 1, checkpoints, rounds)


def test_two_checkpoints_never_drop_each_other():
    leaders, rng = Leaders(-1, 2, 2), np.random.default_rng(0)
    first = {32: Contributions(rng.normal(0, 1, 32)), 64: Contributions(rng.normal(9, 1, 64))}
    second = {32: Contributions(rng.normal(9, 1, 32)), 64: Contributions(rng.normal(0, 1, 64))}
    for step, own in enumerate([first, second]):
        for size, scores in own.items():
            leaders.enter(step, size, scores)
    assert leaders.drop(first).leader == 1
    assert leaders.drop(second) is None


def test_samples_are_nested_and_every_checkpoint_has_one_turn():
    assert sample_sizes(200) == [32, 64, 128]
    assert sample_sizes(42) == []
    samples = [set(sample_of(size, 1000)) for size in sample_sizes(1000)]
    assert all(small < large for small, large in itertools.pairwise(samples))
    assert max(samples[0]) > 500  # data is often sorted, so the first rows would not do
    assert coarse_to_fine(range(1, 9)) == [8, 4, 6, 2, 7, 3, 5, 1]
    for length in range(1, 70):
        assert sorted(coarse_to_fine(range(length))) == list(range(length))
