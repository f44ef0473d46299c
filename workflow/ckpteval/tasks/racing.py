"""The statistics of `ckpteval race`. docs/statistics.md gives the method."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ckpteval.core.races import Drop
from ckpteval.tasks.paired import Contributions, p_value

T = TypeVar("T")

_FIRST_SAMPLE = 32
_LARGEST_SHARE = 0.75  # of the examples; a later drop would save too little
# The tests are two-sided, so each risks half its level of calling the best worse: 5% in all.
_LEVEL_OF_ROUNDS, _FINAL_LEVEL = 0.08, 0.02


def sample_sizes(total: int) -> list[int]:
    """The size of each round's sample, for a task with this many examples."""
    sizes = (_FIRST_SAMPLE << doublings for doublings in range(total.bit_length()))
    return [size for size in sizes if size <= _LARGEST_SHARE * total]


def sample_of(size: int, total: int) -> list[int]:
    """The indices of a seeded sample, ascending. Each sample contains all the smaller ones."""
    return sorted(np.random.default_rng(0).permutation(total)[:size].tolist())


def coarse_to_fine(items: Sequence[T]) -> list[T]:
    """The last item, then the middle one, then the quarters, and so on.

    Wherever a curve has its peak, a checkpoint near it comes early and spares most of the others.
    """
    bits = (len(items) - 1).bit_length()
    spots = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits))
    return [items[-1 - back] for back in dict.fromkeys(s * len(items) >> bits for s in spots)]


class Leaders:
    """The checkpoints that have led on each round's sample.

    Any of them might seem to beat the true best, in any round, so the level is divided among
    all those tests. The weights are fixed before any score is seen. They favour the checkpoints
    that start early, which most others meet, and the large samples, which cost the most.
    """

    def __init__(self, sign: int, steps: Iterable[int], sizes: Sequence[int]) -> None:
        """`steps` are in the order in which they start."""
        self._sign = sign
        self._weights = {step: place**-1.5 for place, step in enumerate(steps, 1)}
        roots = {size: math.sqrt(size) for size in sizes}
        self._levels = {s: _LEVEL_OF_ROUNDS * roots[s] / sum(roots.values()) for s in sizes}
        self._by_size: dict[int, list[tuple[int, Contributions]]] = {size: [] for size in sizes}

    def enter(self, step: int, size: int, scores: Contributions) -> bool:
        """Note a checkpoint's scores on the sample of this size. Return whether it now leads."""
        leaders = self._by_size[size]
        if leaders and not self._is_ahead(scores, leaders[-1][1]):
            return False
        leaders.append((step, scores))
        return True

    def drop(self, step: int, own: Mapping[int, Contributions]) -> Drop | None:
        """Find a sample on which this checkpoint's scores are measurably worse than a leader's.

        Earlier samples count too, since another job may have found a better leader for them.
        Whoever leads on its largest sample stays in, so that some checkpoint always finishes.
        """
        if not self._is_ahead(self._by_size[max(own)][-1][1], own[max(own)]):
            return None
        rivals = sum(self._weights.values()) - self._weights[step]
        for size, scores in own.items():
            for leader, best in reversed(self._by_size[size]):
                if leader != step and self._is_ahead(best, scores) and _can_pair(best, scores):
                    p = p_value(best, scores)
                    if p < self._levels[size] * self._weights[leader] / rivals:
                        return Drop(sample=size, leader=leader, p_value=p)
        return None

    def _is_ahead(self, a: Contributions, b: Contributions) -> bool:
        return self._sign * (a.mean - b.mean) > 0


def tied_with(
    best: Contributions, others: Mapping[int, Contributions], checkpoints: int
) -> list[int]:
    """The steps that are not measurably worse on all examples. `checkpoints` entered the race."""
    level = _FINAL_LEVEL / max(1, checkpoints - 1)
    return [
        step
        for step, scores in others.items()
        if not (_can_pair(best, scores) and p_value(best, scores) < level)
    ]


def _can_pair(a: Contributions, b: Contributions) -> bool:
    return (len(a.values), a.strata, a.logarithmic) == (len(b.values), b.strata, b.logarithmic)
