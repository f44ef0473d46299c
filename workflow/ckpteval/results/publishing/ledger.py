"""The ledger records what each tracker was sent. Only the holder of its lock writes it."""

from pathlib import Path

from pydantic import BaseModel, JsonValue

from ckpteval.core.console import warn_once
from ckpteval.core.digest import digest
from ckpteval.core.files import write_atomically
from ckpteval.core.locks import Lock
from ckpteval.core.record_files import read_record
from ckpteval.core.records import FORMAT
from ckpteval.trackers.base import Point, Target, TrainingRun
from ckpteval.trackers.naming import run_id


class Delivery(BaseModel, defer_build=True):
    generation: int = 1
    """It rises when the tracker needs a new run, after a deletion, a restart or a new axis."""
    offered: dict[str, tuple[str, int]] = {}
    """The version and time of the last point that was sent, by step/task."""
    unconfirmed: set[str] = set()
    weights: dict[int, str] = {}
    axis: str = "step"
    positions: dict[int, float] = {}
    """Each step's place on that axis when its points were sent, unless it is the step itself."""
    described: str = ""
    """A digest of the labels, arguments and summary that the tracker has; empty at first."""
    attempts: int = 0
    """Tries since the last success. Runs with the fewest go first, so that none blocks the rest."""

    def unsent(self, points: list[Point]) -> list[Point]:
        unsent = []
        for point in points:
            version, time = self.offered.get(_label(point), (None, -1))
            if version != point.version:
                # Undoing an edit brings back an older result, which must count as the newest.
                unsent.append(point._replace(time=max(point.time, time + 1)))
            elif _label(point) in self.unconfirmed:
                unsent.append(point._replace(time=time))
        return unsent

    def mark_sent(self, points: list[Point], training: TrainingRun) -> None:
        self.weights |= {point.step: training.weights[point.step] for point in points}
        self.offered |= {_label(point): (point.version, point.time) for point in points}
        self.unconfirmed.update(map(_label, points))
        self.axis = training.axis
        self.positions |= {p.step: p.position for p in points if p.position != p.step}

    def confirm(self, points: list[Point], described: str) -> None:
        self.unconfirmed.difference_update(map(_label, points))
        self.described, self.attempts = described, 0

    def has_other_positions(self, training: TrainingRun) -> bool:
        """Whether points that were sent now lie elsewhere, as after a change of `x_axis`."""
        sent = (point for point in training.points if point.step in self.weights)
        has_moved = any(self.positions.get(p.step, p.step) != p.position for p in sent)
        return bool(self.offered) and (has_moved or self.axis != training.axis)

    def is_of_earlier_training(self, training: TrainingRun) -> bool:
        """Whether training has restarted since. One step that was saved again does not count."""
        if not training.superseded.isdisjoint(self.weights):
            return True
        sent = self.weights.keys() - {0}  # two trainings may start from the same weights
        pairs = [
            (self.weights[step], training.weights[step]) for step in sent & training.weights.keys()
        ]
        if any(then == now or not (then and now) for then, now in pairs):
            # A later folder that has passed all of the overlap leaves no superseded step behind.
            replaced = sum(bool(then and now) and then != now for then, now in pairs)
            return training.is_joined and replaced > 1
        return len(sent) > 1 or len(pairs) < len(sent)


class RunLedger(BaseModel, defer_build=True):
    format: int = FORMAT
    run: str
    run_id: str
    """The id is stored, so that moving the run's folder does not change it."""
    arguments: dict[str, JsonValue] = {}
    """The arguments are stored, since they may be deleted together with the checkpoints."""
    accounts: dict[str, Delivery] = {}

    def delivery(self, training: TrainingRun, target: Target) -> Delivery:
        delivery = self.accounts.setdefault(digest(target.address), Delivery())
        # No tracker takes a point back, and neither two trainings nor two axes may form one curve.
        if delivery.is_of_earlier_training(training) or delivery.has_other_positions(training):
            return self.start_new_run(target)
        return delivery

    def start_new_run(self, target: Target) -> Delivery:
        key = digest(target.address)
        self.accounts[key] = Delivery(generation=self.accounts[key].generation + 1)
        return self.accounts[key]

    def id_in(self, delivery: Delivery) -> str:
        return self.run_id if delivery.generation == 1 else f"{self.run_id}-{delivery.generation}"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def lock(self) -> Lock:
        return Lock(self._folder / "lock")

    def entry(self, training: TrainingRun) -> RunLedger:
        stored = read_record(self._file(training.name), RunLedger)
        if stored is None and self._file(training.name).exists():
            warn_once(
                f"{self._file(training.name)} is damaged, so the points of {training.name} are "
                "sent again, and W&B may show them twice"
            )
        return stored or RunLedger(run=training.name, run_id=run_id(training))

    def save(self, entry: RunLedger) -> None:
        write_atomically(self._file(entry.run), entry.model_dump_json().encode())

    def _file(self, run: str) -> Path:
        return self._folder / "ledger" / f"{digest(run)}.json"


def metadata_digest(training: TrainingRun, target: Target) -> str:
    return digest([target.labels, training.arguments, training.best])


def values_in(points: list[Point]) -> int:
    return sum(len(point.values) for point in points)


def _label(point: Point) -> str:
    return f"{point.step}/{point.task}"
