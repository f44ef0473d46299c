"""A run as it stands: its checkpoints on disk, those that are gone, and which are wanted."""

import contextlib
import os
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from ckpteval.controller.config import Config
from ckpteval.controller.discovery import Found
from ckpteval.controller.history import History
from ckpteval.controller.hold import Hold
from ckpteval.controller.layouts import LAYOUTS
from ckpteval.controller.layouts.base import Candidate, Incomplete
from ckpteval.controller.parts import ABSENT, PartFinder, Parts
from ckpteval.controller.selection import select
from ckpteval.controller.sources import Source
from ckpteval.core.settings import ModelSettings, Select
from ckpteval.core.store import Store

_SMALL_INPUTS = ("config", "tokenizer", "chat_template", "run_args")


@dataclass(frozen=True, slots=True)
class Unfinished:
    path: str
    epoch: float | None
    reason: str


@dataclass
class Run:
    history: History
    sources: list[Source]
    """Empty for a run that the config no longer names."""
    is_reference: bool = False
    """Whether this is no training run but a fixed model, which has only the step 0."""
    dtype: str | None = None
    present: dict[int, list[Source]] = field(default_factory=dict)
    """The whole checkpoints on disk, each with the sources that name it."""
    unfinished: dict[int, Unfinished] = field(default_factory=dict)
    gone: set[int] = field(default_factory=set)
    held: set[int] = field(default_factory=set)
    requested: set[int] = field(default_factory=set)
    has_news: bool = False
    """Whether this scan found weights that an earlier one had not."""
    superseded: dict[int, int] = field(default_factory=dict)
    wanted: dict[int, set[str]] = field(default_factory=dict)
    """The tasks that the selection gives to each step."""
    twins: dict[int, str] = field(default_factory=dict)
    """For a step that two checkpoints claim, the one that is not used."""
    without_epoch: set[int] = field(default_factory=set)
    """The steps that a selection by epoch had to pass over."""
    skipped: dict[str, str] = field(default_factory=dict)
    parts: dict[int, dict[str, Parts]] = field(default_factory=dict)
    newly_hashed: list[int] = field(default_factory=list)
    _paths_found: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.history.run

    @property
    def model(self) -> ModelSettings:
        return self.sources[0].model if self.sources else ModelSettings()

    @property
    def arguments(self) -> dict[str, Any]:
        """The trainer's, as of the last step that has any, without secrets."""
        for step in sorted(self.parts, reverse=True):
            if supplier := self.parts[step].get("run_args"):
                with contextlib.suppress(ValueError):
                    return supplier.run_args()
        return {}

    def steps(self) -> list[int]:
        return sorted(self.history.steps.keys() | self.unfinished.keys())

    def is_readable(self, step: int) -> bool:
        return step in self.present or step in self.held

    def tasks(self, config: Config) -> set[str]:
        """Those that any of its sources is given."""
        named = (config.tasks if source.tasks is None else source.tasks for source in self.sources)
        return set[str]().union(*named)

    def take_in(self, found: list[tuple[Found, list[Source]]], *, following: bool) -> None:
        """Sort what discovery found into whole and unfinished. `following`: not the first look."""
        scan = self.history.scans + 1
        earlier = None
        for item, sources in sorted(found, key=lambda entry: _precedence(entry[0])):
            step = self._seen_before(item)
            try:
                if step is None or step in self.present:
                    self._refuse_if_being_deleted(item, sources[0], following=following)
                    step = self._inspect(item, earlier, sources[0], scan)
            except (Incomplete, OSError) as error:
                self._note_unfinished(item, error)
            else:
                if step is not None:
                    self.present[step] = sources
                    self.unfinished.pop(step, None)
            earlier = item.candidate
        self.has_news = following and self.history.scans == scan
        self._paths_found = {item.candidate.path for item, _ in found}
        self._note_abandoned(found)

    def _seen_before(self, item: Found) -> int | None:
        """The step under which these very files were proved whole."""
        known, now = self.history.steps, (item.candidate.path, item.candidate.files)
        steps = reversed(known) if item.step is None else [item.step] if item.step in known else []
        return next((step for step in steps if (known[step].path, known[step].files) == now), None)

    def _refuse_if_being_deleted(self, item: Found, source: Source, *, following: bool) -> None:
        """Rotation removes one file at a time, and what is left can pass for another model."""
        known, candidate = self.history.steps, item.candidate
        before = known.get(item.step) if item.step is not None else None
        if before is None or not (following or item.step != max(known)):
            return
        if before.path == candidate.path and candidate.files.items() < before.files.items():
            lost = filter(
                LAYOUTS[candidate.layout].is_needed, before.files.keys() - candidate.files
            )
            if any(lost) and _is_recent(os.stat(candidate.folder).st_mtime_ns, source):
                raise Incomplete("its files are being deleted")

    def _note_abandoned(self, found: list[tuple[Found, list[Source]]]) -> None:
        for item, _ in found if self.unfinished else ():
            if item.step in self.unfinished and item.step is not None:
                written = _last_change(item.candidate)
                later = (s for s in self.history.steps if s > item.step)
                passed = (s for s in later if self.history.steps[s].version.saved_at >= written)
                unfinished = self.unfinished[item.step]
                if (step := min(passed, default=None)) and unfinished.path == item.candidate.path:
                    reason = f"abandoned, since step {step} was saved after it: {unfinished.reason}"
                    self.unfinished[item.step] = replace(unfinished, reason=reason)

    def _inspect(
        self, item: Found, earlier: Candidate | None, source: Source, scan: int
    ) -> int | None:
        candidate = item.candidate
        contents = LAYOUTS[candidate.layout].inspect(candidate, earlier)
        if not contents.proved and _is_recent(_last_change(candidate), source):
            raise Incomplete(f"the trainer may still be writing it; waiting {source.settle:g} s")
        step = contents.step if item.step is None else item.step
        if step is None:
            self.skipped[candidate.path] = "no step in its name or its files; see the `step` key"
        elif step in self.present:
            self.twins[step] = candidate.path
        else:
            epoch = contents.epoch if item.epoch is None else item.epoch
            self.history.observe(step, epoch, candidate, contents, scan)
            return step
        return None

    def _note_unfinished(self, item: Found, error: Exception) -> None:
        reason = str(error) if isinstance(error, Incomplete) else f"cannot be read: {error}"
        if item.step is None:
            self.skipped[item.candidate.path] = reason
        elif item.step not in self.present:
            self.unfinished[item.step] = Unfinished(item.candidate.path, item.epoch, reason)

    def settle_accounts(self, config: Config, store: Store, hold: Hold) -> None:
        """Work out what is gone, what each checkpoint would be evaluated with, and what for."""
        for step, sighting in self.history.steps.items():
            self.learn_digest(step, store)
            is_held = hold.has(self.history, step)
            if step not in self.present:
                weights = (f"{sighting.folder}/{name}" for name in sighting.contents.weights)
                overwritten = sighting.path in self._paths_found and step not in self.unfinished
                if overwritten or not any(map(os.path.exists, weights)):
                    self.gone.add(step)
                    self.unfinished.pop(step, None)
                if is_held and not hold.is_intact((self.name, step)):
                    is_held, sighting.not_held = False, "its held files were changed"
            if is_held:
                self.held.add(step)
        if all(source.detect_restarts for source in self.sources):
            here = os.path.abspath(self.history.run_dir)
            in_place = {step for step, each in self.history.steps.items() if each.run_dir == here}
            self.superseded = self.history.superseded((in_place - self.gone) | self.present.keys())
        if self.sources:
            self.history.dtype = self.model.dtype
            self._find_parts(hold)
        self.read_dtype(store)
        self._select(config)

    def learn_digest(self, step: int, store: Store) -> None:
        sighting = self.history.steps[step]
        if not sighting.hashed and (
            known := store.weights_digest(self.history.weights_stamp(step))
        ):
            sighting.learn_digest(known)
            self.newly_hashed.append(step)

    def read_dtype(self, store: Store) -> None:
        self.dtype = self.history.dtype or store.fixed_dtype(self.name)

    def inputs(self, step: int) -> dict[str, str]:
        """What a result for this step must have read to be current."""
        sighting = self.history.steps[step]
        # Files that changed are trusted again once hashed. For those now gone, samples must do.
        trusted = sighting.hashed or not self.is_readable(step)
        more = {"weights": sighting.version.digest if trusted else None, "dtype": self.dtype}
        return sighting.inputs | {name: value for name, value in more.items() if value}

    def _find_parts(self, hold: Hold) -> None:
        run_dir = self.history.run_dir
        finder = PartFinder(
            self.model, run_dir if os.path.isdir(run_dir) else str(hold.run_dir(self.name))
        )
        for step, sighting in self.history.steps.items():
            # A tokenizer that is saved when training ends says nothing of checkpoints now gone.
            if self.is_readable(step):
                sighting.run_offered = finder.run_offers()
            self.parts[step] = found = finder.find(sighting.own, sighting.run_offered)
            # A part that vanished together with the checkpoint has not changed.
            vanished = {} if self.is_readable(step) else sighting.inputs
            sighting.inputs = {
                name: found[name].digests[name] if name in found else vanished.get(name, ABSENT)
                for name in _SMALL_INPUTS
            } | {"other_files": sighting.other_files}

    def _select(self, config: Config) -> None:
        wanted: dict[int, set[str]] = defaultdict(set)
        for source in self.sources:
            present = {
                s for s, sources in self.present.items() if any(x is source for x in sources)
            }
            # The trainer may be halfway through deleting one that is held.
            present |= self.held & (self.gone | self.unfinished.keys())
            steps = (present | self.gone) - self.superseded.keys()
            whole = {step: self.history.steps[step].epoch for step in steps}
            # An unfinished checkpoint may never be finished, so it displaces no whole one.
            hoped_for = whole | {step: each.epoch for step, each in self.unfinished.items()}
            for name in config.tasks if source.tasks is None else source.tasks:
                rules = (source.select, config.tasks[name].select)
                chosen = _select_by(rules, whole, present)
                if any(rule and rule.by == "epoch" for rule in rules):
                    chosen |= self.unfinished.keys()  # their epochs are not known yet
                    self.without_epoch |= {step for step in present if whole.get(step, 0) is None}
                elif self.unfinished:
                    available = present | self.unfinished.keys()
                    chosen |= _select_by(rules, hoped_for, available) & self.unfinished.keys()
                for step in chosen:
                    wanted[step].add(name)
        self.wanted = wanted | dict.fromkeys(self.requested, self.tasks(config))


def _select_by(
    rules: tuple[Select | None, ...], epochs: dict[int, float | None], present: set[int]
) -> set[int]:
    for rule in rules:
        epochs = {step: epochs[step] for step in select(rule, epochs, present)}
    return set(epochs)


def _is_recent(nanoseconds: int, source: Source) -> bool:
    return abs(time.time() - nanoseconds / 1e9) < source.settle


def _last_change(candidate: Candidate) -> int:
    return max((modified for _, modified in candidate.files.values()), default=0)


def _precedence(item: Found) -> tuple[bool, int, int]:
    """Ascending by step. Of two with one step, the whole one that was saved last is used."""
    return item.step is None, item.step or 0, -_last_change(item.candidate)
