"""A few generated texts from a few of each run's steps, for reading side by side."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckpteval.config.project import Project
from ckpteval.core.errors import abridged
from ckpteval.core.records import Result
from ckpteval.core.store import Store
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.analysis.curves import identity
from ckpteval.results.analysis.findings import Standing
from ckpteval.results.analysis.memo import Memo

_STEPS, _EXAMPLES, _LONGEST = 5, 10, 500
_MOST_BYTES = 2_500_000


def excerpts_of(
    project: Project,
    statuses: list[CheckpointStatus],
    runs: list[str],
    standings: Mapping[str, Standing],
) -> list[dict[str, Any]]:
    """For each generation task, and as many of these runs as fit, in their order."""
    results: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for status in statuses:
        for task, result in status.results().items():
            if result.provenance.definition.get("type") == "generation":
                results[status.run.name][task].append(result)
    excerpts, room = list[dict[str, Any]](), _MOST_BYTES
    for run in (run for run in runs if run in results):
        best = standings[run].best.step if run in standings else None
        for excerpt in _of_run(project.store, run, results[run], best):
            if (room := room - len(json.dumps(excerpt))) < 0:
                return excerpts
            excerpts.append(excerpt)
    return excerpts


def _of_run(
    store: Store, run: str, results: dict[str, list[Result]], best: int | None
) -> list[dict[str, Any]]:
    memo, read, excerpts = Memo(store, "excerpts-1", run), {}, []
    for task, each in results.items():
        spread = (each[round(i * (len(each) - 1) / (_STEPS - 1))] for i in range(_STEPS))
        steps = {best, *(result.step for result in spread)}
        columns = {}
        for result in (result for result in each if result.step in steps):
            key = identity(result)
            if rows := memo.known.get(key) or _first_rows(store, result):
                columns[result.step] = read[key] = rows
        examples = [
            {
                "prompt": row[0]["prompt"],
                "target": row[0]["target"],
                "outputs": [[cell["output"], cell["right"]] for cell in row],
            }
            for row in zip(*columns.values(), strict=False)
        ]
        excerpts.append({"run": run, "task": task, "steps": list(columns), "examples": examples})
    memo.replace(read)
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
            "output": abridged(sample["output"], _LONGEST),
            "right": bool(sample["exact_match"]),
        }
        for sample in samples
    ]
