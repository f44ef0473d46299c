"""A run's history.json, which describes every checkpoint that was ever whole, deleted or not."""

import contextlib
import math
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PrivateAttr

from ckpteval.checkpoints.discovery import Found
from ckpteval.checkpoints.other_files import training_state
from ckpteval.checkpoints.parts import RunArgs, parts_among
from ckpteval.checkpoints.record import CheckpointRecord, Version
from ckpteval.core.digest import digest
from ckpteval.core.files import Stamp
from ckpteval.core.records import FORMAT
from ckpteval.formats.inert import Damaged
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.distributed import META
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.tensor_files import read_saved, sample_digest
from ckpteval.layouts.weight_sets import files_within, inner_folder


class Save(NamedTuple):
    """A whole checkpoint that a folder has had, whether or not its run goes by it."""

    path: str
    stamp: str
    sketch: str
    saved_at: int


class JobFolder(BaseModel):
    saves: dict[int, Save] = {}
    is_left_out: bool = False


class History(BaseModel):
    """Only the scanner changes a history, and it does so by replacing whole records."""

    format: int = FORMAT
    run: str
    run_dir: str = ""
    sources: list[str] = []
    """The `path` of each source that last found the run."""
    dtype: str | None = None
    """`model.dtype` at that time."""
    is_reference: bool = False
    scans: int = 0
    """How many scans have seen new weights."""
    counts: Literal["step", "epoch"] | None = None
    """What its steps are. A run that knows only epochs goes by those, and keeps to them."""
    passed_over: list[str] = []
    """The series of files that have lost a step to another."""
    steps: dict[int, CheckpointRecord] = {}
    folders: dict[str, JobFolder] | None = None
    """For a run that `run` has joined: its folders, in the order of their last saves."""
    moved: dict[str, str] = {}
    """The paths that now belong to another run, each with that run's name."""
    arguments: dict[str, RunArgs] = {}
    """The trainer's arguments, without secrets, by their digests."""
    bases: dict[str, str] = {}
    """The digests of base models' weights, by their files' stamp and by their sketch."""
    start: "History | None" = None
    """The history of the model that `start` puts at step 0. Its `sources` has that key's value."""
    _changes: dict[str, tuple[dict[str, Stamp], float]] = PrivateAttr(default_factory=dict)

    def update(self, step: int, **changes: Any) -> None:
        self.steps[step] = self.steps[step].updated(**changes)

    def folder_of(self, record: CheckpointRecord) -> str:
        return record.job_dir or self.run_dir

    def unchanged_for(self, candidate: Candidate, *, is_rescan: bool) -> float:
        """Seconds since this process saw it change. The file server's clock may be off."""
        files, since = self._changes.get(candidate.path, (None, 0))
        if files != candidate.files:
            since = time.monotonic() if is_rescan else -math.inf
            self._changes[candidate.path] = candidate.files, since
        return time.monotonic() - since

    def observe(
        self, step: int, epoch: float | None, item: Found, contents: Contents, scan: int
    ) -> None:
        before, candidate = self.steps.get(step), item.candidate
        files = candidate.files | candidate.nested
        names = set(files)
        # What was left out stays so while the trainer deletes the files one by one.
        left_out = training_state(names) | (names & set(before.left_out or () if before else ()))
        own, inner = parts_among(candidate.folder, files), None
        if name := inner_folder(candidate.path, candidate.folder, candidate.files):
            inner = parts_among(candidate.path, files_within(name, files))
        elif name := contents.parts_folder:
            inner = parts_among(f"{candidate.folder}/{name}", files_within(name, files))
        private = own.private_files + contents.private_files
        if "run_args" in own.digests:
            self.arguments[own.digests["run_args"]] = own.run_args
        record = CheckpointRecord(
            path=candidate.path,
            run_dir=os.path.abspath(self.run_dir if self.folders is None else item.run_dir),
            job_dir="" if self.folders is None else item.run_dir,
            layout=candidate.layout,
            epoch=epoch,
            files=candidate.files,
            nested=candidate.nested,
            left_out=[] if contents.is_converted else sorted(left_out),
            contents=contents.model_copy(update={"run_args": {}, "private_files": []}),
            own=own.model_copy(update={"run_args": {}, "private_files": private}),
            inner=inner,
            embedded_args=self._add_arguments(contents.run_args),
            versions=before.versions if before else [],
            changed_in=scan,
            tokens_read=True,
        ).with_other_files_hashed(before)
        if before and (before.weights, before.job_dir) == (record.weights, record.job_dir):
            kept = ("inputs", "base_weights", "hashed", "changed_in")
            self.steps[step] = record.updated(**{name: getattr(before, name) for name in kept})
            return
        sampled = sample_digest(f"{candidate.folder}/{name}" for name in contents.weights)
        same = (version for version in reversed(record.versions) if version.sketch == sampled)
        version = next(same, None) or record.new_version(sampled)
        if before and bool(before.contents.full_weights) != bool(contents.full_weights):
            # The folder is read in another way, which is no sign of a new training.
            times = before.version.model_dump(include={"saved_at", "seen_in"})
            version = version.model_copy(update=times)
        self.steps[step], self.scans = record.with_version(version), scan

    def _add_arguments(self, arguments: dict[str, Any]) -> str | None:
        """Keep one copy for all steps, and return its digest."""
        if not arguments:
            return None
        self.arguments[key := digest(arguments)] = arguments
        return key

    def read_meta(self, step: int, held_in: Path) -> None:
        """For a checkpoint that was held before Lightning's meta.pt was read, and is now gone."""
        record = self.steps[step]
        if META in record.files and record.embedded_args is None:
            with contextlib.suppress(OSError, Damaged, Incomplete):
                found = describe(read_saved(f"{held_in}/{META}")[0], [META]).run_args
                self.update(step, embedded_args=self._add_arguments(found))

    def superseded(self, steps: Collection[int], present: Collection[int]) -> dict[int, int]:
        """The steps of an earlier training, each with the step at which the run started over.

        The sign is new weights at a step, saved later than a higher step that is now gone.
        Only `steps` are compared.
        """
        older: dict[int, int] = {}
        newest: tuple[int, Version] | None = None
        for step in sorted(steps):
            version = self.steps[step].version
            if newest is not None and newest[1].follows(version):
                older[step] = newest[0]
            elif (
                newest is None
                or version.follows(newest[1])
                or version.saved_at >= newest[1].saved_at
            ):
                newest = step, version
        first = min((start for step, start in older.items() if step not in present), default=None)
        return {step: at for step, at in older.items() if first is not None and at >= first}
