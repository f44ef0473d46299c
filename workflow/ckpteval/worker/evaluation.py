"""Runs a task's three steps: build the requests, score each example, compute the metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ckpteval.tasks.base import Example, Sample, Scores, Task, WholeTask
from ckpteval.tasks.requests import Classify, Embed, Generate, Picture
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint


def evaluate(task: Task, prepared: list[Example], checkpoint: LoadedCheckpoint) -> Scores:
    """Evaluate all of a task on one checkpoint. `prepared` is what `task.prepare` returned."""
    if isinstance(task, WholeTask):
        return task.evaluate(prepared, checkpoint)
    examples = task.examples_for(prepared, checkpoint)
    samples = score_examples(task, examples, range(len(examples)), checkpoint)
    return task.summarize(prepared, list(samples.values()))


def rescore(task: Task, prepared: list[Example], stored: list[Sample]) -> Scores:
    """Score the outputs of a stored result with the same `outputs_key`, without a model."""
    pairs = zip(prepared, stored, strict=True)
    samples = [task.score(example, task.answers_in(sample)) for example, sample in pairs]
    return task.summarize(prepared, samples)


def score_examples(
    task: Task, examples: list[Example], indices: Iterable[int], checkpoint: LoadedCheckpoint
) -> dict[int, Sample]:
    """Score the examples at these indices of the whole task, and return the samples by index."""
    # A sampled text is seeded by its request's place among all the task's requests of that kind,
    # so we list the requests of every example, and then send only those that are wanted.
    requests = [task.requests(example) for example in examples]
    places = defaultdict[object, list[tuple[int, int]]](list)
    for index, own in enumerate(requests):
        for position, request in enumerate(own):
            kind = request.decoding if isinstance(request, Generate) else type(request)
            places[kind].append((index, position))

    answers: dict[int, list[Any]] = {index: [None] * len(requests[index]) for index in indices}
    for alike in places.values():
        wanted = {number: place for number, place in enumerate(alike) if place[0] in answers}
        batch = [requests[index][position] for index, position in wanted.values()]
        found = _answer(task, batch, tuple(wanted), checkpoint) if batch else ()
        for (index, position), answer in zip(wanted.values(), found, strict=True):
            answers[index][position] = answer
    return {index: task.score(examples[index], own) for index, own in answers.items()}


def _answer(
    task: Task, batch: list[Any], numbers: tuple[int, ...], checkpoint: LoadedCheckpoint
) -> Sequence[Any]:
    first, max_length = batch[0], getattr(task, "max_length", None)
    if isinstance(first, Generate):
        backend = checkpoint.backend(chat=task.uses_chat(), generates=True)
        decoding = first.decoding._replace(indices=numbers)
        return backend.generate([request.prompt for request in batch], decoding, max_length)
    if not isinstance(first, Classify | Embed):
        return checkpoint.backend(chat=task.uses_chat()).score(batch, max_length)
    encoder = checkpoint.classifier() if isinstance(first, Classify) else checkpoint.embedder()
    inputs = [request.content for request in batch]
    is_image = isinstance(first.content, Picture)
    vectors = encoder.of_images(inputs) if is_image else encoder.of_texts(inputs, max_length)
    return list(zip(*vectors, strict=True))
