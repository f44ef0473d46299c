"""Checking that a weight file is whole, and reading the values saved beside its tensors.

A file that is damaged in some other way passes here, and fails in the worker with its cause.
"""

import math
import os
import zipfile
from collections.abc import Iterable
from typing import Any

from ckpteval.core.digest import digest
from ckpteval.core.files import stamp
from ckpteval.core.paths import open_file
from ckpteval.core.stamp_cache import cached_by_stamp
from ckpteval.formats import safetensors_file
from ckpteval.formats.inert import Damaged, mapping, opened
from ckpteval.formats.opening import read_samples
from ckpteval.formats.torch_file import CutOff, StoredTensor, TorchFile
from ckpteval.layouts.base import Incomplete, parse_json

_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter")
# Not `tokens`, which may be one batch's, nor torchtitan's `ntokens_seen`, which is one rank's.
TOKEN_KEYS = (
    *("num_input_tokens_seen", "tokens_seen", "seen_tokens", "total_tokens_seen"),
    *("global_train_tokens_seen", "consumed_tokens", "consumed_train_tokens", "trained_tokens"),
)


def require_whole(folder: str, *names: str) -> None:
    for path in (f"{folder}/{name}" for name in names):
        if path.endswith(safetensors_file.SUFFIXES) or not _is_zip(path):
            read_saved(path)


def _is_zip(path: str) -> bool:
    with open_file(path) as file:
        return zipfile.is_zipfile(file)


@cached_by_stamp(8)
def read_saved(path: str) -> tuple[Any, str | None]:
    """Return the file's content, without reading its tensors, and a digest of that content.

    A file that is cut off raises `Incomplete`. One with other damage gives None for both.
    """
    try:
        if path.endswith(safetensors_file.SUFFIXES):
            metadata = safetensors_file.read_header(path)[0]
            return {key: parse_json(text) for key, text in metadata.items()}, None
        file = TorchFile(path)
        return file.content, file.pickle_digest
    except CutOff:
        name, size = os.path.basename(path), (stamp(path) or (0, 0))[0]
        raise Incomplete(f"{name} is cut off at {size:,} bytes") from None
    except Damaged:
        return None, None


def numbers_among(fields: Any) -> dict[str, float]:
    numbers = {}
    for name, saved in mapping(fields).items():
        value = saved.number() if isinstance(saved, StoredTensor) else opened(saved)
        is_named = isinstance(name, str) and name.isprintable() and not isinstance(value, bool)
        if is_named and isinstance(value, int | float) and abs(value) < 1e300:
            numbers[name] = value
    return numbers


def progress_among(numbers: dict[str, float]) -> dict[str, Any]:
    """Sort a trainer's saved numbers into the step, epoch, tokens and `logged` of `Contents`."""
    steps = (numbers[key] for key in _STEP_KEYS if key in numbers)
    step = next((int(s) for s in steps if 0 <= s < 1e18 and s == math.floor(s)), None)
    logged = {name: value for name, value in numbers.items() if name not in (*_STEP_KEYS, "epoch")}
    tokens = tokens_among(numbers)
    return {"step": step, "epoch": numbers.get("epoch"), "tokens": tokens, "logged": logged}


def tokens_among(numbers: dict[str, float]) -> int | None:
    """Find the count of tokens seen. A trainer that does not keep the count saves 0."""
    return next((round(numbers[key]) for key in TOKEN_KEYS if numbers.get(key, 0) >= 1), None)


def sample_digest(paths: Iterable[str], places: int = 8) -> str:
    """Hash a few short samples of each file. Files with equal digests are probably copies."""
    samples = []
    for path in paths:
        samples += [each.hex() for each in read_samples(path, places, 64)]
    return digest(samples)[:16]
