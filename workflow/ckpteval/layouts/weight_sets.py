"""The weight files of transformers and PEFT, which several trainers put in their checkpoints."""

import os
import re
from collections.abc import Collection
from dataclasses import replace

from ckpteval.core.errors import some_of
from ckpteval.core.files import Stamp, stamp
from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.deepspeed import DeepSpeed, deepspeed_weights
from ckpteval.layouts.distributed import Distributed
from ckpteval.layouts.tensor_files import require_whole

ADAPTER_CONFIG = "adapter_config.json"
PRETRAINED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(pytorch|adapter)_model(-\d+-of-\d+|_fsdp)?\.bin(\.index\.json)?"
)

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def weights_of(candidate: Candidate) -> Contents:
    """Pick the weight files that `from_pretrained` would, and prove them whole."""
    files = candidate.files
    if inner := inner_folder(candidate.path, candidate.folder, files):
        own = replace(candidate, folder=candidate.path, files=files_within(inner, files))
        found = weights_of(own)
        return found.model_copy(update={"weights": [f"{inner}/{n}" for n in found.weights]})
    # With FSDP, the Trainer saves an adapter and, for resuming, its wrapped state dict too.
    order = ("model.safetensors", "pytorch_model.bin", *ADAPTER_FILES, "pytorch_model_fsdp.bin")
    name = next((n for n in order if n in files or f"{n}.index.json" in files), None)
    if name is not None:
        weights = [name] if name in files else _shards(candidate, f"{name}.index.json")
        require_whole(candidate.folder, *weights, *files.keys() & ADAPTER_FILES)
        for each in files.keys() & {"config.json", "tokenizer_config.json", ADAPTER_CONFIG}:
            candidate.read_json(each)
        return _adapter(candidate, name) if name in ADAPTER_FILES else Contents(weights=weights)
    if has_pretrained_files(files):
        raise Incomplete("there are shards, but not yet their index")
    if DeepSpeed().recognise_folder("", files):
        return deepspeed_weights(candidate)
    if Distributed().recognise_folder("", files):
        return Distributed().inspect(candidate, None)
    raise Incomplete("there is no weights file")


def inner_folder(path: str, folder: str, file_names: Collection[str]) -> str | None:
    """Name the subfolder that has the model, if any, such as sft in checkpoint-1/sft/."""
    name = os.path.basename(path)
    return name if path != folder and any(n.startswith(f"{name}/") for n in file_names) else None


def files_within(inner: str, files: dict[str, Stamp]) -> dict[str, Stamp]:
    return {n.partition("/")[2]: each for n, each in files.items() if n.startswith(f"{inner}/")}


def with_adapter(contents: Contents, file_names: Collection[str], *, applied: bool) -> Contents:
    """If a folder has both a model and an adapter, use both (`applied`) or only the model.

    As in `from_pretrained`, the model is the adapter's base only if it has its config.json.
    """
    full = contents.full_weights or contents.weights
    inner, name = os.path.split(next(iter(full), ""))
    adapters = (os.path.join(inner, each) for each in ADAPTER_FILES)
    adapter = next((each for each in adapters if each in file_names), None)
    has_both = adapter and PRETRAINED.fullmatch(name) and name not in ADAPTER_FILES
    if not has_both or os.path.join(inner, ADAPTER_CONFIG) not in file_names:
        return contents
    if not applied:
        return contents.model_copy(update={"model_type": "hf", "weights": full, "full_weights": []})
    is_base = os.path.join(inner, "config.json") in file_names and not contents.is_merged
    weights = [adapter, *(full if is_base else [])]
    both = {"model_type": "peft", "weights": weights, "full_weights": full}
    return contents.model_copy(update=both)


def has_adapter(file_names: Collection[str]) -> bool:
    return any(name in file_names for name in ADAPTER_FILES)


def has_pretrained_files(file_names: Collection[str]) -> bool:
    return any(map(PRETRAINED.fullmatch, file_names))


def _shards(candidate: Candidate, index: str) -> list[str]:
    weight_map = candidate.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Incomplete(f"{index} lists no shards")
    shards = sorted(set(map(str, weight_map.values())))
    if missing := [shard for shard in shards if shard not in candidate.files]:
        raise Incomplete(f"missing shard: {some_of(missing, 3)}")
    return shards


def _adapter(candidate: Candidate, name: str) -> Contents:
    """Some trainers keep one config for all of a run's adapters, in the run's folder."""
    has_own = ADAPTER_CONFIG in candidate.files
    run = re.sub(r"/checkpoints$", "", os.path.dirname(os.path.abspath(candidate.path)))
    if not has_own and not stamp(f"{run}/{ADAPTER_CONFIG}"):
        raise Incomplete(f"the adapter has no {ADAPTER_CONFIG} yet")
    return Contents(model_type="peft", weights=[name], proved=has_own)
