"""Parts: the stored scores of some of a task's examples, from which a later job goes on."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from pydantic import Field, ValidationError

from ckpteval.core import files
from ckpteval.core.records import ABSENT, FORMAT, REVISION, PlannedTask, Provenance, Record
from ckpteval.core.stamp_cache import cached_by_stamp


class Part(Record):
    """Describes a part. Its file has three lines: a checksum, this record, and the samples.

    The fields that `Result` also has mean the same here.
    """

    format: int = FORMAT
    revision: int = REVISION
    task: str
    task_key: str
    outputs_key: str | None = None
    inputs: dict[str, str]
    vocabulary: str | None
    indices: list[int]
    """The examples' places in the whole task, in the order of the samples."""
    total: int
    """How many examples the whole task has."""
    scoring_seconds: float
    """`provenance.seconds` without the time that loading the model took."""
    group: str | None
    """The `Share.group` of the job that stored it."""
    provenance: Provenance
    path: str = Field(default="", exclude=True)

    def has_outputs_for(self, task: PlannedTask) -> bool:
        """Whether its task differs from this one at most in how it scores."""
        return _key_of_outputs(self) == _key_of_outputs(task)

    def changed_inputs(self, inputs: Mapping[str, str]) -> list[str]:
        return [name for name, value in self.inputs.items() if inputs.get(name, ABSENT) != value]


def usable(parts: Iterable[Part], task: PlannedTask, inputs: Mapping[str, str]) -> list[Part]:
    """Return the parts that this task, run now on these inputs, would compute again."""
    own = (each for each in parts if each.has_outputs_for(task) and each.revision == REVISION)
    return [each for each in own if not task.changed_inputs(each.inputs, inputs)]


def scored(parts: Iterable[Part]) -> set[int]:
    """Return the indices of the examples in these parts. Parts may overlap."""
    return {index for each in parts for index in each.indices}


def share_done(parts: Sequence[Part]) -> float:
    return len(scored(parts)) / parts[0].total if parts else 0.0


def samples_in(parts: Iterable[Part]) -> dict[int, dict[str, Any]]:
    """Read the samples by index. A part that has been removed or damaged since gives none."""
    samples: dict[int, dict[str, Any]] = {}
    for each in parts:
        if lines := _checked_lines(each.path):
            samples.update(zip(each.indices, json.loads(lines[1]), strict=True))
    return samples


def read_parts(folder: Path) -> list[Part]:
    """Read the whole parts in a checkpoint's folder. A damaged one counts as absent."""
    return list(filter(None, (_read(f"{folder}/{name}") for name in files.names_in(folder))))


def write_part(folder: Path, part: Part, samples: list[dict[str, Any]]) -> Part:
    """Store a part under a name of its own, so that jobs never write to the same file."""
    content = part.to_json() + b"\n" + json.dumps(samples).encode()
    path = folder / f"{_key_of_outputs(part)}-{uuid.uuid4().hex}"
    files.write_atomically(path, xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)
    return part.model_copy(update={"path": str(path)})


def remove_parts(folder: Path, task: PlannedTask) -> None:
    """Remove a task's parts, damaged ones too. Other jobs may be writing to the folder."""
    for name in files.names_in(folder):
        if name.startswith(f"{_key_of_outputs(task)}-"):
            with suppress(OSError):  # another job is removing it too; the controller looks again
                (folder / name).unlink()


def keep_only(folder: Path, parts: Iterable[Part]) -> None:
    """Remove all else from a folder that no job is using, such as half-written files."""
    kept = {each.path for each in parts}
    with suppress(OSError):  # the folder is gone, or stays because it is not empty
        for path in folder.iterdir():
            if str(path) not in kept:
                path.unlink(missing_ok=True)
        folder.rmdir()


def _key_of_outputs(of: Part | PlannedTask) -> str:
    return of.outputs_key or (of.task_key if isinstance(of, Part) else of.key)


@cached_by_stamp(maxsize=1 << 17)
def _read(path: str) -> Part | None:
    if not (lines := _checked_lines(path)):
        return None
    try:
        part = Part.model_validate_json(lines[0])
    except ValidationError:
        return None
    return part.model_copy(update={"path": path}) if part.format == FORMAT else None


def _checked_lines(path: str) -> list[bytes]:
    checksum, _, content = (files.read_if_present(path) or b"").partition(b"\n")
    is_whole = checksum == xxhash.xxh3_128_hexdigest(content).encode()
    return content.split(b"\n") if is_whole else []
