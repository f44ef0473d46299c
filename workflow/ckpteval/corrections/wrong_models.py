"""Whether a result of the first release was computed from another model than the checkpoint's."""

import json
import os
from functools import lru_cache
from typing import Any

from ckpteval.checkpoints.runs import Run
from ckpteval.checkpoints.scan import Scan
from ckpteval.core.files import Stamp, read_whole
from ckpteval.core.records import ABSENT, Result
from ckpteval.layouts.base import is_for_resuming
from ckpteval.layouts.distributed import META
from ckpteval.layouts.naming import is_averaged
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG


def ignored_the_adapter(run: Run, result: Result) -> bool:
    return bool(run.history.steps[result.step].contents.full_weights)


def took_the_average(run: Run, result: Result) -> bool:
    now = run.history.steps[result.step].path
    return is_averaged(os.path.basename(result.checkpoint)) and not is_averaged(
        os.path.basename(now)
    )


def lacked_hyperparameters(run: Run, result: Result) -> bool:
    """Where meta.pt is gone, they are taken to have been in it."""
    sighting = run.history.steps[result.step]
    if sighting.layout != "distributed" or META not in sighting.files:
        return False
    is_unknown = sighting.left_out is None and not run.is_readable(result.step)
    return "run_args" in result.inputs and (is_unknown or sighting.embedded_args is not None)


def lacked_own_files(run: Run, result: Result) -> bool:
    sighting = run.history.steps[result.step]
    others = sighting.needed_files.keys() - sighting.weights.keys()
    has_changed = result.inputs.get("other_files", sighting.other_files) != sighting.other_files
    return has_changed and any(map(is_for_resuming, others))


def followed_olora(scan: Scan, run: Run, result: Result) -> bool:
    """Loading an OLoRA adapter changed the base, which the job went on to use for others."""
    base, job = result.inputs.get("base_weights", ABSENT), result.provenance.job
    if base == ABSENT or "dtype" not in result.inputs:
        return False
    earlier = (
        other
        for each in scan.runs.values()
        if _has_adapter_with(each, "init_lora_weights", "olora")
        for step in each.history.steps
        if (each.name, step) != (run.name, result.step)
        for other in scan.project.store.results(each.name, step)
    )
    return any(
        (other.provenance.job, other.inputs.get("base_weights")) == (job, base)
        and other.provenance.finished <= result.provenance.finished
        for other in earlier
    )


def was_batched_lily(run: Run, result: Result) -> bool:
    is_built_in = result.provenance.definition.get("type") not in ("python", "command", "logged")
    return is_built_in and _has_adapter_with(run, "peft_type", "lily")


def _has_adapter_with(run: Run, key: str, value: str) -> bool:
    """A run trains by one method, so any config that is left speaks for the deleted ones."""
    suppliers = (recipe.suppliers.get("adapter") for recipe in run.recipes.values())
    configs = (_config(s.folder, s.files[ADAPTER_CONFIG]) for s in suppliers if s)
    return str(next(filter(None, configs), {}).get(key)).lower() == value


@lru_cache(maxsize=4096)
def _config(folder: str, _: Stamp) -> dict[str, Any]:
    try:
        return dict(json.loads(read_whole(f"{folder}/{ADAPTER_CONFIG}")))
    except (OSError, ValueError, TypeError):
        return {}
