"""The base class of model types, with the default ways to load a tokenizer and a config."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import changed_files, read_json_object
from ckpteval.core.records import ABSENT, Base, Location, PlannedCheckpoint
from ckpteval.core.settings import ModelSettings
from ckpteval.worker.runtime import Runtime
from ckpteval.worker.weights.mean import mean_tensors
from ckpteval.worker.weights.names import renamed, unwrapped
from ckpteval.worker.weights.reading import Tensors, main_dtype, open_tensors, read_all

Preprocess = Callable[[Any], Any]
"""From a PIL image to the tensor that the model takes."""


@dataclass
class Loader(ABC):
    """Loads one checkpoint. Weights that do not fit raise `UserError`, and none is left random."""

    READS: ClassVar[frozenset[str]] = frozenset()
    """The inputs that go into the model, beyond its weights and its configs."""

    planned: PlannedCheckpoint
    files: Location
    runtime: Runtime
    run_args: Callable[[], dict[str, Any]]
    members: Sequence["Loader"] = ()
    """For an average: its checkpoints, oldest first. The other fields are then the newest's."""

    def model(self, dtype: str | None) -> tuple[Any, str]:
        """Return the model, on the job's devices and in evaluation mode, and its dtype's name."""
        return self.plain_model(dtype)

    def plain_model(self, dtype: str | None) -> tuple[Any, str]:
        """The same as `model`, but with any adapter merged into the weights."""
        return self.mean_of(self.members or [self], dtype)

    @abstractmethod
    def mean_of(self, members: Sequence["Loader"], dtype: str | None) -> tuple[Any, str]:
        """Build this model with the mean of these checkpoints' weights, the oldest first."""

    def saved_dtype(self) -> str:
        return main_dtype(self.tensors())

    def has_pretrained_weights(self) -> bool:
        """Whether `from_pretrained` would read this very model from the weights' own folder."""
        return False

    def pretrained_folder(self) -> Path | None:
        """The folder from which transformers loads both this model and its tokenizer, if any."""
        parts = self.files.parts
        is_whole = parts.get("tokenizer") == parts.get("config") and self.has_pretrained_weights()
        return Path(parts["config"]) if is_whole else None

    def has_tokenizer(self) -> bool:
        return "tokenizer" in self.files.parts

    def runnable(self, model: Any) -> Any:
        return model

    def tensors(self) -> Tensors:
        settings = self.planned.model
        return renamed(open_tensors(self.files.weights, settings), settings.rename)

    def weights(self) -> Tensors:
        """The saved tensors, under the names and in the shapes that the model has."""
        return self.tensors()

    def state_dict(self) -> dict[str, Any]:
        if self.members and (self.planned.base or self.planned.model_type == "peft"):
            merged = self.plain_model("float32")[0].state_dict()
            return {name: each.cpu().clone() for name, each in merged.items()}
        return read_all(mean_tensors([unwrapped(m.tensors()) for m in self.members or [self]]))

    def base_tensors(self) -> Tensors:
        if not isinstance(self.planned.base, Base):
            raise UserError(self.planned.base or "this checkpoint is not an adapter")
        settings = ModelSettings(trust_pickle=self.planned.model.trust_pickle)
        return open_tensors(list(self.planned.base.weights), settings)

    def default_dtype(self, tensors: Tensors) -> str:
        return "float32" if self.runtime.device == "cpu" else main_dtype(tensors)

    def input(self, *names: str) -> tuple[str, ...]:
        """Build a cache key from the digests of these inputs, such as "config" and "tokenizer"."""
        return self.planned.model_type, *(self.planned.inputs.get(name, ABSENT) for name in names)

    def tokenizer(self) -> Any:
        key = self.input("tokenizer", "chat_template", "config")
        return self.runtime.keep("tokenizer", key, self._checked_tokenizer)

    def load_tokenizer(self) -> Any:
        folder = self.tokenizer_path()
        config = self.files.parts.get("config")
        settings = read_json_object(f"{config}/config.json") if config else {}
        is_foreign = bool(settings) and "model_type" not in settings  # such as OLMo-core's own
        has_config = os.path.exists(f"{folder}/config.json") or config is None or is_foreign
        try:
            tokenizer = self.runtime.transformers.AutoTokenizer.from_pretrained(
                folder,
                trust_remote_code=self.planned.model.trust_remote_code,
                **({} if has_config else {"config": self.config_for_tokenizer()}),
            )
        except Exception as error:  # the tokenizers library raises the bare base class
            raise UserError(f"the tokenizer in {folder} cannot be loaded: {gist(error)}") from None
        # With its vocabulary missing, transformers silently builds an empty tokenizer.
        if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
            raise UserError(
                f"the tokenizer in {folder} has no vocabulary: its files are incomplete",
                "set model.tokenizer to a folder or Hub id",
            )
        return tokenizer

    def config_for_tokenizer(self) -> Any:
        """transformers chooses a tokenizer's class by the model's, even against its own files."""
        return self.config()

    def tokenizer_path(self) -> str:
        if "tokenizer" not in self.files.parts:
            raise UserError(
                "no tokenizer files in the checkpoint, its run's folder or its base model",
                "set model.tokenizer to a folder or Hub id",
            )
        return self.files.parts["tokenizer"]

    def preprocess(self) -> Preprocess:
        if (folder := self.files.parts.get("image_processor")) is None:
            raise UserError(
                "no preprocessor_config.json in the checkpoint, its run's folder or its base model",
                "set model.base to a folder or Hub id that has one",
            )
        processor = self.runtime.transformers.AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=self.planned.model.trust_remote_code
        )
        return lambda image: processor(image.convert("RGB"), return_tensors="pt").pixel_values[0]

    def config(self) -> Any:
        if (folder := self.files.parts.get("config")) is None:
            raise UserError(
                "the checkpoint has no config.json, so its architecture is unknown",
                "set model.base to a folder or Hub id that has the config, or model.factory to a "
                "function that builds the model",
            )
        try:
            return self.runtime.transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=self.planned.model.trust_remote_code
            )
        except Exception as error:  # validators of every architecture's own
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"the model in {folder} needs code of its own",
                    "if you trust it, set `model.trust_remote_code: true`",
                ) from None
            raise UserError(f"{folder}/config.json cannot be used: {gist(error)}") from None

    def arguments(self, *names: str) -> list[Any]:
        given = self.run_args()
        if missing := [name for name in names if given.get(name) is None]:
            kind = self.planned.model_type
            raise UserError(f"a {kind} checkpoint's arguments must have {', '.join(missing)}")
        return [given[name] for name in names]

    def _checked_tokenizer(self) -> Any:
        tokenizer, place = self.load_tokenizer(), self.files.parts.get("tokenizer")
        own = {p: each for p, each in self.files.stamps.items() if place and p.startswith(place)}
        if changed_files(own):
            raise InputsChanged(f"{place} changed after the job was planned")
        return tokenizer


def gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or repr(error)
