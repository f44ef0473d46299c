"""Finding the checkpoints that a source names, and the run that each belongs to."""

import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ckpteval.controller.layouts import LAYOUTS
from ckpteval.controller.layouts.base import Candidate
from ckpteval.controller.sources import Source
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import Stamp, names_in, stamp
from ckpteval.core.names import RESULTS_PREFIX
from ckpteval.core.text import what_is_near

_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_EPOCH = re.compile(r"epoch[-_=]?(\d+)")
_STEP = re.compile(r"step[-_=]?(\d+)")
_MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Found:
    candidate: Candidate
    run: str
    run_dir: str
    step: int | None
    """From the name; None where only the contents can tell."""
    epoch: float | None


@dataclass
class Discovery:
    found: list[Found] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Paths that the pattern names but that cannot be evaluated, each with the reason."""


def discover(source: Source) -> Discovery:
    discovery = Discovery()
    base, pattern = _split(source.path)
    runs: dict[str, tuple[str, str]] = {}
    for candidate in _Search(source, discovery.skipped).candidates(base, pattern):
        parent = os.path.dirname(candidate.path)
        if parent not in runs:
            runs[parent] = _run_of(Path(parent), base)
        run, run_dir = runs[parent]
        if not _excluded(source, run):
            name = f"{source.name}/{run}" if source.name else run
            numbers = _numbers_in(candidate.path, source.step)
            discovery.found.append(Found(candidate, name, run_dir, *numbers))
    return discovery


def why_nothing(source: Source) -> str:
    """Say what is there in place of checkpoints: the last level of the pattern that matches."""
    base, pattern = _split(source.path)
    parts = Path(pattern).parts
    for depth in range(len(parts), 0, -1):
        if matches := _matches(base, str(Path(*parts[:depth]))):
            inside = f", which holds: {some_of(names_in(matches[0]), 10) or 'nothing'}"
            return f"{base / Path(*parts[:depth])} matches {matches[0]}{inside}"
    return what_is_near(base)


def _split(path: str) -> tuple[Path, str]:
    """The fixed part of a pattern, and the rest. A folder really called `a[1]` is fixed."""
    parts = Path(path).expanduser().parts
    for index, part in enumerate(parts):
        if glob.has_magic(part) and not os.path.exists(Path(*parts[: index + 1])):
            return Path(*parts[:index]), str(Path(*parts[index:]))
    return Path(*parts), ""


def _matches(base: Path, pattern: str) -> list[str]:
    if not pattern:
        return [str(base)] if base.exists() else []
    found = glob.glob(pattern, root_dir=base, recursive=True)
    return sorted(os.path.normpath(os.path.join(base, match)) for match in found)


class _Search:
    def __init__(self, source: Source, skipped: dict[str, str]) -> None:
        self._source = source
        self._skipped = skipped
        self._seen: set[tuple[int, int]] = set()
        self._links: list[tuple[str, int]] = []

    def candidates(self, base: Path, pattern: str) -> Iterator[Candidate]:
        @cache
        def is_behind_link(folder: str) -> bool:
            direct = os.path.join(base.resolve(), os.path.relpath(folder or ".", base))
            return os.path.realpath(folder) != os.path.normpath(direct)

        # Links come last, so that `last -> checkpoint-300` is known by the real name.
        matches = sorted(_matches(base, pattern), key=lambda m: is_behind_link(os.path.dirname(m)))
        for match in matches:
            if os.path.isdir(match):
                yield from self._visit(match, 0)
            else:
                yield from self._file(match)
        while self._links:
            yield from self._walk(*self._links.pop(0))

    def _file(self, path: str) -> Iterator[Candidate]:
        folder, name = os.path.dirname(path) or ".", os.path.basename(path)
        if _layout_of("", [name]):  # the weights inside a checkpoint's folder
            yield from self._visit(folder, _MAX_DEPTH)
        elif (layout := _layout_of(name, None)) is None or not path.isprintable():
            self._skipped[ascii(path).strip("'")] = "not a checkpoint of a known layout"
        elif not _excluded(self._source, path) and (found := stamp(path)):
            yield Candidate(path, layout, folder, {name: found})

    def _visit(self, folder: str, depth: int) -> Iterator[Candidate]:
        if _excluded(self._source, folder) or os.path.basename(folder).startswith(RESULTS_PREFIX):
            return
        if not os.path.islink(folder):
            yield from self._walk(folder, depth)
        elif not Path(folder).parent.resolve().is_relative_to(os.path.realpath(folder)):
            self._links.append((folder, depth))

    def _walk(self, folder: str, depth: int) -> Iterator[Candidate]:
        try:
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in self._seen:
                return
            self._seen.add((status.st_dev, status.st_ino))
            files, subfolders = list_folder(folder)
            folder.encode()
        except FileNotFoundError:  # rotated away just now
            return
        except (OSError, UnicodeEncodeError) as error:
            printable = folder.encode(errors="backslashreplace").decode()
            self._skipped[printable] = getattr(error, "strerror", "the name is not valid UTF-8")
            return
        layout = _layout_of(os.path.basename(folder), list(files))
        inner = subfolders if depth < _MAX_DEPTH else []
        below = [c for sub in inner for c in self._visit(os.path.join(folder, sub), depth + 1)]
        # A run's folder often holds the final model too, beside its numbered checkpoints.
        numbered = [c for c in below if _LAST_NUMBER.search(os.path.basename(c.path)) and c.files]
        if layout is None or numbered:
            yield from below
            if not below and depth == 0 and not subfolders:
                self._skipped[folder] = "not a checkpoint of a known layout"
        elif files or not subfolders:
            yield Candidate(folder, layout, folder, files)


def _layout_of(name: str, file_names: list[str] | None) -> str | None:
    return next(
        (key for key, layout in LAYOUTS.items() if layout.recognise(name, file_names)), None
    )


def list_folder(folder: str) -> tuple[dict[str, Stamp], list[str]]:
    """The stamps of a folder's files, and the names of its subfolders, without hidden ones."""
    files, subfolders = {}, []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            try:
                status = entry.stat()
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(status.st_mode):
                subfolders.append(entry.name)
            elif stat.S_ISREG(status.st_mode) and entry.name.isprintable():
                files[entry.name] = status.st_size, status.st_mtime_ns
    return files, sorted(subfolders)


