"""Runs a task's three steps: build the requests, score each example, compute the metrics."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any

from ckpteval.tasks import workload
from ckpteval.tasks.base import Example, Sample, Task
from ckpteval.tasks.requests import Classify, Document, Embed, Generate, Picture, Window
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint


class TaskRequests:
    """The requests of all of a task's examples, any of which can then be scored."""

    def __init__(self, task: Task, examples: list[Example]) -> None:
        self._task, self.examples = task, examples
        self.by_example = [task.requests(example) for example in examples]
        # A sampled text is seeded by its request's place among all the task's requests of that
        # kind, so it does not depend on which examples are scored together.
        self._places = defaultdict[object, list[tuple[int, int]]](list)
        for index, own in enumerate(self.by_example):
            for position, request in enumerate(own):
                kind = request.decoding if isinstance(request, Generate) else type(request)
                self._places[kind].append((index, position))

    @cached_property
    def sizes(self) -> list[int]:
        return list(map(workload.size_of, self.by_example))

    @cached_property
    def _order(self) -> dict[bool, list[int]]:
        order = defaultdict[bool, list[int]](list)
        for index, own in sorted(enumerate(self.by_example), key=lambda e: workload.opening(e[1])):
            order[workload.generates(own)].append(index)
        return order

    def for_examples(self, examples: list[Example]) -> "TaskRequests":
        """Return the requests for another checkpoint's examples, which are usually the same."""
        if examples is self.examples:
            return self
        other = TaskRequests(self._task, examples)
        if other.by_example == self.by_example:
            other.sizes, other._order = self.sizes, self._order
        return other

    def size_of(self, indices: Iterable[int]) -> int:
        return sum(map(self.sizes.__getitem__, indices))

    def in_order(self, indices: Container[int]) -> dict[bool, list[int]]:
        """Group examples by whether they generate text, with like prefixes side by side."""
        groups = {key: [i for i in order if i in indices] for key, order in self._order.items()}
        return {generates: group for generates, group in sorted(groups.items()) if group}

    def score(self, indices: Iterable[int], checkpoint: LoadedCheckpoint) -> dict[int, Sample]:
        """Score the examples at these indices, and return the samples by index."""
        task, requests = self._task, self.by_example
        answers: dict[int, list[Any]] = {index: [None] * len(requests[index]) for index in indices}
        for alike in self._places.values():
            wanted = {number: place for number, place in enumerate(alike) if place[0] in answers}
            if not (batch := [requests[index][position] for index, position in wanted.values()]):
                continue
            found = _answer(task, batch + self._filler(batch), tuple(wanted), checkpoint)
            for (index, position), answer in zip(wanted.values(), found[: len(batch)], strict=True):
                answers[index][position] = answer
        return {index: task.score(self.examples[index], own) for index, own in answers.items()}

    def load_model(self, index: int, checkpoint: LoadedCheckpoint) -> None:
        """Load what answers an example, so that scoring can be timed alone."""
        if requests := self.by_example[index]:
            _answerer(self._task, requests[0], checkpoint)

    def batch_size(self, indices: list[int], checkpoint: LoadedCheckpoint) -> int:
        """Return for how many of these examples the backend generates text at once."""
        own = (request for index in indices for request in self.by_example[index])
        requests = [request for request in own if isinstance(request, Generate)]
        longest = max(requests, key=lambda request: request.decoding.max_new_tokens)
        prompts, max_length = [r.prompt for r in requests], getattr(self._task, "max_length", None)
        backend = _answerer(self._task, longest, checkpoint)
        rows: int = backend.batch_size(prompts, longest.decoding, max_length)
        most = max(1, rows * len(indices) // len(requests))
        return math.ceil(len(indices) / math.ceil(len(indices) / most))  # batches of one size

    def _filler(self, batch: list[Any]) -> list[Any]:
        """A backend refuses a batch without a token, so blank documents get another beside them."""
        if not all(isinstance(each, Document) and not each.text.strip() for each in batch):
            return []
        others: list[Any] = [self.by_example[i][position] for i, position in self._places[Document]]
        return sorted((d for d in others if d.text.strip()), key=lambda d: len(d.text))[:1]


def _answerer(task: Task, request: object, checkpoint: LoadedCheckpoint) -> Any:
    """Return the backend or encoder for this kind of request."""
    if isinstance(request, Classify | Embed):
        return checkpoint.classifier() if isinstance(request, Classify) else checkpoint.embedder()
    if isinstance(request, Window):
        return checkpoint.token_windows()
    return checkpoint.backend(chat=task.uses_chat(), generates=isinstance(request, Generate))


def _answer(
    task: Task, batch: list[Any], numbers: tuple[int, ...], checkpoint: LoadedCheckpoint
) -> Sequence[Any]:
    first, max_length = batch[0], getattr(task, "max_length", None)
    answerer = _answerer(task, first, checkpoint)
    if isinstance(first, Generate):
        decoding = first.decoding._replace(indices=numbers)
        return list(answerer.generate([request.prompt for request in batch], decoding, max_length))
    if not isinstance(first, Classify | Embed):
        return list(answerer.score(batch, max_length))
    inputs = [request.content for request in batch]
    is_image = isinstance(first.content, Picture)
    vectors = answerer.of_images(inputs) if is_image else answerer.of_texts(inputs, max_length)
    return list(zip(*vectors, strict=True))
