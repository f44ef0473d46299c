"""Sorting what discovery found in one run: whole, unfinished, a second for its step, or neither."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ckpteval.controller.checkpoints.discovery import Found
from ckpteval.controller.checkpoints.history import History
from ckpteval.controller.config.sources import Source
from ckpteval.controller.layouts import LAYOUTS
from ckpteval.controller.layouts.base import Candidate, Contents, Incomplete, NotACheckpoint
from ckpteval.controller.layouts.naming import is_alias, seed_in, series, version
from ckpteval.core.files import stamp


@dataclass(frozen=True, slots=True)
class Unfinished:
    path: str
    epoch: float | None
    reason: str


class _Whole(NamedTuple):
    item: Found
    sources: list[Source]
    contents: Contents
    known_as: int | None
    """The step under which these very files were proved whole before."""

    @property
    def step(self) -> int | None:
        guess = self.item.guess if self.epoch is None else None
        return next((n for n in (self.item.step, self.contents.step, guess) if n is not None), None)

    @property
    def epoch(self) -> float | None:
        return self.contents.epoch if self.item.epoch is None else self.item.epoch


@dataclass
class Intake:
    present: dict[int, list[Source]] = field(default_factory=dict)
    """The whole checkpoints on disk, each with the sources that name it."""
    unfinished: dict[int, Unfinished] = field(default_factory=dict)
    twins: dict[int, list[str]] = field(default_factory=dict)
    """For a step that several checkpoints claim, those that are not used."""
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    has_news: bool = False
    """Whether this scan found weights that an earlier one had not."""
    paths_found: set[str] = field(default_factory=set)

    def take_in(
        self, history: History, found: list[tuple[Found, list[Source]]], *, following: bool
    ) -> None:
        """`following`: this is not the first look."""
        scan = history.scans + 1
        known = {sighting.path: step for step, sighting in history.steps.items()}
        wholes, others = list[_Whole](), list[tuple[Found, str]]()
        earlier = None
        if any(item.step is not None or item.epoch is not None for item, _ in found):
            found = [(replace(i, guess=None) if i.guess != i.step else i, s) for i, s in found]
        found = sorted(found, key=lambda entry: _precedence(entry[0]))
        history.passed_over = sorted({*history.passed_over, *_outranked(i for i, _ in found)})
        for item, sources in found:
            candidate = item.candidate
            step = known.get(candidate.path) if item.step is None else item.step
            before = history.steps.get(step) if step is not None else None
            if before and before.is_of(candidate):
                wholes.append(_Whole(item, sources, before.contents, step))
            else:
                try:
                    _refuse_if_being_deleted(history, item, sources[0], following=following)
                    quiet = history.unchanged_for(candidate, following=following)
                    contents = _inspect(candidate, earlier, sources[0], quiet)
                    wholes.append(_Whole(item, sources, contents, None))
                except NotACheckpoint as error:
                    self.skipped[candidate.path] = f"not a checkpoint: {error}"
                except Incomplete as error:
                    others.append((item, str(error)))
                except OSError as error:
                    others.append((item, f"cannot be read: {error}"))
            earlier = candidate
        if history.counts is None and (placed := [w for w in wholes if _is_placed(w)]):
            history.counts = "step" if any(w.step is not None for w in placed) else "epoch"
        for whole in wholes:
            try:
                self._place(history, whole, scan)
            except OSError as error:
                others.append((whole.item, f"cannot be read: {error}"))
        for item, reason in others:
            self._note_unfinished(history, item, reason)
        self.has_news = following and history.scans == scan
        self.paths_found = {item.candidate.path for item, _ in found}

    def _place(self, history: History, whole: _Whole, scan: int) -> None:
        candidate, step = whole.item.candidate, whole.step
        if history.counts == "epoch":
            step = None if whole.epoch is None or whole.epoch < 0 else round(whole.epoch)
        if step is None and _is_placed(whole):
            self.skipped[candidate.path] = f"it has no {history.counts}, and its run goes by those"
            self.warnings.append(f"skipped {candidate.path}: {self.skipped[candidate.path]}")
        elif step is None:
            self.skipped[candidate.path] = "no step in its name or its files; see the `step` key"
        elif step in self.present:
            self.twins.setdefault(step, []).append(candidate.path)
        elif whole.known_as is None and _series_of(candidate) in history.passed_over:
            self.skipped[candidate.path] = "its run goes by files of another name"
        else:
            if whole.known_as != step:
                history.observe(step, whole.epoch, candidate, whole.contents, scan)
            self.present[step] = whole.sources

    def _note_unfinished(self, history: History, item: Found, reason: str) -> None:
        step, path = (
            item.guess if item.step is None and item.epoch is None else item.step,
            item.candidate.path,
        )
        if history.counts != "step" and item.epoch is not None and (history.counts or step is None):
            step = round(item.epoch)
        if step is None:
            self.skipped[path] = reason
            self.warnings.append(f"{path} is incomplete, and its step is not known: {reason}")
        elif step not in self.present:
            self.unfinished[step] = unfinished = Unfinished(path, item.epoch, reason)
            later = (s for s in history.steps if s > step)
            written = item.candidate.last_change
            if passed := [s for s in later if history.steps[s].version.saved_at >= written]:
                reason = f"abandoned, since step {min(passed)} was saved after it: {reason}"
                self.unfinished[step] = replace(unfinished, reason=reason)


def _is_placed(whole: _Whole) -> bool:
    return whole.step is not None or whole.epoch is not None


def _inspect(
    candidate: Candidate, earlier: Candidate | None, source: Source, quiet: float
) -> Contents:
    """`quiet`: the seconds for which it has been seen unchanged."""
    contents = LAYOUTS[candidate.layout].inspect(candidate, earlier)
    if not contents.proved and (quiet < source.settle or _is_recent(candidate.last_change, source)):
        raise Incomplete(f"the trainer may still be writing it; waiting {source.settle:g} s")
    return contents


def _refuse_if_being_deleted(
    history: History, item: Found, source: Source, *, following: bool
) -> None:
    """Rotation removes one file at a time, and what is left can pass for another model."""
    known, candidate = history.steps, item.candidate
    before = known.get(item.step) if item.step is not None else None
    if before is None or not (following or item.step != max(known)):
        return
    files = candidate.files | candidate.nested
    if before.path == candidate.path and files.items() < (before.files | before.nested).items():
        lost = {*before.needed_files, *before.own.private_files} - files.keys()
        folders = {Path(candidate.folder, each) for name in lost for each in Path(name).parents}
        if any(_is_recent(found[1], source) for found in map(stamp, folders) if found):
            raise Incomplete("its files are being deleted")


def _is_recent(nanoseconds: int, source: Source) -> bool:
    return abs(time.time() - nanoseconds / 1e9) < source.settle


def _series_of(candidate: Candidate) -> str:
    is_plain_folder = candidate.path == candidate.folder == candidate.named_by
    return seed_in(candidate.path) if is_plain_folder else series(candidate.path)


def _outranked(ordered: Iterable[Found]) -> Iterator[str]:
    """Names such as ema_0.pt. They must never stand in for model_0.pt, even where that is gone."""
    first: dict[tuple[int | None, float | None], str] = {}
    for item in ordered:
        name, numbers = _series_of(item.candidate), (item.step, item.epoch)
        # Lightning's callbacks save the same weights under several names.
        is_rival = name and numbers != (None, None) and not name.endswith(".ckpt")
        if is_rival and not is_alias(name) and first.setdefault(numbers, name) != name:
            yield name


def _precedence(item: Found) -> tuple[object, ...]:
    """Ascending by step. Of several whole ones with one step, the first in this order is used.

    Files go by their names before their times, so that a curve keeps to one series of them.
    """
    candidate = item.candidate
    name = _series_of(candidate)
    by_name = (is_alias(name), "ema" in name, "model" not in name, name, -version(candidate.path))
    numbers = (item.step is None, item.step or item.guess or 0, item.epoch is None, item.epoch or 0)
    return (*numbers, *by_name, -candidate.last_change)
