"""What the name of a checkpoint tells."""

import os
import re

from ckpteval.core.errors import UserError

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")

_STEP_FOLDER = re.compile(
    r"(checkpoint|ckpt|(global[-_]?)?step|it|iter|iteration|epoch)[-_=]?\d+([\W_].*)?|\d+|.*\.ckpt"
)
_EPOCH = re.compile(r"epoch[-_=]?(\d+)")
_STEP = re.compile(r"(?<![a-z])(?:globalstep|steps?|iter|iteration)[-_=]?(\d+)")
_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_LAST_WORD_NUMBER = re.compile(r"(?:^|[\W_]|checkpoint|ckpt|it|model)(\d+)(?:[\W_]\D*)?$")
_VERSION = re.compile(r"-v(\d+)(?=\.\w+$)")
_SEED = re.compile(r"(?<![a-z])seed[-_=]?\d+")
_NO_STEP = re.compile(
    r"\w+=[-+]?[\d.]+(e[-+]?\d+)?|\d+(\.\d+)?e[-+]\d+|\d+\.\d+|-v\d+(?=\.\w+$)"
    rf"|(fp|bf|float|int)(8|16|32)(?!\d)|\d+[-_]?bit|{_SEED.pattern}"
)
_ALIAS = re.compile(r"(?<![a-z])(best|last|latest|final)(?![a-z])")


def is_step_folder(name: str) -> bool:
    """Whether a folder of this name holds one checkpoint, rather than a run."""
    return bool(_STEP_FOLDER.fullmatch(name))


def is_alias(path: str) -> bool:
    return bool(_ALIAS.search(os.path.basename(path)))


def numbers_in(path: str, step_pattern: str | None = None) -> tuple[int | None, float | None]:
    """The step and the epoch, as far as the name plainly gives them."""
    name = os.path.basename(path)
    epoch = _EPOCH.search(name)
    if step_pattern is None:
        # In run_2_epoch3.pt, the number before the epoch is no step.
        rest = _NO_STEP.sub("", name[epoch.end() :] if epoch else name)
        step = _STEP.search(name) or _LAST_WORD_NUMBER.search(rest)
    else:
        step = re.search(step_pattern, name) or re.search(step_pattern, path)
    digits = step and next(filter(None, step.groups() or [step[0]]), "")
    if digits is not None and not digits.isdecimal():
        raise UserError(f'`step` finds "{digits}" in {path}', r"it must capture digits: 'it_(\d+)'")
    return int(digits) if digits else None, float(epoch[1]) if epoch else None


def last_number(path: str) -> int | None:
    """Even one within a word, which is the step in snap3.pt but not in gpt2.pt."""
    found = _LAST_NUMBER.search(_NO_STEP.sub("", os.path.basename(path)))
    return int(found[1]) if found and not is_alias(path) else None


def series(path: str) -> str:
    """What the names of one trainer's successive saves have in common."""
    return seed_in(path) + re.sub(r"\d+", "0", _VERSION.sub("", os.path.basename(path)))


def seed_in(path: str) -> str:
    return "".join(_SEED.findall(os.path.basename(path)))


def version(path: str) -> int:
    """Lightning adds -v1 to a name that is taken."""
    found = _VERSION.search(path)
    return int(found[1]) if found else 0
