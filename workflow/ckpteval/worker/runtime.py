"""The libraries, device and caches that a job's checkpoints share. Torch is imported lazily."""

import gc
import importlib
import logging
import platform
import random
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import ckpteval
from ckpteval.core.settings import Resources
from ckpteval.worker.devices import JobError, choose_device

T = TypeVar("T")

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "lm_eval", "numpy", "sacrebleu")
_KEPT_OF_EACH_KIND = 4


def library_versions() -> dict[str, str]:
    imported = (name for name in _LIBRARIES if name in sys.modules)
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in imported}
    return {"ckpteval": ckpteval.__version__, "python": platform.python_version(), **loaded}


def _set_precision(dtype: Any, matmul: str, convolutions_in_tf32: bool) -> None:
    torch = sys.modules["torch"]
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = convolutions_in_tf32


class Runtime:
    def __init__(
        self, resources: Resources, setting_up: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.resources = resources
        self.setup_seconds = 0.0
        self.read_ahead: Callable[[], None] = lambda: None
        self._has_loaded_a_model = False
        self._setting_up = setting_up
        self._precisions: dict[str, tuple[Any, str, bool]] = {}
        self._kept: dict[str, dict[Hashable, Any]] = {}
        self._resident: tuple[Hashable, Any] | None = None
        self._reusable: tuple[Hashable, list[Any]] | None = None
        self._new_folder: Callable[[], Path] | None = None

    @contextmanager
    def scratch_space(self, make: Callable[[], AbstractContextManager[Path]]) -> Iterator[None]:
        """Within this, `scratch_folder` calls `make`. The folders are removed at the end."""
        with ExitStack() as folders:
            self._new_folder = lambda: folders.enter_context(make())
            yield

    def scratch_folder(self) -> Path:
        """A new empty folder, which lasts until the job leaves the current checkpoint."""
        assert self._new_folder, "there is no scratch space between checkpoints"
        return self._new_folder()

    def keep(self, kind: str, key: Hashable, make: Callable[[], T]) -> T:
        """Return the cached value, or make it. Only the few most recent of each kind are kept."""
        kept = self._kept.setdefault(kind, {})
        value: T = kept.pop(key) if key in kept else make()
        kept[key] = value
        if len(kept) > _KEPT_OF_EACH_KIND:
            del kept[next(iter(kept))]
        return value

    def resident(self, key: Hashable, load: Callable[[], T], serves: Callable[[T], bool]) -> T:
        """Return the model that stays on the device between checkpoints, loading it if need be."""
        if not (self._resident and self._resident[0] == key and serves(self._resident[1])):
            self.evict_resident()
            self._resident = key, load()
        model: T = self._resident[1]
        return model

    def evict_resident(self) -> None:
        if self._resident is not None or self._reusable is not None:
            self._resident = self._reusable = None
            self.free_memory()

    def after_loading(self) -> None:
        self._has_loaded_a_model = True
        self.read_ahead()

    def offer_for_reuse(self, key: Hashable, weights: list[Any]) -> None:
        """Keep a model's tensors, to be overwritten by the next model that has the same key."""
        self._reusable = key, weights

    def take_for_reuse(self, key: Hashable) -> list[Any]:
        weights = []
        if self._reusable and self._reusable[0] == key:
            weights, self._reusable = self._reusable[1], None
        self.evict_resident()
        return weights

    def library(self, name: str) -> Any:
        """Import a slow library. If that fails, the job is at fault and not the checkpoint."""
        if name not in sys.modules:
            with self._setup():
                importlib.import_module(name)
        return sys.modules[name]

    @cached_property
    def device(self) -> str:
        with self._setup():
            import torch

            torch.manual_seed(0)
            return choose_device(self.resources)

    @cached_property
    def transformers(self) -> Any:
        with self._setup():
            import transformers
            import transformers.modeling_utils

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            return transformers

    def device_name(self) -> str:
        if vars(self).get("device", "cpu") == "cpu":
            return "cpu"
        return f"cuda ({sys.modules['torch'].cuda.get_device_name(0)})"

    def seed(self, *, with_torch: bool) -> None:
        random.seed(0)
        np.random.seed(0)
        if (with_torch or "torch" in sys.modules) and self.device:
            sys.modules["torch"].manual_seed(0)

    @contextmanager
    def own_precision(self, owner: str) -> Iterator[None]:
        """Keep the torch precision that a user's code sets on import to that task alone."""
        if owner in self._precisions:
            _set_precision(*self._precisions[owner])
        try:
            yield
        finally:
            if torch := sys.modules.get("torch"):
                with suppress(RuntimeError):  # torch cannot report a mix of its old and new flags
                    flags = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
                    self._precisions[owner] = torch.get_default_dtype(), *flags
                _set_precision(torch.float32, "highest", False)

    def free_memory(self) -> None:
        gc.collect()
        if vars(self).get("device", "cpu") != "cpu":
            sys.modules["torch"].cuda.empty_cache()

    def cuda_is_broken(self) -> bool:
        """Check for a failed assertion in a kernel, after which every CUDA call fails."""
        try:
            if vars(self).get("device", "cpu") != "cpu":
                sys.modules["torch"].cuda.synchronize()
        except RuntimeError:
            return True
        return False

    @contextmanager
    def _setup(self) -> Iterator[None]:
        started = time.monotonic()
        # These imports make a million lasting objects, which the collector need never look at.
        gc.collect()
        gc.disable()
        try:
            with self._setting_up():
                yield
        except Exception as error:
            raise JobError(f"the libraries cannot be set up here: {error!r}") from error
        finally:
            if not self._has_loaded_a_model:  # a frozen model might never be freed
                gc.freeze()
            gc.enable()
            self.setup_seconds += time.monotonic() - started
