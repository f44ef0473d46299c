"""What races ask of the controller: which checkpoints are still in, and which are to wait."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ckpteval.checkpoints.catalog import Key
from ckpteval.control.look import Snapshot
from ckpteval.core.files import write_atomically
from ckpteval.core.races import Race, RaceFolder, standing_races
from ckpteval.core.store import Store


@dataclass(frozen=True)
class Raced:
    """The checkpoints of some races, as one look found them."""

    remaining: dict[Key, Race] = field(default_factory=dict)
    """In the order in which they are to start."""
    dropped: dict[Key, Race] = field(default_factory=dict)

    @classmethod
    def of(cls, store: Store, races: Iterable[Race]) -> "Raced":
        raced = cls()
        for race in races:
            drops = RaceFolder.of(store, race.id).drops()
            for step in race.states:
                (raced.dropped if step in drops else raced.remaining)[race.run, step] = race
        return raced

    def added_to(self, extra: Mapping[Key, set[str]]) -> dict[Key, set[str]]:
        """The remaining checkpoints get their race's tasks, whatever the selection."""
        own = {key: {*race.task_keys, *extra.get(key, ())} for key, race in self.remaining.items()}
        return {**extra, **own}

    def waits(self, key: Key, task: str) -> bool:
        """A dropped checkpoint gets no more of its race's tasks until the race is over."""
        return key in self.dropped and task in self.dropped[key].task_keys


def races_to_serve(snapshot: Snapshot) -> list[Race]:
    """The standing races whose run and tasks a watcher has. It tells the others that it has not."""
    project, served = snapshot.project, []
    keys = {name: task.judged.key for name, task in project.tasks.items()}
    for race in standing_races(project.store):
        run = snapshot.catalog.runs.get(race.run)
        if run and run.sources and race.task_keys.items() <= keys.items():
            served.append(race)
        else:
            write_atomically(RaceFolder.of(project.store, race.id).refusal_file(), b"")
    return served
