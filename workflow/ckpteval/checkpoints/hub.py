"""Turning a Hub id into a local folder, once, so that jobs need no network."""

import re
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ckpteval.checkpoints.model_files import MODEL_FILES, NAMED_TEMPLATE
from ckpteval.core.errors import UserError
from ckpteval.core.files import names_in
from ckpteval.core.s3 import is_remote
from ckpteval.core.text import what_is_near
from ckpteval.layouts.weight_sets import PRETRAINED, has_pretrained_files

_FIRST_WAIT, _LONGEST_WAIT = 60.0, 3600.0


class _Failure(NamedTuple):
    error: Exception
    at: float
    wait: float


_failures: dict[tuple[str, bool], _Failure] = {}
"""Each download's last failure. Offline, an attempt is slow, and `watch` asks at every poll."""


def local_folder(reference: str, setting: str, *, weights: bool = False) -> str:
    """Return the folder that `reference` names. For a Hub id, download its files first."""
    if is_remote(reference):
        raise UserError(
            f"{setting}: only a run's checkpoints can be read from a bucket",
            f"copy {reference} to a folder that jobs can read, and name that folder",
        )
    path = Path(reference).expanduser()
    if path.exists():
        return str(path if path.is_dir() else path.parent)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?", reference):
        raise UserError(f'{setting}: "{reference}" does not exist', what_is_near(path))
    try:
        return _download(reference, weights)
    except Exception as error:  # network errors come from several libraries
        raise UserError(
            f'{setting}: "{reference}" is not a folder, and cannot be had from the Hub',
            f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}",
            what_is_near(path),
        ) from None


@cache
def _download(reference: str, weights: bool) -> str:
    """Fall back on the Hub's cache. After a failure, wait twice as long as the last time."""
    import huggingface_hub as hub

    repository, _, named = reference.partition("@")
    revision = named or None
    last = _failures.get((reference, weights))
    is_waiting = last and time.monotonic() - last.at < last.wait
    try:
        if last and is_waiting:
            raise last.error.with_traceback(None)
        paths = _fetch(repository, revision, weights)
    except Exception as error:
        if not is_waiting:
            wait = min(2 * last.wait, _LONGEST_WAIT) if last else _FIRST_WAIT
            _failures[reference, weights] = _Failure(error, time.monotonic(), wait)
        cached = (hub.try_to_load_from_cache(repository, f, revision=revision) for f in MODEL_FILES)
        paths = [path for path in cached if isinstance(path, str)]
        if not paths or (weights and not has_pretrained_files(names_in(Path(paths[0]).parent))):
            raise
    return str(Path(paths[0]).parent)


def _fetch(repository: str, revision: str | None, weights: bool) -> list[str]:
    import huggingface_hub as hub

    info = hub.model_info(repository, revision=revision, timeout=15)
    there = [file.rfilename for file in info.siblings or ()]
    # Python files are downloaded too, but only run if `trust_remote_code` is set.
    names = [name for name in there if name in MODEL_FILES or re.fullmatch(r"\w+\.py", name)]
    saved = list(filter(PRETRAINED.fullmatch, there)) if weights else []
    names += [name for name in saved if ".safetensors" in name] or saved
    if not names:
        raise FileNotFoundError("the repository has no config or tokenizer")
    names += filter(NAMED_TEMPLATE.fullmatch, there)  # last, as the first path gives the folder
    return [hub.hf_hub_download(repository, name, revision=revision) for name in names]
