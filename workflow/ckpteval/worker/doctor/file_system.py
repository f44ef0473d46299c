"""Checks that a node sees the login node's files, and what the output's file system can do."""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ckpteval.core.diagnosis import LOGIN_NODE, Check, SharedPaths
from ckpteval.core.errors import some_of
from ckpteval.core.files import read_whole, write_atomically, write_durably
from ckpteval.core.locks import Lock
from ckpteval.core.store import Store

_SOME_TIME = 1_700_000_001_123_456_789  # nanoseconds


class _Lacking(Exception):
    """An operation raised nothing, and yet did not work."""


def check_shared(paths: SharedPaths) -> Check:
    problems = []
    for folder, names in paths.folders.items():
        try:
            there = os.listdir(folder)
            if names and _without_steps(names).isdisjoint(_without_steps(there)):
                problems.append(f"{folder} (it has other contents here)")
        except OSError as error:
            problems.append(f"{folder} ({error.strerror})")
    for path in paths.files:
        try:
            with open(path, "rb") as file:
                file.read(1)
        except OSError as error:
            # The trainer may have deleted the checkpoint while this job was in the queue.
            if not isinstance(error, FileNotFoundError) or os.path.islink(path):
                problems.append(f"{path} ({error.strerror})")
    if problems:
        detail = f"the node cannot read {some_of(problems, 3)}\n{paths.remedy}"
        return Check(check=paths.check, ok=False, detail=detail)
    return Check(check=paths.check, ok=True, detail=paths.summary)


def _without_steps(names: list[str]) -> set[str]:
    """Drop the numbers, as the trainer may have replaced every checkpoint while the job queued."""
    return {re.sub(r"\d+", "", name) for name in names}


def check_output(store: Store, settle: float) -> Iterator[Check]:
    elsewhere = "put `output` on a file system that has"
    trials: dict[str, tuple[Callable[[Path], str], str]] = {
        "links": (
            _links,
            f"{elsewhere} links; without them, the hold copies checkpoints, and eval-results "
            "directories have no folder for each task",
        ),
        "locks": (
            partial(_locks, store),
            f"{elsewhere} flock across nodes (Lustre: the mount option `flock`; NFS: neither "
            "`nolock` nor `local_lock`); without it, results stay right, but work may be done "
            "twice and `status` cannot see what is running",
        ),
        "renames": (_renames, f"{elsewhere} renames, as results cannot be stored without them"),
        "times": (
            partial(_times, settle),
            f"{elsewhere} file times, and have the clocks synchronised or raise `settle` above "
            "their difference; otherwise a checkpoint may be read before it is whole",
        ),
    }
    for name, (trial, remedy) in trials.items():
        folder = store.output / name
        try:
            folder.mkdir(exist_ok=True)
            write_durably(folder / "file", b"first")
            yield Check(check=name, ok=True, detail=trial(folder))
        except (OSError, _Lacking) as error:
            problem = getattr(error, "strerror", None) or error
            yield Check(check=name, ok=False, detail=f"{problem}\n{remedy}")


def _links(folder: Path) -> str:
    os.link(folder / "file", folder / "hard")
    os.symlink("file", folder / "symbolic")
    if not all((folder / name).samefile(folder / "file") for name in ("hard", "symbolic")):
        raise _Lacking("a link does not lead to its file")
    return "hard and symbolic links work"


def _locks(store: Store, folder: Path) -> str:
    with Lock(folder / "lock"):
        if Lock(folder / "lock").holder() is None:
            raise _Lacking("the file system has no locks")
    if store.job_lock(LOGIN_NODE).holder() is None:
        raise _Lacking("a lock that the login node holds does not keep out the job")
    return "they hold within the job, and between it and the login node"


def _renames(folder: Path) -> str:
    (folder / "draft").mkdir(exist_ok=True)
    for content in (b"first", b"second"):
        write_atomically(folder / "draft/file", content)
    os.rename(folder / "draft", folder / "final")
    if read_whole(folder / "final/file") != b"second" or (folder / "draft").exists():
        raise _Lacking("a renamed folder is not as it was written")
    return "files are replaced, and folders renamed"


def _times(settle: float, folder: Path) -> str:
    file = folder / "file"
    ahead = file.stat().st_mtime - time.time()
    if abs(ahead) > max(settle, 2):
        side = "ahead of" if ahead > 0 else "behind"
        raise _Lacking(f"the file system's clock is {abs(ahead):.0f} s {side} the node's")
    os.utime(file, ns=(_SOME_TIME, _SOME_TIME))
    error = abs(file.stat().st_mtime_ns - _SOME_TIME)
    if error > 2e9:
        raise _Lacking("a file does not keep the time that it is given")
    unit = "whole seconds" if error > 1e8 else "fractions of a second"
    return f"files keep {unit}; the clocks agree to within {int(abs(ahead)) + 1} s"
