"""The config's sections for trackers."""

from ckpteval.core.settings import Settings


class TrackerSettings(Settings):
    """The top-level keys that name where results are published."""
