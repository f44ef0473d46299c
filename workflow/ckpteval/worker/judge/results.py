"""Stores a task's result again, with its judge's grades added."""

import logging
import socket
from collections.abc import Callable
from datetime import UTC, datetime

from ckpteval.core.errors import InputsChanged, count
from ckpteval.core.records import REVISION, PlannedCheckpoint, PlannedTask, Result
from ckpteval.core.replies import Replies
from ckpteval.core.store import Store
from ckpteval.tasks.base import Example, Scores, Task
from ckpteval.tasks.generation import Generation
from ckpteval.tasks.judging import Judging

log = logging.getLogger(__name__)

Ask = Callable[[list[str]], dict[str, str]]
"""Stores the judge's replies to these prompts, and returns why it has refused any."""


def judged_result(
    store: Store,
    job: str,
    planned: PlannedCheckpoint,
    tasks: tuple[PlannedTask, Task, list[Example]],
    replies: Replies,
    ask: Ask,
) -> tuple[Result, Scores]:
    """Have the judge grade the stored text. It is asked only what `replies` lacks."""
    planned_task, task, examples = tasks
    results = store.results(planned.run, planned.step, damaged_too=True)
    unjudged = next((r for r in results if r.key == planned.to_judge[planned_task.name]), None)
    if unjudged is None:
        raise InputsChanged("its stored outputs are gone")
    assert isinstance(task, Generation)
    judging = Judging(task, examples, store.samples(unjudged))
    missing = replies.missing(judging.prompts())
    log.info("%s: asking the judge %s", planned_task.name, count(len(missing), "question"))
    scores = judging.scores(replies, ask(missing) if missing else {})
    terms = store.terms(unjudged)
    earlier = {n: m.model_copy(update={"terms": terms.get(n)}) for n, m in unjudged.metrics.items()}
    now = {
        "definition": planned_task.settings,
        "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "host": socket.gethostname(),
        "job": job,
    }
    changes = {
        "task": planned_task.name,
        "task_key": planned_task.key,
        "unjudged_key": unjudged.task_key,
        "metrics": earlier | scores.metrics,
        "provenance": unjudged.provenance.model_copy(update=now),
        "revision": REVISION,
        "replaces": None,
    }
    return unjudged.model_copy(update=changes), scores
