"""Batching for models that read each input whole: encoders, classifiers and image towers."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch

from ckpteval.worker.engine.budget import Budget
from ckpteval.worker.engine.model import indices_on
from ckpteval.worker.engine.plain import Progress

T = TypeVar("T")


def in_batches(
    sizes: Sequence[int],
    run: Callable[[list[int]], Sequence[T]],
    budget: Budget,
    progress: Progress,
) -> list[T]:
    """Call `run` on batches of indices, largest inputs first. Return the answers in input order."""
    order, answers = sorted(range(len(sizes)), key=lambda i: -sizes[i]), dict[int, T]()

    def next_batch() -> None:
        start = len(answers)
        batch = order[start : start + max(1, budget.tokens // max(1, sizes[order[start]]))]
        answers.update(zip(batch, run(batch), strict=True))

    ends = list(accumulate(max(1, sizes[index]) for index in order))
    while len(answers) < len(order):
        budget.attempt(next_batch)
        progress(ends[len(answers) - 1] / ends[-1])
    return [answers[index] for index in range(len(order))]


def padded(rows: Sequence[Any], filler: int, device: torch.device) -> torch.Tensor:
    tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    return indices_on(device, torch.nn.utils.rnn.pad_sequence(tensors, True, filler))


def mask_for(rows: Sequence[Any], device: torch.device) -> torch.Tensor:
    return padded([[1] * len(row) for row in rows], 0, device)
