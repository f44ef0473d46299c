"""The config's sections for trackers."""

from typing import Any

from pydantic import field_validator

from ckpteval.core.settings import Settings
from ckpteval.trackers.base import Tracker
from ckpteval.trackers.mlflow import Mlflow
from ckpteval.trackers.wandb import Wandb


class TrackerSettings(Settings):
    """The top-level keys that name where results are published."""

    wandb: Wandb | None = None
    mlflow: Mlflow | None = None

    @field_validator("wandb", "mlflow", mode="before")
    @classmethod
    def _is_mapping(cls, value: Any) -> Any:
        """Pydantic's own error would quote the value, and with it a key or a password."""
        if isinstance(value, str | int | float | list):
            raise ValueError("it must be a mapping of keys; leave it out to publish nothing there")
        return value

    def trackers(self) -> dict[str, Tracker]:
        """Those that the config names, by their keys."""
        table: dict[str, Tracker | None] = {"wandb": self.wandb, "mlflow": self.mlflow}
        return {name: tracker for name, tracker in table.items() if tracker is not None}
