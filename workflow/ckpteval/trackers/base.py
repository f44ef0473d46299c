"""The interface of a tracker. Only the sending process imports a tracker's library."""

import importlib.util
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol

from pydantic import BeforeValidator, Field, SecretStr

from ckpteval.core.settings import Seconds, Settings


class Point(NamedTuple):
    step: int
    epoch: float | None
    task: str
    values: dict[str, float]
    version: str
    """The version changes when the result is computed again."""
    time: int
    """Milliseconds since 1970. A repeated point keeps its time; a replacement gets a later one."""
    position: float
    """The checkpoint's place on the run's `axis`."""


class Best(NamedTuple):
    metric: str
    value: float
    step: int
    checkpoint: str

    def labelled(self) -> dict[str, Any]:
        """Return the fields as `best_*`. No metric has such a name, since those have a slash."""
        return {f"best_{name}": value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class TrainingRun:
    name: str
    folder: str
    arguments: dict[str, Any]
    points: list[Point]
    best: Best | None
    superseded: set[int]
    """The steps that belong to an earlier training under this name."""
    weights: dict[int, str]
    """A fingerprint of the weights at each step that the run has had, or "" if it is unknown."""
    axis: str = "step"
    """What the points' positions count: the config's `x_axis`, or a tracker's form of it."""
    is_joined: bool = False
    """Whether `run` has joined it from several folders."""


@dataclass(frozen=True)
class Target:
    """Where one run goes. It holds no secret."""

    address: dict[str, str]
    """The address identifies the destination. A new address is sent every point."""
    labels: dict[str, Any]
    """The run's names in the tracker. A change is sent without repeating any point."""
    shown: str
    """The destination as messages name it, after the words "sent to"."""
    advice: str = ""
    """A step that is left to the user, such as uploading offline files."""


class RunDeleted(Exception):
    """The tracker no longer has the run, so a new run must be sent every point."""


class RemoteRun(Protocol):
    def log(self, points: Sequence[Point]) -> None:
        """Add the points, even below the run's last step. A step's points come in one call."""

    def close(self) -> None:
        """Store the summary and wait until the tracker has everything. Raise if it has not."""


class Client(Protocol):
    def open(self, training: TrainingRun, target: Target, run_id: str, *, known: bool) -> RemoteRun:
        """Find or create the run. Raise `RunDeleted` if a `known` run is missing."""


class Tracker(Settings):
    """A tracker's section of the config. A new tracker subclasses this, and joins `TRACKERS`."""

    TITLE: ClassVar[str]
    CHECKS_CHEAPLY: ClassVar[bool] = False
    """If true, `ckpteval publish` also opens up-to-date runs, to find those that were deleted."""

    timeout: Annotated[Seconds, Field(gt=0, le=86_400)] = 20
    """Seconds without an answer after which the unsent values are left for the next time."""

    def switched_off(self) -> str | None:
        """Return the reason if the user has switched this tracker off outside the config."""
        return None

    def adapted(self, training: TrainingRun) -> TrainingRun:
        """Return the run with its points at positions that this tracker can store."""
        return training

    @abstractmethod
    def target(self, training: TrainingRun, folder: Path) -> Target:
        """Say where the run goes, or raise UserError. `folder` is for the tracker's own files."""

    @abstractmethod
    def secrets(self) -> list[str]:
        """Return the passwords and keys that must be cut from every message."""

    @abstractmethod
    def connect(self, folder: Path) -> Client:
        """Import the tracker's library. No timeout applies yet, so this must call no server."""


def _secret(value: Any) -> Any:
    """Reject a value that is not text here, since Pydantic's own error would quote it."""
    if isinstance(value, dict | list | bool):
        raise ValueError("it must be text")
    return (str(value).strip() or None) if isinstance(value, str | int | float) else value


Secret = Annotated[SecretStr | None, BeforeValidator(_secret)]


def require_packages(install: str, *names: str) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a mere folder of that name, such as ./wandb
            raise ValueError(f"the package {name} is not installed; run: {install}")
