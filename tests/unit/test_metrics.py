import math

import numpy as np
import pytest
import sacrebleu
import scipy.stats
from rouge_score.rouge_scorer import RougeScorer

from ckpteval.tasks import estimates
from ckpteval.tasks.generation import Generation
from ckpteval.tasks.requests import Generated

OUTPUTS = ["The cat sat on a mat.", " Paris ", "it is four, I think", ""]
TARGETS = [
    ["the cat sat on the mat", "A cat sat."],
    ["Paris"],
    ["Four", "it is 4"],
    ["nothing here"],
]


def scores(outputs=OUTPUTS, targets=TARGETS, **settings):
    task = Generation(type="generation", data="", prompt="", targets="t", **settings)
    examples = [{"prompt": "", "targets": each} for each in targets]
    pairs = zip(examples, outputs, strict=True)
    result = task.summarize(examples, [task.score(e, [Generated(t, False)]) for e, t in pairs])
    return {name: metric.value for name, metric in result.metrics.items()}


def test_text_metrics_equal_their_references():
    ours = scores(metrics=["f1", "rouge_l", "bleu", "chrf"])
    pairs = list(zip(OUTPUTS, TARGETS, strict=True))
    rouge = RougeScorer(["rougeL"])
    streams = [[each[0] for each in TARGETS], [each[-1] for each in TARGETS]]
    assert ours == pytest.approx(
        {
            "exact_match": 0.25,
            "f1": np.mean([1, 1, 2 * 2 / (5 + 3), 0]),  # the third shares "it is"
            "rouge_l": np.mean([rouge.score_multi(ts, o)["rougeL"].fmeasure for o, ts in pairs]),
            "bleu": sacrebleu.corpus_bleu(OUTPUTS, streams).score,
            "chrf": sacrebleu.corpus_chrf(OUTPUTS, streams).score,
        }
    )


def test_error_rates_are_over_the_corpus():
    ours = scores(["sitting", "a b c"], [["kitten"], ["a c"]], metrics=["wer", "cer"])
    assert (ours["wer"], ours["cer"]) == pytest.approx(((1 + 1) / (1 + 2), (3 + 2) / (6 + 3)))


def test_extract_and_normalize():
    outputs, targets = ["so #### 1,200.", "1200", "#### 5"], [["#### 1200"], ["#### 1200"], ["5"]]
    assert (
        scores(outputs, targets, extract=r"#### (\S+)", normalize=["number"])["exact_match"]
        == 2 / 3
    )
    assert scores(["The  Cat!"], [["cat"]], normalize=True)["exact_match"] == 1


@pytest.mark.parametrize("n", [2, 3, 4, 5, 8, 30, 500])
def test_estimates_equal_scipy(n):
    values = np.random.default_rng(n).normal(size=n)
    mean = estimates.mean(values.tolist())
    assert mean.stderr == pytest.approx(scipy.stats.sem(values))
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert mean.ci_high - mean.ci_low == pytest.approx(high - low, rel=2e-3)
    hits = (values > 0).tolist()
    share = estimates.proportion(hits)
    wilson = scipy.stats.binomtest(sum(hits), n).proportion_ci(method="wilson")
    assert (share.ci_low, share.ci_high) == pytest.approx(wilson)


def test_error_of_a_ratio_matches_a_bootstrap():
    generator = np.random.default_rng(0)
    tokens = generator.integers(5, 200, 400)
    nats = tokens * generator.normal(3, 0.5, 400)
    resampled = scipy.stats.bootstrap(
        (nats, tokens),
        lambda a, b: a.sum() / b.sum(),
        paired=True,
        n_resamples=2000,
        method="basic",
        rng=0,
    )
    assert estimates.ratio(nats.tolist(), tokens.tolist()).stderr == pytest.approx(
        resampled.standard_error, rel=0.1
    )


def test_one_example_has_no_error_and_overflow_is_inf():
    assert estimates.mean([1.0]).stderr is None
    assert estimates.exponential(estimates.mean([1000.0, 1001.0])).value == math.inf
