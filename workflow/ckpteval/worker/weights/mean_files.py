"""Writes an average in the shape of its newest checkpoint, for code that reads the files itself."""

import os
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save_file

from ckpteval.core.records import Location
from ckpteval.core.settings import ModelSettings
from ckpteval.formats import safetensors_file
from ckpteval.layouts import WEIGHT_FILE_ENDINGS
from ckpteval.worker.weights.mean import mean_tensors
from ckpteval.worker.weights.reading import open_tensors


def write_mean_files(members: Sequence[Location], folder: Path) -> Path:
    """Write safetensors files, and link the newest's other files. Returns the average's path."""
    newest, as_saved = members[-1], ModelSettings()
    mean = mean_tensors([open_tensors(each.weights, as_saved) for each in members])
    own = os.path.commonpath([os.path.dirname(path) for path in newest.weights])
    for path in newest.weights:
        target = folder / os.path.relpath(path, own)
        target.parent.mkdir(parents=True, exist_ok=True)
        tensors = {name: mean[name].read() for name in open_tensors([path], as_saved)}
        save_file(tensors, target, safetensors_file.read_header(path)[0] or None)
    for name in os.listdir(own):
        if os.path.isfile(f"{own}/{name}") and not name.endswith(WEIGHT_FILE_ENDINGS):
            (folder / name).symlink_to(f"{own}/{name}")
    for index in Path(own).glob("*.safetensors.index.json"):
        (folder / index.name).symlink_to(index)
    return folder / os.path.basename(newest.path) if newest.path in newest.weights else folder
