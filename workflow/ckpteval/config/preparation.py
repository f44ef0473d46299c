"""Preparing a task, or taking its examples from an earlier command while no input has changed."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import xxhash
from pydantic import BaseModel, ValidationError

import ckpteval
from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest
from ckpteval.core.files import read_if_present
from ckpteval.core.notes import Notes, collected
from ckpteval.core.store import Store
from ckpteval.tasks.base import Example, Task

# A file that changes twice within one tick of its file system's clock keeps its times.
_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000


class Keys(BaseModel):
    key: str
    outputs_key: str | None
    earlier_key: str | None


class _Remembered(BaseModel):
    keys: Keys
    notes: Notes
    named_files: str
    """The state of the files that the examples name, such as images."""
    examples: str
    """The digest of the file in which the examples are stored for jobs."""


@dataclass(frozen=True)
class Prepared:
    examples: list[Example]
    keys: Keys
    notes: Notes


class _State(NamedTuple):
    digest: str
    is_settled: bool
    """False if a later change could leave the digest as it is."""


class Preparer:
    """Only `save` writes. The examples themselves are those that are stored for the jobs."""

    def __init__(self, store: Store) -> None:
        self._store, self._cache = store, Cache(store.cache_file("tasks"))
        self._new: dict[str, tuple[Prepared, str]] = {}

    def prepare(self, task: Task) -> Prepared:
        began = time.time_ns()
        files = _state_of(task.files(), began)
        inputs = digest([_code(), os.getcwd(), task.model_dump_json(exclude_unset=True), files[0]])
        if task.reads_only_files() and (known := self._recall(task, inputs)):
            return known
        with collected() as notes:
            examples = task.prepare()
        keys = Keys(
            key=task.key(examples),
            outputs_key=task.outputs_key(examples),
            earlier_key=task.earlier_key(examples),
        )
        prepared = Prepared(examples, keys, notes)
        if task.reads_only_files() and files.is_settled:
            named = _state_of(task.files_named_in(examples), began)
            self._new |= {inputs: (prepared, named.digest)} if named.is_settled else {}
        return prepared

    def save(self) -> None:
        while self._new:
            inputs, (prepared, named) = self._new.popitem()
            examples = xxhash.xxh3_128_hexdigest(encoded(prepared.examples))
            entry = _Remembered(
                keys=prepared.keys, notes=prepared.notes, named_files=named, examples=examples
            )
            self._cache.put(inputs, entry.model_dump(mode="json"))
        self._cache.save()

    def _recall(self, task: Task, inputs: str) -> Prepared | None:
        with contextlib.suppress(ValidationError, OSError):
            entry = _Remembered.model_validate(self._cache.get(inputs))
            content = read_if_present(self._store.examples_file(entry.keys.key)) or b""
            if xxhash.xxh3_128_hexdigest(content) == entry.examples:
                examples = json.loads(content)
                if _state_of(task.files_named_in(examples), 0).digest == entry.named_files:
                    return Prepared(examples, entry.keys, entry.notes)
        return None


def encoded(examples: list[Example]) -> bytes:
    return json.dumps(examples).encode()


def _state_of(files: Iterable[str | Path], began: int) -> _State:
    """The change time also reveals an edit that keeps the size and restores the file's time."""
    states, is_settled = dict[str, object](), True
    for path in map(str, files):
        try:
            status = _status_of(path)
        except OSError:
            states[path] = None
            continue
        changed = status.st_ctime_ns
        states[path] = status.st_size, status.st_mtime_ns, changed, status.st_ino
        tick = _TICK if changed % 10**9 else _COARSE_TICK
        is_settled &= not began - tick <= changed <= time.time_ns() + tick
    return _State(digest(states), is_settled)


def _status_of(path: str) -> os.stat_result:
    """NFS may answer `stat` from a cache that is a minute old, but asks its server on `open`."""
    if not os.path.isfile(path):  # opening a pipe would wait
        return os.stat(path)
    with open(path, "rb", buffering=0) as file:
        return os.fstat(file.fileno())


@cache
def _code() -> str:
    """An upgrade may read the same data differently, even under the same version number."""
    root = Path(ckpteval.__file__).parent
    modules = (
        file for part in ("core", "formats", "tasks") for file in (root / part).rglob("*.py")
    )
    return _state_of(modules, 0).digest
