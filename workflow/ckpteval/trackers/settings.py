"""The table of trackers, and the config's sections that follow from it."""

from typing import TYPE_CHECKING, Any, get_args

from pydantic import Field, SecretStr, create_model, field_validator

from ckpteval.core.settings import Settings
from ckpteval.trackers.base import Tracker
from ckpteval.trackers.mlflow import Mlflow
from ckpteval.trackers.wandb import Wandb

TRACKERS: dict[str, type[Tracker]] = {
    "wandb": Wandb,
    "mlflow": Mlflow,
}
"""Each tracker by its top-level key in the config, which also names its ledger's folder."""

SECRET_KEYS = [
    name
    for tracker in TRACKERS.values()
    for name, field in tracker.model_fields.items()
    if SecretStr in get_args(field.annotation)
]
"""The keys whose values no error message may quote."""


class _Sections(Settings):
    @field_validator(*TRACKERS, mode="before", check_fields=False)
    @classmethod
    def _is_mapping(cls, value: Any) -> Any:
        """Pydantic's own error would quote the value, and with it a key or a password."""
        if isinstance(value, str | int | float | list):
            raise ValueError("it must be a mapping of keys; leave it out to publish nothing there")
        return value

    def trackers(self) -> dict[str, Tracker]:
        return {key: tracker for key in TRACKERS if (tracker := getattr(self, key))}


if TYPE_CHECKING:
    TrackerSettings = _Sections
else:
    _fields = {
        key: (tracker | None, Field(None, description=f"Publish the results to {tracker.TITLE}."))
        for key, tracker in TRACKERS.items()
    }
    TrackerSettings = create_model("TrackerSettings", __base__=_Sections, **_fields)
