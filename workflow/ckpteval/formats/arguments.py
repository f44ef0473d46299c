"""The arguments that a trainer saved, as plain data and with secrets removed."""

import json
import math
import re
from typing import Any, NamedTuple

from ckpteval.core.limits import excess_of_settings
from ckpteval.formats.inert import Damaged, Inert, opened, read_yaml
from ckpteval.formats.torch_file import StoredTensor, TorchFile

RUN_FILES = ("args.yaml", "hparams.yaml")
CHECKPOINT_FILES = ("training_args.bin",)
TEXT_SUFFIXES = (".yaml", ".yml", ".json")

_SECRET_NAME = re.compile(
    r"(.*[\W_])?((hub|hf|auth|access|api)[\W_]?(token|key)|secret\w*|passw(or)?d|credentials?)"
    r"|(.*[\W_])?((bearer|session|refresh|(hf|hub|api)[\W_]\w+|\w+[\W_]bot)[\W_]token|private[\W_]?key)"
    r"|.*[\W_]pwd|authorization|(.*[\W_])?webhook[\W_]ur[li]"
    r"|token|key|(.*[\W_])?(wandb|mlflow|neptune|comet|huggingface|git(hub|lab)|slack|openai)"
    r"[\W_](\w+_)?(key|token)",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]*@|\bhf_[A-Za-z0-9]{30,}"
    r"|(?:(?<=token=)|(?<=password=)|(?<=api_key=)|(?<=api-key=)|(?<=secret=))[^&\s]+"
)
_MAX_DEPTH = 12
_LONGEST_NAME = 200
_LONGEST_LIST = 500
_MOST_BITS = 10_000
"""Python refuses to print much longer numbers."""


class Arguments(NamedTuple):
    values: dict[str, Any]
    had_secrets: bool


def read_run_args(path: str) -> Arguments:
    """Read a YAML, JSON or pickled file without running any code in it. Raises `Damaged`."""
    return cleaned(read_yaml(path) if path.endswith(TEXT_SUFFIXES) else TorchFile(path).content)


def cleaned(saved: Any) -> Arguments:
    simplifier = _Simplifier()
    values = simplifier.plain(saved, 0)
    return Arguments(values if isinstance(values, dict) else {}, simplifier.removed)


def without_long_lists(section: dict[Any, Any]) -> dict[Any, Any]:
    """A pretraining's config may list many thousands of data files."""
    return {
        name: without_long_lists(value) if isinstance(value, dict) else value
        for name, value in section.items()
        if not (isinstance(value, list) and len(value) > _LONGEST_LIST)
    }


def flattened(arguments: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Make table cells: nested names are joined by dots, and lists become JSON."""
    cells: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, dict):
            cells |= flattened(value, f"{prefix}{name}.")
        else:
            cells[prefix + name] = json.dumps(value) if isinstance(value, list) else value
    return cells


class _Simplifier:
    """A converter to JSON data. It counts items, as YAML aliases can expand without end."""

    def __init__(self) -> None:
        self._items = self._characters = 0
        self.removed = False

    def _count(self, *, values: int = 0, characters: int = 0) -> None:
        self._items += values
        self._characters += characters
        if excess := excess_of_settings(self._items, self._characters):
            raise Damaged(excess)

    def _spelled(self, value: object) -> str:
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise Damaged(f"it has a number of more than the limit of {_MOST_BITS:,} bits")
        self._count(characters=len(text := str(value)))
        return text

    def plain(self, value: Any, depth: int) -> Any:
        self._count(values=1)
        value = value.number() if isinstance(value, StoredTensor) else opened(value)
        if isinstance(value, type) and issubclass(value, Inert):  # such as torch.bfloat16
            return _text(value.name)
        if value is None or depth > _MAX_DEPTH or callable(value):
            return None
        if isinstance(value, dict):
            keys = (key for key in value if isinstance(key, str | int | float))
            named = {_text(self._spelled(key)): value[key] for key in keys}
            hidden = {name for name in named if _is_secret(name)}
            self.removed |= any(named[name] for name in hidden)
            return {k: self.plain(v, depth + 1) for k, v in named.items() if k not in hidden}
        if isinstance(value, set | frozenset):
            return sorted((self.plain(item, depth + 1) for item in value), key=str)
        if isinstance(value, list | tuple):
            secret = {i + 1 for i, item in enumerate(value[:-1]) if _is_secret_flag(item)}
            self.removed |= bool(secret)
            return ["" if i in secret else self.plain(v, depth + 1) for i, v in enumerate(value)]
        if isinstance(value, bool):
            return value
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            self._spelled(value)
            return int(value) if isinstance(value, int) else float(value)  # never a subclass
        text, secrets = _SECRET_TEXT.subn("", self._spelled(value))
        self.removed |= secrets > 0
        return _text(text)


def _is_secret_flag(word: Any) -> bool:
    return isinstance(word, str) and word[:2] == "--" and _is_secret(word[2:])


def _is_secret(name: str) -> bool:
    """Only the name's end is matched, since the pattern would take minutes on a long one."""
    return bool(_SECRET_NAME.fullmatch(name[-_LONGEST_NAME:]))


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
