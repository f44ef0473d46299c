"""What a history keeps of one checkpoint: its files, their digests, and its weights' versions."""

import os
from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from ckpteval.checkpoints.other_files import digest_of_other_files
from ckpteval.checkpoints.parts import PART_FILES, Parts, parts_among
from ckpteval.core.digest import digest
from ckpteval.core.files import Stamp
from ckpteval.core.records import ABSENT, Result
from ckpteval.core.s3 import latest
from ckpteval.formats.manifest import MANIFEST
from ckpteval.layouts.base import Candidate, Contents, is_for_resuming
from ckpteval.layouts.tensor_files import sample_digest
from ckpteval.layouts.weight_sets import files_within


class Version(BaseModel):
    """One set of weights that a step has had. Touching or copying the files makes no new one."""

    model_config = ConfigDict(frozen=True)

    sketch: str
    """A digest of samples of the files, which the controller can afford to compute."""
    digest: str | None = None
    saved_at: int
    """The files' time when first seen, by the file system's clock."""
    seen_in: int
    """The number of the scan that first saw them. Scans are counted, as clocks may disagree."""
    run_dir: str = ""
    """Where the run was at that time."""

    def follows(self, other: "Version") -> bool:
        """Whether these weights are the newer. Times in two folders cannot be compared."""
        later = self.saved_at > other.saved_at or self.run_dir != other.run_dir
        return later and self.seen_in > other.seen_in > 0


