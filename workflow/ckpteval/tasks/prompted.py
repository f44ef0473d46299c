"""What tasks over rows of data share: reading, few-shot examples and building the prompt."""

import codecs
import contextlib
import random
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from ckpteval.core import notes
from ckpteval.core.errors import UserError
from ckpteval.core.settings import Settings
from ckpteval.tasks.base import Example, Subject, Task
from ckpteval.tasks.data import Data, read_rows
from ckpteval.tasks.fields import numbers_in_column
from ckpteval.tasks.requests import Continuation, Likelihood, Message, Prompt, Request
from ckpteval.tasks.rows import Row, names_in_settings
from ckpteval.tasks.templates import check_bare_name

_NAME_FIELDS = (
    *("prompt", "target", "targets", "text", "text_pair", "messages", "choices", "answer"),
    *("image", "label", "caption"),
)
_OWN_EXAMPLE = "a row could be its own few-shot example"


class DataTask(Task):
    NOT_IN_KEY: ClassVar = Task.NOT_IN_KEY | {"data", "columns", "limit", "encoding"}

    data: Data
    """A jsonl, json, csv, tsv, xlsx, parquet or txt file, perhaps gzipped; or a Hub data set."""
    columns: list[str] | None = None
    """The names of the fields of a table that has no header."""
    limit: PositiveInt | None = None
    """Use only the first rows."""
    max_length: PositiveInt | None = None
    """A window narrower than the model's, in tokens."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as cp1250."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            " ".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(
                f'"{name}" is no encoding; use a name such as cp1250, latin-1 or shift_jis'
            ) from None
        return name and codecs.lookup(name).name

    def files(self) -> list[Path]:
        return _local(self.data)

    def rows(self) -> list[Row]:
        return self.read(self.data, self.limit)

    def read(self, data: Data, limit: int | None) -> list[Row]:
        own = (getattr(self, name) for name in _NAME_FIELDS if hasattr(self, name))
        settings = (
            each for value in own for each in (value if isinstance(value, list) else [value])
        )
        return read_rows(data, self.columns, limit, names_in_settings(settings), self.encoding)

    def uses_chat(self) -> bool:
        return False

    def requests(self, example: Example) -> Sequence[Request]:
        """What a language model is to score for this example."""
        return ()

    def likelihoods(self, examples: list[Example], subject: Subject) -> list[list[Likelihood]]:
        """The answers to each example's requests."""
        groups = list(map(self.requests, examples))
        engine = subject.engine(chat=self.uses_chat())
        answers = iter(engine.score([each for group in groups for each in group], self.max_length))
        return [list(islice(answers, len(group))) for group in groups]

    def highest_label(self, field: str, rows: list[Row]) -> int | None:
        """Of all the data, if no label there is 0: the first rows may not show a count from 1."""
        numbers = numbers_in_column(rows, field)
        if self.limit and numbers and 0 not in numbers:
            with contextlib.suppress(UserError):  # a bad row beyond the limit is not used
                numbers |= numbers_in_column(self.read(self.data, None), field)
        return max(numbers) if numbers and 0 not in numbers else None


class FewShot(Settings):
    count: NonNegativeInt
    data: Data | None = None
    """Default: the task's own data. A row is never its own example."""
    sampler: Literal["first", "random"] = "first"
    seed: int = 1234

    def draw(self, pool: list[Row], rows: list[Row], own_data: bool) -> Iterator[list[int]]:
        """Each row's shots, as places in the pool. The draws are lm-evaluation-harness's."""
        generator = random.Random(self.seed)
        places = range(len(pool))
        for row in rows:
            others = (i for i in places if not own_data or pool[i].fields != row.fields)
            if self.sampler == "first" or len(pool) < self.count + own_data:
                chosen = list(islice(others, self.count))
            else:
                drawn = generator.sample(places, self.count + own_data)
                chosen = [i for i in drawn if not own_data or pool[i].fields != row.fields]
                if len(chosen) < self.count:  # the pool holds copies of this row
                    rest = list(others)
                    chosen = generator.sample(rest, min(self.count, len(rest)))
            self._require_enough(len(chosen))
            yield chosen[: self.count]

    def without_itself(
        self, example: Example, shots: list[Example], pool: list[Example]
    ) -> list[Example]:
        """The shots, with the pool's first unused ones in place of those that are the example."""
        kept = [each for each in shots if each != example]
        spare = (each for each in pool if each != example and each not in shots)
        chosen = [*kept, *islice(spare, self.count - len(kept))]
        self._require_enough(len(chosen))
        return chosen

    def _require_enough(self, found: int) -> None:
        if found < self.count:
            raise UserError(
                f"fewshot.count is {self.count}, but there are only {found} rows to use"
            )


