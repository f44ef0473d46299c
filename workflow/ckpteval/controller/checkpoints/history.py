"""All that was ever seen of a run's checkpoints: it outlives them, and shows a fresh start."""

import os
from collections.abc import Collection
from itertools import filterfalse
from typing import Literal, Self

from pydantic import BaseModel

from ckpteval.controller.checkpoints.parts import PART_FILES, Parts, RunArgs, parts_among
from ckpteval.controller.layouts.base import Candidate, Contents, is_for_resuming
from ckpteval.controller.layouts.tensor_files import sketch
from ckpteval.core.digest import digest, digest_files
from ckpteval.core.files import Stamp
from ckpteval.core.records import ABSENT, FORMAT, Result
from ckpteval.formats.manifest import MANIFEST

_LARGEST_HASHED = 1 << 24  # by the controller, which samples larger files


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
    contents: Contents
    own: Parts
    inputs: dict[str, str] = {}
    """The digests of the parts that it was last given, its own or not."""
    other_files: str = ABSENT
    """A digest of the files that only users' code would read."""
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
        others = (
            n for n in self.files if not is_for_resuming(n) and n not in self.own.private_files
        )
        return {name: self.files[name] for name in others} | self.weights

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
        saved_at = max(time for _, time in self.weights.values())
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

    def observe(
        self, step: int, epoch: float | None, candidate: Candidate, contents: Contents, scan: int
    ) -> None:
        """Note a whole checkpoint whose files are new or have changed."""
        before = self.steps.get(step)
        sighting = Sighting(
            path=candidate.path,
            run_dir=os.path.abspath(self.run_dir),
            layout=candidate.layout,
            epoch=epoch,
            files=candidate.files,
            contents=contents,
            own=parts_among(candidate.folder, candidate.files),
            other_files=_digest_of_other_files(candidate, contents),
            versions=before.versions if before else [],
        )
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
            sampled = sketch(f"{candidate.folder}/{name}" for name in contents.weights)
            self.scans = sighting.changed_in = scan
            same = (version for version in reversed(sighting.versions) if version.sketch == sampled)
            sighting.make_current(next(same, None) or sighting.new_version(sampled))
        self.steps[step] = sighting

    def weights_stamp(self, step: int) -> str:
        return digest([self.run, step, self.steps[step].weights])

    def superseded(self, present: Collection[int]) -> dict[int, int]:
        """The steps of an earlier training, each with the step at which the run started over.

        The sign is new weights at a step, saved later than a higher step that is now gone.
        """
        older: dict[int, int] = {}
        newest: tuple[int, Version] | None = None
        for step in sorted(self.steps):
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


def _digest_of_other_files(candidate: Candidate, contents: Contents) -> str:
    names = candidate.files.keys() - PART_FILES - {*contents.weights, MANIFEST}
    found = {"": contents.rest} if contents.rest else {}
    for name in filterfalse(is_for_resuming, names):
        size, paths = candidate.files[name][0], [f"{candidate.folder}/{name}"]
        found[name] = digest_files(paths) if size <= _LARGEST_HASHED else f"{size} {sketch(paths)}"
    return digest(found) if found else ABSENT