def _excluded(source: Source, path: str) -> bool:
    if not source.exclude:
        return False
    # A pattern may name any stretch of the path: a run, a checkpoint, or the whole of it.
    parts = path.split("/")
    ends = range(1, len(parts) + 1)
    stretches = ["/".join(parts[start:end]) for end in ends for start in range(end)]
    patterns = (os.path.normpath(os.path.expanduser(pattern)) for pattern in source.exclude)
    return any(fnmatch.filter(stretches, pattern) for pattern in patterns)


def _run_of(parent: Path, base: Path) -> tuple[str, str]:
    """The name and folder of the run whose checkpoints lie in `parent`."""
    folder = parent.parent if parent.name == "checkpoints" else parent
    below = folder.relative_to(base).parts if folder.is_relative_to(base) else ()
    name = "/".join(part for part in below if part != "checkpoints")
    return name or Path(os.path.abspath(folder)).name or "run", str(folder)


def _numbers_in(path: str, step_pattern: str | None) -> tuple[int | None, float | None]:
    name = os.path.basename(path)
    epoch = _EPOCH.search(name)
    if step_pattern is None:
        step = (epoch and _STEP.search(name)) or _LAST_NUMBER.search(name)
    else:
        step = re.search(step_pattern, name) or re.search(step_pattern, path)
    digits = step and next(filter(None, step.groups() or [step[0]]), "")
    if digits is not None and not digits.isdecimal():
        raise UserError(f'`step` finds "{digits}" in {path}', r"it must capture digits: 'it_(\d+)'")
    return int(digits) if digits else None, float(epoch[1]) if epoch else None
