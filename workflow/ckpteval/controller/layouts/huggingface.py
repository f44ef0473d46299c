"""Folders written by the Hugging Face Trainer or by `save_pretrained`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ckpteval.controller.layouts.base import Candidate, Contents, Incomplete
from ckpteval.controller.layouts.tensor_files import require_whole
from ckpteval.core.errors import some_of

_WEIGHTS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
)
_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|step)[-_]?\d+")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
_FOR_RESUMING = re.compile(r"(optimizer|scheduler|scaler|rng_state)(\b|_)|global_step\d+$")
_STATE = "trainer_state.json"
_TRAINER_FILES = {"training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth", _STATE}


class HuggingFace:
    def recognise(self, name: str, file_names: Sequence[str] | None) -> bool:
        # Some versions of the Trainer stage a save under this name.
        if file_names is None or name.startswith("tmp-checkpoint-"):
            return False
        if any(map(_WEIGHTS.fullmatch, file_names)):
            return True
        foreign = (f.endswith(_OTHER_WEIGHTS) and f not in _TRAINER_FILES for f in file_names)
        return bool(_STEP_FOLDER.fullmatch(name)) and not any(foreign)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        weights = _weight_files(candidate)
        for name in weights:
            require_whole(f"{candidate.path}/{name}")
        for name in ("config.json", "tokenizer_config.json"):
            if name in candidate.files:
                _read_json(candidate, name)
        if _TRAINER_FILES.isdisjoint(candidate.files):
            # Either save_pretrained is done, or the Trainer is about to write the rest.
            by_trainer = earlier is not None and _STATE in earlier.files
            return Contents(model_type="hf", weights=weights, proved=not by_trainer)
        if _STATE not in candidate.files:
            raise Incomplete(f"the Trainer has not written {_STATE}, its last file")
        state = _read_json(candidate, _STATE)
        step, epoch = state.get("global_step"), state.get("epoch")
        return Contents(
            model_type="hf",
            weights=weights,
            step=step if isinstance(step, int) else None,
            epoch=epoch if isinstance(epoch, int | float) else None,
        )

    def is_needed(self, name: str) -> bool:
        return not _FOR_RESUMING.match(name)


def _weight_files(candidate: Candidate) -> list[str]:
    """The files that `from_pretrained` would read, in its order of preference."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if whole in candidate.files:
            return [whole]
        if (index := f"{whole}.index.json") in candidate.files:
            weight_map = _read_json(candidate, index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise Incomplete(f"{index} lists no shards")
            shards = sorted(set(map(str, weight_map.values())))
            if missing := [shard for shard in shards if shard not in candidate.files]:
                raise Incomplete(f"missing shard: {some_of(missing, 3)}")
            return shards
    if any(map(_WEIGHTS.fullmatch, candidate.files)):
        raise Incomplete("there are shards, but not yet their index")
    raise Incomplete("there is no weights file")


def _read_json(candidate: Candidate, name: str) -> dict[str, Any]:
    with open(f"{candidate.path}/{name}", "rb") as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError):
            content = None
    if not isinstance(content, dict):
        raise Incomplete(f"{name} is cut off or is not a JSON object")
    return content
