"""Token sequences to score, and their scores."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class Span(NamedTuple):
    """The last `scored` tokens are each predicted from all those before them."""

    tokens: Tokens
    scored: int

    @property
    def context(self) -> int:
        return len(self.tokens) - self.scored

    @property
    def inputs(self) -> Tokens:
        return self.tokens[:-1]

    @property
    def targets(self) -> Tokens:
        return self.tokens[-self.scored :]


def windows(tokens: Tokens, first_scored: int, window: int) -> Iterator[Span]:
    """Spans that score each token from `first_scored` on, with all the context that fits."""
    for start in range(first_scored, len(tokens), window):
        end = min(start + window, len(tokens))
        yield Span(tokens[max(0, end - window - 1) : end], end - start)


class TokenScores:
    """A log-probability for each scored token of some spans, and whether it was the likeliest."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.offsets = np.cumsum([0, *(span.scored for span in spans)])
        self.logprobs = np.full(self.offsets[-1], np.nan)
        self.greedy = np.zeros(self.offsets[-1], dtype=bool)

    def of(self, first: int, end: int | None = None) -> slice:
        """Where the tokens of one span, or of a range of spans, lie."""
        return slice(self.offsets[first], self.offsets[first + 1 if end is None else end])
