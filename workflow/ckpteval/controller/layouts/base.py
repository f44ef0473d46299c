"""The contract of a layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ckpteval.core.files import Stamp
from ckpteval.core.records import Record


@dataclass(frozen=True, slots=True)
class Candidate:
    """Something that looks like a checkpoint, whole or not."""

    path: str
    layout: str
    folder: str
    """The path itself; or its parent, where the checkpoint is one file."""
    files: dict[str, Stamp]
    """Its files in that folder, by name."""


class Contents(Record):
    """What a layout finds in a whole checkpoint."""

    model_type: str
    weights: list[str]
    """The names of the files that hold the tensors."""
    step: int | None = None
    epoch: float | None = None
    proved: bool = True
    """False where the files cannot show that the trainer is done, so `settle` has to."""
    rewritten_in_place: bool = False
    """Whether the trainer may write a later step into the same file, which a link would follow."""


class Incomplete(Exception):
    """The message says what the trainer has yet to write, in words for status.csv."""


class Layout(Protocol):
    def recognise(self, name: str, file_names: Sequence[str] | None) -> bool:
        """Whether a folder with these files (None: a file) is a checkpoint. Opens nothing."""

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        """Prove the checkpoint whole, or raise `Incomplete`. Reads no tensors.

        `earlier` is the run's previous checkpoint, which shows what this trainer writes.
        """

    def is_needed(self, name: str) -> bool:
        """Whether to hold a file or subfolder of this name: not if it only serves to resume."""
