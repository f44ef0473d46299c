"""torch.distributed.checkpoint, as FSDP uses it."""

import os
import re
from collections.abc import Collection

from ckpteval.formats.dcp import METADATA, Index
from ckpteval.formats.inert import Damaged
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.steps import numbers_in
from ckpteval.layouts.tensor_files import numbers_among, progress_among, read_saved

META = "meta.pt"
"""Lightning writes all but the tensors to this file, after the shards and their metadata."""

_COUNTERS = ("step", "global_step", "epoch")


class Distributed:
    def recognise(self, name: str, file_names: Collection[str] | None) -> bool:
        return file_names is not None and has_distributed_files(file_names)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        return distributed_weights(candidate, earlier)


def has_distributed_files(file_names: Collection[str]) -> bool:
    return any(name.endswith(".distcp") for name in file_names)


def distributed_weights(candidate: Candidate, earlier: Candidate | None = None) -> Contents:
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
    contents = Contents(
        weights=[metadata, *sorted(shards)],
        # In a folder that is used again, the old metadata stays until the new shards are whole.
        proved=all(files[name][1] <= files[metadata][1] for name in shards),
        may_link=numbers_in(candidate.named_by) != (None, None),
        **progress_among(_counters(index)),
    )
    if META in files:
        return _with_meta(candidate, contents)
    name = os.path.basename(candidate.path)
    is_named_so = name.endswith(".ckpt")
    has_its_keys = "optimizer_0" in index.content or re.search(r"(epoch|step)=\d", name)
    if (is_named_so and has_its_keys) or (earlier and META in earlier.files):
        raise Incomplete(f"Lightning has not written {META}, its last file")
    return contents.model_copy(update={"proved": contents.proved and not is_named_so})


def _with_meta(candidate: Candidate, contents: Contents) -> Contents:
    saved = read_saved(f"{candidate.folder}/{META}")[0]
    try:
        found = describe(saved, contents.weights, os.path.basename(candidate.path))
    except Damaged:
        saved = None
    if saved is None:  # a factory would otherwise build the model with its defaults
        raise Incomplete(f"{META}, which holds the hyperparameters, is damaged")
    # In a folder that is used again, such as last.ckpt, the old one stays until the very end.
    is_last = candidate.files[META][1] >= candidate.files[contents.weights[0]][1]
    return found.model_copy(
        update={
            "proved": contents.proved and is_last,
            "may_link": contents.may_link,
            "step": contents.step if found.step is None else found.step,
            "epoch": contents.epoch if found.epoch is None else found.epoch,
        }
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
