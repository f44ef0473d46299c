"""What a tracker is given, and what it must do. Only the sender imports a tracker's library."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol

from pydantic import BeforeValidator, Field, SecretStr

from ckpteval.core.settings import Seconds, Settings


class Point(NamedTuple):
    """One task's values at one step."""

    step: int
    epoch: float | None
    task: str
    values: dict[str, float]
    """By task/metric."""
    version: str
    """Differs once the result is computed again."""
    time: int
    """In milliseconds. It is the same for a repeat, and later for a point that replaces another."""


class Best(NamedTuple):
    metric: str
    value: float
    step: int
    checkpoint: str

    def labelled(self) -> dict[str, Any]:
        """Under names that no metric has, since those contain a slash."""
        return {f"best_{name}": value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Training:
    """A training run, as it is published."""

    name: str
    folder: str
    arguments: dict[str, Any]
    points: list[Point]
    """All that are current, by step."""
    best: Best | None
    superseded: set[int]
    """The steps that belong to an earlier training under this name."""
    weights: dict[int, str]
    """For each step that the run is known to have had, a sample of its weights; "" if unknown."""


@dataclass(frozen=True)
class Target:
    """Where one run goes. It holds no secret."""

    address: dict[str, str]
    """What tells this destination from others. A new one is sent everything."""
    labels: dict[str, Any]
    """What the run is called there. A change is sent without repeating any point."""
    shown: str
    """Completes "sent to ..."."""
    advice: str = ""
    """What the user has yet to do."""


class RunDeleted(Exception):
    """The tracker no longer has the run, so a successor must be sent everything."""


class RemoteRun(Protocol):
    def log(self, points: Sequence[Point]) -> None:
        """Add these, whatever steps it has. The points of one step come in one call."""

    def close(self) -> None:
        """Store the summary. Returns only once the tracker has everything, and raises if not."""


class Client(Protocol):
    def open(self, training: Training, target: Target, run_id: str, *, known: bool) -> RemoteRun:
        """Find the run, or create it. If one that is `known` is not there, raise `RunDeleted`."""


class Tracker(Protocol):
    """A section of the config that names somewhere to publish."""

    TITLE: ClassVar[str]
    CHECKS_CHEAPLY: ClassVar[bool]
    """Whether `ckpteval publish` should open runs that are owed nothing, to find deleted ones."""

    @property
    def timeout(self) -> float: ...

    def switched_off(self) -> str | None:
        """Why nothing may be sent for now, if that is so."""

    def target(self, training: Training, folder: Path) -> Target:
        """`folder` is for the tracker's own files. Raises UserError if the run can have none."""

    def secrets(self) -> list[str]:
        """What must be cut from any message."""

    def connect(self, folder: Path) -> Client:
        """Load the library, in a process of its own. It has no deadline, so it calls no server."""


class TrackerSection(Settings):
    """The keys that every tracker has."""

    CHECKS_CHEAPLY: ClassVar[bool] = False

    timeout: Annotated[Seconds, Field(gt=0, le=86_400)] = 20
    """Seconds without an answer after which what is owed is left for the next time."""

    def switched_off(self) -> str | None:
        return None


def _secret(value: Any) -> Any:
    """Pydantic's own error would quote the value."""
    if isinstance(value, dict | list | bool):
        raise ValueError("it must be text")
    return (str(value).strip() or None) if isinstance(value, str | int | float) else value


Secret = Annotated[SecretStr | None, BeforeValidator(_secret)]


def require_packages(install: str, *names: str) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a mere folder of that name, such as ./wandb
            raise ValueError(f"the package {name} is not installed; run: {install}")
