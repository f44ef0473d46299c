"""What tasks over rows of data share: reading, few-shot examples and building the prompt."""

import contextlib
import random
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from ckpteval.core.errors import UserError
from ckpteval.core.settings import Settings
from ckpteval.tasks.base import Example, Task
from ckpteval.tasks.data import Data, read_rows
from ckpteval.tasks.fields import numbers_in_column
from ckpteval.tasks.requests import Continuation, Message, Prompt
from ckpteval.tasks.rows import Row, names_in_settings

_NAME_FIELDS = (
    *("prompt", "target", "targets", "text", "text_pair", "messages", "choices", "answer"),
    *("image", "label", "caption"),
)


class DataTask(Task):
    NOT_IN_KEY: ClassVar = Task.NOT_IN_KEY | {"data", "columns", "limit"}

    data: Data
    """A jsonl, json, csv, tsv, xlsx, parquet or txt file, perhaps gzipped; or a Hub data set."""
    columns: list[str] | None = None
    """The names of the fields of a table that has no header."""
    limit: PositiveInt | None = None
    """Use only the first rows."""
    max_length: PositiveInt | None = None
    """A window narrower than the model's, in tokens."""

    def files(self) -> list[Path]:
        return _local(self.data)

    def rows(self) -> list[Row]:
        return self.read(self.data, self.limit)

    def read(self, data: Data, limit: int | None) -> list[Row]:
        own = (getattr(self, name) for name in _NAME_FIELDS if hasattr(self, name))
        settings = (
            each for value in own for each in (value if isinstance(value, list) else [value])
        )
        return read_rows(data, self.columns, limit, names_in_settings(settings))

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
            if len(chosen) < self.count:
                raise UserError(
                    f"fewshot.count is {self.count}, but there are only {len(chosen)} rows to use"
                )
            yield chosen[: self.count]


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
        if self.fewshot and self.fewshot.count:
            data = self.fewshot.data or self.data
            enough = self.fewshot.sampler == "first" and data != self.data
            pool = self.read(data, self.fewshot.count if enough else None)
            solved = [[shot["prompt"], self.solution(shot)] for shot in self.render(pool)]
            draws = self.fewshot.draw(pool, rows, own_data=data == self.data)
            for example, places in zip(examples, draws, strict=True):
                example["shots"] = [solved[place] for place in places]
        return examples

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


def as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"[{message.role}] {message.content}" for message in prompt)


def require_text(text: str, what: str, row: Row) -> str:
    if not text.strip():
        raise UserError(f"{row.place}: {what} is empty", "give it a value, or remove the row")
    return text
