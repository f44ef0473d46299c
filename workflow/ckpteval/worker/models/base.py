"""The contract of a model type."""

from collections.abc import Callable
from typing import Any, Protocol

from ckpteval.tasks.requests import Engine


class Loader(Protocol):
    """Loads one checkpoint. What does not fit raises `UserError`; nothing is ever left random."""

    def state_dict(self) -> dict[str, Any]:
        """The saved tensors, copied to the CPU."""

    def model(self, dtype: str | None) -> tuple[Any, str]:
        """The model, on the job's devices and in evaluation mode, and the dtype that it has."""

    def tokenizer(self) -> Any: ...

    def engine(self, model: Any, progress: Callable[[float], None]) -> Engine: ...
