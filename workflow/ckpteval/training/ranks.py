"""Acting as one under torch.distributed. In a single process, these do next to nothing."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckpteval.core.errors import printable

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (
            (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        )
        self.is_leader = self.rank == 0
        # A group of its own on the CPU, so that asking for news never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None

    def say(self, text: str) -> None:
        if self.is_leader:
            print(f"[ckpteval] {printable(text)}", file=sys.stderr, flush=True)

    def shared(self, value: T) -> T:
        """The leader's value. It is cheap where that is empty."""
        if self._group is None:
            return value
        has_any = torch.tensor([bool(value)], dtype=torch.uint8, device="cpu")
        dist.broadcast(has_any, 0, self._group)
        box = [value]
        if has_any:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def gathered(self, value: T) -> list[T]:
        """Every rank's value, on the leader."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values if self.is_leader else None, 0, self._group)
        return values

    def by_leader(self, action: Callable[[], T]) -> T:
        """The others wait for it, and get its answer or its error."""
        if self._group is None:
            return action()
        outcome: list[Any] = []
        try:
            outcome = [action(), None] if self.is_leader else []
        except Exception as error:
            outcome = [None, error]
        answer, failure = self.shared(outcome)
        if failure is not None:
            raise outcome[1] if self.is_leader else failure
        result: T = answer
        return result
