"""A checkpoint in a job. It loads each part on demand, and records which parts a task reads."""

import copy
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpteval.core.digest import digest
from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import changed_files
from ckpteval.core.records import ABSENT, Job, PlannedCheckpoint, PlannedTask
from ckpteval.core.settings import ServerSettings
from ckpteval.core.store import Store
from ckpteval.tasks.requests import Backend, Classifier, Embedder
from ckpteval.worker.hasher import Hasher
from ckpteval.worker.runtime import Runtime

if TYPE_CHECKING:
    from ckpteval.worker.engine.token_windows import WindowEngine
    from ckpteval.worker.engine.tokenization import Encoder
    from ckpteval.worker.models.base import Loader
    from ckpteval.worker.server.backend import ServerBackend

_OF_A_MODEL = frozenset({"dtype", "weight_names", "adapter", "base_weights", "model_code"})


class LoadedCheckpoint:
    output_dir: Path
    progress: Callable[[float], None]

    def __init__(
        self, planned: PlannedCheckpoint, job: Job, runtime: Runtime, hasher: Hasher, store: Store
    ) -> None:
        self.planned = planned
        self._locations = [each.location() for each in planned.read_from]
        self._stamps = {path: s for each in self._locations for path, s in each.stamps.items()}
        self.location = self._locations[-1]
        self._runtime, self._hasher = runtime, hasher
        self._arguments = job.arguments
        self._dtype = planned.inputs.get("dtype") or store.fixed_dtype(planned.run)
        self._task = ""
        self._model: Any = None
        self._backend: Backend | None = None
        self._windows: WindowEngine | None = None
        self._server: ServerBackend | None = None
        self._model_error: UserError | None = None
        self._loader_error: UserError | None = None
        self._reads: set[str] = set()
        self._tokenizer: Any = None
        self._model_exposed = self._files_exposed = False

    def inputs(self) -> dict[str, str]:
        inputs = self.planned.inputs | self._hasher.digests(self.planned)
        return inputs | ({"dtype": self._dtype} if self._dtype else {})

    def inputs_read(self) -> dict[str, str]:
        # A deletion is harmless to a task that has succeeded. A rewrite may have reached it.
        if self._files_exposed and any(changed_files(self._stamps).values()):
            raise InputsChanged("the checkpoint was rewritten while the task read it")
        if self.planned.model.convert and self._reads & {"weight_names", "tokenizer"}:
            self._reads.add("model_code")
        always = ("weights", "config") if self.planned.reads_weights else ()
        inputs, read = self.inputs(), sorted({*always, *self._reads})
        return {name: inputs.get(name, ABSENT) for name in read}

    def vocabulary(self) -> str | None:
        tokenizer = self._tokenizer
        if "tokenizer" not in self._reads or not hasattr(tokenizer, "get_vocab"):
            return None
        return self._runtime.keep("vocabulary", tokenizer, lambda: digest(tokenizer.get_vocab()))

    def changed(self) -> str | None:
        for path, now in changed_files(self._stamps).items():
            return f"{path} was {'changed' if now else 'deleted'} after the job was planned"
        return None

    def begin_task(self, task: PlannedTask) -> None:
        self._task = task.name
        if task.generates and self.planned.model.server:
            self._reads.add("server")

    def end_task(self) -> None:
        if self._model_exposed:
            self.unload()
        self._reads = set()
        self._model_exposed = self._files_exposed = False

    def close(self) -> None:
        self._stop_server()
        self._drop_model()

    # What tasks call

    def backend(self, *, chat: bool, generates: bool = False) -> "Backend | ServerBackend":
        self._reads |= {"tokenizer", "chat_template"} if chat else {"tokenizer"}
        if generates:
            self._read_end_tokens()
        if generates and self.planned.model.server:
            return self._shared_server(self.planned.model.server)
        model = self._shared_model()
        from ckpteval.worker import engines

        if self._backend is None:
            self._backend = engines.language(self._loader, model, self._report, lambda: self._task)
            self._tokenizer = self._loader.tokenizer()
        return self._backend

    def encoder(self) -> "Encoder":
        """Return what turns requests into text and tokens. It needs no weights."""
        loader = self._loader
        from ckpteval.worker import engines

        return engines.encoding(loader)[0]

    def token_windows(self) -> "WindowEngine":
        model = self._shared_model()
        from ckpteval.worker import engines

        if self._windows is None:
            self._windows = engines.token_windows(
                self._loader, model, self._report, lambda: self._task
            )
        return self._windows

    def classifier(self) -> Classifier:
        model = self._shared_model()
        self._reads |= {"tokenizer", "image_processor"}
        from ckpteval.worker import engines

        return engines.classifier(self._loader, model, self.progress)

    def embedder(self) -> Embedder:
        model = self._shared_model()
        self._reads |= {"tokenizer", "image_processor"}
        from ckpteval.worker import engines

        return engines.embedder(self._loader, model, self.progress)

    def model(self) -> Any:
        """Return the model to code that may change it. Later tasks get a fresh one."""
        self._model_exposed = True
        self._read_end_tokens()
        return self._shared_model()

    def unload(self) -> None:
        self.close()
        self._runtime.evict_resident()

    def logged(self) -> dict[str, float]:
        self._reads.add("logged")
        return self.planned.logged

    def tokenizer(self) -> Any:
        self._reads |= {"tokenizer", "chat_template"}
        self._tokenizer = self._loader.tokenizer()
        return copy.deepcopy(self._tokenizer)

    def state_dict(self) -> dict[str, Any]:
        self._reads.add("weight_names")
        tensors = self._loader.state_dict()
        self._require_unchanged()
        return tensors

    def device(self) -> str:
        self._stop_server()
        return self._runtime.device

    def run_args(self) -> dict[str, Any]:
        return self._run_args_of(self.planned)

    def run_dir(self) -> Path:
        return Path(self.planned.run_dir(self.location))

    def path(self) -> Path:
        """Return the checkpoint's folder or file. The files directly in it count as read."""
        self._require_unchanged()
        self._files_exposed = True
        self._reads |= {"other_files", "adapter", "base_weights"}
        if self.location.parts.get("tokenizer") == self.location.path:
            self._reads |= {"tokenizer", "chat_template"}
        if not self.planned.members:
            return Path(self.location.path)
        if not self._is_as_saved:
            self._reads |= _OF_A_MODEL | self._loader.READS | {"tokenizer", "chat_template"}
        return self._written_average

    def seed(self, *, with_torch: bool) -> None:
        self._runtime.seed(with_torch=with_torch)

    @cached_property
    def _loader(self) -> "Loader":
        if self._runtime.device != "cpu":  # this sets torch up, where a failure is the job's
            self._dtype = self._dtype or self.planned.dtype_on_gpu
        from ckpteval.worker.models import loader_for

        if self._loader_error is not None:  # a converter is not run again for each task
            raise self._loader_error
        try:
            return loader_for(self.planned, self._locations, self._runtime, self._run_args_of)
        except UserError as error:
            self._loader_error = error
            raise

    @property
    def _is_as_saved(self) -> bool:
        """Whether an average can be written in the trainer's own files, with no model built."""
        members, files = self.planned.members, self.location.weights
        is_plain = not any(m.base or m.model_type == "peft" or m.model.convert for m in members)
        return is_plain and all(path.endswith(".safetensors") for path in files)

    @cached_property
    def _written_average(self) -> Path:
        """An average has no files until users' code asks for its path."""
        loader, folder = self._loader, self._runtime.scratch_folder()
        from ckpteval.worker.models.pretrained import write_pretrained
        from ckpteval.worker.weights.mean_files import write_mean_files

        self.unload()
        if self._is_as_saved:
            path = write_mean_files(self._locations, folder)
        else:
            is_on_cpu = self._runtime.device == "cpu"
            self._dtype = self._dtype or ("float32" if is_on_cpu else loader.saved_dtype())
            write_pretrained(loader, path := folder, self._dtype)
        self._require_unchanged()
        return path

    def _report(self, share: float) -> None:
        """Tasks share the engines, and each has its own `progress`."""
        self.progress(share)

    def _run_args_of(self, planned: PlannedCheckpoint) -> dict[str, Any]:
        self._reads.add("run_args")
        return planned.run_args(self._arguments)

    def _shared_model(self) -> Any:
        if self._model_error is not None:
            raise self._model_error
        self._stop_server()
        if self._model is None:
            loader = self._loader
            try:
                model, dtype = loader.model(self._dtype)
            except UserError as error:
                self._model_error = UserError(str(error))  # without the traceback's tensors
                raise
            self._require_unchanged()
            self._model, self._dtype = model, dtype
            self._runtime.after_loading()
        self._read_model()
        return self._model

    def _shared_server(self, settings: ServerSettings) -> "ServerBackend":
        if self._server is None:
            loader = self._loader
            from ckpteval.worker.server.backend import ServerBackend

            def free_device() -> None:
                self._drop_model()
                self._runtime.evict_resident()

            on_cpu = self._runtime.device == "cpu"
            self._dtype = self._dtype or ("float32" if on_cpu else loader.saved_dtype())
            self._server = ServerBackend(loader, settings, self._dtype, self._report, free_device)
            self._tokenizer = loader.tokenizer()
        self._read_model()
        self._files_exposed = True  # the server may map them
        return self._server

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.stop()

    def _drop_model(self) -> None:
        if self._model is not None:
            self._model = self._backend = self._windows = None
            self._runtime.free_memory()

    def _read_model(self) -> None:
        self._reads |= _OF_A_MODEL | self._loader.READS
        if self.planned.model.trust_remote_code:
            self._reads.add("other_files")

    def _read_end_tokens(self) -> None:
        """An adapter may have its own end tokens. Other models have them in their config."""
        if "adapter" in self.planned.inputs:
            self._reads.add("end_tokens")

    def _require_unchanged(self) -> None:
        if change := self.changed():
            raise InputsChanged(change)
