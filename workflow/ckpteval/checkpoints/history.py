"""All that was ever seen of a run's checkpoints: it outlives them, and shows a fresh start."""

import contextlib
import math
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, PrivateAttr

from ckpteval.checkpoints.other_files import digest_of_other_files, training_state
from ckpteval.checkpoints.parts import PART_FILES, Parts, RunArgs, parts_among
from ckpteval.core.digest import digest
from ckpteval.core.files import Stamp
from ckpteval.core.records import ABSENT, FORMAT, Result
from ckpteval.formats.inert import Damaged
from ckpteval.formats.manifest import MANIFEST
from ckpteval.layouts.base import Candidate, Contents, Incomplete, is_for_resuming
from ckpteval.layouts.distributed import META
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.tensor_files import read_saved, sample_digest
from ckpteval.layouts.weight_sets import files_within, inner_folder


class Version(BaseModel):
    """One set of weights that a step has had. Touching or copying the files makes no new one."""

    sketch: str
    digest: str | None = None
    saved_at: int
    """The files' time when first seen, by the file system's clock."""
    seen_in: int
    """The number of the scan that first saw them. Scans are counted, as clocks may disagree."""
    run_dir: str = ""
    """Where the run was at that time."""

    def follows(self, other: "Version") -> bool:
        """Whether this came about later. Times say nothing of two different folders."""
        later = self.saved_at > other.saved_at or self.run_dir != other.run_dir
        return later and self.seen_in > other.seen_in > 0


