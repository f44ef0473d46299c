"""The runs and checkpoints that one scan found. Nothing here changes after the scan."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpteval.checkpoints.model_spec import ModelSpec
from ckpteval.checkpoints.parts import RunArgs
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.config.schema import Config
from ckpteval.config.sources import Source
from ckpteval.config.task_names import TaskNames
from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError
from ckpteval.core.records import Base
from ckpteval.core.s3 import is_remote
from ckpteval.core.settings import Axis, ModelSettings

Key = tuple[str, int]
"""A run's name and a step."""

AVERAGE = "average_last"
"""An averaged run has this beside the trainer's arguments, so that it is a setting of its own."""

_NEED_A_CONFIG = ("hf", "torchtitan", "olmo_core")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    run: str
    step: int
    record: CheckpointRecord
    """Its files when it was last whole. The record is empty if it never was."""
    sources: tuple[Source, ...] = ()
    """The config's sources that found it. Empty unless it is whole on disk now."""
    incomplete: str | None = None
    """Why the files that are on disk now are not a whole checkpoint."""
    is_gone: bool = False
    held_in: str | None = None
    superseded: str | None = None
    """Why it has left the run's curve, as when training started over."""
    duplicates: tuple[str, ...] = ()
    """The paths of other checkpoints that have the same step and are not used."""
    asks_for_evaluation: bool = False
    """Whether the trainer asked for its evaluation, whatever the selection."""
    model: ModelSpec | None = None
    """None if the config no longer names its run."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The digest of each part that is known. A result is current if it read these."""
    is_start: bool = False
    """Whether this is the model that the config's `start` puts at step 0."""
    tokenizer_from: "Checkpoint | None" = None
    """For that model: one of the run's checkpoints, if it is to have that one's tokenizer."""
    members: tuple["Checkpoint", ...] = ()
    """For an average: the checkpoints of which it is the mean, oldest first."""
    tokens: int | None = None
    """How many tokens training had seen, if that is known."""
    run_dir: str = ""
    """Its run's folder. A run that was resumed elsewhere has several."""

    def position(self, axis: Axis) -> float | None:
        """Its place on this axis, or None if that is unknown."""
        if axis == "epoch":
            return 0 if self.record.epoch is None and self.step == 0 else self.record.epoch
        return self.step if axis == "step" else self.tokens

    @property
    def key(self) -> Key:
        return self.run, self.step

    @property
    def is_present(self) -> bool:
        return bool(self.sources)

    @property
    def is_remote(self) -> bool:
        """Whether it was found in a bucket. A job can then read only the hold's copy."""
        return is_remote(self.record.folder)

    @property
    def is_held(self) -> bool:
        return self.held_in is not None

    @property
    def is_readable(self) -> bool:
        return self.is_present or self.is_held

    @property
    def is_only_in_hold(self) -> bool:
        """Whether the trainer has deleted it, or is deleting it, so a held copy is the last."""
        return not self.is_present and (self.is_gone or self.incomplete is not None)

    @property
    def read_from(self) -> tuple["Checkpoint", ...]:
        """The checkpoints whose files give its weights: itself, or an average's members."""
        return self.members or (self,)

    @property
    def to_hold(self) -> tuple["Checkpoint", ...]:
        """The trainer's checkpoints that must be kept for as long as this one is needed."""
        if self.is_start:
            return (self.tokenizer_from,) if self.tokenizer_from else ()
        return self.read_from

    @property
    def current_path(self) -> str | None:
        """Where its files are now: with the trainer, or else in the hold. An average has none."""
        if not (self.members or self.is_only_in_hold):
            return self.record.path
        # The hold may have released it since the scan.
        return self.path_in(self.held_in) if self.held_in and os.path.exists(self.held_in) else None

    def path_in(self, folder: str) -> str:
        """Its path when its files lie in this folder."""
        path = self.record.path
        return folder if path == self.record.folder else f"{folder}/{os.path.basename(path)}"

    @property
    def is_adapter(self) -> bool:
        return bool(self.model and (self.model.type == "peft" or self.model.base))

    @property
    def base(self) -> Base | None:
        return self.model.base_weights if self.model else None

    @property
    def weights_stamp(self) -> str:
        if self.members:
            return digest([each.weights_stamp for each in self.members])
        return self.record.weights_stamp(self.run, self.step)

    @property
    def awaits_hash(self) -> bool:
        if self.members:
            can_be_known = all(m.is_readable or "weights" in m.inputs for m in self.members)
            return can_be_known and any(each.awaits_hash for each in self.members)
        is_unknown = not self.record.hashed or bool(self.base and not self.record.base_weights)
        return is_unknown and self.is_readable


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    folder: str
    checkpoints: Mapping[int, Checkpoint]
    """By step, ascending."""
    sources: tuple[Source, ...] = ()
    """Empty for a run that the config no longer names."""
    is_reference: bool = False
    """Whether this is a fixed model to compare with. It has only the step 0."""
    dtype: str | None = None
    held_in: str = ""
    """The folder in which the hold keeps copies of the run's small files."""
    arguments_by_digest: Mapping[str, RunArgs] = field(default_factory=dict)
    has_new_weights: bool = False
    """Whether this scan found weights that the same command's previous scan had not."""
    average_of: "Run | None" = None
    """For a run that `average` adds: the run whose checkpoints it averages."""
    average_last: int = 0
    """How many checkpoints each of those averages has."""
    why_no_tokens: str | None = None
    """What was wrong with the trainer's count of tokens, or with `tokens_per_step`."""

    @property
    def model(self) -> ModelSettings:
        return self.sources[0].model if self.sources else ModelSettings()

    @property
    def arguments(self) -> dict[str, Any]:
        """The trainer's arguments, without secrets, as of the last step that has any."""
        for checkpoint in reversed(list(self.checkpoints.values())):
            found = self.arguments_by_digest.get(checkpoint.inputs.get("run_args", ""))
            if isinstance(found, dict) and not checkpoint.superseded:
                return found | {AVERAGE: self.average_last} if found and self.average_of else found
        return {}

    @property
    def has_known_model(self) -> bool:
        models = (each.model for each in self.checkpoints.values() if each.model)
        unconverted = (model for model in models if not model.settings.convert)
        return all(m.type not in _NEED_A_CONFIG or "config" in m.parts for m in unconverted)

    def tasks(self, config: Config) -> set[str]:
        return set[str]().union(*map(config.tasks_of, self.sources))

    def failure_state(self, checkpoint: Checkpoint) -> str:
        """A digest of all that could turn a failure into a success. A failure stands until then."""
        stamps = [checkpoint.weights_stamp, checkpoint.base and checkpoint.base.stamp]
        settings = self.model.model_dump(exclude_defaults=True)
        return digest([stamps, checkpoint.record.inputs, settings])


@dataclass(frozen=True)
class Catalog:
    runs: Mapping[str, Run]
    task_names: TaskNames
    skipped: Mapping[str, str]
    """The paths that the config names and that get no row, each with the reason."""
    warnings: tuple[str, ...]
    outages: tuple[str, ...] = ()
    """Those of the warnings that say why a bucket could not be listed or read."""

    def checkpoints(self) -> Iterator[Checkpoint]:
        return (each for run in self.runs.values() for each in run.checkpoints.values())

    def require_checkpoints(self) -> None:
        if not any(run.checkpoints for run in self.runs.values()):
            raise UserError("\n".join(self.warnings))
