"""The output layer, apart from the body: it runs only where a token is scored, a tile at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ckpteval.worker.engine.attention import Unsupported
from ckpteval.worker.engine.forest import Nodes
from ckpteval.worker.engine.model import LanguageModel, widened

_CPU_TILE = 1 << 19  # logits that stay in a core's cache between the passes over them
_GPU_TILE = 1 << 27


class _ReachedHead(Exception):
    pass


class Head:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._layer = model.module.get_output_embeddings()
        if not isinstance(self._layer, torch.nn.Module):
            raise Unsupported("it has no separate output layer")
        self._is_linear = type(self._layer) is torch.nn.Linear and self._logits_are_final()

    def body(self, wanted: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        """The output layer's input at the wanted places, which are counted through all rows."""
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
        """Nothing attends to the output of the last feed-forward block, so it can skip tokens."""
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
        """For each target and its row of `hidden`: its log-probability; 1 if it is the argmax."""
        if self._is_linear:
            weight, bias = self._layer.weight, self._layer.bias
            hidden = hidden.to(weight.device)
            width = max(256, (_CPU_TILE if weight.is_cpu else _GPU_TILE) // len(hidden) // 64 * 64)

            def tile(first: int) -> torch.Tensor:
                columns = slice(first, first + width)
                return F.linear(hidden, weight[columns], None if bias is None else bias[columns])

            return _score_tiles(tile, len(weight), width, rows, targets)
        logits = self._through_model(self._layer.register_forward_pre_hook, (hidden[None],))[0]
        return _score_tiles(lambda _: logits, logits.shape[1], logits.shape[1], rows, targets)

    def _logits_are_final(self) -> bool:
        """Some models scale or cap what their output layer gives."""
        weight = self._layer.weight
        ramp = torch.linspace(-99, 99, len(weight)).to(weight)[None, None]
        with self._layer.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :0],)):
            final = self._through_model(self._layer.register_forward_hook, ramp.clone())
        return final.shape == ramp.shape and torch.equal(final.to(ramp), ramp)

    def _through_model(self, register: Callable[..., Any], replacement: Any) -> torch.Tensor:
        """The model's logits, with its output layer's input or output replaced."""
        with register(lambda *_: replacement):
            token = self._model.tensor([[0]])
            logits: torch.Tensor = self._model.module(input_ids=token, use_cache=False).logits
        return logits


def _score_tiles(
    tile: Callable[[int], torch.Tensor], size: int, width: int, rows: Nodes, targets: Nodes
) -> torch.Tensor:
    """Log-sum-exp over slices of the vocabulary, so that whole rows of logits never exist."""
    by_tile = np.argsort(targets // width, kind="stable")
    bounds = np.searchsorted(targets[by_tile] // width, np.arange(size // width + 2))
    peaks, sums, chosen, best_here = [], [], [], []
    for number, first in enumerate(range(0, size, width)):
        logits = widened(tile(first))
        if number == 0:
            indices = np.stack([rows[by_tile], targets[by_tile] % width, targets[by_tile] // width])
            row, column, home = torch.as_tensor(indices).to(logits.device, non_blocking=True)
        here = slice(bounds[number], bounds[number + 1])
        if here.stop > here.start:
            chosen.append(logits[row[here], column[here]])
            best_here.append(logits[row[here]].argmax(1) == column[here])
        peak = logits.amax(1, keepdim=True)
        # Clamped, since a model may rule out a whole tile with -inf.
        sums.append(
            logits.sub_(peak.clamp(min=torch.finfo(peak.dtype).min)).exp_().sum(1, keepdim=True)
        )
        peaks.append(peak)
    all_peaks = torch.cat(peaks, 1)
    top = all_peaks.amax(1, keepdim=True)
    spread = (torch.cat(sums, 1) * (all_peaks - top).exp()).sum(1).log()
    logprobs = torch.cat(chosen) - top[row, 0] - spread[row]
    greedy = torch.cat(best_here) & (all_peaks.argmax(1)[row] == home)
    back = torch.as_tensor(np.argsort(by_tile)).to(logprobs.device, non_blocking=True)
    return torch.stack([logprobs, greedy.to(logprobs.dtype)])[:, back]
