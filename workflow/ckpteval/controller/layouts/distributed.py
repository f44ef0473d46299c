"""torch.distributed.checkpoint, as FSDP uses it."""

import os
from collections.abc import Collection

from ckpteval.controller.layouts.base import Candidate, Contents, Incomplete
from ckpteval.controller.layouts.naming import numbers_in
from ckpteval.controller.layouts.tensor_files import numbers_among, progress_among
from ckpteval.formats.dcp import METADATA, Index
from ckpteval.formats.inert import Damaged

_COUNTERS = ("step", "global_step", "epoch")


class Distributed:
    def recognise(self, name: str, file_names: Collection[str] | None) -> bool:
        return file_names is not None and has_distributed_files(file_names)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        return distributed_weights(candidate)


def has_distributed_files(file_names: Collection[str]) -> bool:
    return any(name.endswith(".distcp") for name in file_names)


def distributed_weights(candidate: Candidate) -> Contents:
    files = candidate.files
    inner = os.path.dirname(min(name for name in files if name.endswith(".distcp")))
    metadata = os.path.join(inner, METADATA)
    if metadata not in files:
        raise Incomplete(f"there is no {METADATA} yet, which is written last")
    try:
        index = Index(f"{candidate.folder}/{metadata}")
    except Damaged as error:
        raise Incomplete(f"{METADATA} is cut off or damaged: {error}") from None
    shards = {os.path.join(inner, name): size for name, size in index.shard_sizes().items()}
    for name, size in shards.items():
        if name not in files or files[name][0] < size:
            raise Incomplete(f"{name} is missing or cut off")
    return Contents(
        weights=[metadata, *sorted(shards)],
        # In a folder that is used again, the old metadata stays until the new shards are whole.
        proved=all(files[name][1] <= files[metadata][1] for name in shards),
        may_link=numbers_in(candidate.named_by) != (None, None),
        **progress_among(_counters(index)),
    )


def _counters(index: Index) -> dict[str, float]:
    saved = {}
    try:
        for name, value in index.values.items():
            *outer, last = name.split(".")
            if last in _COUNTERS and len(outer) < 2 and value.pieces:
                saved[last] = value.pieces[0].content()
        return numbers_among(saved)
    except Damaged:
        return {}
