"""Which rows are shown, solved, before each prompt."""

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
    data: Data | None = None
    """Default: the task's own data. A row is never its own example."""
    sampler: Literal["first", "random"] = "first"
    seed: int = 1234

    def draw(self, pool: Iterator[Row], rows: list[Row], own_data: bool) -> list[list[int]]:
        """Each row's shots, as places in the pool. The draws are lm-evaluation-harness's."""
        size, copies = self._survey(pool, rows if own_data else [])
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

    def _survey(self, pool: Iterator[Row], rows: list[Row]) -> tuple[int, list[set[int]]]:
        """How many of the pool's rows matter, and the places there of each of these rows."""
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
        """The shots, with the pool's first unused ones in place of those that are the example."""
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
    """Equal for equal values. A Hub data set's decoded images are left out."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else None
