"""What a task may ask of an engine. Tasks deal in text; only engines tokenise and batch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Message(NamedTuple):
    role: str
    content: str


Prompt = str | tuple[Message, ...]
"""Plain text, or messages to be wrapped in the model's chat template."""


class Continuation(NamedTuple):
    """Score `text` after `prompt`."""

    prompt: Prompt
    text: str


class Document(NamedTuple):
    """Score every token, in as many windows as it takes."""

    text: str


class Reply(NamedTuple):
    """Score the last of these messages, with the tokens that close its turn."""

    messages: tuple[Message, ...]


Request = Continuation | Document | Reply


class Likelihood(NamedTuple):
    logprob: float
    tokens: int
    greedy_tokens: int
    """How many of the tokens the model would have chosen itself."""
    truncated: bool


class Decoding(NamedTuple):
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0


class Generated(NamedTuple):
    text: str
    truncated: bool


class Engine(Protocol):
    """`max_length` narrows the model's window. Answers come in the order of the requests."""

    def score(self, requests: Sequence[Request], max_length: int | None) -> list[Likelihood]: ...

    def generate(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[Generated]: ...
