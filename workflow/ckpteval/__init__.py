"""Evaluate every checkpoint that training saves, once, and turn the results into tables."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpteval.results.analysis.frames import read_metrics, read_samples

__version__ = "0.1.0"
__all__ = ["SNAKEFILE", "__version__", "read_metrics", "read_samples"]

_BUNDLED = Path(__file__).with_name("bundled")  # in a wheel; a checkout has the files at its root
SNAKEFILE = str((_BUNDLED if _BUNDLED.is_dir() else _BUNDLED.parents[2]) / "Snakefile")
"""The workflow, for a Snakefile to include or to use as a module."""


def __getattr__(name: str) -> object:
    """pandas is slow to import, and every job imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ckpteval.results.analysis import frames

    return getattr(frames, name)
