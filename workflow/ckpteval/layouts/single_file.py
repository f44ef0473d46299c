"""Checkpoints that are one file, as Lightning, nanoGPT and plain training loops save them."""

import os
import re
from typing import Any

from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.formats.arguments import cleaned
from ckpteval.formats.containers import tensors_in
from ckpteval.formats.inert import Damaged, mapping
from ckpteval.layouts.base import Candidate, Contents, Layout, NotACheckpoint, is_for_resuming
from ckpteval.layouts.naming import WEIGHT_SUFFIXES
from ckpteval.layouts.tensor_files import numbers_among, progress_among, read_saved

_SOMETHING_ELSE = re.compile(
    r"training_args\.bin|fp32\.(sft|pth)|.*-\d+-of-\d+\.\w+|(tmp|temp)[-_.].*|.*\.tmp\.\w+"
    r"|\w+_world_size_\d+_rank_\d+\.pt"  # verl's shards
)
_ARGUMENTS = ("config", "cfg", "args", "hparams", "hyper_parameters", "model_args")
_NUMBERS = ("stats", "metrics")


class SingleFile(Layout):
    def recognise_file(self, name: str) -> bool:
        is_other = is_for_resuming(name) or _SOMETHING_ELSE.fullmatch(name)
        return name.endswith(WEIGHT_SUFFIXES) and not is_other

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        name = os.path.basename(candidate.path)
        found = _describe_file(candidate.path)
        if isinstance(found, str):
            raise NotACheckpoint(found)
        # Loops often resume from the file with the newest ctime, which a link would change.
        may_link = candidate.named_by != candidate.path or bool(re.search(r"step=.*ckpt$", name))
        return found.model_copy(update={"may_link": may_link})


@cached_by_stamp(256)  # every scan inspects files such as last.ckpt again
def _describe_file(path: str) -> Contents | str:
    saved, rest = read_saved(path)
    if saved is None and path.endswith(".bin"):
        return "it was not written by torch.save"
    try:
        if rest is not None and not any(tensors_in(saved)):
            return "it holds no named tensors, other than an optimizer's"
        return describe(saved, [os.path.basename(path)]).model_copy(update={"rest": rest})
    except Damaged:
        return Contents(weights=[os.path.basename(path)])


def describe(saved: Any, weights: list[str], name: str | None = None) -> Contents:
    """Collect the step, metrics and arguments that were saved with a state dict.

    `name` is the checkpoint's name, if it differs from its weight file's. Raises `Damaged`.
    """
    fields, arguments = mapping(saved), dict[str, Any]()
    is_state_dict = any("." in key for key in fields if isinstance(key, str))
    scalars = {k: v for k, v in fields.items() if isinstance(v, int | float) or not is_state_dict}
    numbers = numbers_among(scalars) | _monitored(fields, name or weights[0])
    for key in _NUMBERS:
        numbers |= numbers_among(fields.get(key))
    for key in _ARGUMENTS:
        arguments |= cleaned(fields.get(key)).values
    return Contents(
        weights=weights,
        run_args=arguments,
        owns_run_folder="vision_patch_size" in arguments,
        **progress_among(numbers),
    )


def _monitored(fields: dict[Any, Any], name: str) -> dict[str, float]:
    """Find the scores for which Lightning kept this file. `current_score` may be out of date."""
    scores = {}
    for state in map(mapping, mapping(fields.get("callbacks")).values()):
        for path, score in numbers_among(state.get("best_k_models")).items():
            if os.path.basename(path) == name and isinstance(state.get("monitor"), str):
                scores[state["monitor"]] = score
    return scores
