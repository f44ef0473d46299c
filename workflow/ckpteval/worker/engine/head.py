"""Runs the output layer apart from the model, and only at the positions that are scored.

Logits are computed in tiles (some positions by a slice of the vocabulary), so the full (tokens,
vocabulary) matrix is never in memory.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ckpteval.worker.engine.attention import Unsupported
from ckpteval.worker.engine.model import LanguageModel, indices_on, widened
from ckpteval.worker.engine.prefix_tree import Nodes

_CPU_TILE = 1 << 19  # logits per tile: few enough to stay in a core's cache
_CPU_WIDTH = 512  # the same in every pass, so that each slice of the weights is packed once
_CPU_WHOLE_ROWS = 1 << 24
_GPU_TILE = 1 << 27
_GPU_WIDEST = 1 << 15  # the self-check copies a slice of the weights to a higher precision
_LOG2_E = math.log2(math.e)

Transform = Callable[[torch.Tensor], torch.Tensor]


class _ReachedHead(Exception):
    pass


class Head:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._layer = model.module.get_output_embeddings()
        if not isinstance(self._layer, torch.nn.Module):
            raise Unsupported("it has no separate output layer")
        self._transform = self._find_transform() if type(self._layer) is torch.nn.Linear else None

    def body(self, wanted: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        """Run the model up to its output layer. Return the hidden states, (wanted, hidden size).

        `wanted` indexes the flattened (batch, tokens) positions.
        """
        reached = []

        def stop(_: Any, hidden: tuple[torch.Tensor]) -> None:
            if hidden[0].shape[:-1] != inputs["input_ids"].shape:
                raise Unsupported("its output layer does not take a vector for each token")
            reached.append(hidden[0].flatten(0, 1)[wanted.to(hidden[0].device)])
            raise _ReachedHead

        with self._layer.register_forward_pre_hook(stop):
            try:
                self._model.module(**inputs, use_cache=False)
            except _ReachedHead:
                return reached[0]
        raise Unsupported("it does not call its output layer")

    @contextmanager
    def last_block_only_for(self, wanted: torch.Tensor, length: int) -> Iterator[None]:
        """Run the last feed-forward block only at `wanted`. No later layer reads the rest."""
        block = self._model.last_feed_forward
        if block is None or not 0 < len(wanted) < 0.9 * length:
            yield
            return

        def narrow(_: Any, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            return (inputs[0][:, wanted.to(inputs[0].device)],)

        def widen(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            whole = output.new_zeros(1, length, output.shape[2])
            return whole.index_copy_(1, wanted.to(output.device), output)

        with block.register_forward_pre_hook(narrow), block.register_forward_hook(widen):
            yield

    def score(self, hidden: torch.Tensor, rows: Nodes, targets: Nodes) -> torch.Tensor:
        """Score targets[i] from hidden[rows[i]]. Return (2, targets): log-probs, and is-argmax."""
        # With an unknown logit transform the model must compute the logits, in whole rows.
        most = _GPU_TILE if not hidden.is_cpu else _CPU_TILE if self._transform else _CPU_WHOLE_ROWS
        width = self._model.vocabulary
        if self._transform:
            fitting = min(max(256, most // len(hidden) // 64 * 64), _GPU_WIDEST)
            width = _CPU_WIDTH if hidden.is_cpu else fitting
        height, scores, places = max(1, most // width), [], []
        for first in range(0, len(hidden), height):
            places.append(own := np.flatnonzero(rows // height == first // height))
            tiles = self._tiles(hidden[first : first + height], width)
            scores.append(_score_tiles(tiles, rows[own] - first, targets[own]))
        order = indices_on(scores[0].device, np.argsort(np.concatenate(places)))
        return torch.cat(scores, 1)[:, order]

    def _tiles(self, hidden: torch.Tensor, width: int) -> Iterator[torch.Tensor]:
        """Yield the logits in vocabulary slices of `width` columns. The last may be narrower."""
        if self._transform is None:
            yield self._through_model(self._layer.register_forward_pre_hook, (hidden[None],))[0]
            return
        weight, bias = self._layer.weight, self._layer.bias
        hidden = hidden.to(weight.device)
        for first in range(0, len(weight), width):
            columns = slice(first, first + width)
            yield self._transform(
                self._model.matmul(hidden, weight[columns], None if bias is None else bias[columns])
            )

    def _find_transform(self) -> Transform | None:
        """Find which known transform the model applies to its logits, by feeding it a ramp."""
        weight = self._layer.weight
        ramp = torch.linspace(-99, 99, len(weight)).to(weight)[None, None]
        with self._layer.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :0],)):
            final = self._through_model(self._layer.register_forward_hook, ramp.clone())
        transforms = _known_transforms(self._model.config) if final.shape == ramp.shape else ()
        return next((f for f in transforms if torch.equal(f(ramp.clone()), final.to(ramp))), None)

    def _through_model(self, register: Callable[..., Any], replacement: Any) -> torch.Tensor:
        """Get the model's logits while a hook replaces the output layer's input or output."""
        with register(lambda *_: replacement):
            token = self._model.tensor([[0]])
            logits: torch.Tensor = self._model.module(input_ids=token, use_cache=False).logits
        return logits


def _known_transforms(config: Any) -> Iterator[Transform]:
    """Yield in-place transforms: none, Gemma 2's soft cap, Cohere's and Granite's scaling."""
    yield lambda logits: logits
    if cap := getattr(config, "final_logit_softcapping", None):
        yield lambda logits: logits.div_(cap).tanh_().mul_(cap)
    if factor := getattr(config, "logit_scale", None):
        yield lambda logits: logits.mul_(factor)
    if divisor := getattr(config, "logits_scaling", None):
        yield lambda logits: logits.div_(divisor)


