"""The settings that name checkpoints and fixed reference models."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ckpteval.core.settings import (
    ModelSettings,
    Regex,
    Resources,
    Seconds,
    Select,
    Settings,
    Strings,
)


class Source(Settings):
    """A set of checkpoints, and how to treat them."""

    path: Annotated[str, Field(min_length=1)]
    """A glob of checkpoint folders or of their weight files, or a folder to search."""
    exclude: Strings = Field(default=[])
    """Globs of paths or run names to leave out."""
    name: str | None = None
    """A prefix for the run names."""
    step: Regex | None = None
    """Finds the step in the path, where it is not the name's last number."""
    settle: Seconds = 20
    """Seconds without change, only where nothing proves a checkpoint complete."""
    select: Select | None = None
    tasks: Strings | None = None
    """Default: all."""
    resources: Resources | None = None
    """Overrides the top-level resources for this source."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    results_in_run: bool = False
    """Also write <run folder>/eval-results-<step>."""
    detect_restarts: bool = True
    """Switch off where checkpoints are copied in out of order and then deleted."""


def _source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


AnySource = Annotated[Source, BeforeValidator(_source, json_schema_input_type=Source | str)]
