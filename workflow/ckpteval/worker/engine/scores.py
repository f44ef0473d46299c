"""Per-token scores, copied from the GPU several batches at a time since a copy blocks the host."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from ckpteval.worker.engine.prefix_tree import Nodes
from ckpteval.worker.engine.spans import Span

_BATCHES_PER_TRANSFER = 16


class TokenScores:
    """For each scored token of some spans: its log-probability, and whether it is the argmax."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.offsets = np.cumsum([0, *(span.scored for span in spans)])
        self.logprobs = np.full(self.offsets[-1], np.nan)
        self.greedy = np.zeros(self.offsets[-1], dtype=bool)
        self._waiting: list[tuple[Nodes, torch.Tensor]] = []

    def of(self, first: int, end: int | None = None) -> slice:
        """The slice of `logprobs` and `greedy` for one span, or for a range of spans."""
        return slice(self.offsets[first], self.offsets[first + 1 if end is None else end])

    def add(self, places: Nodes, scored: torch.Tensor) -> None:
        """Queue a batch. `scored` is (2, tokens): log-probabilities, and 1 for an argmax."""
        if len(self._waiting) == _BATCHES_PER_TRANSFER:
            self.collected()
        self._waiting.append((places, scored))

    def collected(self) -> Self:
        if self._waiting:
            places = np.concatenate([places for places, _ in self._waiting])
            logprobs, greedy = torch.cat([each for _, each in self._waiting], 1).cpu().numpy()
            self.logprobs[places], self.greedy[places] = logprobs, greedy > 0
            self._waiting.clear()
        return self
