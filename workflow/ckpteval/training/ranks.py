"""Coordinates the ranks under torch.distributed. The leader is rank 0. One process works too."""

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
        self.rank = dist.get_rank() if is_distributed else 0
        self.size = dist.get_world_size() if is_distributed else 1
        self.is_leader = self.rank == 0
        # A separate CPU group, so that polling for commands never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None

    def say(self, text: str) -> None:
        if self.is_leader:
            print(f"[ckpteval] {printable(text)}", file=sys.stderr, flush=True)

    def shared(self, value: T) -> T:
        """Broadcast the leader's value. An empty value, the usual case, costs only one byte."""
        if self._group is None:
            return value
        has_any = torch.tensor([bool(value)], dtype=torch.uint8, device="cpu")
        dist.broadcast(has_any, 0, self._group)
        box = [value]
        if has_any:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def gathered(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values if self.is_leader else None, 0, self._group)
        return values

    def by_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on the leader. The other ranks wait, and get its result or its error."""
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
