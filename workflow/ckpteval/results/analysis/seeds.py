"""Grouping runs into settings. A setting is the runs that differ only in their seed."""

import os
import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

from ckpteval.checkpoints.catalog import AVERAGE
from ckpteval.results.table import Arguments, grouped

_SEED = re.compile(r"(.*[._])?seed", re.IGNORECASE)
_SEED_IN_NAME = re.compile(r"(?<=seed)([-_=]?)\d+", re.IGNORECASE)
# These arguments say only what a run is called, where it writes or which device it uses.
_INCIDENTAL = re.compile(
    r"(.*[._])?((output|out|logging|log|run|save|checkpoint|ckpt|work|root)_?(dir|folder|path|file)"
    r"|(run|exp|experiment|job)_?(name|id)|hub_model_id|resume(_from_checkpoint)?|local_rank|port)"
    r"|name|output|gpu|device|(wandb|mlflow|distributed_state|__cached_).*",
    re.IGNORECASE,
)
_READ_FROM = re.compile(
    r"(.*\.)?(init|pretrained|base|teacher|load|data(set)?)[._](checkpoint|ckpt|root)_?(dir|path)",
    re.IGNORECASE,
)
_MOST_IN_A_NAME = 3


def differing(arguments: Arguments) -> list[str]:
    """Return the arguments in which the runs differ, except incidental ones such as paths."""
    known = [each for each in arguments.values() if each]
    names = sorted(
        name
        for name in set[str]().union(*known)
        if _READ_FROM.fullmatch(name) or not _INCIDENTAL.fullmatch(name)
    )
    return [name for name in names if len({each.get(name) for each in known}) > 1]


def settings_of(arguments: Arguments, group_by: list[str] | None) -> dict[str, str]:
    """The name of each run's setting. A run that is alone in its setting gives it its name."""
    names = group_by or [name for name in differing(arguments) if not _SEED.fullmatch(name)]
    if AVERAGE not in names and any(AVERAGE in each for each in arguments.values()):
        names = [*names, AVERAGE]  # an average is not another seed

    def values(run: str) -> tuple[Any, ...]:
        return tuple(
            run if name == "run" and group_by else arguments[run].get(name) for name in names
        )

    def is_known(run: str) -> bool:
        return any(v is not None and n != AVERAGE for n, v in zip(names, values(run), strict=True))

    if group_by:
        alike = grouped(arguments, lambda r: values(r) if is_known(r) else r)
        groups = list(alike.values())
    else:
        alike = grouped(arguments, lambda run: values(run) if arguments[run] else _unseeded(run))
        groups = [
            group for runs in alike.values() for group in _with_distinct_seeds(runs, arguments)
        ]
    labels = [_label(runs, names, arguments) for runs in groups]
    uses = Counter(labels)
    return {
        run: label if uses[label] == 1 or len(runs) == 1 else f"{runs[0]} and {len(runs) - 1} more"
        for runs, label in zip(groups, labels, strict=True)
        for run in runs
    }


def _with_distinct_seeds(runs: list[str], arguments: Arguments) -> list[list[str]]:
    """Split by name if two runs share a seed: they differ in something that is not recorded."""

    def seed(run: str) -> Hashable:
        stated = sorted(item for item in arguments[run].items() if _SEED.fullmatch(item[0]))
        return tuple(stated) or tuple(match[0] for match in _SEED_IN_NAME.finditer(run))

    if len(grouped(runs, seed)) == len(runs):
        return [runs]
    return list(grouped(runs, _unseeded).values())


def _unseeded(run: str) -> str:
    return _SEED_IN_NAME.sub(r"\1*", run)


def _label(runs: list[str], names: list[str], arguments: Arguments) -> str:
    if len(runs) == 1:
        return runs[0]
    if len(patterns := set(map(_unseeded, runs))) == 1:
        return patterns.pop()
    if 0 < len(names) <= _MOST_IN_A_NAME:
        own = arguments[runs[0]]
        return ", ".join(
            f"{name}={own.get(name)}" for name in names if name != AVERAGE or name in own
        )
    return f"{os.path.commonprefix(runs)}*"  # noqa: RUF071 (they are names, not paths)
