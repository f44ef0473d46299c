"""Turning what was found in one run's folder, and its history, into a frozen `Run`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.inspection import Inspection, as_configured
from ckpteval.checkpoints.model_spec import ModelFinder, ModelSpec
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.checkpoints.resumes import Overlaps
from ckpteval.checkpoints.tokens import with_recorded_tokens, with_tokens
from ckpteval.config.sources import Source
from ckpteval.core import paths
from ckpteval.core.cache import Cache
from ckpteval.core.records import ABSENT, Base
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.core.store import Store
from ckpteval.layouts.tensor_files import sample_digest

_FROM_THE_CONFIG = ("weight_names", "model_code", "server")
_sketch = cached_by_stamp(64)(sample_digest)


@dataclass(frozen=True)
class RunScan:
    """Brings a run's history up to date for the checkpoints that are gone, held or newly hashed."""

    history: History
    sources: tuple[Source, ...]
    store: Store
    hold: Hold
    on_hashed: Callable[[str], None]
    """Called with a weights' stamp once its digest is in the history."""
    remote_parts: Cache

    def run(self, on_disk: Inspection, dtype: str | None) -> Run:
        history, name = self.history, self.history.run
        for step in history.steps:
            if self.sources and step not in on_disk.whole:
                record = history.steps[step]
                contents = as_configured(record.contents, record.files, self.sources[0])
                history.steps[step] = record.read_as(contents)
            self.learn_digest(step)
        for each in () if self.sources else set(map(history.folder_of, history.steps.values())):
            if place := paths.in_bucket(each):  # or each checkpoint would take a request
                place[0].list_below(place[1])
        gone = {step for step in history.steps if _is_gone(history.steps[step], step, on_disk)}
        held = {step for step in history.steps if self._is_held(step, step in on_disk.whole)}
        for step in [step for step, each in history.steps.items() if not each.tokens_read]:
            folder = str(self.hold.folder((name, step))) if step in held else None
            record = history.steps[step]
            history.steps[step] = with_recorded_tokens(
                record, record.folder if step in on_disk.whole else folder
            )
        superseded = self._superseded(on_disk, gone)
        models = dict(self._models(on_disk.whole.keys() | held))
        checkpoints = {}
        for step in sorted(history.steps.keys() | on_disk.incomplete.keys()):
            partial, is_readable = (
                on_disk.incomplete.get(step),
                step in on_disk.whole or step in held,
            )
            if step in gone and step not in on_disk.misread:
                partial = None  # these are the files that the trainer has yet to delete
            record = history.steps.get(step) or CheckpointRecord.empty(
                *on_disk.incomplete[step][:2]
            )
            checkpoints[step] = Checkpoint(
                run=name,
                step=step,
                record=record,
                sources=on_disk.whole.get(step, ()),
                incomplete=partial.reason if partial else None,
                is_gone=step in gone,
                held_in=str(self.hold.folder((name, step))) if step in held else None,
                superseded=superseded.get(step),
                duplicates=tuple(on_disk.duplicates.get(step, ())),
                asks_for_evaluation=record.contents.evaluate and step not in on_disk.misread,
                model=models.get(step),
                inputs=record.current_inputs(dtype, is_readable=is_readable),
                run_dir=history.folder_of(record),
            )
        run = Run(
            name=name,
            folder=history.run_dir,
            checkpoints=checkpoints,
            sources=self.sources,
            is_reference=history.is_reference,
            dtype=dtype,
            held_in=str(self.hold.run_dir(name)),
            arguments_by_digest=dict(history.arguments),
            has_new_weights=on_disk.has_new_weights,
        )
        return with_tokens(run)

    def learn_digest(self, step: int) -> None:
        """Copy the digest of the weights into the history, if a job has computed it."""
        record = self.history.steps[step]
        if record.hashed and record.held_weights != "unproved":
            return
        stamp = record.weights_stamp(self.history.run, step)
        if found := self.store.weights_digest(stamp):
            if record.held_weights == "unproved":
                is_same = found == record.version.digest
                record = record.updated(held_weights=None if is_same else "changed")
            self.history.steps[step] = record if record.hashed else record.with_digest(found)
            self.on_hashed(stamp)

    def learn_base_digest(self, step: int, base: Base | None, *, is_readable: bool) -> None:
        """For an adapter that is gone, a sample of the base's files tells if it has changed."""
        if base:
            bases = self.history.bases
            if base.stamp not in bases and (found := self.store.weights_digest(base.stamp)):
                bases[base.stamp] = bases[_sketch(base.weights)] = found
            known = bases.get(base.stamp if is_readable else _sketch(base.weights))
            self.history.update(step, base_weights=known)

    def _is_held(self, step: int, is_present: bool) -> bool:
        history, hold, key = self.history, self.hold, (self.history.run, step)
        record = history.steps[step]
        if not hold.has(key, record):
            return False
        if record.held_weights == "changed" or hold.changed_files(key):
            if is_present:  # it will be held afresh
                history.update(step, held_weights=None)
                return False
            if record.held_weights == "changed" or not hold.accept_new_times(key, record):
                history.update(step, not_held="its held files were changed")
                return False
            history.update(step, held_weights="unproved" if record.hashed else None)
        if record.left_out is None and record.layout == "distributed":
            history.read_meta(step, hold.folder(key))
        return True

    def _superseded(self, on_disk: Inspection, gone: set[int]) -> Mapping[int, str]:
        """The steps of an earlier training, and those that were misread, each with the reason."""
        history, restarts, overlaps = self.history, dict[int, int](), Overlaps(self.history)
        by_folder, reasons = defaultdict[str, list[int]](list), {}
        for step in history.steps.keys() - on_disk.misread.keys():
            by_folder[folder := history.steps[step].job_dir].append(step)
            if folder and (reason := overlaps.why_superseded(folder, step)):
                reasons[step] = reason
        if all(source.detect_restarts for source in self.sources):
            here = os.path.abspath(history.run_dir)
            in_place = {s for s, r in history.steps.items() if r.run_dir == here or r.job_dir}
            present = (in_place - gone) | on_disk.whole.keys()
            for steps in by_folder.values():
                restarts |= history.superseded(steps, present)
        reasons |= {step: f"the run started over at step {at}" for step, at in restarts.items()}
        return reasons | {step: each.reason for step, each in on_disk.misread.items()}

    def _models(self, readable: set[int]) -> Iterator[tuple[int, ModelSpec]]:
        """Find each step's model, and note the digests of its parts in the history."""
        history = self.history
        if not self.sources:
            return
        exists = cache(paths.isdir)
        settings, known = self.sources[0].model, self.remote_parts
        finder_in = cache(lambda at: ModelFinder(settings, at, history.arguments, known))
        if exists(history.run_dir):
            finder_in(history.run_dir)  # it checks the config, also before the first checkpoint
        for step in history.steps:
            if not exists(run_dir := history.folder_of(history.steps[step])):
                run_dir = str(self.hold.mirror_of((history.run, step)))
            finder = finder_in(run_dir)
            # A tokenizer that is saved when training ends says nothing of checkpoints now gone.
            if step in readable:
                history.update(step, run_offered=finder.parts_of_run)
            record = history.steps[step]
            model = finder.find(record)
            # A part that was deleted together with the checkpoint has not changed.
            deleted = {} if step in readable else record.inputs
            kept = {name: each for name, each in deleted.items() if name not in _FROM_THE_CONFIG}
            inputs = kept | model.inputs
            if "run_args" in kept:  # a trainer that resumes may write its arguments anew
                inputs["run_args"] = kept["run_args"]
            if record.other_files != ABSENT:
                inputs["other_files"] = record.other_files
            history.update(step, inputs=inputs)
            self.learn_base_digest(step, model.base_weights, is_readable=step in readable)
            yield step, model


def _is_gone(record: CheckpointRecord, step: int, on_disk: Inspection) -> bool:
    """Whether its weights were deleted, or overwritten by those of another step."""
    if step in on_disk.whole:
        return False
    weights = (f"{record.folder}/{name}" for name in record.contents.weights)
    is_overwritten = record.path in on_disk.paths and step not in on_disk.incomplete
    return is_overwritten or not any(map(paths.exists, weights))
