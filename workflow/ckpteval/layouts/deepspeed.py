"""Folders written by DeepSpeed's `save_checkpoint`, with or without ZeRO."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.core.files import names_in, read_if_present, stamp
from ckpteval.core.paths import isfile
from ckpteval.formats.inert import Damaged, mapping, opened
from ckpteval.formats.torch_file import Joined, StoredTensor, TorchFile
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.steps import numbers_in
from ckpteval.layouts.tensor_files import read_saved, require_whole

_MODEL, _OPTIMIZER = "_model_states.pt", "_optim_states.pt"
_EXPERT = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt")
_BOOKKEEPING = re.compile(r".*_world_size|skipped_steps")


class DeepSpeed(Layout):
    shard_folders = (r"global_step\d+", "checkpoint", "pytorch_model")
    shard_files = (r".*_states\.pt",)
    resume_files = (r"global_step\d+((\b|_).*)?", r".*_optim_states\.pt")

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        return any(each.endswith((_MODEL, _OPTIMIZER)) for each in file_names)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = deepspeed_weights(candidate)
        tag_folder = os.path.dirname(f"{candidate.folder}/{contents.weights[0]}")
        return contents.model_copy(update=by_latest(candidate, tag_folder))

    def locate_tensors(self, paths: Sequence[str]) -> dict[str, Any] | None:
        if any(_EXPERT.fullmatch(os.path.basename(path)) for path in paths):
            raise UserError(
                f"{os.path.dirname(paths[0])} holds a DeepSpeed mixture-of-experts model, whose "
                "experts lie in files of their own, which is not supported",
                "save the whole model's state dict too, or read the files in a `python` task",
            )
        return _zero3_tensors(paths) if paths[0].endswith(_MODEL) and len(paths) > 1 else None

    def tensor_sizes(self, paths: Sequence[str]) -> list[tuple[int, str]] | None:
        """Under ZeRO-3, the first rank's file has the shapes of all the weights."""
        if not any(path.endswith(_OPTIMIZER) for path in paths):
            return None
        state = mapping(TorchFile(paths[0]).content)
        groups = map(mapping, (*state["param_shapes"], state.get("frozen_param_shapes")))
        return [(math.prod(opened(each)), "float32") for group in groups for each in group.values()]


def deepspeed_weights(candidate: Candidate) -> Contents:
    """Prove the ranks' files whole. Only ZeRO-3 needs the optimizer's shards for its weights."""
    models, optimizers = (
        sorted((name for name in candidate.files if name.endswith(end)), key=lambda n: (len(n), n))
        for end in (_MODEL, _OPTIMIZER)
    )
    # A mixture of experts has further files, for each expert and each group of ranks.
    optimizers = [name for name in optimizers if "expp_rank_" not in name]
    if not models or "expert_" in os.path.basename(models[0]):
        raise Incomplete(f"there is no *{_MODEL} yet")
    require_whole(candidate.folder, *models, *optimizers)
    saved, rest = read_saved(f"{candidate.folder}/{models[0]}")
    fields = mapping(saved)
    ranks, is_partitioned = fields.get("dp_world_size"), "zero_pp_rank_" in models[0]
    if (is_partitioned or optimizers) and isinstance(ranks, int):  # users may delete the others
        have = min(len(optimizers), len(models) if is_partitioned else ranks)
        if have < ranks:
            raise Incomplete(f"only {have} of {ranks} ranks have written their files")
    weights = models + optimizers if is_partitioned else models
    try:
        contents = describe(saved, weights)
        config = describe({"config": fields.get("ds_config")}, weights).run_args
    except Damaged:
        return Contents(weights=weights)
    logged = {k: v for k, v in contents.logged.items() if not _BOOKKEEPING.fullmatch(k)}
    run_args = contents.run_args | ({"deepspeed": config} if config else {})
    return contents.model_copy(update={"rest": rest, "logged": logged, "run_args": run_args})


