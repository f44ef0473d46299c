"""Hashing weights in the background, which also reads the next checkpoint into the page cache."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ckpteval.core.errors import InputsChanged
from ckpteval.core.files import Stamp, changed_files, write_atomically
from ckpteval.core.records import Base, PlannedCheckpoint
from ckpteval.core.store import Store
from ckpteval.worker.weights.hashing import digest_weights

Files = Callable[[], dict[str, Stamp]]


class Hasher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = ThreadPoolExecutor(1)
        self._reader = ThreadPoolExecutor(1)  # apart, since nothing waits for its work
        self._started: dict[str, Future[str]] = {}

    def start(self, member: PlannedCheckpoint) -> None:
        for stamp, files in _unhashed(member).values():
            if stamp not in self._started:
                self._started[stamp] = self._pool.submit(self._hash, stamp, files)

    def read_ahead(self, members: list[PlannedCheckpoint]) -> None:
        """Read weights whose hash is known all the same, so that loading them later is quick."""
        while members:
            if "weights" in (member := members.pop()).inputs and member.tasks:
                self._reader.submit(digest_weights, member.location().weights)

    def digests(self, member: PlannedCheckpoint) -> dict[str, str]:
        """The inputs that the member lacks until they are hashed."""
        self.start(member)
        stamps = {name: stamp for name, (stamp, _) in _unhashed(member).items()}
        for stamp in stamps.values():
            if self._started[stamp].exception():  # it may have been held since
                del self._started[stamp]
        self.start(member)
        return {name: self._started[stamp].result() for name, stamp in stamps.items()}

    def _hash(self, stamp: str, files: Files) -> str:
        if known := self._store.weights_digest(stamp):
            return known
        planned = files()
        weights_digest = digest_weights(list(planned))
        if changed_files(planned):
            raise InputsChanged("the weights changed after the job was planned")
        write_atomically(self._store.hash_file(stamp), weights_digest.encode(), durable=False)
        return weights_digest


def _unhashed(member: PlannedCheckpoint) -> dict[str, tuple[str, Files]]:
    wanted: dict[str, tuple[str, Files]] = {
        "weights": (member.weights_stamp, partial(_own, member))
    }
    if isinstance(member.base, Base):
        wanted["base_weights"] = member.base.stamp, member.base.weights.copy
    return {name: each for name, each in wanted.items() if name not in member.inputs}


def _own(member: PlannedCheckpoint) -> dict[str, Stamp]:
    location = member.location()
    return {path: location.stamps[path] for path in location.weights}
