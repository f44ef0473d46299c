"""The training loop's state that a Checkpointer and its Console share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpteval.training.ranks import Ranks
from ckpteval.training.weights import Models


@dataclass
class Loop:
    models: Models
    optimizer: torch.optim.Optimizer | None
    scheduler: Any
    ranks: Ranks = field(default_factory=Ranks)
    notes: dict[str, Any] = field(default_factory=dict)
    """The console's own state, which is saved with each checkpoint."""
    saved_step: int | None = None
    """The last step that needs no more saving."""
    is_amended: bool = False
    """Whether a command has been obeyed since this step began or was saved."""
    after_save: list[Callable[[], object]] = field(default_factory=list)

    def set_learning_rate(self, rate: float) -> None:
        """Set the first group's rate, and scale the other groups and the scheduler to match."""
        assert self.optimizer is not None
        groups, scheduler = self.optimizer.param_groups, self.scheduler
        factor = rate / groups[0]["lr"] if groups[0]["lr"] else None
        for group in groups:
            for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
                if factor is not None or key != "min_lr":
                    group[key] = rate if factor is None else group[key] * factor
        for each in (scheduler, *getattr(scheduler, "_schedulers", ())):
            if hasattr(each, "base_lrs"):
                each.base_lrs = [rate if factor is None else old * factor for old in each.base_lrs]
