"""Converts a loop's arguments and state to plain data that loads without running code."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from ckpteval.formats.arguments import cleaned

_MAX_DEPTH = 8


def plain_arguments(args: Any) -> dict[str, Any]:
    """Convert `args` to a dict with no secrets and no memory addresses."""
    return cleaned(_fields(args, 0)).values


def without_numpy(value: Any) -> Any:
    """Convert NumPy scalars (from a schedule with `np.cos`, say), which `weights_only` rejects."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict) and not isinstance(value, Counter):
        return {key: without_numpy(each) for key, each in value.items()}
    return type(value)(map(without_numpy, value)) if type(value) in (list, tuple) else value


def _fields(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, str | int | float | PurePath | set) or depth > _MAX_DEPTH:
        return value if depth <= _MAX_DEPTH else None
    if isinstance(value, Enum):
        return _fields(value.value, depth + 1)
    if isinstance(value, Sequence):
        return [_fields(each, depth + 1) for each in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if callable(value) or not (isinstance(value, Mapping) or hasattr(value, "__dict__")):
        return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", str(value))
    items = value.items() if isinstance(value, Mapping) else vars(value).items()
    return {key: _fields(each, depth + 1) for key, each in items if not str(key).startswith("_")}
