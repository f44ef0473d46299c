"""Fast scoring. The prefix tree runs through the model as one unpadded row of tokens.

A mask lets each token attend only to its ancestors, and `position_ids` give its depth in the tree.
A large tree runs in chunks, with the ancestors' keys and values carried over.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ckpteval.worker.engine.attention import Layer, additive, attend, attending
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.head import Head
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.plain import Progress
from ckpteval.worker.engine.prefix_tree import Nodes, PrefixTree
from ckpteval.worker.engine.scores import TokenScores
from ckpteval.worker.engine.spans import Span

# Queries per attention call. Each call sees only these and their ancestors, so that the cost of
# attention follows the sequences' length, however many tokens share a forward pass.
_CPU_BLOCK = 64
_GPU_BLOCK = 2048


@dataclass(frozen=True)
class Traversal:
    """How many nodes have been computed, and the key-value cache of those still needed."""

    done: int = 0
    kept: Nodes = field(default_factory=lambda: np.empty(0, np.int64))
    cache: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    """Each layer's keys and values, (key heads, kept nodes, head size)."""


def advance(
    model: LanguageModel,
    head: Head,
    trie: PrefixTree,
    walk: Traversal,
    stop: int,
    keep_for: int,
    wanted: Nodes,
) -> tuple[Traversal, torch.Tensor]:
    """Compute the nodes before `stop`, and cache those that nodes from `keep_for` on attend to.

    Returns the new state, and the final hidden states of the `wanted` nodes.
    """
    attention = _TreeAttention(model, trie, walk, stop, keep_for)
    new = slice(walk.done, stop)
    inputs = (trie.tokens[None, new], trie.positions[None, new], wanted - walk.done)
    tokens, positions, places = map(model.tensor, inputs)
    with attending(model, attention), head.last_block_only_for(places, stop - walk.done):
        hidden = head.body(places, input_ids=tokens, position_ids=positions)
    return Traversal(stop, attention.kept, attention.cache), hidden


def score(
    model: LanguageModel,
    head: Head,
    spans: Sequence[Span],
    trie: PrefixTree,
    budget: Budget,
    progress: Progress,
) -> TokenScores:
    scores = TokenScores(spans)
    nodes = np.concatenate(trie.tails)
    by_node = np.argsort(nodes, kind="stable")
    nodes = nodes[by_node]
    targets = np.concatenate([span.targets for span in spans]).astype(np.int64)[by_node]

    def next_chunk(walk: Traversal) -> Traversal:
        stop = min(len(trie), walk.done + budget.tokens)
        here = slice(*np.searchsorted(nodes, [walk.done, stop]))
        distinct, rows = np.unique(nodes[here], return_inverse=True)
        after, hidden = advance(model, head, trie, walk, stop, keep_for=stop, wanted=distinct)
        if len(distinct):
            scores.add(by_node[here], head.score(hidden, rows, targets[here]))
        return after

    walk = Traversal()
    while walk.done < len(trie):
        walk = budget.attempt(next_chunk, walk)
        progress(walk.done / len(trie))
    return scores.collected()


class _TreeAttention:
    """The attention function for one chunk of the tree, in which a node sees its ancestors."""

    def __init__(
        self, model: LanguageModel, trie: PrefixTree, walk: Traversal, stop: int, keep_for: int
    ) -> None:
        self._walk = walk
        nodes = np.concatenate([walk.kept, np.arange(walk.done, stop)])
        ends = trie.ends[nodes]
        self._nodes = model.tensor(np.stack([nodes, ends, trie.positions[nodes]]))
        size = _CPU_BLOCK if model.device.type == "cpu" else _GPU_BLOCK
        self._blocks = []
        for first in range(len(walk.kept), len(nodes), size):
            queries = slice(first, min(first + size, len(nodes)))
            keys = np.flatnonzero(ends[: queries.stop] > nodes[first])
            self._blocks.append((queries, _selector(model, keys)))
        needed = np.flatnonzero(ends > keep_for)
        self._needed = model.tensor(needed)
        self._masks: dict[object, list[torch.Tensor]] = {}
        self.kept = nodes[needed]
        self.cache: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __call__(self, layer: Layer) -> torch.Tensor:
        key, value = layer.key[0], layer.value[0]
        if len(self._walk.kept):
            old_key, old_value = self._walk.cache[layer.index_]
            key, value = torch.cat([old_key, key], 1), torch.cat([old_value, value], 1)
        needed = self._needed.to(key.device)
        self.cache.append((key.index_select(1, needed), value.index_select(1, needed)))
        _, heads, length, size = layer.query.shape
        # Grouped-query attention: fold each group's heads into the queries, so no key is copied.
        groups = heads // len(key)
        output = value.new_empty(1, length, heads, value.shape[-1])
        for (queries, keys), mask in zip(self._blocks, self._masks_for(layer, groups), strict=True):
            own = slice(queries.start - len(self._walk.kept), queries.stop - len(self._walk.kept))
            query = layer.query[:, :, own].reshape(1, len(key), -1, size)
            attended = attend(layer, query, _pick(key, keys), _pick(value, keys), mask)
            output[0, own] = attended.reshape(heads, -1, value.shape[-1]).transpose(0, 1)
        return output

    def _masks_for(self, layer: Layer, groups: int) -> list[torch.Tensor]:
        kind = layer.window, groups, layer.query.device, layer.query.dtype
        if kind not in self._masks:
            self._masks[kind] = [
                additive(self._visible(queries, keys, layer.window), layer.query).repeat(groups, 1)
                for queries, keys in self._blocks
            ]
        return self._masks[kind]

    def _visible(
        self, queries: slice, keys: slice | torch.Tensor, window: int | None
    ) -> torch.Tensor:
        node, _, position = self._nodes[:, queries, None]
        key_node, key_end, key_position = self._nodes[:, keys]
        visible: torch.Tensor = (key_node <= node) & (node < key_end)
        return visible if window is None else visible & (position - key_position < window)


def _selector(model: LanguageModel, places: Nodes) -> slice | torch.Tensor:
    """Use a slice if the indices are consecutive, as in one document, since it copies nothing."""
    if places[-1] - places[0] + 1 == len(places):
        return slice(places[0], places[-1] + 1)
    return model.tensor(places)


def _pick(tensor: torch.Tensor, places: slice | torch.Tensor) -> torch.Tensor:
    if isinstance(places, slice):
        return tensor[None, :, places]
    return tensor.index_select(1, places.to(tensor.device))[None]
