"""The base class of layouts, and the data that they take and return."""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from ckpteval.core.files import Stamp, read_if_present, read_whole
from ckpteval.core.limits import LARGEST_CHECKPOINT_JSON, mebibytes
from ckpteval.core.records import Record
from ckpteval.core.s3 import latest

_FOR_RESUMING = re.compile(
    r"(optim|optimizer|scheduler|sampler|scaler|rng_state|random_states|dl_state_dict)(\b|_)"
    r"|global_step\d+\b|.*_optim_states\.pt$|.*\.distcp$"
)


@dataclass(frozen=True, slots=True)
class Candidate:
    """A file or folder that looks like a checkpoint. It may not be whole yet."""

    path: str
    layout: str
    folder: str
    """The path itself, or its parent if the checkpoint is one file or a trainer's subfolder."""
    files: dict[str, Stamp]
    """Its files, by their paths within that folder."""
    named_by: str
    """The path whose name has the step: its own, or that of a folder above it."""
    nested: dict[str, Stamp] = field(default_factory=dict)
    """Further files in its subfolders, which only users' code reads."""

    @property
    def last_change(self) -> int:
        return latest(self.folder, self.files.values())

    def read(self, name: str) -> bytes | None:
        """Read a small file in or near its folder, which need not be among its `files`."""
        return read_if_present(os.path.join(self.folder, name))

    def read_json(self, name: str) -> dict[str, Any]:
        if name in self.files and self.files[name][0] > LARGEST_CHECKPOINT_JSON:
            limit = mebibytes(LARGEST_CHECKPOINT_JSON)
            raise Incomplete(f"{name} is larger than the limit of {limit}; shorten it")
        content = parse_json(read_whole(os.path.join(self.folder, name)))
        if not isinstance(content, dict):
            raise Incomplete(f"{name} is cut off or is not a JSON object")
        return content


class Contents(Record):
    model_type: str = "hf"
    weights: list[str]
    full_weights: list[str] = Field(default=[])
    """The full model's weight files, if an adapter in the same folder is applied."""
    is_merged: bool = False
    """Whether the full model already includes the adapter that lies beside it."""
    parts_folder: str | None = None
    """The subfolder that has the config and the tokenizer, if the weights lie elsewhere."""
    tokenizer: str | None = None
    """The folder or Hub id of the tokenizer, if only the trainer's settings name it."""
    generic_layout: str | None = None
    """The layout that it turned out to have, if only its names were like this trainer's."""
    step: int | None = None
    epoch: float | None = None
    tokens: int | None = None
    """The tokens that all ranks together have trained on so far, if the trainer records that."""
    proved: bool = True
    """False if the files cannot show that the save is done. Scans then wait for `settle`."""
    may_link: bool = True
    """False if a hard link is unsafe, as the trainer may rewrite the file or use its ctime."""
    owns_run_folder: bool = False
    """Whether the trainer treats everything in the run's folder as a checkpoint to rotate."""
    only_trainable: bool = False
    """Whether frozen weights were left out on purpose, for the user's factory to supply."""
    is_converted: bool = False
    """Whether `model.convert` reads it. That may need any file, so the hold leaves none out."""
    optimizer_bytes: int = 0
    """In a bucket: how much of its shards is optimizer state, which a download can skip."""
    evaluate: bool = False
    """Whether the trainer asks for its evaluation, whatever the selection."""
    logged: dict[str, float] = Field(default={})
    rest: str | None = None
    """A digest of what the weight file holds besides tensors."""
    run_args: dict[str, Any] = Field(default={}, exclude=True)
    """The arguments in the weight file, without secrets. The history stores them separately."""
    private_files: list[str] = Field(default=[], exclude=True)
    """The files of arguments that have secrets, and so must not be held."""


class Incomplete(Exception):
    """The checkpoint is not whole. The message, for status.csv, says what is missing."""


class NotACheckpoint(Exception):
    """The file is whole but is no checkpoint. The message says why."""


class Layout:
    """How one trainer lays out its checkpoints. A subclass overrides only what it needs."""

    weight_suffixes: tuple[str, ...] = ()
    """Endings of its weight files, beyond the common ones in `WEIGHT_SUFFIXES`."""
    hidden_files: tuple[str, ...] = ()
    """Files to list although their names start with a dot."""
    shard_folders: tuple[str, ...] = ()
    """Patterns for the subfolder of a step's folder that holds the shards."""
    shard_files: tuple[str, ...] = ()
    """Patterns for those shards. A subfolder that has one is a part of the checkpoint."""
    rank_folders: tuple[str, ...] = ()
    """Patterns for the subfolders in which each rank saves its part of the checkpoint."""
    resume_files: tuple[str, ...] = ()
    """Patterns for files and folders that only serve to resume training. The hold skips them."""
    model_folders: tuple[str, ...] = ()
    """Names of folders that are a checkpoint, and take their step from the folder above."""
    outer_files: tuple[str, ...] = ()
    """Files that the trainer leaves in the step's folder when the model is in a subfolder."""
    ignored_paths: tuple[str, ...] = ()
    """Patterns for the ends of paths that searches skip: staging folders, and loose state files."""

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        """Whether a folder with these files is a checkpoint, whole or not. It opens no file."""
        return False

    def recognise_file(self, name: str) -> bool:
        return False

    def owns_folder(self, name: str, file_names: Collection[str]) -> bool:
        """Whether the folder of a file that it recognises is that checkpoint's, step or not."""
        return False

    def is_average(self, name: str) -> bool:
        """Whether a folder of this name holds the mean of several steps, not the step it names."""
        return False

    def owns(self, name: str, file_names: Collection[str]) -> bool:
        """Whether a file is a part of its folder's checkpoint, and so not one on its own."""
        return False

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        """Prove the checkpoint whole without reading its weights, or raise `Incomplete`.

        `earlier` is the run's previous checkpoint, which shows what this trainer writes.
        """
        raise NotImplementedError

    def locate_tensors(self, paths: Sequence[str]) -> dict[str, Any] | None:
        """Map names to a `StoredTensor` or `Joined`, if these weight files need this layout.

        Jobs do not name a layout, so go by the files' names, and return None for any others.
        Files that no layout claims are read as safetensors, `torch.save` or distributed files.
        """
        return None

    def tensor_sizes(self, paths: Sequence[str]) -> list[tuple[int, str]] | None:
        """For the same files, list each tensor's number of values and dtype, to plan memory."""
        return None


def parse_json(text: Any) -> Any:
    """Return None for anything that is not JSON, such as text that is still being written."""
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return None


def is_for_resuming(name: str) -> bool:
    """Whether a name suggests optimizer or other training state, and so no checkpoint.

    The first release left such files out of the hold, so its histories depend on this rule.
    """
    return bool(_FOR_RESUMING.match(name))
