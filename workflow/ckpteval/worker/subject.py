"""The checkpoint that tasks are given. It loads each part on demand, and notes what was read."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpteval.core.digest import digest_files
from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import changed_files, write_atomically
from ckpteval.core.records import Member
from ckpteval.core.store import Store
from ckpteval.tasks.requests import Engine
from ckpteval.worker.runtime import Runtime

if TYPE_CHECKING:
    from ckpteval.worker.models.base import Loader


class Hasher:
    """Hashes weights in the background, which draws the next checkpoint into the page cache."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = ThreadPoolExecutor(1)
        self._started: dict[str, Future[str]] = {}

    def start(self, member: Member) -> None:
        if "weights" not in member.inputs and member.weights_stamp not in self._started:
            self._started[member.weights_stamp] = self._pool.submit(self._hash, member)

    def digest(self, member: Member) -> str:
        self.start(member)
        if known := member.inputs.get("weights"):
            return known
        if self._started[member.weights_stamp].exception():  # it may have been held since
            del self._started[member.weights_stamp]
            self.start(member)
        return self._started[member.weights_stamp].result()

    def _hash(self, member: Member) -> str:
        if known := self._store.weights_digest(member.weights_stamp):
            return known
        location = member.location()
        weights_digest = digest_files(location.weights)
        if changed_files({path: location.stamps[path] for path in location.weights}):
            raise InputsChanged("the weights changed after the job was planned")
        path = self._store.hash_file(member.weights_stamp)
        write_atomically(path, weights_digest.encode(), durable=False)
        return weights_digest


class Checkpoint:
    output_dir: Path
    progress: Callable[[float], None]

    def __init__(self, member: Member, runtime: Runtime, hasher: Hasher, store: Store) -> None:
        self.member = member
        self.location = member.location()
        self._runtime, self._hasher = runtime, hasher
        self._dtype = member.inputs.get("dtype") or store.fixed_dtype(member.run)
        self._model: Any = None
        self._model_error: UserError | None = None
        self._reads: set[str] = set()
        self._model_exposed = self._files_exposed = False

    def inputs(self) -> dict[str, str]:
        inputs = self.member.inputs | {"weights": self._hasher.digest(self.member)}
        return inputs | ({"dtype": self._dtype} if self._dtype else {})

    def inputs_read(self) -> dict[str, str]:
        """What the current task's result depends on."""
        # A deletion is harmless to a task that has succeeded. A rewrite may have reached it.
        if self._files_exposed and any(changed_files(self.location.stamps).values()):
            raise InputsChanged("the checkpoint was rewritten while the task read it")
        inputs = self.inputs()
        return {name: inputs[name] for name in sorted({"weights", "config", *self._reads})}

    def changed(self) -> str | None:
        for path, now in changed_files(self.location.stamps).items():
            return f"{path} was {'changed' if now else 'deleted'} after the job was planned"
        return None

    def device_name(self) -> str:
        return self._runtime.device_name()

    def end_task(self) -> None:
        if self._model_exposed:
            self.close()
        self._reads = set()
        self._model_exposed = self._files_exposed = False

    def close(self) -> None:
        if self._model is not None:
            self._model = None
            self._runtime.free_memory()

    # What tasks call

    def engine(self, *, chat: bool) -> Engine:
        model = self._shared_model()
        self._reads |= {"tokenizer", "chat_template"} if chat else {"tokenizer"}
        return self._loader.engine(model, self.progress)

    def model(self) -> Any:
        self._model_exposed = True
        return self._shared_model()

    def tokenizer(self) -> Any:
        self._reads |= {"tokenizer", "chat_template"}
        return copy.deepcopy(self._loader.tokenizer())

    def state_dict(self) -> dict[str, Any]:
        tensors = self._loader.state_dict()
        self._require_unchanged()
        return tensors

    def device(self) -> str:
        return self._runtime.device

    def run_args(self) -> dict[str, Any]:
        self._reads.add("run_args")
        if isinstance(self.member.run_args, str):
            raise UserError(self.member.run_args)
        return copy.deepcopy(self.member.run_args)

    def run_dir(self) -> Path:
        original = Path(self.member.locations[-1].run_dir)
        return original if original.is_dir() else Path(self.location.run_dir)

    def path(self) -> Path:
        self._require_unchanged()
        self._files_exposed = True
        self._reads.add("other_files")
        if self.location.tokenizer == self.location.path:
            self._reads |= {"tokenizer", "chat_template"}
        return Path(self.location.path)

    def seed(self, *, with_torch: bool) -> None:
        self._runtime.seed(with_torch=with_torch)

    @cached_property
    def _loader(self) -> "Loader":
        assert self._runtime.device  # sets torch up, where a failure is the job's
        from ckpteval.worker.models import loader_for

        return loader_for(self.member, self.location, self._runtime)

    def _shared_model(self) -> Any:
        if self._model_error is not None:
            raise self._model_error
        if self._model is None:
            try:
                model, dtype = self._loader.model(self._dtype)
            except UserError as error:
                self._model_error = UserError(str(error))  # without the traceback's tensors
                raise
            self._require_unchanged()
            self._model, self._dtype = model, dtype
        self._reads.add("dtype")
        return self._model

    def _require_unchanged(self) -> None:
        if change := self.changed():
            raise InputsChanged(change)
