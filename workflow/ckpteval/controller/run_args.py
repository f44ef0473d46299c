"""The arguments that a trainer saved, read as plain data and with secrets removed."""

import json
import math
import re
from typing import Any

from ckpteval.controller.inert import Inert, read_torch_file, read_yaml

RUN_FILES = ("args.yaml", "hparams.yaml")
CHECKPOINT_FILES = ("training_args.bin",)

_SECRET_NAME = re.compile(
    r"(.*[\W_])?((hub|hf|auth|access|api)[\W_]?(token|key)|secret\w*|passw(or)?d|credentials?)"
    r"|token|key|wandb[\W_]key",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_MAX_DEPTH = 12
_MAX_ITEMS = 100_000


def read_run_args(path: str) -> dict[str, Any]:
    """Raises ValueError if the file cannot be read. No code in it runs."""
    try:
        loaded = read_yaml(path) if path.endswith(".yaml") else read_torch_file(path)
        arguments = _Simplifier().plain(loaded, 0)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path} cannot be read: {error!r:.200}") from None
    return arguments if isinstance(arguments, dict) else {}


def flattened(arguments: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """One cell's worth for each name: nested names are joined by dots, and lists become JSON."""
    cells: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, dict):
            cells |= flattened(value, f"{prefix}{name}.")
        else:
            cells[prefix + name] = json.dumps(value) if isinstance(value, list) else value
    return cells


class _Simplifier:
    """Makes JSON data. Aliases can make a small file expand without end, so items are counted."""

    def __init__(self) -> None:
        self._items = 0

    def plain(self, value: Any, depth: int) -> Any:
        self._items += 1
        if self._items > _MAX_ITEMS:
            raise ValueError(f"it has more than {_MAX_ITEMS:,} values")
        if depth > _MAX_DEPTH or isinstance(value, type):
            return None
        if isinstance(value, Inert):
            return self.plain(value.data(), depth + 1)
        if isinstance(value, dict):
            kept = (key for key in value if not _SECRET_NAME.fullmatch(str(key)))
            return {str(key): self.plain(value[key], depth + 1) for key in kept}
        if isinstance(value, list | tuple | set):
            items = sorted(value, key=str) if isinstance(value, set) else value
            return [self.plain(item, depth + 1) for item in items]
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        return _URL_PASSWORD.sub("", str(value))
