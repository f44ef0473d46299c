"""Reading the pipeline's results for one run, from the loop that is training it."""

import json
from pathlib import Path
from typing import Any

from ckpteval.core.files import read_if_present
from ckpteval.core.store import Store


def results_of(run_dir: Path, output: str | Path) -> dict[int, dict[str, float]]:
    store, results = Store(Path(output).expanduser()), {}
    for run, steps in store.stored_runs().items():
        # The run's name depends on the pipeline's config, but its history knows its folder.
        history = _read(store.history_file(run)) or _read(store.spare_history_file(run))
        folders = {sighting["run_dir"] for sighting in history.get("steps", {}).values()}
        for step in steps if run_dir.resolve() in (Path(f).resolve() for f in folders) else ():
            view = _read(store.metrics_file(run, step))
            if view.get("metrics"):
                results[step] = view["metrics"]
    return results


def _read(path: Path) -> dict[str, Any]:
    """Read JSON, treating a damaged file as empty so that it cannot end the training."""
    try:
        return dict(json.loads(read_if_present(path) or "{}"))
    except ValueError:
        return {}
