"""What each destination has been sent of each run. Only the holder of its lock writes it."""

from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, JsonValue

from ckpteval.core.console import warn
from ckpteval.core.digest import digest
from ckpteval.core.files import write_atomically
from ckpteval.core.locks import Lock
from ckpteval.core.records import FORMAT
from ckpteval.core.store import read_record
from ckpteval.trackers.base import Point, Target, Training
from ckpteval.trackers.naming import run_id

_warn_once = lru_cache(maxsize=256)(warn)


class Account(BaseModel):
    """One run at one destination."""

    model_config = ConfigDict(defer_build=True)

    generation: int = 1
    """Rises when a deleted run, or one that started over, gets a successor."""
    offered: dict[str, tuple[str, int]] = {}
    """The version and time of the last point that left for each step/task."""
    unconfirmed: set[str] = set()
    """Those of them that the tracker may not have."""
    weights: dict[int, str] = {}
    """`Training.weights` of each of those steps, at that time."""
    described: str = ""
    """A digest of the labels, arguments and summary that the tracker has; empty at first."""
    attempts: int = 0
    """Since the last success. Runs with the fewest go first, so that none blocks the others."""

    def owed(self, points: list[Point]) -> list[Point]:
        owed = []
        for point in points:
            version, time = self.offered.get(_label(point), (None, -1))
            if version != point.version:
                # An edit that is undone brings back an older result, which must be the latest.
                owed.append(point._replace(time=max(point.time, time + 1)))
            elif _label(point) in self.unconfirmed:
                owed.append(point._replace(time=time))
        return owed

    def offer(self, points: list[Point], training: Training) -> None:
        self.weights |= {point.step: training.weights[point.step] for point in points}
        self.offered |= {_label(point): (point.version, point.time) for point in points}
        self.unconfirmed.update(map(_label, points))

    def confirm(self, points: list[Point], described: str) -> None:
        self.unconfirmed.difference_update(map(_label, points))
        self.described, self.attempts = described, 0

    def doubt_everything(self) -> None:
        self.unconfirmed = set(self.offered)

    def is_of_another(self, training: Training) -> bool:
        """Whether it holds an earlier training. One step that was saved again is no sign."""
        if not training.superseded.isdisjoint(self.weights):
            return True
        sent = self.weights.keys() - {0}  # two trainings may start from the same weights
        pairs = [
            (self.weights[step], training.weights[step]) for step in sent & training.weights.keys()
        ]
        if any(then == now or not (then and now) for then, now in pairs):
            return False
        return len(sent) > 1 or len(pairs) < len(sent)


class Page(BaseModel):
    """One run's file."""

    model_config = ConfigDict(defer_build=True)

    format: int = FORMAT
    run: str
    run_id: str
    """Kept, so that moving the run's folder changes nothing."""
    arguments: dict[str, JsonValue] = {}
    """Kept, since they may be deleted together with the checkpoints."""
    accounts: dict[str, Account] = {}
    """By the digest of the destination's address."""

    def account(self, training: Training, target: Target) -> Account:
        account = self.accounts.setdefault(digest(target.address), Account())
        # No tracker takes a point back, and two trainings must not form one curve.
        return self.succeed(target) if account.is_of_another(training) else account

    def succeed(self, target: Target) -> Account:
        key = digest(target.address)
        self.accounts[key] = Account(generation=self.accounts[key].generation + 1)
        return self.accounts[key]

    def id_in(self, account: Account) -> str:
        return self.run_id if account.generation == 1 else f"{self.run_id}-{account.generation}"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def lock(self) -> Lock:
        return Lock(self._folder / "lock")

    def page(self, training: Training) -> Page:
        stored = read_record(self._file(training.name), Page)
        if stored is None and self._file(training.name).exists():
            _warn_once(
                f"{self._file(training.name)} is damaged, so the points of {training.name} are "
                "sent again, and W&B may show them twice"
            )
        return stored or Page(run=training.name, run_id=run_id(training))

    def save(self, page: Page) -> None:
        write_atomically(self._file(page.run), page.model_dump_json().encode())

    def _file(self, run: str) -> Path:
        return self._folder / "ledger" / f"{digest(run)}.json"


def description(training: Training, target: Target) -> str:
    return digest([target.labels, training.arguments, training.best])


def values_in(points: list[Point]) -> int:
    return sum(len(point.values) for point in points)


def _label(point: Point) -> str:
    return f"{point.step}/{point.task}"
