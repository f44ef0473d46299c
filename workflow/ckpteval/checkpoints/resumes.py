"""One run in several folders: the folder that was saved to last wins from its first step on."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ckpteval.checkpoints.discovery import Found, covers
from ckpteval.checkpoints.history import History, JobFolder, Save
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.checkpoints.search import is_excluded
from ckpteval.config.sources import Source
from ckpteval.core.digest import digest
from ckpteval.core.errors import some_of
from ckpteval.core.paths import isdir
from ckpteval.core.s3 import latest
from ckpteval.layouts.base import Candidate, Contents
from ckpteval.layouts.tensor_files import sample_digest


def join(history: History, found: list[Found]) -> None:
    """Start to tell the run's folders apart once a source has `run`. Its records so far stay."""
    if history.folders is not None or not any(s.run for item in found for s in item.sources):
        return
    history.folders, known = {}, {item.run_dir for item in found}
    for step, record in history.steps.items():
        folder = history.run_dir
        if not record.layout:  # the history was rebuilt from results
            holders = (each for each in known if record.path.startswith(f"{each}/"))
            folder = max(holders, key=len, default=os.path.dirname(record.path))
        history.update(step, job_dir=folder)
        history.folders.setdefault(folder, JobFolder()).saves[step] = _as_save(record)


def take_over_saves(history: History, found: list[Found], others: Iterable[History]) -> None:
    """Learn what a folder saved while it was a run of its own.

    The trainer may have deleted its first checkpoints since. They still show where it resumed.
    """
    if history.folders is None:
        return
    new = {item.run_dir for item in found} - history.folders.keys()
    for other in others:
        if other.folders is None and other.run_dir in new:
            saves = {step: _as_save(each) for step, each in other.steps.items() if each.layout}
            history.folders.setdefault(other.run_dir, JobFolder()).saves |= saves


def _as_save(record: CheckpointRecord) -> Save:
    version = record.version
    return Save(path=record.path, stamp="", sketch=version.sketch, saved_at=version.saved_at)


def leave_out(history: History, sources: Sequence[Source], runs: Mapping[str, list[Found]]) -> None:
    """Mark the folders that the config no longer gives to this run. A deleted one still counts."""
    if not history.folders or history.run not in runs:
        return
    own = {item.run_dir for item in runs[history.run]}
    taken = {item.run_dir for found in runs.values() for item in found}
    for name, folder in history.folders.items():
        paths = [save.path for save in folder.saves.values()]
        if name in taken or any(covers(source, path) for source in sources for path in paths):
            folder.is_left_out = name in taken - own
        else:
            folder.is_left_out = isdir(name) or any(is_excluded(s, name) for s in sources)


def note_saves(
    history: History,
    whole: Iterable[tuple[int, Found, Contents]],
    found: list[Found],
    misread: Collection[int],
) -> None:
    """Add the checkpoints that are whole to their folders, and put the folders in order."""
    folders, on_disk = history.folders or {}, dict[str, dict[int, Save]]()
    for folder in folders.values() if misread else ():
        folder.saves = {step: each for step, each in folder.saves.items() if step not in misread}
    for step, item, contents in whole:
        before = folders[item.run_dir].saves.get(step) if item.run_dir in folders else None
        if step not in (saves := on_disk.setdefault(item.run_dir, {})):
            with contextlib.suppress(OSError):  # the trainer has just deleted it
                saves[step] = _save_of(item.candidate, contents, before)
    absent = folders.keys() - {item.run_dir for item in found}
    for name, saves in on_disk.items():
        if name not in folders and (old := _moved_from(saves, folders, absent)):
            absent.remove(old)
            folders[name] = JobFolder(saves=folders.pop(old).saves)
            for step in [s for s, record in history.steps.items() if record.job_dir == old]:
                history.update(step, job_dir=name)
        known = folders.setdefault(name, JobFolder()).saves
        for step, save in saves.items():
            # A file that was only touched or moved keeps the time at which it was first seen.
            is_same = step in known and known[step].sketch == save.sketch and known[step] != save
            known[step] = save._replace(saved_at=known[step].saved_at) if is_same else save
    by_time = all(source.detect_restarts for item in found for source in item.sources)

    def lateness(name: str) -> tuple[int, int, str]:
        saves = folders[name].saves
        return by_time * max(save.saved_at for save in saves.values()), min(saves), name

    if found:
        names = sorted((name for name in folders if folders[name].saves), key=lateness)
        history.folders = {name: folders[name] for name in names}


def _save_of(candidate: Candidate, contents: Contents, before: Save | None) -> Save:
    stamps = {name: candidate.files[name] for name in contents.weights}
    if before and (before.path, before.stamp) == (candidate.path, digest(stamps)):
        return before
    sketch = sample_digest(f"{candidate.folder}/{name}" for name in stamps)
    saved_at = latest(candidate.folder, stamps.values())
    return Save(path=candidate.path, stamp=digest(stamps), sketch=sketch, saved_at=saved_at)


def _moved_from(
    saves: Mapping[int, Save], folders: Mapping[str, JobFolder], absent: Iterable[str]
) -> str | None:
    """Find the folder that had these very checkpoints, and is not found any more."""
    common = {name: saves.keys() & folders[name].saves.keys() for name in sorted(absent)}
    same = (
        name
        for name, steps in common.items()
        if steps and all(folders[name].saves[s].sketch == saves[s].sketch for s in steps)
    )
    return max(same, key=lambda name: len(common[name]), default=None)


class Overlaps:
    """Says which folder each step of a run belongs to."""

    def __init__(self, history: History) -> None:
        self._history = history
        folders = (history.folders or {}).items()
        self._steps = {name: f.saves.keys() for name, f in folders if f.saves and not f.is_left_out}
        self.owners = {step: name for name, steps in self._steps.items() for step in steps}
        """For each step, the latest folder that has ever had it."""
        self._ends: dict[str, tuple[int, str] | None] = {}
        end = None
        for name, steps in reversed(self._steps.items()):
            self._ends[name] = end
            if end is None or min(steps) <= end[0]:
                end = min(steps), name

    def why_superseded(self, folder: str, step: int) -> str | None:
        """Say why a checkpoint in this folder is not on the run's curve, if it is not."""
        if (known := (self._history.folders or {}).get(folder)) and known.is_left_out:
            return f"{folder} is no longer part of the run"
        if (end := self._ends.get(folder)) and step >= end[0]:
            return f"{end[1]} was saved later, and replaces {folder} from step {end[0]} on"
        return None

    def warnings(self) -> Iterator[str]:
        """A resume continues its predecessor. One that replaces all of it may be a mistake."""
        steps = self._steps.items()
        if replaced := [name for name, own in steps if self.why_superseded(name, min(own))]:
            yield (
                f"{self._history.run} uses no checkpoint of {some_of(replaced)}, since a folder "
                "that was saved later covers its steps\n  `exclude` what is not part of the run; "
                "or, if copying has changed the files' times, set `detect_restarts: false`"
            )
