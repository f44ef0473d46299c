"""Matching the names of saved weights with a model's."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TypeVar

from ckpteval.core.errors import UserError, misfits

T = TypeVar("T")

_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_DEEPEST_PREFIX = 4


def renamed(tensors: dict[str, T], rules: Mapping[str, str | None]) -> dict[str, T]:
    """Apply the rules of `model.rename` in order. A rule whose value is None drops weights."""
    for pattern, replacement in rules.items():
        if replacement is None:
            tensors = {name: each for name, each in tensors.items() if not re.search(pattern, name)}
            continue
        try:
            problem = f'model.rename: "{pattern}" gives two weights one name'
            tensors = _mapped(tensors, partial(re.sub, pattern, replacement), problem)
        except (re.error, IndexError) as error:
            raise UserError(f'model.rename: "{replacement}" cannot be used: {error}') from None
    return tensors


def unwrapped(tensors: dict[str, T]) -> dict[str, T]:
    """Remove what torch.compile, DDP and FSDP add to the names, at the start or further in."""
    problem = "the checkpoint has weights both with and without a wrapper's prefix"
    return _mapped(tensors, partial(_WRAPPER.sub, ""), problem)


def fitted(
    tensors: dict[str, T], expected: Collection[str], *, only_strip: bool = False
) -> dict[str, T]:
    """Strip or add the prefix that makes most names match the model's. No weight is dropped."""
    expected = set(expected)
    if not any(map(_WRAPPER.search, expected)):
        tensors = unwrapped(tensors)
    if tensors.keys() <= expected:
        return tensors

    def swap(name: str, old: str, new: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else name

    def matches(pair: tuple[str, str]) -> int:
        return sum(swap(name, *pair) in expected for name in tensors if name.startswith(pair[0]))

    # A prefix is never swapped for another, which could load a teacher as its student.
    pairs = [(old, "") for old in _prefixes(tensors)]
    pairs += [] if only_strip else [("", new) for new in _prefixes(expected)]
    old, new = max(pairs, key=matches)
    problem = f'the checkpoint has weights both with and without the prefix "{old or new}"'
    return _mapped(tensors, partial(swap, old=old, new=new), problem)


def require_fit(
    model: str,
    *,
    missing: Iterable[str],
    unexpected: Collection[str],
    misshapen: Iterable[str] = (),
) -> None:
    if found := misfits(missing, unexpected, misshapen):
        remedy = "model.weights_key picks one set of weights, and model.rename maps or drops names"
        raise UserError(f"the weights do not fit {model}: {found}", remedy if unexpected else "")


def _prefixes(names: Iterable[str]) -> list[str]:
    """List the names' prefixes, shortest first. A prefix stops before any layer number."""
    starts = {tuple(re.sub(r"(?<![^.])\d+\..*", "", name).split(".")[:-1]) for name in names}
    found = {
        "".join(f"{part}." for part in parts[:depth])
        for parts in starts
        for depth in range(_DEEPEST_PREFIX + 1)
    }
    return sorted(found | {""}, key=lambda prefix: (len(prefix), prefix))


def _mapped(tensors: dict[str, T], rename: Callable[[str], str], problem: str) -> dict[str, T]:
    mapped: dict[str, T] = {}
    for name, tensor in tensors.items():
        if (new := rename(name)) in mapped:
            raise UserError(f"{problem}: {new}")
        mapped[new] = tensor
    return mapped
