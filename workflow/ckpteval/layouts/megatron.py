"""Megatron-LM: RUN/iter_0000100/, as distributed shards or with a folder for each rank."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

from ckpteval.core.errors import UserError
from ckpteval.core.files import names_in
from ckpteval.formats.arguments import cleaned, without_long_lists
from ckpteval.formats.dcp import METADATA, Index
from ckpteval.formats.inert import Damaged, mapping, opened
from ckpteval.formats.torch_file import Joined, StoredTensor, TorchFile
from ckpteval.layouts.base import Candidate, Contents, Incomplete, Layout
from ckpteval.layouts.distributed import RESTART, has_shards, inspect_shards
from ckpteval.layouts.tensor_files import numbers_among, read_saved, require_whole

_TRACKER = "latest_checkpointed_iteration.txt"
_COMMON, _LAST_FILE = "common.pt", "metadata.json"
_CONVERT = "set model.convert to the trainer's own converter"
_FOLDER = re.compile(r"iter_(\d{7,})|release")
_RANK_FOLDER = r"mp_rank_(\d+)(?:_(\d+))?(?:_\d+)?"
_RANK_FILE = re.compile(rf"(?:.*/)?{_RANK_FOLDER}/model_optim_rng\.pt")
_OF_A_RANK = re.compile(rf"{_RANK_FOLDER}/(model_optim_rng|distrib_optim)\.pt")
_PROGRESS = re.compile(
    r"(consumed|skipped)_\w+_(samples|tokens|bins)|(curr_)?iteration|\w+_so_far|do_(train|valid|test)"
)
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_BY_COLUMNS = re.compile(r"\.linear_(proj|fc2)\.weight$")
_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")


class Megatron(Layout):
    rank_folders = (_RANK_FOLDER,)
    resume_files = (r"distrib_optim\.pt",)

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        if any(map(_OF_A_RANK.fullmatch, file_names)):
            return True
        if has_shards(file_names):
            return bool(_FOLDER.fullmatch(name)) or not {_COMMON, _LAST_FILE}.isdisjoint(file_names)
        # A save that has just begun, or what rotation has yet to delete.
        is_bare = _COMMON in file_names and {*file_names} <= {_COMMON, _LAST_FILE, METADATA}
        return is_bare and bool(_FOLDER.fullmatch(name))

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        if any(map(_OF_A_RANK.fullmatch, candidate.files)):
            return _inspect_ranks(candidate)
        contents, index = inspect_shards(candidate, earlier, restart=RESTART)
        if "embedding.word_embeddings.weight" not in index.values:
            return contents.model_copy(update={"generic_layout": "distributed"})
        if _LAST_FILE not in candidate.files:
            raise Incomplete(f"Megatron has not written {_LAST_FILE}, its last file")
        candidate.read_json(_LAST_FILE)
        return contents.model_copy(update=_described(_common_state(candidate, index)))

    def locate_tensors(self, paths: Sequence[str]) -> dict[str, Any] | None:
        """Put the ranks' files together as one rank would have saved the model."""
        places = [found for path in paths if (found := _RANK_FILE.fullmatch(path))]
        if len(places) < max(len(paths), 2):
            return None
        stages: dict[int, list[dict[str, Any]]] = {}
        for place in sorted(places, key=lambda found: (int(found[2] or 0), int(found[1]))):
            stages.setdefault(int(place[2] or 0), []).append(mapping(TorchFile(place[0]).content))
        args = mapping(stages[0][0].get("args"))
        if args.get("num_experts"):
            raise UserError(
                f"Megatron's model has num_experts={args['num_experts']}, which is not supported",
                _CONVERT,
            )
        tensors, layers = dict[str, Any](), 0
        # With virtual stages, the layers run through every rank's model0, then through model1.
        chunks = (key for key in stages[0][0] if re.fullmatch(r"model\d*", key))
        for chunk in sorted(chunks, key=lambda key: (len(key), key)):
            for ranks in stages.values():
                stage = _stage([mapping(rank[chunk]) for rank in ranks], bool(args.get("swiglu")))
                tensors |= {_renumbered(name, layers): each for name, each in stage.items()}
                layers += len({found[0] for name in stage if (found := _LAYER.search(name))})
        return tensors


def _inspect_ranks(candidate: Candidate) -> Contents:
    if (found := _FOLDER.fullmatch(os.path.basename(candidate.path))) and found[1]:
        _require_tracked(candidate, int(found[1]))
    weights = sorted(filter(_RANK_FILE.fullmatch, candidate.files))
    if not weights:
        raise Incomplete("no rank has written its model_optim_rng.pt")
    require_whole(candidate.folder, *weights)
    state, rest = read_saved(f"{candidate.folder}/{weights[0]}")
    args = numbers_among(mapping(state).get("args"))
    ranks = args.get("tensor_model_parallel_size", 1) * args.get("pipeline_model_parallel_size", 1)
    if len(weights) < ranks:
        raise Incomplete(f"only {len(weights)} of {ranks} ranks have written their files")
    return Contents(weights=weights, rest=rest, **_described(state))


