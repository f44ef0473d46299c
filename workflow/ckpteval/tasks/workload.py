"""Rough sizes of requests, for dividing a task before anything has been tokenised or timed."""

from collections.abc import Sequence

from ckpteval.tasks.requests import AnyRequest, Continuation, Generate, Picture, Window

CHARACTERS_PER_TOKEN = 4
_CHARACTERS_PER_IMAGE = 200 * CHARACTERS_PER_TOKEN
_COST_OF_GENERATING = 3  # a generated token takes about as long as this many of a prompt


def opening(requests: Sequence[AnyRequest]) -> str:
    """Return the text that an example starts with. Sorting by it puts shared prefixes together."""
    return str(requests[0][0]) if requests else ""


def generates(requests: Sequence[AnyRequest]) -> bool:
    return any(isinstance(each, Generate) for each in requests)


def size_of(requests: Sequence[AnyRequest]) -> int:
    """Estimate one example's work, in characters of a prompt. A repeated prompt counts once."""
    size = 1 + sum(map(len, {str(each[0]) for each in requests}))
    for each in requests:
        if isinstance(each, Generate):
            size += each.decoding.max_new_tokens * CHARACTERS_PER_TOKEN * _COST_OF_GENERATING
        elif isinstance(each, Continuation):
            size += len(each.text)
        elif isinstance(each, Window):
            size += (each.end - each.start) * CHARACTERS_PER_TOKEN
        elif isinstance(each[0], Picture):
            size += _CHARACTERS_PER_IMAGE
    return size
