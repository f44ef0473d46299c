"""DeepSpeed's `save_checkpoint`, with or without ZeRO."""

import os
import re
from collections.abc import Collection

from ckpteval.formats.inert import Damaged, mapping
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.single_file import describe
from ckpteval.layouts.tags import by_latest
from ckpteval.layouts.tensor_files import read_saved, require_whole

_MODEL, _OPTIMIZER = "_model_states.pt", "_optim_states.pt"
_BOOKKEEPING = re.compile(r".*_world_size|skipped_steps")


class DeepSpeed:
    def recognise(self, name: str, file_names: Collection[str] | None) -> bool:
        return file_names is not None and has_deepspeed_files(file_names)

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = deepspeed_weights(candidate)
        tag_folder = os.path.dirname(f"{candidate.folder}/{contents.weights[0]}")
        return contents.model_copy(update=by_latest(candidate, tag_folder))


def has_deepspeed_files(file_names: Collection[str]) -> bool:
    return any(name.endswith((_MODEL, _OPTIMIZER)) for name in file_names)


def deepspeed_weights(candidate: Candidate) -> Contents:
    """Under ZeRO-3 the weights lie in the optimizer's shards. Below it, none of those is needed."""
    models, optimizers = (
        sorted((name for name in candidate.files if name.endswith(end)), key=lambda n: (len(n), n))
        for end in (_MODEL, _OPTIMIZER)
    )
    # A mixture of experts has further files, for each expert and each group of ranks.
    optimizers = [name for name in optimizers if "expp_rank_" not in name]
    if not models or "expert_" in os.path.basename(models[0]):
        raise Incomplete(f"there is no *{_MODEL} yet")
    for name in (*models, *optimizers):
        require_whole(f"{candidate.folder}/{name}")
    saved, rest = read_saved(f"{candidate.folder}/{models[0]}")
    fields = mapping(saved)
    ranks, is_partitioned = fields.get("dp_world_size"), "zero_pp_rank_" in models[0]
    if (is_partitioned or optimizers) and isinstance(ranks, int):  # unneeded ones may be deleted
        have = min(len(optimizers), len(models) if is_partitioned else ranks)
        if have < ranks:
            raise Incomplete(f"only {have} of {ranks} ranks have written their files")
    weights = models + optimizers if is_partitioned else models
    try:
        contents = describe(saved, weights)
        run_args = describe({"config": fields.get("ds_config")}, weights).run_args
    except Damaged:
        return Contents(weights=weights)
    return contents.model_copy(
        update={
            "rest": rest,
            "logged": {k: v for k, v in contents.logged.items() if not _BOOKKEEPING.fullmatch(k)},
            "run_args": contents.run_args | ({"deepspeed": run_args} if run_args else {}),
        }
    )
