"""Turns a row's generated outputs into its line of samples.jsonl, and the lines into metrics."""

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpteval.core.bounded import first_match
from ckpteval.core.errors import did_you_mean
from ckpteval.core.records import Metric
from ckpteval.tasks import estimates, math_answers
from ckpteval.tasks.base import Example, Sample
from ckpteval.tasks.requests import Generated
from ckpteval.tasks.scorer import deciding_metric
from ckpteval.tasks.text_metrics import TEXT_METRICS, Normalization, normalize
from ckpteval.tasks.votes import majority_at, pass_at

MATH = "math"
UNFINISHED = "unfinished_thinking"
VOTE = re.compile(r"(pass|maj)@([1-9]\d{0,8})")
LINE_FIELDS = frozenset(
    {"prompt", "targets", "truncated", "ended_by", "scores", "math_timed_out"}
    | {"output", "outputs", "prediction", "predictions"}
)
"""The fields of a line that are not metrics."""

Values = dict[str, Any]
"""One output's score for each metric."""


def checked_metric(name: str) -> str:
    if name not in (*TEXT_METRICS, MATH) and not VOTE.fullmatch(name):
        hint = did_you_mean(name, [*TEXT_METRICS, MATH, "pass@1", "maj@8"])
        raise ValueError(f'there is no metric "{name}"; {hint}')
    return name


def answer_after(thinking: str | None, output: str) -> str | None:
    if thinking is None:
        return output
    return output.rpartition(thinking)[2].lstrip() if thinking in output else None


@dataclass(frozen=True)
class Grader:
    compared: list[str]
    """The metrics that compare one output with the targets."""
    votes: list[str]
    """The pass@k and maj@k that are asked for."""
    thinking: str | None
    extract: str | None
    steps: Collection[Normalization]
    has_scorer: bool

    @property
    def names(self) -> list[str]:
        """All metrics but the scorer's own."""
        return [*self.compared, *self.votes, *[UNFINISHED] * (self.thinking is not None)]

    def targets(self, example: Example) -> list[str]:
        return [normalize(self._found(each, each), self.steps) for each in example["targets"]]

    def lines_with_scorer(
        self, rows: list[tuple[Example, list[Generated]]], given: list[list[Values]]
    ) -> list[Sample]:
        """`given` holds what the scorer returned for each output of each row."""
        names = dict.fromkeys(name for row in given for values in row for name in values)
        deciding = deciding_metric(names) if self.votes else None
        return [
            self.line(*row, [dict(names) | values for values in own], deciding)
            for row, own in zip(rows, given, strict=True)
        ]

    def line(
        self,
        example: Example,
        outputs: Sequence[Generated],
        of_scorer: Sequence[Values] = (),
        deciding: str | None = None,
    ) -> Sample:
        """Grade a row. With a scorer, the votes wait for its scores and the `deciding` metric."""
        answers = [answer_after(self.thinking, output.text) for output in outputs]
        predictions = [normalize(self._found(each or "", ""), self.steps) for each in answers]
        targets = self.targets(example)
        scores = [
            self._scores(example, answer, prediction, targets)
            for answer, prediction in zip(answers, predictions, strict=True)
        ]
        for own, more in zip(scores, of_scorer, strict=False):
            own |= more
        if not self.has_scorer:
            deciding = MATH if MATH in self.compared else "exact_match"
        votes = self._votes(answers, predictions, scores, deciding) if deciding else {}
        line: Sample = {"prompt": example["prompt"]}
        if len(outputs) == 1:
            text, truncated, ended_by = outputs[0]
            line |= {"output": text, "prediction": predictions[0], "targets": targets}
            line |= {"truncated": truncated} | ({"ended_by": ended_by} if ended_by else {})
            return line | scores[0] | votes
        texts, cut, ends = map(list, zip(*outputs, strict=True))
        line |= {"outputs": texts, "predictions": predictions, "targets": targets}
        line |= {"truncated": any(cut), "ended_by": ends, "scores": scores}
        names = (name for name in scores[0] if name not in LINE_FIELDS)
        return line | {name: _mean([own[name] for own in scores]) for name in names} | votes

    def metrics(self, lines: list[Sample]) -> dict[str, Metric]:
        """Compute each metric that the lines have. The row is the unit, whatever its samples."""
        metrics = {}
        for name in (each for each in lines[0] if each not in LINE_FIELDS):
            values = [line[name] for line in lines]
            if name in self.compared and name not in ("exact_match", MATH):
                metrics[name] = TEXT_METRICS[name].summarize(values)
            elif any(value is not None for value in values):
                mean = estimates.of_rows(values)  # a scorer's numbers may have any range
                metrics[name] = estimates.as_share(mean) if name in self.names else mean
        return metrics

    def _found(self, text: str, unmatched: str) -> str:
        """Apply `extract`. A target that it does not match may be a bare answer."""
        found = text if self.extract is None else first_match(self.extract, text, "extract")
        return unmatched if found is None else found

    def _scores(
        self, example: Example, answer: str | None, prediction: str, targets: list[str]
    ) -> Values:
        of_text = (name for name in self.compared if name != MATH)
        scores = {name: TEXT_METRICS[name].score(prediction, targets) for name in of_text}
        if MATH in self.compared:
            formula = self._formula(answer)
            golds = (math_answers.as_target(self._found(t, t)) for t in example["targets"])
            equal = [math_answers.are_equal(gold, formula) for gold in golds if formula]
            scores |= {MATH: int(any(equal))} | ({"math_timed_out": True} if None in equal else {})
        return scores | ({} if self.thinking is None else {UNFINISHED: int(answer is None)})

    def _formula(self, answer: str | None) -> str:
        return math_answers.as_answer(self._found(answer or "", "")).strip()

    def _votes(
        self, answers: list[str | None], predictions: list[str], scores: list[Values], deciding: str
    ) -> dict[str, float | None]:
        """Compute pass@k and maj@k over the scored outputs. Unfinished thinking is wrong."""
        if not self.votes:
            return {}
        graded = [i for i, a in enumerate(answers) if a is None or scores[i][deciding] is not None]
        right = [answers[i] is not None and scores[i][deciding] >= 1 for i in graded]
        ballots: Sequence[Hashable] = [predictions[i] or None for i in graded]
        if MATH in self.compared and any(name.startswith("maj") for name in self.votes):
            usable = (None if "math_timed_out" in scores[i] else answers[i] for i in graded)
            ballots = _merged(list(map(self._formula, usable)))
        votes: dict[str, float | None] = {}
        for name in self.votes:
            kind, _, number = name.partition("@")
            if (k := int(number)) > len(graded):
                votes[name] = None
            elif kind == "pass":
                votes[name] = pass_at(k, right)
            else:
                votes[name] = majority_at(k, ballots, right)
        return votes


def _merged(formulas: list[str]) -> list[str | None]:
    """Replace each formula by the first that equals it, or by None if it holds no answer."""
    firsts: list[str] = []
    ballots: list[str | None] = []
    for formula in formulas:
        if not (formula and math_answers.are_equal(formula, formula)):
            ballots.append(None)
            continue
        first = next((each for each in firsts if math_answers.are_equal(each, formula)), None)
        firsts += [formula] * (first is None)
        ballots.append(first or formula)
    return ballots


def _mean(values: list[Any]) -> Any:
    """Average the outputs' scores, leaving out None. BLEU's and WER's are lists of counts."""
    scored = [value for value in values if value is not None]
    return np.mean(scored, axis=0).tolist() if scored else None
