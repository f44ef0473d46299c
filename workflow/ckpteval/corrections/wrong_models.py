"""Whether a result of the first release was computed from another model than the checkpoint's."""

import json
import os
from typing import Any

from ckpteval.checkpoints.catalog import Catalog, Checkpoint, Run
from ckpteval.core.files import read_whole
from ckpteval.core.records import ABSENT, Result
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.core.store import Store
from ckpteval.layouts.base import is_for_resuming
from ckpteval.layouts.distributed import META
from ckpteval.layouts.naming import is_averaged
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG


def ignored_the_adapter(checkpoint: Checkpoint, result: Result) -> bool:
    return bool(checkpoint.record.contents.full_weights)


def took_the_average(checkpoint: Checkpoint, result: Result) -> bool:
    now = checkpoint.record.path
    return is_averaged(os.path.basename(result.checkpoint)) and not is_averaged(
        os.path.basename(now)
    )


def lacked_hyperparameters(checkpoint: Checkpoint, result: Result) -> bool:
    """Where meta.pt is gone, they are taken to have been in it."""
    record = checkpoint.record
    if record.layout != "distributed" or META not in record.files:
        return False
    is_unknown = record.left_out is None and not checkpoint.is_readable
    return "run_args" in result.inputs and (is_unknown or record.embedded_args is not None)


def lacked_own_files(checkpoint: Checkpoint, result: Result) -> bool:
    record = checkpoint.record
    others = record.needed_files.keys() - record.weights.keys()
    has_changed = result.inputs.get("other_files", record.other_files) != record.other_files
    return has_changed and any(map(is_for_resuming, others))


def followed_olora(catalog: Catalog, store: Store, result: Result) -> bool:
    """Loading an OLoRA adapter changed the base, which the job went on to use for others."""
    base, job = result.inputs.get("base_weights", ABSENT), result.provenance.job
    if base == ABSENT or "dtype" not in result.inputs:
        return False
    earlier = (
        other
        for each in catalog.runs.values()
        if _has_adapter_with(each, "init_lora_weights", "olora")
        for step in each.checkpoints
        if (each.name, step) != (result.run, result.step)
        for other in store.results(each.name, step)
    )
    return any(
        (other.provenance.job, other.inputs.get("base_weights")) == (job, base)
        and other.provenance.finished <= result.provenance.finished
        for other in earlier
    )


def was_batched_lily(catalog: Catalog, result: Result) -> bool:
    is_built_in = result.provenance.definition.get("type") not in ("python", "command", "logged")
    return is_built_in and _has_adapter_with(catalog.runs[result.run], "peft_type", "lily")


def _has_adapter_with(run: Run, key: str, value: str) -> bool:
    """A run trains by one method, so any config that is left speaks for the deleted ones."""
    suppliers = (each.model.parts.get("adapter") for each in run.checkpoints.values() if each.model)
    configs = (_config(f"{s.folder}/{ADAPTER_CONFIG}") for s in suppliers if s)
    return str(next(filter(None, configs), {}).get(key)).lower() == value


@cached_by_stamp(4096)
def _config(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(read_whole(path)))
    except (OSError, ValueError, TypeError):
        return {}
