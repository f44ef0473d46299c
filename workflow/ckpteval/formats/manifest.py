"""The file that `ckpteval.training` puts in each checkpoint, and that the pipeline reads."""

from typing import Any

from pydantic import Field

from ckpteval.core.records import Record

MANIFEST = "ckpteval.json"


class Manifest(Record):
    format: int = 1
    step: int
    epoch: float | None = None
    metrics: dict[str, float] = Field(default={})
    args: dict[str, Any] = Field(default={})
    """The run's arguments at this step. Its args.yaml keeps those that it started with."""
    files: dict[str, int] = Field(default={})
    only_trainable: bool = False
    evaluate: bool = False
    """Whether the pipeline is to evaluate it whatever its selection."""
