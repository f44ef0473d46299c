"""Chooses the few-shot examples ("shots") that go before each prompt."""

import random
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Literal

from pydantic import NonNegativeInt

from ckpteval.core.errors import UserError
from ckpteval.core.limits import MOST_SHOTS
from ckpteval.core.settings import Settings
from ckpteval.tasks.base import Example
from ckpteval.tasks.data import Data
from ckpteval.tasks.rows import Row


class FewShot(Settings):
    count: NonNegativeInt
    """How many solved examples come before each prompt."""
    data: Data | None = None
    """Default: the task's own data. A row is never its own example."""
    sampler: Literal["first", "random"] = "first"
    """Take the first rows, or draw them at random."""
    seed: int = 1234
    """The seed of the random sampler."""

    def draw(self, pool: Iterator[Row], rows: list[Row], own_data: bool) -> list[list[int]]:
        """Draw each row's shots as lm-evaluation-harness does. Return their indices in `pool`."""
        size, copies = self._scan_pool(pool, rows if own_data else [])
        self._require_enough(size - max(map(len, copies), default=0))
        if self.count * len(rows) > MOST_SHOTS:
            raise UserError(
                f"{self.count:,} few-shot examples for each of {len(rows):,} rows are more than "
                f"the limit of {MOST_SHOTS:,} in all",
                "lower fewshot.count, or set `limit`",
            )
        generator, places, shots = random.Random(self.seed), range(size), []
        for own in copies if own_data else [set[int]()] * len(rows):
            others = (i for i in places if i not in own)
            if self.sampler == "first" or size < self.count + own_data:
                chosen = list(islice(others, self.count))
            else:
                drawn = generator.sample(places, self.count + own_data)
                chosen = [i for i in drawn if i not in own]
                if len(chosen) < self.count:  # the pool holds copies of this row
                    chosen = generator.sample(list(others), self.count)
            shots.append(chosen[: self.count])
        return shots

    def _scan_pool(self, pool: Iterator[Row], rows: list[Row]) -> tuple[int, list[set[int]]]:
        """Count the pool's rows as far as needed, and find each row's copies among them."""
        found: dict[Hashable, set[int]] = {}
        copies = [found.setdefault(_frozen(row.fields), set()) for row in rows]
        size = most = 0
        for size, row in enumerate(pool, 1):
            if found and (places := found.get(_frozen(row.fields))) is not None:
                places.add(size - 1)
                most = max(most, len(places))
            if self.sampler == "first" and size - most >= self.count:
                break
        return size, copies

    def without_itself(
        self, example: Example, shots: list[Example], pool: list[Example]
    ) -> list[Example]:
        """Replace any shot that equals the example with the pool's first unused one."""
        kept = [each for each in shots if each != example]
        spare = (each for each in pool if each != example and each not in shots)
        chosen = [*kept, *islice(spare, self.count - len(kept))]
        self._require_enough(len(chosen))
        return chosen

    def _require_enough(self, found: int) -> None:
        if found < self.count:
            raise UserError(
                f"fewshot.count is {self.count}, but there are only {found} rows to use"
            )


def _frozen(value: object) -> Hashable:
    """Make a hashable copy of a value, leaving out a Hub data set's decoded images."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else None
