"""Folder names for runs and tasks. Stored results lie under them, so the rules must not change."""

import re
from functools import cache
from pathlib import Path

from ckpteval.core.digest import digest

DEFAULT_CONFIG = Path("configs/config.yaml")
RESULTS_PREFIX = "eval-results-"

# Braces are Snakemake wildcards; the rest trouble shells or other operating systems.
_UNSAFE = re.compile(r'[{}\\/*?"<>|:$`\x00-\x1f\x7f]|^[-.\s]|\s$')
_TAKEN = re.compile(rf"{RESULTS_PREFIX}.*|.*\.(csv|html|json|log)")
_LONGEST = 120


def safe_name(name: str) -> str:
    """Return the name if it is a safe file name, or else a readable form of it with a digest."""
    fits = 0 < len(name.encode()) <= _LONGEST
    if fits and not _UNSAFE.search(name) and not _TAKEN.fullmatch(name):
        return name
    readable = _UNSAFE.sub("_", name).encode()[:_LONGEST].decode(errors="ignore")
    return f"{readable.replace(RESULTS_PREFIX, 'eval_results-')}-{digest(name)[:8]}"


@cache
def run_folder(run: str) -> str:
    """The run's folder below the output: nested runs stay nested."""
    return "/".join(safe_name(part) for part in run.split("/"))
