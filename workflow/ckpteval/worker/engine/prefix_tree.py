"""Merges token sequences into a prefix tree (a trie), so that shared prefixes are computed once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ckpteval.worker.engine.spans import Span, Tokens

Nodes = NDArray[np.int64]


class PrefixTree:
    """A node is one token. Node j is an ancestor of node i exactly if j < i < ends[j].

    Nodes are numbered depth first. `tokens`, `positions` and `ends` have one entry per node.
    `order` lists the sequences in sorted order, and `tails[i]` holds the last nodes of sequence i.
    """

    def __init__(self, sequences: Sequence[Tokens], tails: Sequence[int]) -> None:
        """`tails[i]` says how many of the last nodes of sequence i to record."""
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

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "PrefixTree":
        return cls([span.inputs for span in spans], [span.scored for span in spans])

    def __len__(self) -> int:
        return len(self.tokens)


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
