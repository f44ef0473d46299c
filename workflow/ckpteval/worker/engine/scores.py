"""Scores that are still on the GPU. Fetching them makes the host wait, so it is done rarely."""

from collections.abc import Sequence

import numpy as np
import torch

from ckpteval.worker.engine.prefix_tree import Nodes
from ckpteval.worker.engine.spans import Span, TokenScores

_BATCHES_PER_TRANSFER = 16


class PendingScores(TokenScores):
    def __init__(self, spans: Sequence[Span]) -> None:
        super().__init__(spans)
        self._waiting: list[tuple[Nodes, torch.Tensor]] = []

    def add(self, places: Nodes, scored: torch.Tensor) -> None:
        """`scored` has two rows: the tokens' log-probabilities, and 1 where each is the argmax."""
        if len(self._waiting) == _BATCHES_PER_TRANSFER:
            self.collected()
        self._waiting.append((places, scored))

    def collected(self) -> TokenScores:
        if self._waiting:
            places = np.concatenate([places for places, _ in self._waiting])
            logprobs, greedy = torch.cat([each for _, each in self._waiting], 1).cpu().numpy()
            self.logprobs[places], self.greedy[places] = logprobs, greedy > 0
            self._waiting.clear()
        return self
