"""Comparing generated text with its right answers."""

import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from rapidfuzz.distance import LCSseq, Levenshtein

from ckpteval.core.records import Metric
from ckpteval.tasks import estimates

Normalization = Literal["number", "lowercase", "punctuation", "articles", "whitespace"]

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


def _exact_match(output: str, target: str) -> int:
    return int(bool(output) and output == target)


def _best(compare: Callable[[str, str], float], output: str, targets: list[str]) -> float:
    return max(compare(output, target) for target in targets)


def _edits(units: Callable[[str], Sequence[str]], output: str, targets: list[str]) -> list[int]:
    """Return the edit distance to the nearest target, and that target's length."""
    return min([Levenshtein.distance(units(output), units(t)), len(units(t))] for t in targets)


def _error_rate(edits: list[list[int]]) -> Metric:
    return estimates.ratio(*zip(*edits, strict=True))


def _ngram_counts(name: str, output: str, targets: list[str]) -> Any:
    """Return the counts that sacrebleu sums over a corpus, and that its own tests resample."""
    references = [[target] for target in targets]
    return estimates.sacrebleu_metric(name)._extract_corpus_statistics([output], references)[0]


class TextMetric(NamedTuple):
    score: Callable[[str, list[str]], Any]
    summarize: Callable[[list[Any]], Metric]


TEXT_METRICS: dict[str, TextMetric] = {
    "exact_match": TextMetric(partial(_best, _exact_match), estimates.proportion),
    "f1": TextMetric(partial(_best, _f1), estimates.mean),
    "rouge_l": TextMetric(partial(_best, _rouge_l), estimates.mean),
    "bleu": TextMetric(partial(_ngram_counts, "bleu"), partial(estimates.corpus, "bleu")),
    "chrf": TextMetric(partial(_ngram_counts, "chrf"), partial(estimates.corpus, "chrf")),
    "wer": TextMetric(partial(_edits, str.split), _error_rate),
    "cer": TextMetric(partial(_edits, list), _error_rate),
}
