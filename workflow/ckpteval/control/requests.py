"""What other commands leave for the controller that has the lock, and what they know of it."""

from typing import Self

from pydantic import ValidationError

from ckpteval.core.files import write_atomically
from ckpteval.core.record_files import read_record
from ckpteval.core.records import Record
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus


class Holder(Record):
    watching: bool = False
    pid: int = 0
    host: str = "an unknown host"
    since: str = "just now"
    slots: int = 1

    @classmethod
    def of(cls, store: Store) -> Self | None:
        announced = store.controller_lock().holder()
        try:
            return None if announced is None else cls.model_validate_json(announced)
        except ValidationError:  # it has not said who it is yet
            return cls()

    def __str__(self) -> str:
        role = "a watcher" if self.watching else "a run"
        return f"{role}: process {self.pid} on {self.host}, since {self.since}"


class Request(Record):
    """Asks for a checkpoint, whatever the selection and before others. It stands until served."""

    run: str
    step: int

    def leave(self, store: Store) -> None:
        write_atomically(store.request_file(self.run, self.step), self.to_json())


def standing_requests(store: Store, warnings: list[str]) -> set[tuple[str, int]]:
    standing = set()
    for path in store.request_files():
        if request := read_record(path, Request):
            standing.add((request.run, request.step))
        elif path.exists():
            warnings.append(f"{path} is damaged; delete it, and ask again with `ckpteval eval`")
    return standing


def forget_served(store: Store, statuses: list[CheckpointStatus]) -> None:
    for status in statuses:
        if status.is_requested and len(status.results()) == len(status.outcomes):
            store.request_file(status.run.name, status.step).unlink(missing_ok=True)
