"""What `check`, `status` and the end of a run say about the tasks and their data."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from ckpteval.checkpoints.catalog import Catalog
from ckpteval.config.composites import composites_in, disagreement
from ckpteval.config.project import Project
from ckpteval.control.look import Snapshot
from ckpteval.core.errors import did_you_mean, some_of
from ckpteval.planning.status import CheckpointStatus
from ckpteval.tasks.generation import Generation, generated_in


def notices(snapshot: Snapshot) -> list[str]:
    project, statuses = snapshot.project, snapshot.statuses
    of_data = dict.fromkeys(text for notes in project.notes.values() for text in notes.warnings)
    of_results = (
        *_blank_lines(project, statuses),
        *_unfit_parts(project, statuses),
        *_replaced(snapshot),
    )
    return [*of_data, *_unread_arguments(snapshot.catalog), *of_results]


def _unread_arguments(catalog: Catalog) -> Iterator[str]:
    reasons: dict[str, None] = {}
    for run in catalog.runs.values():
        if unread := {k: v for k, v in run.arguments_by_digest.items() if isinstance(v, str)}:
            used = (each.inputs.get("run_args") for each in run.checkpoints.values())
            reasons |= dict.fromkeys(unread[key] for key in used if key in unread)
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
                ends = [each.ended_by for sample in samples for each in generated_in(sample)]
                if cut := ends.count("stop"):
                    answers = f"{cut:,} of {len(ends):,} answers"
                    what = f"a blank line ended {answers} at {newest.label}"
        yield (
            f"{name}: {what}, as `stop` is not set; "
            'set `stop: []` to let the model end its turn, or `stop: ["\\n\\n"]` to keep this'
        )


def _unfit_parts(project: Project, statuses: list[CheckpointStatus]) -> Iterator[str]:
    """Some tasks name their metrics and directions only in their results."""
    config = project.config
    for name, composite in composites_in(config).items():
        for part, weighting in composite.of.items():
            shown, _, metric = part.partition("/")
            task, stored = config.stored_as(shown, metric)
            newest = next(filter(None, (s.results().get(task) for s in reversed(statuses))), None)
            if newest and stored not in newest.metrics:
                hint = did_you_mean(stored, newest.metrics)
                where = f"{newest.run}@{newest.step}"
                yield f"{name} has no score at {where}, which lacks {part}; {hint}"
            elif newest:
                direction = config.direction(shown, metric, newest.higher_is_better.get(stored))
                if problem := disagreement(direction, weighting.weight):
                    yield f"{name} has no score, because of {part}: {problem}"


def _replaced(snapshot: Snapshot) -> Iterator[str]:
    """Until a result is replaced, its own state gives the reason."""
    labels = defaultdict(list)
    for (key, task), reason in snapshot.corrections.items():
        if (status := snapshot.by_key.get(key)) and task in status.results():
            labels[task, reason].append(status.label)
    for (task, reason), each in labels.items():
        yield f"{task}: the earlier result of {some_of(each)} was computed again, as {reason}"
