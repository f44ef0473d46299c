"""Whether a result of the first release was computed from another model than the checkpoint's."""

import os

from ckpteval.checkpoints.catalog import Run
from ckpteval.core.files import read_json_object
from ckpteval.core.records import ABSENT
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.corrections.case import Case
from ckpteval.layouts.base import is_for_resuming
from ckpteval.layouts.distributed import META
from ckpteval.layouts.naming import is_averaged
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG

_config = cached_by_stamp(4096)(read_json_object)


def ignored_the_adapter(case: Case) -> bool:
    return bool(case.checkpoint.record.contents.full_weights)


def took_the_average(case: Case) -> bool:
    then, now = map(os.path.basename, (case.result.checkpoint, case.checkpoint.record.path))
    return is_averaged(then) and not is_averaged(now)


def lacked_hyperparameters(case: Case) -> bool:
    """Where meta.pt is gone, they are taken to have been in it."""
    record = case.checkpoint.record
    if record.layout != "distributed" or META not in record.files:
        return False
    is_unknown = record.left_out is None and not case.checkpoint.is_readable
    return "run_args" in case.result.inputs and (is_unknown or record.embedded_args is not None)


def lacked_files(case: Case) -> bool:
    record = case.checkpoint.record
    others = record.needed_files.keys() - record.weights.keys()
    has_changed = case.result.inputs.get("other_files", record.other_files) != record.other_files
    return has_changed and any(map(is_for_resuming, others))


def followed_olora(case: Case) -> bool:
    """Loading an OLoRA adapter changed the base, which the job went on to use for others."""
    base, job = case.result.inputs.get("base_weights", ABSENT), case.result.provenance.job
    if base == ABSENT or "dtype" not in case.result.inputs:
        return False
    earlier = (
        other
        for each in case.catalog.runs.values()
        if _has_adapter_with(each, "init_lora_weights", "olora")
        for step in each.checkpoints
        if (each.name, step) != (case.result.run, case.result.step)
        for other in case.project.store.results(each.name, step)
    )
    return any(
        (other.provenance.job, other.inputs.get("base_weights")) == (job, base)
        and other.provenance.finished <= case.result.provenance.finished
        for other in earlier
    )


def was_batched_lily(case: Case) -> bool:
    is_built_in = case.task.type not in ("python", "command", "logged")
    return is_built_in and _has_adapter_with(
        case.catalog.runs[case.result.run], "peft_type", "lily"
    )


def _has_adapter_with(run: Run, key: str, value: str) -> bool:
    """A run trains by one method, so any config that is left speaks for the deleted ones."""
    suppliers = (each.model.parts.get("adapter") for each in run.checkpoints.values() if each.model)
    configs = (_config(f"{s.folder}/{ADAPTER_CONFIG}") for s in suppliers if s)
    return str(next(filter(None, configs), {}).get(key)).lower() == value
