"""Starting the shipped workflow from any folder."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ckpteval.jobs import CONFIG_VARIABLE, workflow_root

_SETS_CAPACITY = re.compile(r"--(cores|jobs|profile|executor)(=.*)?|-[a-zA-Z]*[cje](\d+|all)?")


def snakemake_command(options: Sequence[str]) -> list[str]:
    root, arguments = workflow_root(), []
    for option in options:
        arguments += option.split("=", 1) if option.startswith("--profile=") else [option]
    for index, option in enumerate(arguments[:-1]):
        shipped = root / "profiles" / arguments[index + 1]
        if option == "--profile" and not os.path.exists(arguments[index + 1]) and shipped.is_dir():
            arguments[index + 1] = str(shipped)
    if not any(map(_SETS_CAPACITY.fullmatch, options)) and "SNAKEMAKE_PROFILE" not in os.environ:
        arguments = ["--cores", "all", *arguments]
    return [sys.executable, "-m", "snakemake", "--snakefile", str(root / "Snakefile"), *arguments]


def run_workflow(config: Path, options: Sequence[str]) -> NoReturn:
    """Become Snakemake, so that signals and the exit status are its own."""
    sys.stdout.flush()
    # Not --configfile: Snakemake would read the file first, and explain a mistake less well.
    os.execve(
        sys.executable, snakemake_command(options), os.environ | {CONFIG_VARIABLE: str(config)}
    )
