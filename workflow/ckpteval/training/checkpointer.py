"""Saving and resuming a training loop."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import yaml

from ckpteval.core.errors import some_of
from ckpteval.core.files import remove_folder, write_atomically, write_if_changed
from ckpteval.formats.arguments import RUN_FILES
from ckpteval.formats.manifest import MANIFEST, Manifest
from ckpteval.training import folders
from ckpteval.training.folders import CheckpointError
from ckpteval.training.loop import Loop
from ckpteval.training.randomness import random_state, set_random_state
from ckpteval.training.results import results_of
from ckpteval.training.serialization import plain_arguments, without_numpy
from ckpteval.training.weights import Models, Which

_STATE = "optimizer.pt"
_MAY_CHANGE = frozenset(
    {
        *("resume", "init_from", "steps", "max_steps", "epochs", "max_epochs", "keep"),
        *("save_every", "eval_every", "log_every", "device", "num_workers"),
    }
)


class Checkpointer:
    """Keeps a loop's progress, and saves it as `<run_dir>/checkpoint-<step>/`.

    Create it just before the loop, since resuming restores the random state at that moment. Under
    torch.distributed, every rank creates one and makes the same calls. See docs/training.md.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        model: torch.nn.Module | Mapping[str, torch.nn.Module],
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        args: Any = None,
        tokenizer: Any = None,
        save_every: int = 0,
        keep: int | None = None,
        weights: Which = "all",
        enabled: bool = True,
        resume: bool | str | os.PathLike[str] | None = False,
        init_from: str | os.PathLike[str] | None = None,
        may_change: Collection[str] = (),
    ) -> None:
        if save_every < 0 or (keep is not None and keep < 1):
            raise ValueError("save_every must be 0 or more, and keep must be None or 1 or more")
        self.run_dir = Path(run_dir).expanduser().absolute()
        self.step = 0
        self.epoch: float | None = None
        self.position: Any = None
        """Where the loop is in its data, in any plain form."""
        self.metrics: dict[str, Any] = {}
        self._loop = Loop(Models(model, weights), optimizer, scheduler)
        self._ranks, self._tokenizer = self._loop.ranks, tokenizer
        self._state, self._args = dict(state or {}), plain_arguments(args)
        self._save_every, self._keep, self._enabled = save_every, keep, enabled
        if last := self._ranks.by_leader(lambda: self._to_resume(resume)):
            self._resume(last, _MAY_CHANGE.union(may_change))
        elif init_from is not None:
            self._load(Path(init_from), lambda manifest, saved: None)
        if enabled:
            self._ranks.by_leader(lambda: self._prepare_folder(is_new=last is None))

    def advance(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        epoch: float | None = None,
        position: Any = None,
    ) -> None:
        """Call this after each optimizer step. It counts the step, and saves if a save is due."""
        self.step += 1
        self._loop.is_amended = False
        self.metrics = dict(metrics or {})  # converting tensors here would wait for the GPU
        self.epoch = self.epoch if epoch is None else epoch
        self.position = self.position if position is None else position
        if self._save_every and self.step % self._save_every == 0:
            self.save()

    def save(self, *, evaluate: bool = False) -> Path | None:
        """Save this step. With `evaluate`, the pipeline evaluates it even if `select` would not."""
        if not self._enabled:
            return None
        folder = folders.folder_of(self.run_dir, self.step)
        own = {name: _state_of(each) for name, each in self._state.items()}
        ranks = self._ranks.gathered(
            {"random": random_state(), "position": self.position, "state": own}
        )
        is_new = self._loop.saved_step != self.step
        self._ranks.by_leader(
            lambda: (self._write if is_new else self._amend)(folder, ranks, evaluate)
        )
        self._loop.saved_step, self._loop.is_amended = self.step, False
        for action in self._loop.after_save if is_new else ():
            action()
        return folder

    def export(self) -> Path:
        """Write the weights alone to `<run_dir>/export/`, in place of the last export."""

        def write() -> None:
            with folders.staged(self.run_dir / "export") as draft:
                self._write_model(draft)

        self._ranks.by_leader(write)
        return self.run_dir / "export"

    def results(self, output: str | os.PathLike[str] = "results") -> dict[int, dict[str, float]]:
        """The pipeline's results for this run so far: by step, then by task/metric."""
        return self._ranks.by_leader(lambda: results_of(self.run_dir, Path(output)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Save the last step, except after an error, when the step may be half done."""
        if error_type is None and self.step and self._loop.saved_step != self.step:
            self.save()

    def _to_resume(self, resume: bool | str | os.PathLike[str] | None) -> Path | None:
        steps = folders.saved_steps(self.run_dir)
        last = folders.folder_of(self.run_dir, steps[-1]) if steps else None
        if not resume:
            if last and self._enabled:
                raise CheckpointError(
                    f"{self.run_dir} already has checkpoints, up to step {steps[-1]}",
                    "resume that run, or choose another folder",
                )
            return None
        if resume is True:
            if last is None:
                self._ranks.say(f"{self.run_dir} has no checkpoint to resume, so it starts afresh")
            return last
        named = _checkpoint_folder(Path(resume))
        if named.resolve().parent != self.run_dir.resolve():
            raise CheckpointError(
                f"{resume} is not a checkpoint of {self.run_dir}",
                f"to continue its run, use the folder {named.parent}; to start a new run from its "
                "weights, pass it as init_from",
            )
        if last is None or named.resolve() != last.resolve():
            raise CheckpointError(
                f"{resume} is not the last of its run's steps: {some_of(steps, 20)}",
                "move the later ones away, or start a new run from it with init_from",
            )
        return last

    def _resume(self, folder: Path, may_change: frozenset[str]) -> None:
        def check(manifest: Manifest, saved: dict[str, Any]) -> None:
            names = (manifest.args.keys() & self._args.keys()) - may_change
            then, now = manifest.args | saved["setup"], self._args | self._setup()
            changed = (n for n in sorted(names | self._setup().keys()) if then[n] != now[n])
            differences = [f"{name} was {then[name]!r} and is {now[name]!r}" for name in changed]
            if differences:
                raise CheckpointError(
                    f"{folder} is of another training: {'; '.join(differences)}",
                    "set it back; or name arguments that may differ in may_change; or start a new "
                    "run from its weights with init_from",
                )

        manifest, saved = self._load(folder, check)
        own = saved["ranks"][self._ranks.rank]
        try:
            for name in ("optimizer", "scheduler"):
                if (part := getattr(self._loop, name)) is not None:
                    part.load_state_dict(saved[name])
            for name, each in self._state.items():
                restore = (
                    each.set_state if isinstance(each, torch.Generator) else each.load_state_dict
                )
                restore(own["state"][name])
        except (ValueError, KeyError, RuntimeError) as error:
            raise CheckpointError(
                f"the state in {folder} does not fit this loop: {error}"
            ) from error
        self.step, self.epoch, self.metrics = manifest.step, manifest.epoch, dict(manifest.metrics)
        self.position = own["position"]
        self._loop.notes, self._loop.saved_step = saved["notes"], self.step
        set_random_state(own["random"])
        self._ranks.say(f"resumed from {folder}")

    def _load(
        self, path: Path, check: Callable[[Manifest, dict[str, Any]], None]
    ) -> tuple[Manifest, dict[str, Any]]:
        folder = _checkpoint_folder(path)
        manifest = folders.read_manifest(folder)
        try:
            saved = torch.load(folder / _STATE, map_location="cpu", weights_only=True)
            check(manifest, saved)
            self._loop.models.load(folder, saved["weights"], only_trainable=manifest.only_trainable)
        except CheckpointError:
            raise
        except Exception as error:  # a damaged file can raise anything
            problem = f"{folder} cannot be loaded: {error!r:.300}"
            raise CheckpointError(problem, folders.IF_DAMAGED) from error
        return manifest, saved

    def _setup(self) -> dict[str, Any]:
        return {
            "the optimizer": self._loop.optimizer and type(self._loop.optimizer).__name__,
            "the scheduler": self._loop.scheduler and type(self._loop.scheduler).__name__,
            "the other state": sorted(self._state),
            "the number of ranks": self._ranks.size,
        }

    def _prepare_folder(self, *, is_new: bool) -> None:
        folders.clear_leftovers(self.run_dir)
        self.run_dir.mkdir(parents=True, exist_ok=True)
        # Rewriting the arguments on resume would outdate the results that depend on them.
        if is_new and self._args:
            write_atomically(self.run_dir / RUN_FILES[0], yaml.safe_dump(self._args).encode())

    def _write_model(self, folder: Path) -> None:
        self._loop.models.write(folder)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)

    def _write(self, folder: Path, ranks: list[dict[str, Any]], evaluate: bool) -> None:
        with folders.staged(folder) as draft:
            self._write_model(draft)
            sizes = {f.name: f.stat().st_size for f in sorted(draft.iterdir()) if f.is_file()}
            self._write_state(draft / _STATE, ranks)
            manifest = Manifest(
                step=self.step,
                epoch=self.epoch,
                metrics=self._numbers(),
                args=self._args,
                files=sizes,
                only_trainable=self._loop.models.only_trainable,
                evaluate=evaluate,
            )
            (draft / MANIFEST).write_bytes(manifest.to_json())
        for step in folders.saved_steps(self.run_dir)[: -self._keep] if self._keep else ():
            remove_folder(folders.folder_of(self.run_dir, step))

    def _amend(self, folder: Path, ranks: list[dict[str, Any]], evaluate: bool) -> None:
        """Update a step that is already saved, since a command may have changed its state."""
        if self._loop.is_amended:
            with folders.staged_file(folder / _STATE) as draft:
                self._write_state(draft, ranks)
        before = folders.read_manifest(folder)
        news = {"evaluate": evaluate or before.evaluate, "metrics": self._numbers()}
        write_if_changed(folder / MANIFEST, before.model_copy(update=news).to_json(), durable=True)

    def _write_state(self, path: Path, ranks: list[dict[str, Any]]) -> None:
        saved = {
            "optimizer": self._loop.optimizer and self._loop.optimizer.state_dict(),
            "scheduler": self._loop.scheduler and self._loop.scheduler.state_dict(),
            "setup": self._setup(),
            "notes": self._loop.notes,
            "ranks": ranks,
        }
        torch.save(without_numpy(saved) | {"weights": self._loop.models.for_resuming()}, path)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise CheckpointError(
                f"the loop's state holds {some_of(unsafe)}, and so could not be loaded again",
                "keep to tensors, numbers, texts, lists and dicts in `position` and in state dicts",
            )

    def _numbers(self) -> dict[str, float]:
        with torch.no_grad():  # a loss that needs gradients warns as it becomes a float
            return {name: float(value) for name, value in self.metrics.items()}


def _checkpoint_folder(path: Path) -> Path:
    path = path.expanduser()
    if not path.exists():
        raise CheckpointError(f"{path} does not exist")
    return path.parent if path.is_file() else path


def _state_of(holder: Any) -> Any:
    return holder.get_state() if isinstance(holder, torch.Generator) else holder.state_dict()