class Sighting(BaseModel):
    """A step, as it was when last seen whole."""

    path: str
    run_dir: str
    layout: str
    epoch: float | None
    files: dict[str, Stamp]
    nested: dict[str, Stamp] = {}
    left_out: list[str] | None = None
    """The files that only serve to resume training. Histories from before this field lack it."""
    contents: Contents
    own: Parts
    inner: Parts | None = None
    """Those of the subfolder that has the weights, if they lie in one. They come first."""
    inputs: dict[str, str] = {}
    """The digests of the parts that it was last given, its own or not."""
    other_files: str = ABSENT
    """Stands in results for the files that only users' code would read."""
    others_digest: str | None = None
    """Their digest. `other_files` differs where it is kept from a history that hashed fewer."""
    embedded_args: str | None = None
    """The digest of the arguments in its weights' file."""
    base_weights: str | None = None
    """The digest of its base model's weights, when that was last known."""
    run_offered: list[str] = []
    """The parts that the run's folder had while this checkpoint could still be read."""
    versions: list[Version]
    """The current one is last."""
    hashed: bool = False
    """Whether a worker has hashed the very files that are listed here."""
    changed_in: int = 0
    not_held: str | None = None
    """Why the hold does not have it, in case it is lost."""
    held_weights: Literal["unproved", "changed"] | None = None
    """Set when the held files get new times: unproved until a job has hashed them again."""

    @property
    def folder(self) -> str:
        return self.own.folder

    @property
    def version(self) -> Version:
        return self.versions[-1]

    @property
    def weights(self) -> dict[str, Stamp]:
        return {name: self.files[name] for name in self.contents.weights}

    @property
    def needed_files(self) -> dict[str, Stamp]:
        """What evaluation may read. Files of arguments with secrets are never taken elsewhere."""
        files = self.files | self.nested
        left_out = filter(is_for_resuming, files) if self.left_out is None else self.left_out
        unneeded = {*left_out, *self.own.private_files}
        if self.inner:
            unneeded |= {f"{os.path.basename(self.path)}/{n}" for n in self.inner.private_files}
        return {name: files[name] for name in files if name not in unneeded} | self.weights

    def is_of(self, candidate: Candidate) -> bool:
        """Whether these very files have been inspected, and by today's rules."""
        seen = self.path, self.files, self.nested
        is_same = seen == (candidate.path, candidate.files, candidate.nested)
        return is_same and self.left_out is not None

    def take(self, contents: Contents) -> None:
        """For one that is gone from its run, whose files now make another model."""
        if contents.weights != self.contents.weights:
            self.contents, self.hashed, self.inputs = contents, False, {}
            self.make_current(self.version.model_copy(update={"digest": None, "sketch": ""}))

    def _other_files(self) -> dict[str, Stamp]:
        skipped = {*PART_FILES, *self.contents.weights, MANIFEST}
        return {name: each for name, each in self.needed_files.items() if name not in skipped}

    def seems_copied_to(self, folder: str) -> bool:
        """Whether the files there have its content. Of the weights, only samples are read."""
        weights = (f"{folder}/{name}" for name in self.contents.weights)
        if sample_digest(weights) != self.version.sketch:
            return False
        others = digest_of_other_files(folder, self._other_files(), self.contents.rest)
        parts = parts_among(folder, self.needed_files).digests
        return self.others_digest in (None, others) and all(
            parts.get(name) == each for name, each in self.own.digests.items() if name != "run_args"
        )

    def hash_other_files(self, before: "Sighting | None") -> None:
        others = self._other_files()
        found = digest_of_other_files(self.folder, others, self.contents.rest)
        self.other_files = self.others_digest = found
        if before and (
            before.others_digest == found
            or (before.others_digest is None and _still_stands(before, self, others))
        ):
            self.other_files = before.other_files

    @classmethod
    def from_results(cls, results: list[Result]) -> Self:
        """What results tell of their checkpoint, for when the history file is missing."""
        result = results[-1]
        inputs = {name: value for each in results for name, value in each.inputs.items()}
        return cls(
            path=result.checkpoint,
            run_dir="",
            layout="",
            epoch=result.epoch,
            files={},
            contents=Contents(model_type="", weights=[]),
            own=Parts(folder=result.checkpoint, files={}, digests={}),
            inputs={
                k: v for k, v in inputs.items() if k not in ("weights", "base_weights", "dtype")
            },
            base_weights=inputs.get("base_weights"),
            other_files=inputs.get("other_files", ABSENT),
            versions=[Version(sketch="", digest=result.inputs["weights"], saved_at=0, seen_in=0)],
        )

    def learn_digest(self, weights_digest: str) -> None:
        same = next((v for v in self.versions if v.digest == weights_digest), None)
        if self.version.digest is None:
            guess = self.versions.pop()
            if same is not None:
                same.sketch = guess.sketch
            self.make_current(same or guess.model_copy(update={"digest": weights_digest}))
        else:
            self.make_current(same or self.new_version(self.version.sketch, weights_digest))
        self.hashed = True

    def new_version(self, sampled: str, weights_digest: str | None = None) -> Version:
        saved_at = max(modified for _, modified in self.weights.values())
        return Version(
            sketch=sampled,
            digest=weights_digest,
            saved_at=saved_at,
            seen_in=self.changed_in,
            run_dir=self.run_dir,
        )

    def make_current(self, version: Version) -> None:
        kept = (v for v in self.versions if v is not version and v.digest is not None)
        self.versions = [*kept, version]


