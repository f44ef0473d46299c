"""A few generated texts from a few of each run's steps, for reading side by side."""

import json
from collections import defaultdict
from typing import Any

from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest
from ckpteval.core.errors import abridged
from ckpteval.core.records import Result
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.table import identity
from ckpteval.tasks.generation import is_right, outputs_in

_STEPS, _EXAMPLES, _LONGEST = 5, 10, 500
_MOST_BYTES = 2_500_000


def excerpts_of(
    store: Store, statuses: list[CheckpointStatus], best_steps: dict[str, int | None]
) -> list[dict[str, Any]]:
    """Return an excerpt for each generation task of the runs in `best_steps`, as many as fit."""
    results: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for status in statuses:
        for task, result in status.results().items():
            if result.provenance.definition.get("type") == "generation":
                results[status.run.name][task].append(result)
    excerpts, room = list[dict[str, Any]](), _MOST_BYTES
    for run in (run for run in best_steps if run in results):
        for excerpt in _of_run(store, run, results[run], best_steps[run]):
            if (room := room - len(json.dumps(excerpt))) < 0:
                return excerpts
            excerpts.append(excerpt)
    return excerpts


def _of_run(
    store: Store, run: str, results: dict[str, list[Result]], best: int | None
) -> list[dict[str, Any]]:
    cache, excerpts = Cache(store.cache_file(f"excerpts-1/{digest(run)}.json")), []
    for task, each in results.items():
        spread = (each[round(i * (len(each) - 1) / (_STEPS - 1))] for i in range(_STEPS))
        steps = {best, *(result.step for result in spread)}
        columns = {}
        for result in (result for result in each if result.step in steps):
            key = identity(result)
            if not cache.get(key) and (rows := _first_rows(store, result)):
                cache.put(key, rows)
            if rows := cache.get(key):
                columns[result.step] = rows
        examples = [
            {
                "prompt": row[0]["prompt"],
                "target": row[0]["target"],
                "outputs": [[cell["output"], cell["right"]] for cell in row],
            }
            for row in zip(*columns.values(), strict=False)
        ]
        excerpts.append({"run": run, "task": task, "steps": list(columns), "examples": examples})
    cache.save()
    return excerpts


def _first_rows(store: Store, result: Result) -> list[dict[str, Any]]:
    try:
        samples = store.samples(result)[:_EXAMPLES]
    except (FileNotFoundError, ValueError):  # a damaged file must not cost the whole report
        return []
    return [
        {
            "prompt": abridged(sample["prompt"], _LONGEST),
            "target": abridged(" | ".join(sample["targets"]), _LONGEST),
            "output": abridged(outputs_in(sample)[0], _LONGEST),
            "right": bool(is_right(sample)),
        }
        for sample in samples
    ]
