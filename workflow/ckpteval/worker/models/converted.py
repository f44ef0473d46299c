"""Runs the user's `model.convert` on a checkpoint, and describes the folder that it has filled."""

import os
from pathlib import Path

from ckpteval.core.digest import digest_files
from ckpteval.core.errors import some_of
from ckpteval.core.files import stamp
from ckpteval.core.records import Location, PlannedCheckpoint
from ckpteval.layouts.base import Candidate, Incomplete
from ckpteval.layouts.naming import WEIGHT_SUFFIXES
from ckpteval.layouts.weight_sets import has_adapter, has_pretrained_files, weights_of
from ckpteval.tasks.converter import FIELDS, converter
from ckpteval.tasks.programs import CommandFailed
from ckpteval.worker.runtime import Runtime

_SIGNS_OF_PARTS = {
    "config": {"config.json"},
    "tokenizer": {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"},
    "image_processor": {"preprocessor_config.json", "processor_config.json"},
}


def converted(
    planned: PlannedCheckpoint, files: Location, runtime: Runtime
) -> tuple[PlannedCheckpoint, Location]:
    """Return both as if the trainer had saved what the converter has written."""
    program, out = converter(planned.model.convert or ()), runtime.scratch_folder().absolute()
    values = files.path, out, planned.run, planned.run_dir(files), planned.step
    words = program.words(dict(zip(FIELDS, values, strict=True)))
    runtime.evict_resident()  # the converter may need the memory
    output = ""
    try:
        output = program.run(words, {})
        weights = _weights_in(out)
    except CommandFailed as error:
        problem = f"model.convert: {str(error).splitlines()[0]}"
        raise CommandFailed(problem, error.details, program.lines_shown) from None
    except Incomplete as error:
        problem = f"model.convert wrote no usable model to {{{{ out }}}}: {error}"
        raise CommandFailed(problem, output, program.lines_shown) from None
    names = set(os.listdir(out))
    parts = {part for part, signs in _SIGNS_OF_PARTS.items() if signs & names}
    parts -= {"tokenizer"} if planned.model.tokenizer else set()
    # These digests only keep the job's caches apart. A result names what the converter read.
    small = sorted(p for p in out.rglob("*") if p.is_file() and p.suffix not in WEIGHT_SUFFIXES)
    inputs = planned.inputs | dict.fromkeys(parts, digest_files(small))
    location = {
        "weights": [str(out / name) for name in weights],
        "parts": files.parts | dict.fromkeys(parts, str(out)),
    }
    return planned.model_copy(update={"inputs": inputs}), files.model_copy(update=location)


def _weights_in(out: Path) -> list[str]:
    files = {
        path.name: found for path in out.iterdir() if path.is_file() and (found := stamp(path))
    }
    if has_adapter(files):
        raise Incomplete("it is an adapter, which the converter must merge into its base")
    if has_pretrained_files(files):
        return weights_of(Candidate(str(out), "", str(out), files, str(out))).weights
    if len(loose := [name for name in files if name.endswith(WEIGHT_SUFFIXES)]) != 1:
        there = some_of(sorted(os.listdir(out))) or "nothing"
        raise Incomplete(f"it needs model.safetensors or pytorch_model.bin, and has {there}")
    return loose
