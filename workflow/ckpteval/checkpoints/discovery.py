"""Finding the checkpoints that a source names, and the run that each belongs to."""

import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ckpteval.checkpoints.any_format import search_for
from ckpteval.checkpoints.hub import local_folder
from ckpteval.checkpoints.search import is_excluded, paths_matching
from ckpteval.config.project import Project
from ckpteval.config.sources import Reference, Source
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import names_in
from ckpteval.core.paths import exists, in_bucket, restored
from ckpteval.core.s3 import is_remote
from ckpteval.core.text import what_is_near
from ckpteval.layouts.base import Candidate
from ckpteval.layouts.steps import ParsedName, parse_name


@dataclass(frozen=True, slots=True)
class Found:
    candidate: Candidate
    run: str
    run_dir: str
    reading: ParsedName
    sources: tuple[Source, ...]


@dataclass
class Discovery:
    runs: dict[str, list[Found]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Paths that the pattern names but that cannot be evaluated, each with the reason."""
    missed: dict[str, str] = field(default_factory=dict)
    """The skipped paths that look like checkpoints, and so deserve a warning."""


def discover_all(project: Project) -> Discovery:
    """A checkpoint that several sources name is found once, with all of them."""
    discovery, runs = Discovery(), defaultdict[str, dict[str, Found]](dict)
    folders, real = dict[str, str](), cache(os.path.realpath)
    resolved = project.store.output.resolve()
    output = {str(path) for path in (resolved, *resolved.parents)}
    for place, source in project.config.placed_sources():
        try:
            found = list(_discover(source, discovery))
        except UserError as error:
            raise UserError(f"{project.source.locate(place)}: {error}") from None
        for item in found:
            folder = real(item.run_dir)
            is_joined = source.run and item.run not in project.config.references
            if not is_joined and folders.setdefault(item.run, folder) != folder:
                raise UserError(
                    f'two folders give the run name "{item.run}": {folders[item.run]} and {folder}',
                    "give one of their sources a `name`; or, if they are one run, the same `run`",
                )
            parent, name = os.path.split(item.candidate.path)
            if (path := f"{real(parent)}/{name}") in output:
                raise UserError(
                    f"output: {project.store.output} lies in the checkpoint {item.candidate.path}",
                    "the trainer may delete it, or be confused by it; choose a folder elsewhere",
                )
            if (first := runs[item.run].setdefault(path, item)) is not item:
                runs[item.run][path] = replace(first, sources=(*first.sources, source))
    discovery.runs = {name: list(each.values()) for name, each in runs.items()}
    return discovery


def _discover(source: Source, discovery: Discovery) -> Iterator[Found]:
    if isinstance(source, Reference):
        yield find_reference(source)
        return
    base, pattern = _split(source.path)
    run_of = cache(lambda parent: _run_of(Path(parent), base))
    skipped: dict[str, str] = {}
    search, spelt = search_for(source, skipped), restored if is_remote(source.path) else str
    for candidate in search.candidates(base, pattern):
        if spelt is restored:
            path, folder = restored(candidate.path), restored(candidate.folder)
            named_by = restored(candidate.named_by)
            candidate = replace(candidate, path=path, folder=folder, named_by=named_by)
        run, run_dir = run_of(os.path.dirname(candidate.named_by))
        if not is_excluded(source, run):
            reading = parse_name(candidate.named_by, source.step)
            yield Found(candidate, source.run_name(run), spelt(run_dir), reading, (source,))
    discovery.missed |= {spelt(path): why for path, why in search.missed.items()}
    discovery.skipped |= {spelt(path): why for path, why in (skipped | search.missed).items()}


def find_reference(source: Reference) -> Found:
    path, search = os.path.expanduser(source.path), search_for(source, {})
    if not os.path.isfile(path):
        path = local_folder(path, "the model", weights=True)
    found = next(search.itself(os.path.normpath(path)), None)
    if found is None or source.name is None:
        raise UserError(f"{source.path} is not a model of a known layout", what_is_near(Path(path)))
    return Found(found, source.name, found.folder, ParsedName(step=0), (source,))


def why_nothing(source: Source) -> str:
    """Say what is there in place of checkpoints: the last level of the pattern that matches."""
    base, pattern = _split(source.path)
    parts = Path(pattern).parts
    for depth in range(len(parts), 0, -1):
        if matches := paths_matching(base, str(Path(*parts[:depth]))):
            inside = f", which holds: {_contents(matches[0])}"
            level = restored(base / Path(*parts[:depth]))
            return f"{level} matches {restored(matches[0])}{inside}"
    if in_bucket(base):
        return f"{restored(base)} holds: {_contents(str(base))}"
    return what_is_near(base)


def _contents(folder: str) -> str:
    try:
        return some_of(names_in(folder), 10) or "nothing"
    except OSError as error:
        return f"nothing that can be read ({error.strerror})"


def covers(source: Source, path: str) -> bool:
    """Whether the source names a checkpoint at this path, or would if it still existed."""
    base, pattern = _split(source.path)
    whole, base = Path(os.path.abspath(path)), Path(os.path.abspath(base))
    if isinstance(source, Reference) or is_excluded(source, path) or not whole.is_relative_to(base):
        return False
    return _starts_like(whole.relative_to(base).parts, Path(pattern).parts)


def _starts_like(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """A pattern may end above the checkpoint, at a folder to search, or at a file within it."""
    if not parts or not pattern:
        return True
    if pattern[0] == "**":
        return _starts_like(parts, pattern[1:]) or (
            len(parts) > 1 and _starts_like(parts[1:], pattern)
        )
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _starts_like(parts[1:], pattern[1:])


def _split(path: str) -> tuple[Path, str]:
    """The fixed part of a pattern, and the rest. A folder really called `a[1]` is fixed."""
    parts = Path(path).expanduser().parts
    for index, part in enumerate(parts):
        if glob.has_magic(part) and not exists(Path(*parts[: index + 1])):
            return Path(*parts[:index]), str(Path(*parts[index:]))
    return Path(*parts), ""


def _run_of(parent: Path, base: Path) -> tuple[str, str]:
    folder = parent.parent if parent.name == "checkpoints" else parent
    below = folder.relative_to(base).parts if folder.is_relative_to(base) else ()
    name = "/".join(part for part in below if part != "checkpoints")
    return name or Path(os.path.abspath(folder)).name or "run", str(folder)
