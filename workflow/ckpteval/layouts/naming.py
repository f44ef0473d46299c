"""Recognising words in checkpoints' names, such as best, ema and seed."""

import os
import re
from functools import lru_cache

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")

_NUMBERED = (
    r"(checkpoint|ckpt|(global[-_]?)?step|it|iter|iteration|epoch)[-_=]?\d+((\.\d+)?[kmbKMB])?"
)
_STEP_FOLDER = re.compile(rf"{_NUMBERED}([\W_].*)?|\d+|.*\.ckpt")
_VERSION = re.compile(r"-v(\d+)(?=\.\w+$)")
_SEED = re.compile(r"(?<![a-z])seed[-_=]?\d+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z]{2}|EMA|SWA)")
ALIAS = re.compile(r"(?<![a-z])(best|last|latest|final)(?![a-z])")
AVERAGED = re.compile(r"(?<![a-z])((model)?ema(only|model|weights)?|swa)(?![a-z])")


@lru_cache(maxsize=1 << 16)
def words_of(name: str) -> str:
    """Lower the case and split camel case, so that modelEMA becomes model_ema."""
    return _CAMEL_CASE.sub("_", name).lower()


def names_only_a_step(name: str) -> bool:
    """Whether the name is like global_step_10. Any other name with a number may be a run's."""
    return bool(re.fullmatch(_NUMBERED, name))


def is_step_folder(name: str) -> bool:
    """Whether a folder of this name holds one checkpoint, rather than a run."""
    return bool(_STEP_FOLDER.fullmatch(name))


def is_alias(path: str) -> bool:
    return bool(ALIAS.search(words_of(os.path.basename(path))))


@lru_cache(maxsize=1 << 16)
def is_averaged(name: str) -> bool:
    """Whether the name says that these are a moving average of the trained weights."""
    return bool(AVERAGED.search(words_of(name)))


def series(path: str) -> str:
    """Blank out the name's numbers, except a seed, so that successive saves get one name."""
    return seed_in(path) + re.sub(r"\d+", "0", _VERSION.sub("", os.path.basename(path)))


def seed_in(path: str) -> str:
    return "".join(_SEED.findall(os.path.basename(path)))


def version(path: str) -> int:
    """Read the -v1 that Lightning adds to a name that is taken."""
    found = _VERSION.search(path)
    return int(found[1]) if found else 0
