"""Token sequences merged into prefix trees, so that each distinct prefix is computed once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ckpteval.worker.engine.spans import Tokens

Nodes = NDArray[np.int64]


class PrefixTree:
    """Nodes are numbered depth first, so j is an ancestor of i just if j < i < ends[j]."""

    def __init__(self, sequences: Sequence[Tokens], tails: Sequence[int]) -> None:
        """`tails` says, for each sequence, how many of its last nodes the caller wants to find."""
        self.order = sorted(
            range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes()
        )
        shared = [0] * len(sequences)
        for previous, index in zip(self.order, self.order[1:], strict=False):
            shared[index] = shared_length(sequences[previous], sequences[index])
        size = sum(map(len, sequences)) - sum(shared)
        self.tokens: Nodes = np.empty(size, np.int64)
        self.positions: Nodes = np.empty(size, np.int64)
        self.ends: Nodes = np.full(size, size)
        self.tails: list[Nodes] = [np.empty(0, np.int64)] * len(sequences)
        path, count = np.empty(0, np.int64), 0
        for index in self.order:
            sequence, kept = sequences[index], shared[index]
            self.ends[path[kept:]] = count
            new = np.arange(count, count + len(sequence) - kept)
            self.tokens[new] = sequence[kept:]
            self.positions[new] = np.arange(kept, len(sequence))
            path, count = np.concatenate([path[:kept], new]), count + len(new)
            self.tails[index] = path[len(path) - tails[index] :].copy()

    def __len__(self) -> int:
        return len(self.tokens)


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
