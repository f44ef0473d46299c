"""What the name of a checkpoint tells."""

import os
import re

from ckpteval.core.errors import UserError

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")

_STEP_FOLDER = re.compile(
    r"((checkpoint|ckpt|(global[-_]?)?step|it|iter|iteration|epoch)[-_=]?)\d+(\W.*|_.*)?|\d+|.*\.ckpt"
)
_EPOCH = re.compile(r"epoch[-_=]?(\d+)")
_STEP = re.compile(r"(?<![a-z])(?:globalstep|steps?|iter|iteration)[-_=]?(\d+)")
_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_VERSION = re.compile(r"-v(\d+)(?=\.\w+$)")
_NO_STEP = re.compile(r"\d+\.\d+|(fp|bf|float|int)(8|16|32)(?!\d)|-v\d+(?=\.\w+$)")


def is_step_folder(name: str) -> bool:
    """Whether a folder of this name holds one checkpoint, rather than a run."""
    return bool(_STEP_FOLDER.fullmatch(name))


def numbers_in(path: str, step_pattern: str | None = None) -> tuple[int | None, float | None]:
    """The step and the epoch, as far as the name gives them."""
    name = os.path.basename(path)
    epoch = _EPOCH.search(name)
    if step_pattern is None:
        step = _STEP.search(name) or _LAST_NUMBER.search(_NO_STEP.sub("", _EPOCH.sub("", name)))
        # In resnet50_epoch3.pt, the other number is the model's.
        if epoch and step and step.re is _LAST_NUMBER and step[1] not in name[epoch.end() :]:
            step = None
    else:
        step = re.search(step_pattern, name) or re.search(step_pattern, path)
    digits = step and next(filter(None, step.groups() or [step[0]]), "")
    if digits is not None and not digits.isdecimal():
        raise UserError(f'`step` finds "{digits}" in {path}', r"it must capture digits: 'it_(\d+)'")
    return int(digits) if digits else None, float(epoch[1]) if epoch else None


def series(path: str) -> str:
    """What the names of one trainer's successive saves have in common."""
    return re.sub(r"\d+", "0", _VERSION.sub("", os.path.basename(path)))


def version(path: str) -> int:
    """Lightning adds -v1 to a name that is taken."""
    found = _VERSION.search(path)
    return int(found[1]) if found else 0
