"""File locks. The kernel frees them when their process dies, so none needs clearing by hand."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from ckpteval.core.files import retry_stale

_ENOTSUPP = 524  # the kernel's internal code, which Cray's DVS passes on
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, _ENOTSUPP)

_held: "set[Lock]" = set()


class Lock:
    """An exclusive lock whose file says what its holder is doing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def acquire(self, patience: float = 0.0) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + patience
        while not retry_stale(self._take):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def _take(self) -> bool:
        descriptor, taken = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), False
        try:
            # A holder deletes the file as it leaves, and a lock on a deleted file keeps no one out.
            taken = _try_flock(descriptor, fcntl.LOCK_EX) and self._is_open_as(descriptor)
        finally:
            if taken:
                self._descriptor = descriptor
                _held.add(self)
            else:
                os.close(descriptor)
        return taken

    def announce(self, text: str) -> None:
        # Where locks do not reach across nodes, another node may have deleted the file.
        if self._descriptor is not None:
            with _unless_stale():
                os.ftruncate(self._descriptor, os.pwrite(self._descriptor, text.encode(), 0))
                os.close(os.dup(self._descriptor))  # NFS sends writes to the server on a close

    def is_held(self) -> bool:
        """Whether we have the lock, and its file has not been moved, deleted or replaced since."""
        with _unless_stale():
            return self._descriptor is not None and self._is_open_as(self._descriptor)
        return False

    def release(self) -> None:
        if self._descriptor is not None:
            if self.is_held():  # otherwise the file is another holder's
                retry_stale(lambda: self.path.unlink(missing_ok=True))
            self.close()

    def close(self) -> None:
        """Close our descriptor. The lock stays held if a child process has inherited it."""
        descriptor, self._descriptor = self._descriptor, None
        _held.discard(self)
        if descriptor is not None:
            with _unless_stale():
                os.close(descriptor)

    @contextmanager
    def to_hand_over(self) -> Iterator[int]:
        """Take the lock and yield its descriptor for a child to inherit, then close our copy."""
        self.acquire(patience=float("inf"))
        assert self._descriptor is not None
        try:
            yield self._descriptor
        finally:
            self.close()

    def holder(self) -> str | None:
        """What the holder last announced; None if nobody holds the lock. Writes nothing."""

        def read() -> str | None:
            with open(self.path, encoding="utf-8", errors="replace") as file:
                return None if _try_flock(file.fileno(), fcntl.LOCK_SH) else file.read()

        try:
            return retry_stale(read)
        except FileNotFoundError:
            return None

    def _is_open_as(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def __enter__(self) -> Self:
        self.acquire(patience=float("inf"))
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def keep_locks_from_forks() -> None:
    """Close all locks in forked children, which could otherwise hold them after we exit."""

    def close_all() -> None:
        for lock in list(_held):
            lock.close()

    os.register_at_fork(after_in_child=close_all)


@contextmanager
def _unless_stale() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks. Results are renamed into place,
        # so the worst that follows there is work done twice.
        if error.errno not in _UNSUPPORTED:
            raise
    return True
