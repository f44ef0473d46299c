"""Folders written by torch.distributed.checkpoint, which FSDP uses."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from ckpteval.core.s3 import is_remote
from ckpteval.formats.containers import optimizer_extents
from ckpteval.formats.dcp import METADATA, Index
from ckpteval.formats.inert import Damaged
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.steps import numbers_in
from ckpteval.layouts.tensor_files import TOKEN_KEYS, numbers_among, progress_among, read_saved

META = "meta.pt"
"""Lightning writes all but the tensors to this file, after the shards and their metadata."""

RESTART = 2 * 10**9
"""No pretraining starts over within this many nanoseconds. Shards that follow their metadata so
closely were copied in another order, and are no second save into the same folder."""

_COUNTERS = ("step", "global_step", "epoch", *TOKEN_KEYS)


class Distributed(Layout):
    weight_suffixes = (".distcp",)
    hidden_files = (METADATA,)
    shard_folders = (r"(pytorch_)?model(_fsdp_0|_and_optim)?",)
    shard_files = (r".*\.distcp", re.escape(METADATA))
    resume_files = (r".*\.distcp",)

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        return any(each.endswith(".distcp") for each in file_names)

    def owns(self, name: str, file_names: Collection[str]) -> bool:
        return name == META

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        return inspect_shards(candidate, earlier)[0]


def has_shards(file_names: Collection[str]) -> bool:
    """Whether the shards lie in the folder itself."""
    return any(name.endswith(".distcp") and "/" not in name for name in file_names)


def inspect_shards(
    candidate: Candidate, earlier: Candidate | None, *, restart: int = 0
) -> tuple[Contents, Index]:
    """`restart` is the least time, in nanoseconds, after which the trainer may reuse the folder."""
    files = candidate.files
    inner = os.path.dirname(min((name for name in files if name.endswith(".distcp")), default=""))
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
        # In a reused folder, the old metadata stays until the new shards are whole.
        proved=all(files[name][1] <= files[metadata][1] + restart for name in shards),
        may_link=numbers_in(candidate.named_by) != (None, None),
        optimizer_bytes=_optimizer_bytes(index) if is_remote(candidate.folder) else 0,
        **progress_among(_counters(index)) | {"logged": {}},
    )
    if META in files:
        return _with_meta(candidate, contents), index
    name = os.path.basename(candidate.path)
    is_ckpt = name.endswith(".ckpt")
    is_by_lightning = "optimizer_0" in index.content or re.search(r"(epoch|step)=\d", name)
    if (is_ckpt and is_by_lightning) or (earlier and META in earlier.files):
        raise Incomplete(f"Lightning has not written {META}, its last file")
    return contents.model_copy(update={"proved": contents.proved and not is_ckpt}), index


def _with_meta(candidate: Candidate, contents: Contents) -> Contents:
    saved, found = read_saved(f"{candidate.folder}/{META}")[0], None
    with suppress(Damaged):
        found = describe(saved, contents.weights, os.path.basename(candidate.path))
    if saved is None or found is None:  # a factory would otherwise build a default model
        raise Incomplete(f"{META}, which holds the hyperparameters, is damaged")
    # In a reused folder, such as last.ckpt, the old meta.pt stays until the save ends.
    is_last = candidate.files[META][1] >= candidate.files[contents.weights[0]][1]
    return found.model_copy(
        update={
            "proved": contents.proved and is_last,
            "may_link": contents.may_link,
            "optimizer_bytes": contents.optimizer_bytes,
            "step": contents.step if found.step is None else found.step,
            "epoch": contents.epoch if found.epoch is None else found.epoch,
            "tokens": found.tokens or contents.tokens,
        }
    )


def _optimizer_bytes(index: Index) -> int:
    try:
        return sum(extent.size for extent in optimizer_extents(index))
    except Damaged:  # loading will say why
        return 0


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
