"""Sorting and hashing the files that a checkpoint has besides its weights."""

import os
import re
from collections.abc import Collection, Iterable

from ckpteval.checkpoints.listing import list_folder
from ckpteval.core.digest import digest, digest_files
from ckpteval.core.files import Stamp
from ckpteval.core.names import RESULTS_PREFIX
from ckpteval.core.records import ABSENT
from ckpteval.layouts import RESUME_FILE
from ckpteval.layouts.base import is_for_resuming
from ckpteval.layouts.tensor_files import sample_digest

_LARGEST_HASHED = 1 << 24  # the controller only samples larger files
_TEXT = (".json", ".yaml", ".yml", ".txt", ".py")
# A model may have a scheduler, a sampler or a scaler of its own, as diffusion models do.
_MAY_BE_THE_MODELS = re.compile(r"scaler|(scheduler|sampler)(?!.*\.(pt|pth|bin)$)")
_GRADIENT_SCALER = re.compile(r"scaler((\b|_).*)?\.(pt|pth|bin)")


def training_state(names: Collection[str]) -> set[str]:
    found = {name for name in names if any(map(_is_state, name.split("/")))}
    # Beside other training state, a scaler scales gradients. Alone, it scales the model's inputs.
    resumable = bool(found) or "trainer_state.json" in names
    return found | {name for name in names if resumable and _GRADIENT_SCALER.fullmatch(name)}


def _is_state(name: str) -> bool:
    is_common = is_for_resuming(name) and not _MAY_BE_THE_MODELS.match(name)
    return bool(is_common or RESUME_FILE.fullmatch(name)) and not name.endswith(_TEXT)


def nested_files(folder: str, subfolders: Iterable[str]) -> dict[str, Stamp]:
    """List the files in these subfolders and below, by their paths within the folder."""
    found: dict[str, Stamp] = {}
    for sub in subfolders:
        path = f"{folder}/{sub}"
        is_skipped = _is_state(sub) or sub.startswith((RESULTS_PREFIX, "__pycache__"))
        if is_skipped or os.path.islink(path) or not sub.isprintable():
            continue
        try:
            files, below = list_folder(path)
        except OSError:  # it is being deleted, or belongs to another user
            continue
        found |= {f"{sub}/{n}": each for n, each in (files | nested_files(path, below)).items()}
    return found


def digest_of_other_files(folder: str, files: dict[str, Stamp], rest: str | None) -> str:
    found = {"": rest} if rest else {}
    for name, (size, _) in files.items():
        paths = [f"{folder}/{name}"]
        found[name] = (
            digest_files(paths) if size <= _LARGEST_HASHED else f"{size} {sample_digest(paths)}"
        )
    return digest(found) if found else ABSENT
