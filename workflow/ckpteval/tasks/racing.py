"""The statistics of `ckpteval race`. docs/statistics.md gives the method."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from ckpteval.core.races import Drop
from ckpteval.tasks.paired import Contributions, p_value

T = TypeVar("T")

_FIRST_SAMPLE = 32
_LARGEST_SHARE = 0.75  # of the examples; a later drop would save too little
_LEVEL = 0.05
"""Two-sided, so the chance of wrongly calling the best worse is half of this.

The rounds together take that risk once and the final test takes it again, which makes 5%.
"""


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
    """The best checkpoint so far on each round's sample."""

    def __init__(self, sign: int, checkpoints: int, rounds: int) -> None:
        self._sign = sign
        # Any of the others might seem to beat the true best, in any round.
        self._level = _LEVEL / (max(1, checkpoints - 1) * max(1, rounds))
        self._by_size: dict[int, tuple[int, Contributions]] = {}

    def enter(self, step: int, size: int, scores: Contributions) -> bool:
        """Note a checkpoint's scores on the sample of this size. Return whether it now leads."""
        leader = self._by_size.get(size)
        if leader and self._sign * (scores.mean - leader[1].mean) <= 0:
            return False
        self._by_size[size] = step, scores
        return True

    def drop(self, own: Mapping[int, Contributions]) -> Drop | None:
        """Find a sample on which these scores are measurably worse than the leader's.

        Earlier samples count too, since another job may have found a better leader for them.
        Whoever leads on its largest sample stays in, so that some checkpoint always finishes.
        """
        behind = [s for s in own if self._sign * (self._by_size[s][1].mean - own[s].mean) > 0]
        for size in behind if max(own) in behind else ():
            (step, best), scores = self._by_size[size], own[size]
            if _can_pair(best, scores):
                p = p_value(best, scores)
                if p < self._level:
                    return Drop(sample=size, leader=step, p_value=p)
        return None


def tied_with(
    best: Contributions, others: Mapping[int, Contributions], checkpoints: int
) -> list[int]:
    """The steps that are not measurably worse on all examples. `checkpoints` entered the race."""
    return [
        step
        for step, scores in others.items()
        if not (_can_pair(best, scores) and p_value(best, scores) * (checkpoints - 1) < _LEVEL)
    ]


def _can_pair(a: Contributions, b: Contributions) -> bool:
    return (len(a.values), a.strata, a.logarithmic) == (len(b.values), b.strata, b.logarithmic)
