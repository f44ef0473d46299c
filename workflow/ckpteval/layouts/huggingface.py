"""Folders written by the Hugging Face Trainer or by `save_pretrained`, of a model or an adapter."""

import re
from collections.abc import Collection
from typing import Any

from ckpteval.layouts.accelerate import LAST_FILE
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout, is_for_resuming
from ckpteval.layouts.naming import WEIGHT_SUFFIXES, series
from ckpteval.layouts.tensor_files import numbers_among, progress_among, tokens_among
from ckpteval.layouts.weight_sets import PRETRAINED, has_pretrained_files, weights_of

_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|step)[-_]?\d+")
_ARGUMENTS, _STATE = "training_args.bin", "trainer_state.json"
_SHARDS = ("_states.pt", ".distcp")
_TRAINER_FILES = {_ARGUMENTS, "optimizer.pt", "scheduler.pt", "rng_state.pth", _STATE}


class HuggingFace(Layout):
    weight_suffixes = (".index.json",)
    # Under FSDP the Trainer saves the weights twice: for `from_pretrained`, and for resuming.
    resume_files = (r"pytorch_model_fsdp(_0)?((_rank\d+)?\.bin)?",)
    outer_files = (_STATE,)
    ignored_paths = (r"tmp-checkpoint-[^/]*",)

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        if has_pretrained_files(file_names):
            return True
        others = [f for f in file_names if f.endswith((*WEIGHT_SUFFIXES, ".distcp"))]
        by_trainer = _ARGUMENTS in file_names or _STATE in file_names
        if by_trainer and any("/" in each for each in others):  # under DeepSpeed or FSDP
            return True
        # A save that has just begun has no weights yet, so only its name can tell.
        state = {f for f in others if is_for_resuming(f) and not f.endswith(_SHARDS)}
        bare = all(f == _ARGUMENTS or f in state for f in others)
        return bare and bool(_STEP_FOLDER.fullmatch(name))

    def owns(self, name: str, file_names: Collection[str]) -> bool:
        return bool(PRETRAINED.fullmatch(name))

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = weights_of(candidate)
        if _STATE in candidate.files:
            progress = _progress(candidate.read_json(_STATE))
            return contents.model_copy(update={**progress, "proved": True})
        # A half-written save looks like one by save_pretrained. The previous one shows what is due.
        alike = earlier is not None and series(earlier.path) == series(candidate.path)
        for last in (_STATE, LAST_FILE):
            if earlier and alike and last in earlier.files:
                raise Incomplete(f"the trainer has not written {last}, its last file")
        if _ARGUMENTS in candidate.files:
            raise Incomplete(f"the Trainer has not written {_STATE}, its last file")
        # An optimizer.pt may be from the Trainer, and Accelerate first saves the weights alone.
        bare = "config.json" not in candidate.files and contents.model_type == "hf"
        unsure = not _TRAINER_FILES.isdisjoint(candidate.files) or (
            bare and series(candidate.path) == "checkpoint_0"
        )
        return contents.model_copy(update={"proved": contents.proved and not unsure})


def _progress(state: dict[str, Any]) -> dict[str, Any]:
    numbers = numbers_among({key: state.get(key) for key in ("global_step", "epoch")})
    history, logged = state.get("log_history"), dict[str, float]()
    for entry in history if isinstance(history, list) else ():
        if isinstance(entry, dict) and entry.get("step") == numbers.get("global_step"):
            logged |= numbers_among(entry)
    return progress_among(logged | numbers) | {
        "tokens": tokens_among(logged | numbers_among(state))
    }
