"""verl's FSDP backend: RUN/global_step_100/actor/, with a file of DTensors for each rank."""

import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.formats import dtensor
from ckpteval.formats.inert import mapping
from ckpteval.formats.torch_file import TorchFile
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.tensor_files import require_whole

_CONFIG, _PARTS = "fsdp_config.json", "huggingface"
_MODEL = re.compile(r"model_world_size_\d+_rank_\d+\.pt")
_OWN_FILE = re.compile(r"\w+_world_size_\d+_rank_\d+\.pt|fsdp_config\.json")
_CONVERT = "set model.convert to a command that runs verl.model_merger"


class Verl(Layout):
    resume_files = (r"extra_state_world_size_\d+_rank_\d+\.pt",)
    # Rotation deletes only actor/, so the data loader's state stays behind.
    ignored_paths = (r"global_step_\d+/data(_\d+)?\.pt", r"global_step_\d+/critic/[^/]+\.pt")

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        is_actor = name == "actor" and any(map(_OWN_FILE.fullmatch, file_names))
        return is_actor or (name != "critic" and any(map(_MODEL.fullmatch, file_names)))

    def owns(self, name: str, file_names: Collection[str]) -> bool:
        return bool(_OWN_FILE.fullmatch(name))

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        if _CONFIG not in candidate.files:
            raise Incomplete(f"verl has not written {_CONFIG} yet")
        ranks = candidate.read_json(_CONFIG).get("world_size")
        if not isinstance(ranks, int) or ranks < 1:
            raise Incomplete(f"{_CONFIG} has no world_size")
        # Rank 0 writes that file without waiting for the other ranks.
        prefix = f"model_world_size_{ranks}_rank_"
        if (have := sum(name.startswith(prefix) for name in candidate.files)) < ranks:
            raise Incomplete(f"only {have} of {ranks} ranks have written their weights")
        weights = [f"{prefix}{rank}.pt" for rank in range(ranks)]
        require_whole(candidate.folder, *weights)
        if f"{_PARTS}/config.json" not in candidate.nested:
            raise Incomplete(f"there is no {_PARTS}/config.json")
        candidate.read_json(f"{_PARTS}/config.json")
        # A run may also save the whole model there, later. That is then the checkpoint.
        is_due = earlier is not None and os.path.basename(earlier.path) == _PARTS
        return Contents(weights=weights, parts_folder=_PARTS, proved=not is_due)

    def locate_tensors(self, paths: Sequence[str]) -> dict[str, Any] | None:
        if not _are_shards(paths):
            return None
        ranks, tensors = [mapping(TorchFile(path).content) for path in paths], {}
        for name in ranks[0]:
            if ".lora_" in name:
                raise UserError(f"{paths[0]} has a LoRA (lora_rank), which is not mapped", _CONVERT)
            try:
                tensors[name] = dtensor.joined(rank[name] for rank in ranks)
            except dtensor.Unjoinable as error:
                raise UserError(f"{paths[0]}: {name} cannot be joined: {error}", _CONVERT) from None
        return tensors

    def tensor_sizes(self, paths: Sequence[str]) -> list[tuple[int, str]] | None:
        if not _are_shards(paths):
            return None
        shards = map(dtensor.shard_of, mapping(TorchFile(paths[0]).content).values())
        return [(math.prod(each.whole_shape), each.local.dtype) for each in shards]


def _are_shards(paths: Sequence[str]) -> bool:
    return bool(paths) and all(_MODEL.fullmatch(os.path.basename(path)) for path in paths)
