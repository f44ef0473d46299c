"""What tasks over rows of data share: reading, few-shot examples and building the prompt."""

import codecs
import contextlib
from abc import abstractmethod
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar, Self

from pydantic import PositiveInt, field_validator, model_validator

from ckpteval.core import notes
from ckpteval.core.errors import UserError
from ckpteval.core.notes import count_text
from ckpteval.tasks.base import Example, Task
from ckpteval.tasks.data import Data, read_rows, stream_rows
from ckpteval.tasks.fewshot import FewShot
from ckpteval.tasks.fields import numbers_in_column
from ckpteval.tasks.requests import Continuation, Message, Prompt
from ckpteval.tasks.rows import Row, names_in_settings
from ckpteval.tasks.tables import Expected
from ckpteval.tasks.templates import check_bare_name

_NAME_FIELDS = (
    *("prompt", "target", "targets", "text", "text_pair", "messages", "choices", "answer"),
    *("image", "label", "caption"),
)
_OWN_EXAMPLE = "a row could be its own few-shot example"
_SPARE_SHOTS = 200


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
        return read_rows(self.data, self._expected(), self.limit)

    def _expected(self) -> Expected:
        values = (getattr(self, name, None) for name in _NAME_FIELDS)
        texts = chain.from_iterable(each if isinstance(each, list) else [each] for each in values)
        return Expected(self.columns, names_in_settings(texts), self.encoding)

    def highest_label(self, field: str, rows: list[Row]) -> int | None:
        """Return the highest label in all the data, or None if they count from 0."""
        numbers = numbers_in_column(rows, field)
        if self.limit and numbers and 0 not in numbers:
            with contextlib.suppress(UserError):  # a bad row beyond the limit is not used
                for row in stream_rows(self.data, self._expected()):
                    numbers |= numbers_in_column([row], field)
                    if 0 in numbers:
                        break
        return max(numbers) if numbers and 0 not in numbers else None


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
        """Make an example for each row, with the row's own text under "prompt"."""

    @abstractmethod
    def solution(self, example: Example) -> str:
        """Return the right answer, as a few-shot example shows it."""

    def prepare(self) -> list[Example]:
        rows = self.rows()
        examples = self.render(rows)
        check_bare_name(getattr(self, "prompt", None) or "", rows, "prompt")
        if self.fewshot and self.fewshot.count:
            drawn = self._shots(self.fewshot, rows, examples)
            for example, shots in zip(examples, drawn, strict=True):
                example["shots"] = [[shot["prompt"], self.solution(shot)] for shot in shots]
                count_text(sum(len(text) for shot in example["shots"] for text in shot))
        return examples

    def _shots(
        self, fewshot: FewShot, rows: list[Row], examples: list[Example]
    ) -> list[list[Example]]:
        data = fewshot.data or self.data
        is_own = _is_same(data, self.data)
        if is_own and data != self.data:
            notes.corrected(_OWN_EXAMPLE)
        places = fewshot.draw(stream_rows(data, self._expected()), rows, own_data=is_own)
        solved = self._solved(data, {i for each in places for i in each}, rows if is_own else [])
        drawn = [[solved[i] for i in each] for each in places]
        # A shot can still equal its row: as a copy in another file, or apart from unused fields.
        if leaks := [i for i, example in enumerate(examples) if example in drawn[i]]:
            notes.corrected(_OWN_EXAMPLE)
            spare = list(self._solved(data, range(fewshot.count + _SPARE_SHOTS), []).values())
            for i in leaks:
                drawn[i] = fewshot.without_itself(examples[i], drawn[i], spare)
        return drawn

    def _solved(self, data: Data, places: Collection[int], beside: list[Row]) -> dict[int, Example]:
        """Render the rows at these indices. The rows `beside` help to tell the answer format."""
        first = islice(stream_rows(data, self._expected()), max(places) + 1)
        picked = {i: row for i, row in enumerate(first) if i in places}
        try:
            return dict(zip(picked, self.render([*picked.values(), *beside]), strict=False))
        except UserError:  # the answer format may show only in the whole column
            whole = self.render(read_rows(data, self._expected()))
            return {i: whole[i] for i in picked}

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
        with contextlib.suppress(OSError):  # reading the file reports this error later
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
