"""The requests that tasks make and their answers. Tasks use text; backends tokenise and batch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ckpteval.core.files import Stamp
from ckpteval.formats.token_files import TokenFile

Turn = dict[str, Any]
"""A message as a chat template takes it."""


def text_of(turn: Turn) -> str:
    """Return a turn's content as text. It may be a text, a list of parts, or a tool's data."""
    content = turn.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if has_parts(turn):
        return "".join(part["text"] for part in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def has_parts(turn: Turn) -> bool:
    parts = turn.get("content")
    return isinstance(parts, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts
    )


class Message(NamedTuple):
    role: str
    content: str
    original: str = ""
    """The whole message as JSON, where it has more than a role and a text, such as tool calls."""


@dataclass(frozen=True)
class Chat:
    """Messages for the chat template, where it needs more than the messages."""

    messages: tuple[Message, ...]
    options: str = "{}"
    """The template's other arguments, such as `enable_thinking`, as JSON."""
    as_harness: bool = False
    """Render and tokenise as lm-evaluation-harness does, even where that adds a start token."""
    continues: bool = False
    """With `as_harness`: go on with the last message, and open no new turn."""


Prompt = str | tuple[Message, ...] | Chat
"""Plain text, or messages to be wrapped in the model's chat template."""


class Continuation(NamedTuple):
    """Score `text` after `prompt`."""

    prompt: Prompt
    text: str
    as_harness: bool = False
    """Tokenise as lm-evaluation-harness does, even where that loses the start of `text`."""


class Document(NamedTuple):
    """Score every token, in as many windows as it takes."""

    text: str
    as_harness: bool = False
    """Tokenise as lm-evaluation-harness does, even where that gives two start tokens."""


class Reply(NamedTuple):
    """Score one turn, with its closing tokens, as the template writes the whole conversation."""

    messages: tuple[Message, ...]
    turn: int
    options: str = "{}"


Request = Continuation | Document | Reply
"""A request that is answered with a `Likelihood`."""


class Window(NamedTuple):
    """Score the ids of a token file from `start` up to `end`, except the first of them."""

    file: TokenFile
    start: int
    end: int
    stamp: Stamp
    """The file's stamp when it was hashed."""
    highest: int
    """The highest id that the task uses of the file."""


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
    as_harness: bool = False
    """Keep the text of an end token that is not marked special, as lm-evaluation-harness does."""
    indices: tuple[int, ...] = ()
    """Each prompt's index in the whole task, when only some of the task's prompts are given."""
    thinking: str = ""
    """The text that ends the model's thinking. Stop texts count only in the answer after it."""

    def answer_start(self, text: str) -> int:
        """Find where the answer starts: after the thinking and the white space that follows."""
        return len(text) - len(text.partition(self.thinking)[2].lstrip()) if self.thinking else 0

    def stop_in(self, text: str) -> int | None:
        """Return the index at which the stop texts cut this output, if they do."""
        start, end = self.answer_start(text), len(text)
        for stop in self.stop:
            if (found := text.find(stop, start, end)) >= 0:
                end = found
        return end if end < len(text) else None

    def seed_for(self, row: int) -> list[int]:
        """Return the seed of the prompt in this row, which does not depend on the other rows."""
        return [self.seed, self.indices[row] if self.indices else row]


class Generate(NamedTuple):
    """Continue `prompt`. The answer is a `Generated`."""

    prompt: Prompt
    decoding: Decoding


class Generated(NamedTuple):
    text: str
    truncated: bool
    ended_by: str = ""
    """One of "stop", "end_token" and "length"."""


class Backend(Protocol):
    """Answers a language model's requests, in order. `max_length` narrows the model's window."""

    def score(self, requests: Sequence[Request], max_length: int | None) -> list[Likelihood]: ...

    def generate(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[Generated]: ...

    def batch_size(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> int:
        """Return how many of these prompts `generate` works on at once."""


class Picture(NamedTuple):
    path: str
    digest: str


class Classify(NamedTuple):
    """Classify an image, a text or a pair of texts. The answer is (logits, truncated)."""

    content: Picture | tuple[str, ...]


class Embed(NamedTuple):
    """Embed an image or a text. The answer is (embedding, truncated)."""

    content: Picture | tuple[str]


AnyRequest = Request | Window | Generate | Classify | Embed


class Vectors(NamedTuple):
    values: NDArray[Any]
    truncated: list[bool]


class Encoding(Protocol):
    def of_texts(self, texts: Sequence[Sequence[str]], max_length: int | None) -> Vectors:
        """Each input is one text, or a pair of them."""

    def of_images(self, pictures: Sequence[Picture]) -> Vectors: ...


class Classifier(Encoding, Protocol):
    """A model that gives the logits of its classes for each input."""

    def classes(self) -> list[str]: ...


class Embedder(Encoding, Protocol):
    """A model that gives an embedding for each input. The embeddings are not normalised."""

    def scale(self) -> float:
        """Return the factor that turns a cosine similarity into a logit."""