class PromptedTask(DataTask):
    """A task that puts a prompt before the model, perhaps after solved examples."""

    NOT_IN_KEY: ClassVar = DataTask.NOT_IN_KEY | {"prompt", "fewshot"}

    fewshot: FewShot | None = None
    delimiter: str = " "
    """Joins a prompt to its choice or target."""
    chat: bool = False
    """Wrap the prompt in the model's chat template; few-shot examples become earlier turns."""
    system: str | None = None
    """The system message, with `chat`."""

    @model_validator(mode="after")
    def _system_needs_chat(self) -> Self:
        if self.system is not None and not self.uses_chat():
            raise ValueError("`system` needs `chat: true`; or put that text in `prompt`")
        return self

    def files(self) -> list[Path]:
        return super().files() + _local(self.fewshot.data if self.fewshot else None)

    def uses_chat(self) -> bool:
        return self.chat

    @abstractmethod
    def render(self, rows: list[Row]) -> list[Example]:
        """An example for each row, with its own text under "prompt"."""

    @abstractmethod
    def solution(self, example: Example) -> str:
        """The right answer, as a few-shot example shows it."""

    def prepare(self) -> list[Example]:
        rows = self.rows()
        examples = self.render(rows)
        check_bare_name(getattr(self, "prompt", None) or "", rows, "prompt")
        if self.fewshot and self.fewshot.count:
            for example, shots in zip(
                examples, self._shots(self.fewshot, rows, examples), strict=True
            ):
                example["shots"] = [[shot["prompt"], self.solution(shot)] for shot in shots]
        return examples

    def _shots(
        self, fewshot: FewShot, rows: list[Row], examples: list[Example]
    ) -> list[list[Example]]:
        data = fewshot.data or self.data
        if _is_same(data, self.data):
            if data != self.data:
                notes.corrected(_OWN_EXAMPLE)
            pool = self.read(data, None)
            solved = self.render(pool)
            return [
                [solved[i] for i in places] for places in fewshot.draw(pool, rows, own_data=True)
            ]
        pool = self.read(data, fewshot.count if fewshot.sampler == "first" else None)
        solved = self.render(pool)
        drawn = [[solved[i] for i in places] for places in fewshot.draw(pool, rows, own_data=False)]
        # Another file can hold the same rows: a copy, or a set of which the data is a part.
        leaks = [i for i, example in enumerate(examples) if example in drawn[i]]
        if leaks:
            notes.corrected(_OWN_EXAMPLE)
            solved = self.render(self.read(data, None))
        for i in leaks:
            drawn[i] = fewshot.without_itself(examples[i], drawn[i], solved)
        return drawn

    def full_prompt(self, example: Example) -> Prompt:
        shots = example.get("shots", ())
        if not self.chat:
            solved = "".join(f"{prompt}{self.delimiter}{answer}\n\n" for prompt, answer in shots)
            return f"{solved}{example['prompt']}"
        messages = self.opening()
        for prompt, answer in shots:
            messages += [Message("user", prompt), Message("assistant", answer)]
        return (*messages, Message("user", example["prompt"]))

    def opening(self) -> list[Message]:
        return [Message("system", self.system)] if self.system else []

    def continuations(self, example: Example, texts: list[str]) -> list[Continuation]:
        prompt = self.full_prompt(example)
        # A chat template ends where the reply starts, so nothing goes between them.
        return [Continuation(prompt, ("" if self.chat else self.delimiter) + t) for t in texts]

    def preview(self, examples: list[Example]) -> dict[str, str]:
        prompt = self.full_prompt(examples[0])
        return {"prompt": as_text(prompt), "answer": self.solution(examples[0])}


def _local(data: Data | None) -> list[Path]:
    return [Path(data).expanduser()] if isinstance(data, str) else []


def _is_same(first: Data, second: Data) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        with contextlib.suppress(OSError):  # reading it says what is wrong
            return Path(first).expanduser().samefile(Path(second).expanduser())
    return first == second


def as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"[{message.role}] {message.content}" for message in prompt)


def require_text(text: str, what: str, row: Row) -> str:
    if not text.strip():
        raise UserError(f"{row.place}: {what} is empty", "give it a value, or remove the row")
    return text