def by_latest(candidate: Candidate, tag_folder: str) -> dict[str, Any]:
    """Check the file `latest`, in which DeepSpeed names each checkpoint once it is whole.

    Returns fields of `Contents`, or raises `Incomplete` if the file names an earlier checkpoint.
    """
    parent, tag = os.path.split(os.path.abspath(tag_folder))
    step = numbers_in(candidate.named_by)[0]
    fields = {
        # The trainer overwrites a folder whose name has no step.
        "may_link": step is not None,
        # vall-e rotates every folder in ckpt/NAME.
        "owns_run_folder": os.path.basename(os.path.dirname(parent)) == "ckpt",
    }
    latest = f"{parent}/latest"
    found = stamp(latest) if isfile(latest) else None
    if found is None:  # the first save, or a trainer that was told not to write it
        return fields | {"proved": False}
    named = (read_if_present(latest) or b"").decode(errors="replace").strip()
    is_newer = found[1] >= candidate.last_change
    if named == tag:
        return fields | {"proved": step is not None or is_newer}
    # `latest` is empty while it is being written. A later folder then shows that this one is done.
    own, *others = (
        numbers_in(each)[0] for each in (tag, *([named] if named else names_in(parent)))
    )
    is_passed = own is not None and any(other is not None and other > own for other in others)
    if is_passed or (named and is_newer):
        return fields | {"proved": True}
    raise Incomplete(f'the file "latest" does not name {tag} or a later checkpoint yet')


def _zero3_tensors(paths: Sequence[str]) -> dict[str, Any]:
    """Find the weights in ZeRO-3's optimizer shards.

    Each rank has an equal slice of every parameter, padded at the end. A rank's slices lie one
    after another in its flat groups.
    """
    models, optimizers = (
        [mapping(TorchFile(path).content) for path in paths if path.endswith(end)]
        for end in (_MODEL, _OPTIMIZER)
    )
    first, ranks = models[0], len(optimizers)
    if first.get("mp_world_size", 1) != 1 or len(models) != ranks:
        raise UserError(
            f"{paths[0]} was saved with tensor or pipeline parallelism, which is not supported",
            "convert it with the trainer's own tools",
        )
    state = mapping(first["module"])
    tensors = {name: state[name] for name in first["buffer_names"] if name in state}
    for name, shape in mapping(first.get("frozen_param_shapes")).items():
        fragments = [mapping(model["frozen_param_fragments"])[name] for model in models]
        tensors[name] = _joined(fragments, shape)
    groups = [mapping(each["optimizer_state_dict"])["fp32_flat_groups"] for each in optimizers]
    start = 0
    for name, shape in (item for group in first["param_shapes"] for item in mapping(group).items()):
        share = math.ceil(math.prod(opened(shape)) / ranks)
        slices = [each for of_rank in groups for each in _stretch(of_rank, start, start + share)]
        tensors[name] = _joined(slices or groups[0], shape)
        start += share
    if any(start != sum(math.prod(group.shape) for group in of_rank) for of_rank in groups):
        raise Damaged("its parameters do not fill the optimizer's shards")
    shared = mapping(first.get("shared_params")).items()
    return tensors | {name: tensors[other] for name, other in shared if other in tensors}


def _stretch(vectors: list[StoredTensor], start: int, stop: int) -> Iterator[StoredTensor]:
    """Slice from `start` to `stop`, as if the vectors were joined into one."""
    for vector in vectors:
        (length,), (step,) = vector.shape, vector.stride
        if (first := max(start, 0)) < (end := min(stop, length)):
            yield replace(vector, offset=vector.offset + first * step, shape=(end - first,))
        start, stop = start - length, stop - length


def _joined(slices: list[StoredTensor], saved_shape: Any) -> Joined:
    shape = tuple(opened(saved_shape))
    parts = list(_stretch(slices, 0, math.prod(shape)))
    *starts, end = accumulate((part.shape[0] for part in parts), initial=0)
    if end != math.prod(shape):
        raise Damaged("its shards are shorter than its parameters")
    pieces = [((start,), part) for start, part in zip(starts, parts, strict=True)]
    return Joined(shape, slices[0].dtype, pieces, is_flat=True)
