"""Hashes weights in the background, which also reads the next checkpoint into the page cache."""

from concurrent.futures import Future, ThreadPoolExecutor

from ckpteval.core.digest import digest_files
from ckpteval.core.errors import InputsChanged
from ckpteval.core.files import changed_files, write_atomically
from ckpteval.core.records import Base, PlannedCheckpoint, digest_of_mean
from ckpteval.core.store import Store
from ckpteval.worker.weights.hashing import digest_weights


class Hasher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = ThreadPoolExecutor(1)
        self._reader = ThreadPoolExecutor(1)  # separate, so it never delays a hash
        self._started: dict[str, Future[str]] = {}

    def start(self, planned: PlannedCheckpoint) -> None:
        for each in planned.read_from if planned.reads_weights else ():
            for name, stamp in _unhashed(each).items():
                if stamp not in self._started:
                    self._started[stamp] = self._pool.submit(self._hash, each, name, stamp)

    def read_ahead(self, checkpoints: list[PlannedCheckpoint]) -> None:
        """Read already hashed weights into the page cache, so that loading them is quick."""
        while checkpoints:
            if "weights" in (planned := checkpoints.pop()).inputs and planned.tasks:
                self._reader.submit(digest_weights, planned.location().weights)

    def digests(self, planned: PlannedCheckpoint) -> dict[str, str]:
        """Wait for the digests that the job file lacks, and return them by input name."""
        if not planned.reads_weights:
            return {}
        self.start(planned)
        if planned.members:
            found = [self.digests(each) for each in planned.members]
            inputs = (each.inputs | own for each, own in zip(planned.members, found, strict=True))
            return found[-1] | {"weights": digest_of_mean(inputs)}
        stamps = _unhashed(planned)
        for stamp in stamps.values():
            if self._started[stamp].exception():  # try again: it may be in the hold now
                del self._started[stamp]
        self.start(planned)
        return {name: self._started[stamp].result() for name, stamp in stamps.items()}

    def _hash(self, planned: PlannedCheckpoint, name: str, stamp: str) -> str:
        if known := self._store.weights_digest(stamp):
            return known
        if name == "base_weights" and isinstance(planned.base, Base):
            stamps = planned.base.weights
        else:
            location = planned.location()
            stamps = {path: location.stamps[path] for path in location.weights}
        weights_digest = (digest_files if planned.is_unknown_format else digest_weights)(
            list(stamps)
        )
        if changed_files(stamps):
            raise InputsChanged("the weights changed after the job was planned")
        write_atomically(self._store.hash_file(stamp), weights_digest.encode(), durable=False)
        return weights_digest


def _unhashed(planned: PlannedCheckpoint) -> dict[str, str]:
    """Return the stamp of each set of weights whose digest is not in the job file."""
    stamps = {"weights": planned.weights_stamp}
    if isinstance(planned.base, Base):
        stamps["base_weights"] = planned.base.stamp
    return {name: stamp for name, stamp in stamps.items() if name not in planned.inputs}