def _score_tiles(tiles: Iterator[torch.Tensor], rows: Nodes, targets: Nodes) -> torch.Tensor:
    """Compute the targets' scores with a running log-sum-exp over the vocabulary slices."""
    peaks, sums, chosen, best_here = [], [], [], []
    for number, logits in enumerate(map(widened, tiles)):
        if number == 0:
            homes, columns = np.divmod(targets, logits.shape[1])
            by_tile = np.argsort(homes, kind="stable")
            homes = homes[by_tile]
            indices = np.stack([rows[by_tile], columns[by_tile], homes])
            row, column, home = indices_on(logits.device, indices)
        here = slice(*np.searchsorted(homes, [number, number + 1]))
        if here.stop > here.start:
            chosen.append(logits[row[here], column[here]])
            # Many choices may follow one prompt, so picking their rows could outgrow the tile.
            has_few = here.stop - here.start < len(logits)
            best = logits[row[here]].argmax(1) if has_few else logits.argmax(1)[row[here]]
            best_here.append(best == column[here])
        peak = logits.amax(1, keepdim=True)
        # A model may set a whole tile to -inf, and -inf minus -inf would be NaN.
        logits.sub_(peak.clamp(min=torch.finfo(peak.dtype).min))
        # On some processors, `exp2` is three times as fast as `exp`.
        shares = logits.mul_(_LOG2_E).exp2_() if logits.is_cpu else logits.exp_()
        sums.append(shares.sum(1, keepdim=True))
        peaks.append(peak)
    all_peaks = torch.cat(peaks, 1)
    top = all_peaks.amax(1, keepdim=True)
    spread = (torch.cat(sums, 1) * (all_peaks - top).exp()).sum(1).log()
    logprobs = torch.cat(chosen) - top[row, 0] - spread[row]
    greedy = torch.cat(best_here) & (all_peaks.argmax(1)[row] == home)
    back = indices_on(logprobs.device, np.argsort(by_tile))
    return torch.stack([logprobs, greedy.to(logprobs.dtype)])[:, back]
