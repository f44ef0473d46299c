"""What `check`, `status` and the end of a run say about the tasks and their data."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from ckpteval.checkpoints.scan import Scan
from ckpteval.config.project import Project
from ckpteval.core.errors import some_of
from ckpteval.planning.status import CheckpointStatus
from ckpteval.tasks.generation import Generation


def notices(scan: Scan, statuses: list[CheckpointStatus]) -> list[str]:
    project = scan.project
    of_data = dict.fromkeys(text for notes in project.notes.values() for text in notes.warnings)
    of_results = (*_blank_lines(project, statuses), *_replaced(project, statuses))
    return [*of_data, *_unread_arguments(scan), *of_results]


def _unread_arguments(scan: Scan) -> Iterator[str]:
    reasons: dict[str, None] = {}
    for run in scan.runs.values():
        history = run.history
        if any(isinstance(each, str) for each in history.arguments.values()):
            used = (each.inputs.get("run_args", "") for each in history.steps.values())
            found = (history.arguments.get(key) for key in used)
            reasons |= dict.fromkeys(each for each in found if isinstance(each, str))
    if reasons:
        yield f"{some_of(reasons, 3)}; runs.csv and `ctx.run_args` lack those arguments"


def _blank_lines(project: Project, statuses: list[CheckpointStatus]) -> Iterator[str]:
    for name, task in project.config.tasks.items():
        if not (isinstance(task, Generation) and task.stops_chat_by_default()):
            continue
        what = "a blank line ends each answer"
        if newest := next((s for s in reversed(statuses) if name in s.results()), None):
            with contextlib.suppress(OSError, ValueError):
                samples = project.store.samples(newest.results()[name])
                if cut := sum(sample.get("ended_by") == "stop" for sample in samples):
                    what = (
                        f"a blank line ended {cut:,} of {len(samples):,} answers at {newest.label}"
                    )
        yield (
            f"{name}: {what}, as `stop` is not set; "
            'set `stop: []` to let the model end its turn, or `stop: ["\\n\\n"]` to keep this'
        )


def _replaced(project: Project, statuses: list[CheckpointStatus]) -> Iterator[str]:
    """Until a result is replaced, its own state gives the reason."""
    labels = defaultdict(list)
    for status in statuses:
        for task, reason in project.correction_log.to_replace.get(status.key, {}).items():
            if task in status.results():
                labels[task, reason].append(status.label)
    for (task, reason), each in labels.items():
        yield f"{task}: the earlier result of {some_of(each)} was computed again, as {reason}"
