"""The base class of model types that map a trainer's own model onto a transformers class."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from ckpteval.core.errors import UserError, some_of
from ckpteval.worker.models.architectures import CONVERT, Architecture
from ckpteval.worker.models.base import gist
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.weights import operations
from ckpteval.worker.weights.lazy import LazyTensor
from ckpteval.worker.weights.names import require_fit
from ckpteval.worker.weights.reading import Tensors

Target = str | Callable[[LazyTensor, Any], Tensors]
"""transformers' name for a module, or an operation that splits the module into several."""

_ROTATED = re.compile(r"\.self_attn\.[qk]_(proj|norm)\.")
# A class's defaults are the ids of some other tokenizer.
_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


@dataclass(frozen=True)
class Names:
    """What becomes of each of a trainer's modules. Its weight and its bias fare alike."""

    outer: Mapping[str, Target]
    layers: str
    """What comes before a layer's number."""
    in_layer: Mapping[str, Target]
    unused: str = "(?!)"
    """A pattern for the tensors that are no part of the forward pass."""

    def apply(self, name: str, tensor: LazyTensor, config: Any) -> Tensors | None:
        """Return the tensors that this one becomes, or None if its name is unknown."""
        module, _, kind = name.rpartition(".")
        if found := re.fullmatch(rf"{re.escape(self.layers)}\.(\d+)\.(.+)", module):
            prefix, target = f"model.layers.{found[1]}.", self.in_layer.get(found[2])
        else:
            prefix, target = "", self.outer.get(module)
        if target is None:
            return None
        parts = {target: tensor} if isinstance(target, str) else target(tensor, config)
        return {f"{prefix}{part}.{kind}": each for part, each in parts.items()}


class MappedLoader(HuggingFaceLoader):
    """A subclass gives the architecture and the names. Factories still get the trainer's names."""

    READS: ClassVar = frozenset({"run_args"})
    TRAINER: ClassVar[str]

    @abstractmethod
    def architecture(self) -> Architecture:
        """Read the run's arguments. An option that changes the maths is mapped or refused."""

    @abstractmethod
    def names(self, config: Any) -> Names:
        """Say what becomes of each module in a model with this transformers config."""

    def config(self) -> Any:
        if (settings := self._architecture.config) is None:
            return self.base_config()
        try:
            return self.runtime.transformers.AutoConfig.for_model(**(_NO_TOKENS | settings))
        except Exception as error:  # validators of every architecture's own
            problem = f"transformers does not take this {self.TRAINER} model: {gist(error)}"
            raise UserError(problem, CONVERT) from None

    def base_config(self) -> Any:
        if "config" not in self.files.parts:
            raise UserError(
                f"this {self.TRAINER} checkpoint does not record its architecture",
                "set model.base to a folder or Hub id with the same model's config.json for "
                "transformers; its rotary settings must be those of the training",
            )
        return super().config()

    def config_for_tokenizer(self) -> Any:
        """The class that a model is mapped onto says nothing of its tokenizer."""
        return self.base_config()

    def mapped(self, tensors: Tensors) -> Tensors:
        config = self.config()
        names, mapped = self.names(config), dict[str, LazyTensor]()
        unknown, misshapen = [], []
        for name, tensor in tensors.items():
            try:
                if re.search(names.unused, name):
                    continue
                if (parts := names.apply(name, tensor, config)) is not None:
                    mapped |= {n: self._adjusted(n, each, config) for n, each in parts.items()}
                elif self.planned.model.rename:  # the user may have given it its final name
                    mapped[name] = tensor
                else:
                    unknown.append(name)
            except operations.Misshapen:
                misshapen.append(name)
        if unknown:
            problem = f"transformers' {config.model_type} has no place for {self.TRAINER}'s weights"
            raise UserError(f"{problem} {some_of(unknown, 4)}", CONVERT)
        require_fit(type(config).__name__, missing=(), unexpected=(), misshapen=misshapen)
        return mapped

    def _adjusted(self, name: str, tensor: LazyTensor, config: Any) -> LazyTensor:
        if self._architecture.paired_rotary and _ROTATED.search(name):
            tensor = operations.with_rotary_halves(tensor, operations.head_size_of(config))
        if self._architecture.zero_centred_norms and name.endswith("norm.weight"):
            tensor = operations.plus_one(tensor)
        return tensor

    @cached_property
    def _architecture(self) -> Architecture:
        try:
            return self.architecture()
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            problem = f"the settings that {self.TRAINER} saved cannot be used: {gist(error)}"
            raise UserError(problem, CONVERT) from None
