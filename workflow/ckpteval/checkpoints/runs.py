"""A run as it stands: its checkpoints on disk, those that are gone, and which are wanted."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.intake import Intake, as_stated
from ckpteval.checkpoints.recipe import Recipe, RecipeFinder, base_sketch
from ckpteval.checkpoints.renumbering import Entries, reread
from ckpteval.config.schema import Config
from ckpteval.config.sources import Source
from ckpteval.core.records import ABSENT, Base
from ckpteval.core.settings import ModelSettings, Select
from ckpteval.core.store import Store
from ckpteval.planning.selection import select

_FROM_THE_CONFIG = ("weight_names", "model_code")


@dataclass(kw_only=True)
class Run(Intake):
    history: History
    sources: list[Source]
    """Empty for a run that the config no longer names."""
    dtype: str | None = None
    gone: set[int] = field(default_factory=set)
    held: set[int] = field(default_factory=set)
    requested: set[int] = field(default_factory=set)
    superseded: dict[int, int] = field(default_factory=dict)
    """The steps that have left the curve: those of an earlier training, and the misread ones."""
    wanted: dict[int, set[str]] = field(default_factory=dict)
    """The tasks that the selection gives to each step."""
    without_epoch: set[int] = field(default_factory=set)
    """The steps that a selection by epoch had to pass over."""
    eligible: dict[str, set[int]] = field(default_factory=dict)
    """For each task that runs only on the best checkpoints, the steps among which they are."""
    best_so_far: set[int] = field(default_factory=set)
    """Those that such a task will get unless a result that is still to come is better."""
    recipes: dict[int, Recipe] = field(default_factory=dict)
    newly_hashed: list[int] = field(default_factory=list)
    dtype_was_lost: bool = False

    @property
    def name(self) -> str:
        return self.history.run

    @property
    def is_reference(self) -> bool:
        """Whether this is no training run but a fixed model, which has only the step 0."""
        return self.history.is_reference

    @property
    def model(self) -> ModelSettings:
        return self.sources[0].model if self.sources else ModelSettings()

    @property
    def arguments(self) -> dict[str, Any]:
        """The trainer's, as of the last step that has any, without secrets."""
        for step in sorted(self.history.steps.keys() - self.superseded.keys(), reverse=True):
            found = self.history.arguments.get(self.history.steps[step].inputs.get("run_args", ""))
            if isinstance(found, dict):
                return found
        return {}

    @property
    def has_known_model(self) -> bool:
        recipes = self.recipes.values()
        return all(each.model_type != "hf" or "config" in each.suppliers for each in recipes)

    def steps(self) -> list[int]:
        return sorted(self.history.steps.keys() | self.unfinished.keys())

    def is_readable(self, step: int) -> bool:
        return step in self.present or step in self.held

    def why_superseded(self, step: int) -> str:
        if step in self.misread:
            return self.misread[step].reason
        return f"the run started over at step {self.superseded[step]}"

    def tasks(self, config: Config) -> set[str]:
        """Those that any of its sources is given."""
        named = (config.tasks if source.tasks is None else source.tasks for source in self.sources)
        return set[str]().union(*named)

    def renumber(self, found: Entries, store: Store, hold: Hold) -> Entries:
        """Read the names together, and move each misread checkpoint to the step that it has now.

        Its results stay behind, as stale ones: a task may have gone by the step.
        """
        found, self.misread = reread(self.history, found, self.sources)
        steps, on_disk = self.history.steps, {item.candidate.path for item, _ in found}
        hold.reclaim(self.history)
        moves, before = dict[int, int](), dict(steps)
        for old, (_, new) in self.misread.items():
            is_free = new not in moves.values() and (new not in steps or new in self.misread)
            has_weights = before[old].path in on_disk or hold.has(self.history, old)
            if new is not None and is_free and (has_weights or not store.readings(self.name, old)):
                moves[old] = new
        for old, new in moves.items():
            steps[new] = before[old].model_copy(deep=True)
            self.misread.pop(new, None)
        hold.renumber(self.name, moves)
        return found

    def settle_accounts(self, config: Config, store: Store, hold: Hold) -> None:
        """Work out what is gone, what each checkpoint would be evaluated with, and what for."""
        for step in [step for step in self.misread if not store.readings(self.name, step)]:
            del self.history.steps[step], self.misread[step]
        for step, sighting in self.history.steps.items():
            if self.sources and step not in self.present:
                sighting.take(as_stated(sighting.contents, sighting.files, self.sources[0]))
            self.learn_digest(step, store)
            is_held = hold.has(self.history, step)
            if step not in self.present:
                weights = (f"{sighting.folder}/{name}" for name in sighting.contents.weights)
                overwritten = sighting.path in self.paths_found and step not in self.unfinished
                if overwritten or not any(map(os.path.exists, weights)):
                    self.gone.add(step)
                    if step not in self.misread:
                        self.unfinished.pop(step, None)
            if is_held and self._is_held_whole(step, hold):
                self.held.add(step)
                if sighting.left_out is None and sighting.layout == "distributed":
                    self.history.read_meta(step, hold.folder((self.name, step)))
        if all(source.detect_restarts for source in self.sources):
            here = os.path.abspath(self.history.run_dir)
            in_place = {step for step, each in self.history.steps.items() if each.run_dir == here}
            present = (in_place - self.gone) | self.present.keys()
            self.superseded = self.history.superseded(present, self.misread)
        self.superseded |= {step: step for step in self.misread}
        if self.sources:
            self.history.dtype = self.model.dtype
            self._find_recipes(store, hold)
        self.read_dtype(store)
        self._select(config)

    def _is_held_whole(self, step: int, hold: Hold) -> bool:
        sighting, key = self.history.steps[step], (self.name, step)
        if sighting.held_weights != "changed" and not hold.changed_files(key):
            return True
        if step in self.present:  # it will be held afresh
            sighting.held_weights = None
            return False
        if sighting.held_weights != "changed" and hold.accept_new_times(key, sighting):
            sighting.held_weights = "unproved" if sighting.hashed else None
            return True
        sighting.not_held = "its held files were changed"
        return False

    def learn_digest(self, step: int, store: Store) -> None:
        sighting = self.history.steps[step]
        if sighting.held_weights == "unproved" and (
            found := store.weights_digest(self.history.weights_stamp(step))
        ):
            sighting.held_weights = None if found == sighting.version.digest else "changed"
            self.newly_hashed.append(step)
        if not sighting.hashed and (
            known := store.weights_digest(self.history.weights_stamp(step))
        ):
            sighting.learn_digest(known)
            self.newly_hashed.append(step)
        if base := self.base(step):
            bases = self.history.bases
            if base.stamp not in bases and (known := store.weights_digest(base.stamp)):
                bases[base.stamp] = bases[base_sketch(base)] = known
            sighting.base_weights = bases.get(
                base.stamp if self.is_readable(step) else base_sketch(base)
            )

    def base(self, step: int) -> Base | None:
        base = self.recipes[step].base if step in self.recipes else None
        return base if isinstance(base, Base) else None

    def read_dtype(self, store: Store) -> None:
        self.dtype = self.history.dtype or store.fixed_dtype(self.name)

    def recover_dtype(self, store: Store) -> None:
        """The run's first result fixed its precision, so it tells what a lost file held."""
        results = (
            result
            for step in self.history.steps
            for result in store.results(self.name, step, damaged_too=True)
            if "dtype" in result.inputs
        )
        if first := min(results, key=lambda result: result.provenance.finished, default=None):
            self.dtype, self.dtype_was_lost = first.inputs["dtype"], True

    def inputs(self, step: int) -> dict[str, str]:
        """What a result for this step must have read to be current."""
        sighting = self.history.steps[step]
        # Files that changed are trusted again once hashed. For those now gone, samples must do.
        trusted = sighting.hashed or not self.is_readable(step)
        more = {
            "weights": sighting.version.digest if trusted else None,
            "base_weights": sighting.base_weights,
            "dtype": self.dtype,
        }
        return sighting.inputs | {name: value for name, value in more.items() if value}

    def awaits_hash(self, step: int) -> bool:
        sighting = self.history.steps[step]
        unknown = not sighting.hashed or bool(self.base(step) and not sighting.base_weights)
        return unknown and self.is_readable(step)

    def _find_recipes(self, store: Store, hold: Hold) -> None:
        history = self.history
        exists = os.path.isdir(history.run_dir)
        run_dir = history.run_dir if exists else str(hold.run_dir(self.name))
        finder = RecipeFinder(self.model, run_dir, history.arguments)
        for step, sighting in history.steps.items():
            # A tokenizer that is saved when training ends says nothing of checkpoints now gone.
            if self.is_readable(step):
                sighting.run_offered = finder.run_offers
            self.recipes[step] = recipe = finder.find(sighting)
            # A part that vanished together with the checkpoint has not changed.
            vanished = {} if self.is_readable(step) else sighting.inputs
            kept = {name: each for name, each in vanished.items() if name not in _FROM_THE_CONFIG}
            sighting.inputs = kept | recipe.inputs
            if "run_args" in kept:  # a trainer that resumes may write its arguments anew
                sighting.inputs["run_args"] = kept["run_args"]
            if sighting.other_files != ABSENT:
                sighting.inputs["other_files"] = sighting.other_files
            if recipe.base is not None:
                self.learn_digest(step, store)

    def _select(self, config: Config) -> None:
        if self.is_reference:
            self.wanted = {0: self.tasks(config)}
            return
        wanted: dict[int, set[str]] = defaultdict(set)
        for_best = config.tasks_for_best()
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
                if name in for_best:
                    self.eligible.setdefault(name, set()).update(chosen)
                    continue
                for step in chosen:
                    wanted[step].add(name)
        marked = {s for s, each in self.history.steps.items() if each.contents.evaluate}
        marked -= self.misread.keys()
        wanted |= {step: self.tasks(config) - for_best.keys() for step in marked}
        self.wanted = wanted | {step: self.tasks(config) for step in self.requested}


def _select_by(
    rules: tuple[Select | None, ...], epochs: dict[int, float | None], present: set[int]
) -> set[int]:
    for rule in rules:
        epochs = {step: epochs[step] for step in select(rule, epochs, present)}
    return set(epochs)
