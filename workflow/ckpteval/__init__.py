"""Evaluate every checkpoint that training saves, once, and turn the results into tables."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpteval.controller.analysis.frames import read_metrics, read_samples

__version__ = "0.1.0"
__all__ = ["__version__", "read_metrics", "read_samples"]


def __getattr__(name: str) -> object:
    """pandas is slow to import, and every job imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ckpteval.controller.analysis import frames

    return getattr(frames, name)
