"""Fast generation. Shared prefixes are computed once, and finished rows leave the batch."""

from collections.abc import Sequence

import numpy as np
import torch

from ckpteval.worker.engine.attention import Layer, additive, attend, attending, weights_of
from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.head import Head
from ckpteval.worker.engine.model import LanguageModel
from ckpteval.worker.engine.plain import Progress
from ckpteval.worker.engine.prefix_tree import Nodes, PrefixTree
from ckpteval.worker.engine.sampling import Sampler
from ckpteval.worker.engine.spans import Tokens
from ckpteval.worker.engine.tree import Traversal, advance

_SHORTEST_SHARED = 32  # a shorter common prefix is cheaper to copy into every row


def generate(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    sampler: Sampler,
    budget: Budget,
    progress: Progress,
    *,
    head: Head,
) -> None:
    """Prefill the prompts as a prefix tree, then decode them in batches into `sampler`."""
    # A prompt's last token is fed in the first decoding step, so the prefill needs no logits.
    trie = PrefixTree([prompt[:-1] for prompt in prompts], [min(1, len(p) - 1) for p in prompts])
    leaves = [int(tail[0]) if len(tail) else -1 for tail in trie.tails]
    walk = Traversal()
    longest = max(map(len, prompts)) + sampler.decoding.max_new_tokens

    def next_batch() -> None:
        nonlocal walk
        waiting = [row for row in trie.order if row not in sampler.finished]
        batches = -(-len(waiting) // budget.rows(model, longest))
        rows = waiting[: -(-len(waiting) // batches)]
        first, last = leaves[rows[0]], leaves[rows[-1]]
        if walk.done > last + 1:  # the batch has shrunk, so restart to free the others' keys
            walk = Traversal()
        while walk.done <= last:
            stop = min(last + 1, walk.done + budget.tokens)
            walk, _ = advance(model, head, trie, walk, stop, min(first, stop), np.array([stop - 1]))
        paths = [
            np.flatnonzero((walk.kept <= leaves[r]) & (leaves[r] < trie.ends[walk.kept]))
            for r in rows
        ]
        cache = _RowCache(model, walk, paths, sampler.decoding.max_new_tokens)
        _decode(model, cache, rows, model.tensor([int(prompts[row][-1]) for row in rows]), sampler)

    while len(sampler.finished) < len(prompts):
        budget.attempt(next_batch)
        progress(len(sampler.finished) / len(prompts))


def _decode(
    model: LanguageModel,
    cache: "_RowCache",
    rows: list[int],
    tokens: torch.Tensor,
    sampler: Sampler,
) -> None:
    sampler.begin(rows)
    while rows:
        with attending(model, cache):
            output = model.module(
                input_ids=tokens[:, None], position_ids=cache.step(), use_cache=False
            )
        tokens = sampler.extend(rows, output.logits[:, 0]).to(model.device)
        going_on = [place for place, row in enumerate(rows) if row not in sampler.finished]
        if len(going_on) < len(rows):
            places = cache.keep(going_on)
            rows, tokens = [rows[place] for place in places], tokens[model.tensor(places)]


class _RowCache:
    """The key-value cache of one batch, allocated once, and the attention function that reads it.

    Each layer's keys and values are (rows, key heads, capacity, head size), with the prompts padded
    on the left. On a CPU, a long prefix that all rows share is stored only once.
    """

    def __init__(
        self, model: LanguageModel, walk: Traversal, paths: list[Nodes], steps: int
    ) -> None:
        self._model, self._prompts = model, walk.cache
        shortest = min(map(len, paths))
        shared = int((paths[0][:shortest] == paths[-1][:shortest]).sum())
        # On a GPU each row gets a copy, since the fused kernels take one cache per row.
        if model.device.type != "cpu" or shared < _SHORTEST_SHARED or len(paths) == 1:
            shared = 0
        width = max(map(len, paths)) - shared
        sources = np.zeros((len(paths), width), np.int64)
        positions = np.full((len(paths), shared + width + steps), -1)
        positions[:, :shared] = np.arange(shared)
        for row, path in enumerate(paths):
            padding = shared + width - len(path)
            sources[row, padding:] = path[shared:]
            positions[row, shared + padding :] = np.arange(shared, len(path) + steps)
        self._shared_sources, self._sources = model.tensor(paths[0][:shared]), model.tensor(sources)
        self._positions = model.tensor(positions)
        self._shared, self._filled, self._capacity = shared, width, width + steps
        self._own: list[list[torch.Tensor]] = []
        self._prefixes: list[list[torch.Tensor]] = []
        self._masks: dict[object, torch.Tensor] = {}

    def step(self) -> torch.Tensor:
        self._filled += 1
        self._masks.clear()
        return self._positions[:, self._shared + self._filled - 1, None]

    def keep(self, places: list[int]) -> list[int]:
        """Keep only these rows, and return their new order. The last rows move into the gaps."""
        gaps = sorted(set(range(len(places))) - set(places))
        moved = dict(zip(gaps, places[len(places) - len(gaps) :], strict=True))
        for pair in self._own:
            for index, tensor in enumerate(pair):
                for gap, source in moved.items():
                    tensor[gap, :, : self._filled] = tensor[source, :, : self._filled]
                pair[index] = tensor[: len(places)]
        order = [moved.get(place, place) for place in range(len(places))]
        self._positions = self._positions[self._model.tensor(order)]
        return order

    def __call__(self, layer: Layer) -> torch.Tensor:
        if layer.index_ == len(self._own):
            self._allocate(layer)
        keys, values = (tensor[:, :, : self._filled] for tensor in self._own[layer.index_])
        keys[:, :, -1:], values[:, :, -1:] = layer.key, layer.value
        rows, heads, _, size = layer.query.shape
        query = layer.query.reshape(rows, keys.shape[1], -1, size)
        if self._shared:
            attended = self._attend_with_prefix(layer, query, keys, values)
        else:
            attended = attend(layer, query, keys, values, self._mask(layer))
        return attended.reshape(rows, 1, heads, -1)

    def _attend_with_prefix(
        self, layer: Layer, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Read the shared prefix once for all rows, since memory bandwidth limits decoding."""
        prefix_keys, prefix_values = self._prefixes[layer.index_]
        query = query * layer.scale
        scores = torch.cat([_for_all_rows(query, prefix_keys.mT), query @ keys.mT], -1)
        weights = weights_of(layer, scores, self._mask(layer))
        on_prefix, on_own = weights[..., : self._shared], weights[..., self._shared :]
        return _for_all_rows(on_prefix, prefix_values) + on_own @ values

    def _allocate(self, layer: Layer) -> None:
        self._own.append([])
        self._prefixes.append([])
        for side, new in enumerate((layer.key, layer.value)):
            own = new.new_empty(len(new), new.shape[1], self._capacity, new.shape[3])
            if self._prompts:
                prompts = self._prompts[layer.index_][side]
                gathered = prompts[:, self._sources.to(new.device)]
                own[:, :, : self._sources.shape[1]] = gathered.transpose(0, 1)
                self._prefixes[-1].append(prompts[:, self._shared_sources.to(new.device)])
            self._own[-1].append(own)

    def _mask(self, layer: Layer) -> torch.Tensor:
        kind = layer.window, layer.query.device, layer.query.dtype
        if kind not in self._masks:
            positions = self._positions[:, None, None, : self._shared + self._filled]
            visible = positions >= 0
            if layer.window is not None:
                visible &= positions[..., -1:] - positions < layer.window
            self._masks[kind] = additive(visible, layer.query)
        return self._masks[kind]


def _for_all_rows(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply (rows, heads, groups, n) by (heads, n, m) without copying `right` for each row."""
    rows, heads, groups, _ = left.shape
    product = left.transpose(0, 1).reshape(heads, rows * groups, -1) @ right
    return product.view(heads, rows, groups, -1).transpose(0, 1)