class History(BaseModel):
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
    steps: dict[int, Sighting] = {}
    arguments: dict[str, RunArgs] = {}
    """The trainer's, without secrets, by their digests."""
    bases: dict[str, str] = {}
    """The digests of base models' weights, by their files' stamp and by their sketch."""
    _changes: dict[str, tuple[dict[str, Stamp], float]] = PrivateAttr(default_factory=dict)

    def unchanged_for(self, candidate: Candidate, *, following: bool) -> float:
        """Seconds since this process saw it change. The file server's clock may be off."""
        files, since = self._changes.get(candidate.path, (None, 0))
        if files != candidate.files:
            since = time.monotonic() if following else -math.inf
            self._changes[candidate.path] = candidate.files, since
        return time.monotonic() - since

    def observe(
        self, step: int, epoch: float | None, candidate: Candidate, contents: Contents, scan: int
    ) -> None:
        """Note a whole checkpoint whose files are new or have changed."""
        before = self.steps.get(step)
        files = candidate.files | candidate.nested
        names = set(files)
        # What was left out stays so while the trainer deletes the files one by one.
        left_out = training_state(names) | (names & set(before.left_out or () if before else ()))
        sighting = Sighting(
            path=candidate.path,
            run_dir=os.path.abspath(self.run_dir),
            layout=candidate.layout,
            epoch=epoch,
            files=candidate.files,
            nested=candidate.nested,
            left_out=sorted(left_out),
            contents=contents,
            own=parts_among(candidate.folder, files),
            versions=before.versions if before else [],
        )
        if inner := inner_folder(candidate.path, candidate.folder, candidate.files):
            sighting.inner = parts_among(candidate.path, files_within(inner, files))
        sighting.hash_other_files(before)
        if "run_args" in sighting.own.digests:
            self.arguments[sighting.own.digests["run_args"]] = sighting.own.run_args
        if contents.run_args:
            sighting.embedded_args = digest(contents.run_args)
            self.arguments[sighting.embedded_args] = contents.run_args
        sighting.own = sighting.own.model_copy(update={"run_args": {}})
        sighting.contents = contents.model_copy(update={"run_args": {}})
        if before and before.weights == sighting.weights:
            sighting.inputs, sighting.base_weights = before.inputs, before.base_weights
            sighting.hashed, sighting.changed_in = before.hashed, before.changed_in
        else:
            sampled = sample_digest(f"{candidate.folder}/{name}" for name in contents.weights)
            self.scans = sighting.changed_in = scan
            same = (version for version in reversed(sighting.versions) if version.sketch == sampled)
            sighting.make_current(next(same, None) or sighting.new_version(sampled))
            if before and bool(before.contents.full_weights) != bool(contents.full_weights):
                # The folder is read in another way, which is no sign of a new training.
                sighting.version.saved_at = before.version.saved_at
                sighting.version.seen_in = before.version.seen_in
        self.steps[step] = sighting

    def read_meta(self, step: int, held_in: Path) -> None:
        """For a checkpoint that was held before Lightning's meta.pt was read, and is now gone."""
        sighting = self.steps[step]
        if META in sighting.files and sighting.embedded_args is None:
            with contextlib.suppress(OSError, Damaged, Incomplete):
                if found := describe(read_saved(f"{held_in}/{META}")[0], [META]).run_args:
                    sighting.embedded_args = digest(found)
                    self.arguments[sighting.embedded_args] = found

    def weights_stamp(self, step: int) -> str:
        return digest([self.run, step, self.steps[step].weights])

    def superseded(self, present: Collection[int], misread: Collection[int] = ()) -> dict[int, int]:
        """The steps of an earlier training, each with the step at which the run started over.

        The sign is new weights at a step, saved later than a higher step that is now gone.
        The `misread` steps are none of the run's, so they are no sign.
        """
        older: dict[int, int] = {}
        newest: tuple[int, Version] | None = None
        for step in sorted(self.steps.keys() - set(misread)):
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


def _still_stands(before: Sighting, now: Sighting, others: Collection[str]) -> bool:
    """Whether results that name the other files' digest of an older history are still right.

    That digest covered no subfolder, and no file with a name like an optimizer's. Jobs got the
    subfolders all the same, but not those files.
    """
    if any(is_for_resuming(part) for name in others for part in name.split("/")):
        return False
    folder, files = now.folder, now.files
    if now.inner:  # the subfolder was taken for the whole checkpoint
        folder, files = now.path, files_within(os.path.basename(now.path), files)
    skipped = {*PART_FILES, *now.contents.weights, *before.contents.weights, MANIFEST}
    hashed = {n: each for n, each in files.items() if n not in skipped and not is_for_resuming(n)}
    return digest_of_other_files(folder, hashed, now.contents.rest) == before.other_files