class CheckpointRecord(BaseModel):
    """A checkpoint's files and digests, as they were when it was last whole."""

    model_config = ConfigDict(frozen=True)

    path: str
    run_dir: str
    job_dir: str = ""
    """In a run that `run` has joined: the folder that it was found in."""
    layout: str
    epoch: float | None
    files: dict[str, Stamp]
    nested: dict[str, Stamp] = {}
    left_out: list[str] | None = None
    """The files that only serve to resume training. Histories from before this field lack it."""
    skipped_bytes: int = 0
    """The optimizer state within the other files that a download leaves out."""
    contents: Contents
    own: Parts
    inner: Parts | None = None
    """The parts in the subfolder that has the model, if any. They are preferred to `own`."""
    inputs: dict[str, str] = {}
    """The digests of its model's parts, whether they lie in its own folder or elsewhere."""
    other_files: str = ABSENT
    """The digest by which results name the files that only users' code would read."""
    others_digest: str | None = None
    """Those files' digest today. `other_files` may be from a release that hashed fewer."""
    embedded_args: str | None = None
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
    tokens_read: bool = False
    """False in the histories of releases that did not look for the trainer's count of tokens."""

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
        """The files that evaluation may read. Those with secrets must not be copied."""
        files = self.files | self.nested
        left_out = filter(is_for_resuming, files) if self.left_out is None else self.left_out
        unneeded = {*left_out, *self.own.private_files}
        if self.inner:
            inner = os.path.basename(self.inner.folder)
            unneeded |= {f"{inner}/{name}" for name in self.inner.private_files}
        return {name: files[name] for name in files if name not in unneeded} | self.weights

    @property
    def needed_size(self) -> int:
        return sum(size for size, _ in self.needed_files.values()) - self.skipped_bytes

    def is_of(self, candidate: Candidate) -> bool:
        """Whether these very files have been inspected, and by today's rules."""
        seen = self.path, self.files, self.nested
        is_same = seen == (candidate.path, candidate.files, candidate.nested)
        return is_same and self.left_out is not None

    def updated(self, **changes: Any) -> Self:
        is_same = all(getattr(self, name) == value for name, value in changes.items())
        return self if is_same else self.model_copy(update=changes)

    def weights_stamp(self, run: str, step: int) -> str:
        return digest([run, step, self.weights])

    def current_inputs(self, dtype: str | None, *, is_readable: bool) -> dict[str, str]:
        """Files that changed are trusted again once hashed. For deleted ones, samples must do."""
        is_trusted = self.versions and (self.hashed or not is_readable)
        weights = self.version.digest if is_trusted else None
        more = {"weights": weights, "base_weights": self.base_weights, "dtype": dtype}
        return self.inputs | {name: value for name, value in more.items() if value}

    def read_as(self, contents: Contents) -> Self:
        """The record of a deleted checkpoint, after the config has chosen other weight files."""
        if contents.weights == self.contents.weights:
            return self
        unknown = self.version.model_copy(update={"digest": None, "sketch": ""})
        return self.with_version(unknown).updated(contents=contents, hashed=False, inputs={})

    def _other_files(self) -> dict[str, Stamp]:
        skipped = {*PART_FILES, *self.contents.weights, MANIFEST}
        return {name: each for name, each in self.needed_files.items() if name not in skipped}

    def seems_copied_to(self, folder: str, *, is_sparse: bool) -> bool:
        """Whether the files there have its content. Of the weights, only samples are read.

        Samples cannot vouch for a download without the optimizer state: they may fall on its holes.
        """
        weights = (f"{folder}/{name}" for name in self.contents.weights)
        if not is_sparse and sample_digest(weights) != self.version.sketch:
            return False
        others = digest_of_other_files(folder, self._other_files(), self.contents.rest)
        parts = parts_among(folder, self.needed_files).digests
        return self.others_digest in (None, others) and all(
            parts.get(name) == each for name, each in self.own.digests.items() if name != "run_args"
        )

    def with_other_files_hashed(self, before: "CheckpointRecord | None") -> Self:
        others = self._other_files()
        found = named = digest_of_other_files(self.folder, others, self.contents.rest)
        if before and (
            before.others_digest == found
            or (before.others_digest is None and _old_digest_holds(before, self, others))
        ):
            named = before.other_files
        return self.updated(others_digest=found, other_files=named)

    @classmethod
    def empty(cls, path: str, epoch: float | None) -> Self:
        return cls(
            path=path,
            run_dir="",
            layout="",
            epoch=epoch,
            files={},
            contents=Contents(model_type="", weights=[]),
            own=Parts(folder=path, files={}, digests={}),
            versions=[],
        )

    @classmethod
    def from_results(cls, results: list[Result]) -> Self:
        """What results tell of their checkpoint, for when the history file is missing."""
        result = results[-1]
        inputs = {name: value for each in results for name, value in each.inputs.items()}
        weights = inputs.get("weights")  # `logged` results may not have it
        return cls.empty(result.checkpoint, result.epoch).updated(
            inputs={
                k: v for k, v in inputs.items() if k not in ("weights", "base_weights", "dtype")
            },
            base_weights=inputs.get("base_weights"),
            other_files=inputs.get("other_files", ABSENT),
            versions=[Version(sketch="", digest=weights, saved_at=0, seen_in=0)],
        )

    def with_digest(self, found: str) -> Self:
        """The record once a job has hashed its weights, which may prove to be an older version."""
        same, current = next((v for v in self.versions if v.digest == found), None), self.version
        if current.digest is None:
            version = (same or current).model_copy(
                update={"digest": found, "sketch": current.sketch}
            )
        else:
            version = same or self.new_version(current.sketch, found)
        return self.with_version(version).updated(hashed=True)

    def new_version(self, sampled: str, weights_digest: str | None = None) -> Version:
        saved_at = latest(self.folder, self.weights.values())
        return Version(
            sketch=sampled,
            digest=weights_digest,
            saved_at=saved_at,
            seen_in=self.changed_in,
            run_dir=self.run_dir,
        )

    def with_version(self, current: Version) -> Self:
        older = (each for each in self.versions if each.digest not in (None, current.digest))
        return self.model_copy(update={"versions": [*older, current]})


def _old_digest_holds(
    before: CheckpointRecord, now: CheckpointRecord, others: Collection[str]
) -> bool:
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
