"""pass@k and maj@k against brute force, and the coverage of their intervals."""

from collections import Counter
from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpteval.tasks import estimates
from ckpteval.tasks.votes import majority_at, pass_at

TRIALS, ROWS, SAMPLES = 1500, 200, 8
ANSWERS = ("right", "near", "far", None)
# Each kind of question's chances of the four answers. Most are nearly always right, or wrong.
KINDS = np.array(
    [
        [0.95, 0.03, 0.01, 0.01],
        [0.5, 0.3, 0.1, 0.1],
        [0.2, 0.5, 0.2, 0.1],
        [0.02, 0.6, 0.3, 0.08],
        [0.0, 0.4, 0.3, 0.3],
    ]
)


def credit(answers):
    """One vote, by the definition: the commonest answers share it."""
    votes = Counter(answer for answer in answers if answer is not None)
    winners = [answer for answer in votes if votes[answer] == max(votes.values())]
    return 1 / len(winners) if "right" in winners else 0


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*ANSWERS, "other"]), min_size=1, max_size=9))
def test_the_estimates_are_the_means_over_all_subsets(answers):
    right = [answer == "right" for answer in answers]
    for k in range(1, len(answers) + 1):
        subsets = list(combinations(answers, k))
        assert pass_at(k, right) == pytest.approx(fmean("right" in each for each in subsets))
        assert majority_at(k, answers, right) == pytest.approx(fmean(map(credit, subsets)))


def expected(score, k):
    """The true value: the mean score of k fresh samples, over the kinds of question."""
    draws = list(product(range(len(ANSWERS)), repeat=k))
    scores = [score([ANSWERS[i] for i in draw]) for draw in draws]
    return fmean(KINDS[:, draws].prod(axis=2) @ scores)


@pytest.mark.parametrize("name", ["pass@1", "pass@4", "pass@8", "maj@4", "maj@8"])
def test_intervals_cover_the_truth(name):
    kind, k = name.split("@")[0], int(name.split("@")[1])
    truth = np.mean(1 - (1 - KINDS[:, 0]) ** k) if kind == "pass" else expected(credit, k)
    rng = np.random.default_rng(0)
    counts = rng.multinomial(SAMPLES, KINDS[rng.integers(len(KINDS), size=TRIALS * ROWS)])
    codes = counts @ (SAMPLES + 1) ** np.arange(len(ANSWERS))
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)

    def estimate(row):
        answers = list(Counter(dict(zip(ANSWERS, row, strict=True))).elements())
        right = [answer == "right" for answer in answers]
        return pass_at(k, right) if kind == "pass" else majority_at(k, answers, right)

    values = np.array([estimate(row) for row in counts[firsts].tolist()])[places]
    metrics = map(estimates.of_rows, values.reshape(TRIALS, ROWS).tolist())
    covered = fmean(each.ci_low <= truth <= each.ci_high for each in metrics)
    print(f"{name}: {covered:.1%} of intervals cover the truth")
    assert 0.93 <= covered <= 0.97
    assert values.mean() == pytest.approx(truth, abs=0.003)
