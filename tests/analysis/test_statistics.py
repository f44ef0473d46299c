"""Against SciPy, and against a known truth in seeded simulations."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from ckpteval.tasks import estimates, paired
from ckpteval.tasks.estimates import FORMULAS
from ckpteval.tasks.paired import Contributions


def of(formula, *columns):
    return Contributions.of(formula, np.column_stack(columns).astype(float))


def flipped(gained, lost, n):
    same = [1] * (n - gained - lost)
    before, after = [0] * gained + [1] * lost + same, [1] * gained + [0] * lost + same
    return of("proportion", before), of("proportion", after)


@pytest.mark.parametrize(("gained", "lost"), [(0, 1), (5, 5), (12, 3), (3, 12), (0, 40), (70, 30)])
def test_mcnemar_equals_scipy(gained, lost):
    expected = scipy.stats.binomtest(gained, gained + lost).pvalue
    assert paired.p_value(*flipped(gained, lost, 100)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("gained", "lost"), [(12, 3), (1, 30), (4, 4)])
def test_the_score_interval_ends_where_the_score_test_rejects(gained, lost):
    """The restricted likelihood is maximised here by search, and there in closed form."""
    n = 100
    for end, z in zip(paired.interval(*flipped(gained, lost, n)), (1.96, -1.96), strict=True):

        def misfit(q, end=end):
            shares = [q + end, q, 1 - 2 * q - end]
            return -scipy.stats.multinomial.logpmf([gained, lost, n - gained - lost], n, shares)

        bounds, exact = (max(0, -end), (1 - end) / 2), {"xatol": 1e-9}
        q = scipy.optimize.minimize_scalar(misfit, bounds=bounds, options=exact).x
        score = (gained - lost - n * end) / math.sqrt(n * (2 * q + end * (1 - end)))
        assert score == pytest.approx(z, abs=1e-3)


@pytest.mark.parametrize("n", [2, 3, 10, 100_000])
def test_the_score_interval_holds_at_the_extremes(n):
    for gained, lost in itertools.product((0, 1, n // 2, n - 1, n), repeat=2):
        if gained + lost <= n:
            low, high = paired.interval(*flipped(gained, lost, n))
            assert -1 <= low <= (gained - lost) / n <= high <= 1
            assert high - low > 1 / n
    assert paired.p_value(*flipped(0, 0, n)) == 1


@pytest.mark.parametrize("n", [2, 5, 300])
def test_means_equal_scipys_paired_test(n):
    a, noise = np.random.default_rng(n).normal(size=(2, n))
    b = a + 0.3 * noise + 0.04
    expected = scipy.stats.ttest_rel(b, a)
    assert paired.p_value(of("mean", a), of("mean", b)) == pytest.approx(expected.pvalue)
    assert paired.interval(of("mean", a), of("mean", b)) == pytest.approx(
        expected.confidence_interval()
    )


def test_scores_without_spread():
    same, shifted = of("mean", [1.5, 2.5]), of("mean", [2.5, 3.5])
    assert (paired.p_value(same, same), paired.interval(same, same)) == (1, (0, 0))
    assert (paired.p_value(same, shifted), paired.interval(same, shifted)) == (0, (1, 1))
    assert paired.interval(*[of("exp_mean", [1.5, 2.5])] * 2) == (0, 0)


def test_perplexities_that_overflow_are_still_tested():
    a, b = np.random.default_rng(0).normal([[1000], [2]], 1, (2, 20))
    assert paired.p_value(of("exp_mean", a), of("exp_mean", b)) == pytest.approx(
        scipy.stats.ttest_rel(a, b).pvalue
    )


# Each gives two checkpoints' terms for n examples. With no gap, the two are equally good.


def answers(rng, n, gap):
    ease = rng.normal(size=n)
    return [(ease + rng.normal(0, 0.6, n) + shift > -0.3)[:, None] for shift in (0, gap)]


def scores(rng, n, gap):
    ease = rng.gamma(4, 0.5, n)
    return [(ease + rng.normal(0, 0.3, n) + shift)[:, None] for shift in (0, gap)]


def losses(rng, n, gap):
    tokens, ease = rng.integers(5, 200, n), rng.gamma(9, 0.3, n)
    return [np.c_[tokens * (ease + rng.normal(shift, 0.1, n)), tokens] for shift in (0, gap)]


def labels(rng, n, gap):
    truth = rng.choice(4, n, p=[0.4, 0.3, 0.2, 0.1])
    knows = answers(rng, n, gap)
    return [np.c_[truth, np.where(each[:, 0], truth, rng.integers(4, size=n))] for each in knows]


def ngrams(rng, n, gap):
    length, ease = rng.integers(8, 30, n), rng.uniform(0.3, 0.7, n)
    totals = length[:, None] - np.arange(4)
    shares = [(ease[:, None] + shift / 4) ** np.arange(1, 5) for shift in (0, gap)]
    return [np.c_[length, length + 1, rng.binomial(totals, each), totals] for each in shares]


def estimate(formula, terms):
    if formula.startswith("exp_"):
        return estimates.exponential(estimate(formula.removeprefix("exp_"), terms))
    if formula in ("proportion", "mean", "ratio"):
        return getattr(estimates, formula)(*terms.T.tolist())
    return estimates.corpus(formula, terms)


KINDS = pytest.mark.parametrize(
    ("formula", "draw"),
    [
        ("proportion", answers),
        ("mean", scores),
        ("ratio", losses),
        ("exp_mean", scores),
        ("exp_ratio", losses),
        pytest.param("macro_f1", labels, marks=pytest.mark.slow),
        pytest.param("bleu", ngrams, marks=pytest.mark.slow),
    ],
)
TRIALS, EXAMPLES = 1500, 200


def simulate(draw, gap, n=EXAMPLES, trials=TRIALS):
    rng = np.random.default_rng(0)
    return ([terms.astype(float) for terms in draw(rng, n, gap)] for _ in range(trials))


@KINDS
def test_intervals_cover_the_truth(formula, draw, monkeypatch):
    monkeypatch.setattr(paired, "_DRAWS", 4000)
    true_a, true_b = map(FORMULAS[formula], next(simulate(draw, 0.3, n=1_000_000)))
    single = difference = 0
    for a, b in simulate(draw, 0.3):
        metric = estimate(formula, a)
        single += metric.ci_low <= true_a <= metric.ci_high
        low, high = paired.interval(Contributions.of(formula, a), Contributions.of(formula, b))
        difference += low <= true_b - true_a <= high
    print(f"{formula}: {single / TRIALS:.1%} of values, {difference / TRIALS:.1%} of differences")
    assert 0.93 <= single / TRIALS <= 0.97
    assert 0.93 <= difference / TRIALS <= 0.97


@KINDS
def test_equal_checkpoints_are_seldom_called_different(formula, draw):
    pairs = ([Contributions.of(formula, terms) for terms in pair] for pair in simulate(draw, 0))
    share = np.mean([paired.p_value(*pair) < 0.05 for pair in pairs])
    print(f"{formula}: {share:.1%} called different")
    assert 0.02 <= share <= 0.062


@pytest.mark.parametrize(
    ("formula", "draw"),
    [("ratio", losses), ("exp_ratio", losses), ("macro_f1", labels), ("bleu", ngrams)],
)
def test_corpus_intervals_match_scipys_paired_bootstrap(formula, draw):
    a, b = next(simulate(draw, 0.1, n=400))

    def difference(rows):
        return FORMULAS[formula](b[rows]) - FORMULAS[formula](a[rows])

    expected = scipy.stats.bootstrap(
        (np.arange(400),), difference, n_resamples=2000, method="percentile", rng=0
    )
    found = paired.interval(Contributions.of(formula, a), Contributions.of(formula, b))
    assert found == pytest.approx(expected.confidence_interval, abs=0.35 * expected.standard_error)
