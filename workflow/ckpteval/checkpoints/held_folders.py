"""What lies in the hold: checkpoints, each with an entry that describes it."""

import os
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from ckpteval.core.files import Stamp, read_if_present, write_if_changed
from ckpteval.core.record_files import read_record
from ckpteval.core.records import Record
from ckpteval.layouts import WEIGHT_FILE_ENDINGS

MARKER = ".held.json"
_LINKS = ".links"


class Entry(Record):
    """Describes a held checkpoint. It lies in its folder, so that both appear in one rename."""

    run: str
    step: int
    files: dict[str, Stamp]
    """The originals' stamps, by their paths within the checkpoint's folder."""
    copies: dict[str, Stamp] = Field(default={})
    """The stamps that copies have on the hold's file system. A link has its original's."""
    skipped_bytes: int = 0
    """The optimizer state that a download has left out of its files, which have holes there."""
    beside: list[str] = Field(default=[])
    """The run's files that lay beside a loose file, which here has a folder to itself."""
    within: str = ""
    """In a run that has several folders: the hold's subfolder for the one that it came from."""
    tasks: list[str] = Field(default=[])
    was_best: bool | None = None
    """Whether `keep_best` has ever chosen it. None where that was not recorded."""
    in_best: list[tuple[str, int]] = Field(default=[])
    """The run and step of each average that has it, and that `keep_best` has ever chosen."""
    for_average: str | None = None
    """The averaged run that needed it when it was last needed."""

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values()) - self.skipped_bytes

    def stamps_in(self, folder: Path) -> dict[str, Stamp]:
        return {f"{folder}/{name}": each for name, each in (self.files | self.copies).items()}


class HoldListing(NamedTuple):
    entries: dict[Path, Entry]
    leftovers: list[Path]
    """The folders of copies and removals that were interrupted."""
    strays: set[Path]
    """Folders with weights whose entry is damaged or missing."""


def list_hold(root: Path) -> HoldListing:
    found = HoldListing({}, [], set())
    for folder, subfolders, names in os.walk(root, onerror=_raise_unless_gone):
        found.leftovers.extend(Path(folder, n) for n in subfolders if n.startswith(".partial-"))
        subfolders[:] = [] if MARKER in names else [n for n in subfolders if n[0] != "."]
        if MARKER in names and (entry := read_record(f"{folder}/{MARKER}", Entry)):
            found.entries[Path(folder)] = entry
        elif any(name.endswith((MARKER, *WEIGHT_FILE_ENDINGS)) for name in names):
            found.strays.add(Path(folder))
    return found


def other_links_to(root: Path) -> list[str]:
    """A copy of an output has the same link to `hold.dir`. Each output lists its own link there."""
    listed = os.fsdecode(read_if_present(root / _LINKS) or b"").splitlines()
    target, own = os.path.realpath(root), _place_of(root)
    return [link for link in listed if os.path.realpath(link) == target and _place_of(link) != own]


def list_link(root: Path, *, is_in_use: bool) -> None:
    if root.is_symlink() and root.exists():
        if links := sorted([*other_links_to(root), *[_place_of(root)] * is_in_use]):
            write_if_changed(root / _LINKS, os.fsencode("\n".join(links)))
        else:
            (root / _LINKS).unlink(missing_ok=True)


def _place_of(link: str | Path) -> str:
    folder, name = os.path.split(link)
    return os.path.join(os.path.realpath(folder), name)


def _raise_unless_gone(error: OSError) -> None:
    """A hold that cannot be read for the moment must not pass for empty, and be cleared."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