def _require_tracked(candidate: Candidate, iteration: int) -> None:
    latest = candidate.read(f"../{_TRACKER}")
    if latest is None:
        raise Incomplete(
            f"there is no {_TRACKER} beside it; if it was copied, copy that file too, or write "
            f"{iteration} into it"
        )
    if latest == b"":  # it is being written, so a later folder must show that this one is done
        later = map(_FOLDER.fullmatch, names_in(f"{candidate.folder}/.."))
        is_tracked = any(found and int(found[1] or 0) > iteration for found in later)
    else:
        named = latest.strip()[:18]
        is_tracked = named.isdigit() and int(named) >= iteration
    if not is_tracked:
        raise Incomplete(f"{_TRACKER} does not name this or a later iteration yet")


def _common_state(candidate: Candidate, index: Index) -> Any:
    """Read what Megatron saves besides tensors. Since 0.19 it lies among the shards."""
    within = index.values.get("common_state/shard_0_1")
    if _COMMON in candidate.files:
        return read_saved(f"{candidate.folder}/{_COMMON}")[0]
    if within is None:
        raise Incomplete(f"{_COMMON}, which holds the architecture, is missing")
    try:
        return opened(within.pieces[0].content())[0]
    except (Damaged, LookupError, TypeError):
        raise Incomplete("its common_state, which holds the architecture, is damaged") from None


def _described(state: Any) -> dict[str, Any]:
    """Return fields of `Contents`. The arguments lose their counters, so a run has one set."""
    saved = mapping(state).get("args")
    settings = {k: v for k, v in mapping(saved).items() if not _PROGRESS.fullmatch(str(k))}
    try:
        args = cleaned(without_long_lists(settings)).values
    except (Damaged, RecursionError) as error:
        raise Incomplete(f"its arguments cannot be used: {error}") from None
    numbers, tokens = numbers_among(saved), None
    if numbers.get("consumed_train_samples") and numbers.get("seq_length"):
        tokens = int(numbers["consumed_train_samples"] * numbers["seq_length"])
    step = numbers_among(state).get("iteration")
    step = step if isinstance(step, int) and step >= 0 else None
    found = {"model_type": "megatron", "run_args": args, "step": step, "tokens": tokens}
    if args.get("tokenizer_type") == "HuggingFaceTokenizer" and args.get("tokenizer_model"):
        found["tokenizer"] = str(args["tokenizer_model"])
    return found


def _renumbered(name: str, layers_before: int) -> str:
    """Each pipeline stage counts its layers from 0."""
    return _LAYER.sub(lambda found: str(int(found[0]) + layers_before), name)


def _stage(ranks: list[dict[str, Any]], is_gated: bool) -> dict[str, Any]:
    """Join the tensor-parallel ranks of one pipeline stage. Each has all of a norm or row bias."""
    tensors: dict[str, Any] = {}
    for name, first in ranks[0].items():
        if first is None or name.endswith("_extra_state"):
            continue
        parts = [rank[name] for rank in ranks]
        if isinstance(first, dict) and len(ranks) > 1:
            problem = f"the ranks of Megatron's legacy model ({name}) cannot be joined"
            raise UserError(problem, _CONVERT)
        if not isinstance(first, StoredTensor):
            tensors[name] = first
        elif _BY_COLUMNS.search(name):
            tensors[name] = _joined(parts, axis=1)
        elif not _BY_ROWS.search(name):
            tensors[name] = first
        elif is_gated and ".linear_fc1." in name:  # each rank has its gate rows, then its up rows
            half = first.shape[0] // 2
            halves = [part.rows(start, start + half) for start in (0, half) for part in parts]
            tensors[name] = _joined(halves, axis=0)
        else:
            tensors[name] = _joined(parts, axis=0)
    return tensors


def _joined(parts: list[StoredTensor], axis: int) -> Joined:
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise Damaged("its ranks have saved one tensor in different shapes")
    *starts, end = accumulate((part.shape[axis] for part in parts), initial=0)
    corners = (tuple(start * (dim == axis) for dim in range(len(shape))) for start in starts)
    whole = (*shape[:axis], end, *shape[axis + 1 :])
    return Joined(whole, parts[0].dtype, list(zip(corners, parts, strict=True)))
