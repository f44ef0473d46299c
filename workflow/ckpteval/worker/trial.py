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
from ckpteval.tasks.base import Example, Sample, Task, WholeTask
from ckpteval.tasks.generation import Generation, outputs_in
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
        with contextlib.closing(checkpoint):  # after Ctrl-C too, its server has to end
            for name, prepared in request.examples.items():
                settings = job.tasks[name].settings
                task = TASK_TYPES[settings["type"]].model_validate(settings)
                try:
                    tried[name] = _try(task, prepared, checkpoint, request)
                except Exception as error:  # anything in users' code and in the libraries
                    tried[name] = TriedTask(error=_explained(error))
    return TrialReport(tasks=tried)


def _explained(error: Exception) -> str:
    if isinstance(error, UserError | InputsChanged | JobError):
        return f"{error}\n{getattr(error, 'details', '')}".strip()
    return f"{type(error).__name__}: {error}"


def _try(
    task: Task, prepared: list[Example], checkpoint: LoadedCheckpoint, request: TrialRequest
) -> TriedTask:
    if isinstance(task, WholeTask):
        previews = () if task.RUNS_USER_CODE else (task.preview([each]) for each in prepared)
        texts = [list(each.items()) for each in previews]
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
    lines = [_readable(task, prepared, index, line) for index, line in enumerate(lines)]
    pairs = zip(texts or [[]] * len(lines), lines, strict=False)
    return TriedTask(
        rows=[TriedRow(texts=shown, sample=sample) for shown, sample in pairs],
        metrics={name: metric.value for name, metric in scores.metrics.items()},
    )


def _readable(task: Task, prepared: list[Example], index: int, sample: Sample) -> Sample:
    """Name the classes and choices, add the judge's prompt, and leave out what says nothing."""
    if task.RUNS_USER_CODE or task.HAS_SUBTASKS or index >= len(prepared):
        return sample
    example, shown = prepared[index], dict(sample)
    if names := example.get("choices") or prepared[0].get("classes"):
        right = "answer" if "choices" in example else "label"
        shown |= {key: names[sample[key]] for key in (right, "predicted")}
    if isinstance(task, Generation) and task.judge:
        answer = task.answer_in(outputs_in(sample)[0]) or ""
        shown["the judge would get"] = task.judge.prompt_for(example, answer)
    same = {"prediction": sample.get("output"), "predictions": sample.get("outputs")}
    plain: Sample = same | {"targets": [], "truncated": False}
    return {key: value for key, value in shown.items() if key not in plain or value != plain[key]}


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
