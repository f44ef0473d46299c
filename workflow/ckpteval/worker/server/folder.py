"""The transformers folder that a server loads."""

from pathlib import Path

from ckpteval.layouts.naming import WEIGHT_SUFFIXES
from ckpteval.layouts.weight_sets import ADAPTER_CONFIG
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.pretrained import write_pretrained


def write_folder(loader: Loader, folder: Path, dtype: str) -> None:
    """Link to the checkpoint's files where transformers reads those, and else write the model."""
    if (own := loader.pretrained_folder()) is None:
        write_pretrained(loader, folder, dtype)
        return
    # A server loads whatever weights it finds in the folder, such as an EMA beside the model's.
    folder.mkdir()
    weights = {Path(path).name for path in loader.files.weights}
    for path in own.iterdir():
        is_foreign = path.suffix in WEIGHT_SUFFIXES or path.name == ADAPTER_CONFIG
        if path.name in weights or (path.is_file() and not is_foreign):
            (folder / path.name).symlink_to(path.absolute())
