"""Reading the pipeline's results for one run, from the loop that is training it."""

from pathlib import Path

from ckpteval.core.files import read_json_object
from ckpteval.core.store import Store


def results_of(run_dir: Path, output: str | Path) -> dict[int, dict[str, float]]:
    store, results = Store(Path(output).expanduser()), {}
    for run, steps in store.stored_runs().items():
        # The run's name depends on the pipeline's config, but its history knows its folder.
        history = read_json_object(store.history_file(run))
        history = history or read_json_object(store.spare_history_file(run))
        folders = {record["run_dir"] for record in history.get("steps", {}).values()}
        for step in steps if run_dir.resolve() in (Path(f).resolve() for f in folders) else ():
            view = read_json_object(store.metrics_file(run, step))
            if view.get("metrics"):
                results[step] = view["metrics"]
    return results
