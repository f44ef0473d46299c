"""Comparing generated text with its right answers."""

import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal

from rapidfuzz.distance import LCSseq, Levenshtein

from ckpteval.core.records import Metric
from ckpteval.tasks import estimates

MetricName = Literal["exact_match", "f1", "rouge_l", "bleu", "chrf", "wer", "cer"]
Normalization = Literal["number", "lowercase", "punctuation", "articles", "whitespace"]
Scorer = Callable[[list[str], list[list[str]]], tuple[Metric, list[Any]]]
"""From outputs and each one's targets to the metric and each example's part in it."""

SQUAD: tuple[Normalization, ...] = ("lowercase", "punctuation", "articles", "whitespace")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_STEPS: dict[Normalization, Callable[[str], str]] = {
    "number": lambda text: re.sub(r"[,$]", "", text).strip().removesuffix("."),
    "lowercase": str.lower,
    "punctuation": lambda text: text.translate(_NO_PUNCTUATION),
    "articles": lambda text: re.sub(r"\b(a|an|the)\b", " ", text),
    "whitespace": lambda text: " ".join(text.split()),
}


def normalize(text: str, steps: Collection[Normalization]) -> str:
    for name, step in _STEPS.items():
        if name in steps:
            text = step(text)
    return text.strip()


def _f_measure(shared: int, output: Sequence[str], target: Sequence[str]) -> float:
    return 2 * shared / (len(output) + len(target)) if shared else 0.0


def _f1(output: str, target: str) -> float:
    ours, theirs = normalize(output, SQUAD).split(), normalize(target, SQUAD).split()
    if not ours or not theirs:
        return float(bool(output) and ours == theirs)
    return _f_measure((Counter(ours) & Counter(theirs)).total(), ours, theirs)


def _rouge_l(output: str, target: str) -> float:
    ours, theirs = (re.findall(r"[^\W_]+", text.lower()) for text in (output, target))
    return _f_measure(LCSseq.similarity(ours, theirs), ours, theirs)


def _best(
    compare: Callable[[str, str], float],
    summarise: Callable[[Sequence[float]], Metric],
    outputs: list[str],
    targets: list[list[str]],
) -> tuple[Metric, list[Any]]:
    pairs = zip(outputs, targets, strict=True)
    scores = [max(compare(output, target) for target in options) for output, options in pairs]
    return summarise(scores), scores


def _error_rate(
    units: Callable[[str], Sequence[str]], outputs: list[str], targets: list[list[str]]
) -> tuple[Metric, list[Any]]:
    counts = [
        min([Levenshtein.distance(units(output), units(t)), len(units(t))] for t in options)
        for output, options in zip(outputs, targets, strict=True)
    ]
    edits, lengths = zip(*counts, strict=True)
    return estimates.ratio(edits, lengths), counts


def _sacrebleu(name: str, outputs: list[str], targets: list[list[str]]) -> tuple[Metric, list[Any]]:
    most = max(map(len, targets))
    streams = [
        [options[i] if i < len(options) else None for options in targets] for i in range(most)
    ]
    # This is what sacrebleu's own significance tests resample.
    counts = estimates.sacrebleu_metric(name)._extract_corpus_statistics(outputs, streams)
    return estimates.corpus(name, counts), counts


SCORERS: dict[MetricName, Scorer] = {
    "exact_match": partial(
        _best, lambda output, target: int(bool(output) and output == target), estimates.proportion
    ),
    "f1": partial(_best, _f1, estimates.mean),
    "rouge_l": partial(_best, _rouge_l, estimates.mean),
    "bleu": partial(_sacrebleu, "bleu"),
    "chrf": partial(_sacrebleu, "chrf"),
    "wer": partial(_error_rate, str.split),
    "cer": partial(_error_rate, list),
}
