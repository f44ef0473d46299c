"""Checks that a fast path gives the same log-probabilities as a plain forward pass.

In float32 the two usually agree closely. In half precision, rounding alone can move a token's
log-probability by more than a wrong mask would. So in half precision, or if they do not agree
closely, two things must hold:

- The difference is no larger than the model's own rounding error, which is measured against a
  plain pass in higher precision.
- Run again in that higher precision, on a few short sequences, the fast path agrees closely.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ckpteval.core.errors import UserError
from ckpteval.worker.engine import plain
from ckpteval.worker.engine.attention import Unsupported
from ckpteval.worker.engine.budget import Budget, OutOfMemory
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.precision import WIDER, HigherPrecision
from ckpteval.worker.engine.sampling import require_finite
from ckpteval.worker.engine.spans import Span

log = logging.getLogger(__name__)

ScoredSpan = tuple[Span, Sequence[float]]
"""A span, with the log-probabilities that a fast path gave its scored tokens."""
ScoredSpans = list[ScoredSpan]

TOKENS_COMPARED = 48

_CLOSE = 5e-3  # nats per token, on average
_TIMES_THE_ROUNDING = 4
# For a model that cannot run in a higher precision, such as one with quantised kernels.
_ASSUMED_ROUNDING = {torch.float16: 0.05, torch.bfloat16: 0.15}
_LONGEST_IN_HIGHER_PRECISION = 256
# A CPU job is killed, not warned, when a plain pass takes too much memory. This is just beyond the
# most common sliding window.
_LONGEST_ON_A_CPU = 4096 + 256
_SHORTEST = 8


@dataclass(frozen=True)
class SelfCheck:
    model: LanguageModel
    rerun: Callable[[list[Span]], ScoredSpans]
    """Runs the fast path on other spans."""

    def difference(self, evidence: ScoredSpans) -> float:
        """Return the largest mean difference in nats, or raise `Unsupported` if it is too large.

        If a plain pass over the evidence does not fit in memory, shorter spans are checked.
        """
        spans = [span for span, _ in evidence]
        length = longest = max(len(span.tokens) for span in spans)
        if self.model.device.type == "cpu":
            length = min(length, _LONGEST_ON_A_CPU)
        while True:
            try:
                return self._judge(
                    evidence if length == longest else self.rerun(_samples(spans, length))
                )
            except OutOfMemory:
                if (length := length // 2) < _SHORTEST:
                    raise Unsupported("there is no memory left to check it") from None
                log.info("out of memory while checking; going on with %d tokens", length)

    def _judge(self, evidence: ScoredSpans) -> float:
        differences = self._differences(evidence)
        worst = float(np.max([each.mean() for each in differences]))
        if not np.isfinite(worst):
            raise Unsupported("its scores are not finite, and a plain forward pass's are")
        # In half precision, a few rounded scores can agree by chance.
        if worst <= _CLOSE and self.model.dtype.itemsize > 2:
            return worst
        spans = [span for span, _ in evidence]
        if (rounding := self._rounding_errors(spans)) is None:
            if worst <= _ASSUMED_ROUNDING.get(self.model.dtype, 0):
                return worst
            raise _differs(worst)
        for each in differences:
            # Compare n tokens with the n worst rounding errors, so that short spans get more slack.
            if not each.mean() <= _CLOSE + _TIMES_THE_ROUNDING * rounding[-len(each) :].mean():
                raise _differs(each.mean())
        with HigherPrecision(self.model.dtype):
            again = self._differences(self.rerun(_samples(spans, _LONGEST_IN_HIGHER_PRECISION)))
        if not all(each.mean() <= _CLOSE for each in again):
            raise _differs(np.max([each.mean() for each in again]))
        return worst

    def _differences(self, evidence: ScoredSpans) -> list[NDArray[np.float64]]:
        ends = [(Span(s.tokens, min(s.scored, TOKENS_COMPARED)), each) for s, each in evidence]
        return [np.abs(self._plain(span) - claimed[-span.scored :]) for span, claimed in ends]

    def _rounding_errors(self, spans: list[Span]) -> NDArray[np.float64] | None:
        """Measure the plain pass's per-token error against a higher precision. Sorted ascending."""
        if self.model.dtype not in WIDER:
            return None
        ends = [_end_of(span, _LONGEST_IN_HIGHER_PRECISION) for span in spans]
        rounded = np.concatenate(list(map(self._plain, ends)))
        try:
            with HigherPrecision(self.model.dtype):
                exact = np.concatenate(list(map(self._plain, ends)))
        except (UserError, RuntimeError, TypeError, AssertionError) as error:
            log.info("the model's rounding error cannot be measured: %r", error)
            return None
        return np.sort(np.abs(rounded - exact))

    def _plain(self, span: Span) -> NDArray[np.float64]:
        # Use a separate budget, so that running out of memory here spares the task's batch size.
        budget = Budget(1, self.model.device)
        logprobs = plain.score(self.model, [span], budget, lambda share: None).logprobs
        require_finite(logprobs)
        return logprobs


def _samples(spans: list[Span], length: int) -> list[Span]:
    """Make spans that reveal a wrong mask or position: a long one, a branch of it, and another."""
    longest = _end_of(max(spans, key=lambda span: len(span.tokens)), length).tokens
    other = np.resize(spans[-1].tokens, max(2, min(len(longest) // 3, TOKENS_COMPARED)))
    branch = np.concatenate([longest[: max(1, len(longest) // 3)], other])
    return [_end_of(Span(tokens, 0), length) for tokens in (longest, branch, other[::-1])]


def _end_of(span: Span, length: int) -> Span:
    tokens = span.tokens[-length:]
    return Span(tokens, min(len(tokens) - 1, TOKENS_COMPARED))


def _differs(nats: float) -> Unsupported:
    return Unsupported(f"it differs from a plain forward pass by {nats:.2g} nats")
