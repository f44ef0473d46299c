"""Safe checkpoints and a live console for a hand-written PyTorch loop. See docs/training.md."""

from ckpteval.training.checkpointer import Checkpointer
from ckpteval.training.console import Console
from ckpteval.training.folders import CheckpointError

__all__ = ["CheckpointError", "Checkpointer", "Console"]
