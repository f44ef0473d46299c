"""The process in which `ckpteval try` runs a task's first rows, and `check` renders prompts."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.store import Store
from ckpteval.core.trial import TrialReport, TrialRequest, TriedRow, TriedTask
from ckpteval.core.worker_calls import serve
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.base import Example, Task, WholeTask
from ckpteval.tasks.requests import (
    Classify,
    Continuation,
    Document,
    Embed,
    Generate,
    Picture,
    Reply,
)
from ckpteval.worker.devices import JobError
from ckpteval.worker.evaluation import TaskRequests
from ckpteval.worker.hasher import Hasher
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.runtime import Runtime


def answer(request: TrialRequest) -> TrialReport:
    job, tried = request.job, {}
    store, runtime = Store(job.output), Runtime(job.resources, contextlib.nullcontext)

    @contextlib.contextmanager
    def scratch() -> Iterator[Path]:
        yield Path(tempfile.mkdtemp(dir=store.output))

    with runtime.scratch_space(scratch):
        checkpoint = LoadedCheckpoint(job.checkpoints[0], job, runtime, Hasher(store), store)
        checkpoint.output_dir, checkpoint.progress = store.output / "files", lambda done: None
        for name, prepared in request.examples.items():
            settings = job.tasks[name].settings
            task = TASK_TYPES[settings["type"]].model_validate(settings)
            try:
                tried[name] = _try(task, prepared, checkpoint, request)
            except (UserError, InputsChanged, JobError) as error:
                tried[name] = TriedTask(error=f"{error}\n{getattr(error, 'details', '')}".strip())
            except Exception as error:  # anything in users' code and in the libraries
                tried[name] = TriedTask(error=f"{type(error).__name__}: {error}")
        checkpoint.close()
    return TrialReport(tasks=tried)


def _try(
    task: Task, prepared: list[Example], checkpoint: LoadedCheckpoint, request: TrialRequest
) -> TriedTask:
    if isinstance(task, WholeTask):
        texts: list[list[tuple[str, str]]] = []
        scores = task.evaluate(prepared, checkpoint)
    else:
        examples = task.examples_for(prepared, checkpoint)
        # The harness has applied the limit to each of its subtasks.
        examples = examples if task.HAS_SUBTASKS else examples[: request.limit]
        requests = TaskRequests(task, examples)
        texts = [_texts(own, checkpoint) for own in requests.by_example]
        if not request.runs_model:
            return TriedTask(rows=[TriedRow(texts=each) for each in texts])
        samples = requests.score(range(len(examples)), checkpoint)
        scores = task.summarize(prepared, list(samples.values()))
    scores = task.finish(prepared, scores)
    lines = scores.samples if texts else scores.samples[: request.limit]
    pairs = zip(texts or [[]] * len(lines), lines, strict=False)
    return TriedTask(
        rows=[TriedRow(texts=shown, sample=sample) for shown, sample in pairs],
        metrics={name: metric.value for name, metric in scores.metrics.items()},
    )


def _texts(requests: Sequence[object], checkpoint: LoadedCheckpoint) -> list[tuple[str, str]]:
    """Label what the model gets for one example. A prompt that requests share is given once."""
    texts = []
    for request in requests:
        if isinstance(request, Generate | Continuation):
            prompt = request.prompt
            text = prompt if isinstance(prompt, str) else checkpoint.encoder().text(prompt)
            texts += [("prompt", text)] * (("prompt", text) not in texts)
            texts += [("scored", request.text)] if isinstance(request, Continuation) else []
        elif isinstance(request, Reply):
            context, whole, _ = checkpoint.encoder().pair(request)
            texts += [("prompt", context or ""), ("scored", whole.removeprefix(context or ""))]
        elif isinstance(request, Document):
            texts.append(("scored", request.text))
        elif isinstance(request, Classify | Embed) and isinstance(request.content, Picture):
            texts.append(("image", request.content.path))
        elif isinstance(request, Classify | Embed):
            texts += [("text", each) for each in request.content]
    return texts


if __name__ == "__main__":
    serve(TrialRequest, answer)
