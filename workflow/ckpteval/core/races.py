"""A race's files. The command describes the race in them, and its jobs compare scores there."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import Field

from ckpteval.core import files
from ckpteval.core.definitions import Definition
from ckpteval.core.digest import digest
from ckpteval.core.locks import Lock
from ckpteval.core.record_files import read_record
from ckpteval.core.records import FORMAT, REVISION, Record
from ckpteval.core.store import Store


class Race(Record):
    """The search for a run's best checkpoint by one metric."""

    format: int = FORMAT
    revision: int = REVISION
    run: str
    states: dict[int, str]
    """`PlannedCheckpoint.state` by step, in the order in which the checkpoints are to start."""
    definition: Definition
    task_keys: dict[str, str]
    sign: int | None
    """+1 where higher is better, and -1 where lower is. None leaves it to the scores."""
    leader: tuple[int, dict[str, str]] | None = None
    """The best step that had its full results at the start, with each result's key by task."""

    @cached_property
    def id(self) -> str:
        """A race that is started again keeps its id, unless something that it read has changed."""
        return f"{digest(self.run)[:20]}/{digest(self.model_dump_json(exclude={'leader'}))[:20]}"


class Drop(Record):
    """Why a checkpoint has left the race."""

    sample: int
    """The size of the sample on which it was measurably worse."""
    leader: int
    p_value: float
    scored: int = 0
    """How many examples it has scores for."""
    totals: dict[str, int] = Field(default={})
    """How many examples each task has."""


class Lead(Record):
    """The scores with which a checkpoint took the lead on one sample: see `Contributions`."""

    step: int
    sample: int
    values: list[float]
    right_or_wrong: bool
    logarithmic: bool
    strata: tuple[int, ...]


@dataclass(frozen=True)
class RaceFolder:
    """It lies among the caches, since a job can derive all of it from the stored parts again."""

    path: Path

    @classmethod
    def of(cls, store: Store, race_id: str) -> "RaceFolder":
        return cls(store.cache_file(f"races/{race_id}"))

    def race(self) -> Race | None:
        return read_record(self.path / "race.json", Race)

    def describe(self, race: Race) -> None:
        files.write_atomically(self.path / "race.json", race.to_json())
        self.refusal_file().unlink(missing_ok=True)

    def refusal_file(self) -> Path:
        """A watcher leaves this if its config cannot serve the race."""
        return self.path / "refused"

    def drop_file(self, step: int) -> Path:
        return self.path / "drops" / f"{step}.json"

    def has_dropped(self, step: int) -> bool:
        return self.drop_file(step).exists()

    def add_drop(self, step: int, drop: Drop) -> None:
        files.write_atomically(self.drop_file(step), drop.to_json(), durable=False)

    def drops(self) -> dict[int, Drop]:
        steps = (name.removesuffix(".json") for name in files.names_in(self.path / "drops"))
        found = (
            (int(s), read_record(self.drop_file(int(s)), Drop)) for s in steps if s.isdecimal()
        )
        return {step: drop for step, drop in found if drop}

    def add_lead(self, lead: Lead) -> None:
        file = self.path / "leads" / f"{lead.step}-{lead.sample}.json"
        files.write_atomically(file, lead.to_json(), durable=False)

    def new_leads(self, seen: set[str]) -> Iterator[Lead]:
        """Read the leads whose file names are not in `seen`, and add those names to it."""
        folder = self.path / "leads"
        files.refresh(folder)  # a job on another node may have added one just now
        for name in files.names_in(folder):
            if name not in seen and (lead := read_record(folder / name, Lead)):
                seen.add(name)
                yield lead


def race_lock(store: Store, run: str) -> Lock:
    """`ckpteval race` holds this and announces its race's id, so a killed one asks for nothing."""
    return Lock(store.race_locks() / digest(run)[:20])


def standing_races(store: Store) -> list[Race]:
    """The races that a command is waiting for."""
    folder = store.race_locks()
    held = (Lock(folder / name).holder() for name in files.names_in(folder))
    return [race for race_id in held if race_id and (race := RaceFolder.of(store, race_id).race())]
