"""Spans: token sequences that fit the context window, of which the last tokens are scored."""

from collections.abc import Iterator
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
    """Cut `tokens` into spans that score each token from `first_scored` on, with full context."""
    for start in range(first_scored, len(tokens), window):
        end = min(start + window, len(tokens))
        yield Span(tokens[max(0, end - window - 1) : end], end - start)
