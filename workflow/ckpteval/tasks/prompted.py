"""What tasks over rows of data share: reading, few-shot examples and building the prompt."""

import codecs
import contextlib
import json
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from ckpteval.core import notes
from ckpteval.core.errors import UserError
from ckpteval.core.notes import count_text
from ckpteval.core.records import Result
from ckpteval.core.settings import Strings
from ckpteval.tasks import categories
from ckpteval.tasks.base import Example, Sample, Scores, Task
from ckpteval.tasks.conversations import checked_options
from ckpteval.tasks.data import Data, HubData, TokenData, files_of, read_rows, stream_rows
from ckpteval.tasks.fewshot import FewShot
from ckpteval.tasks.fields import numbers_in_column
from ckpteval.tasks.requests import Chat, Continuation, Message, Prompt
from ckpteval.tasks.rows import Row, as_json_data, names_in_settings
from ckpteval.tasks.tables import Expected
from ckpteval.tasks.templates import check_bare_name, holds, is_template

_NAME_FIELDS = (
    *("prompt", "target", "targets", "text", "text_pair", "messages", "choices", "answer"),
    *("image", "label", "caption", "by", "keep"),
)
_OWN_EXAMPLE = "a row could be its own few-shot example"
_SPARE_SHOTS = 200


class DataTask(Task):
    NOT_IN_KEY: ClassVar = Task.NOT_IN_KEY | {
        *("data", "columns", "limit", "encoding", "where", "by", "keep")
    }
    SCORING_ONLY: ClassVar[frozenset[str]] = frozenset()
    """Settings whose change needs only the stored samples, and no model."""
    RESERVED: ClassVar[frozenset[str]] = frozenset(
        {"run", "step", "example", "output", "outputs", "predictions"}
    )
    """Names that readers of samples.jsonl look for, so no kept field may have them."""

    data: Data
    """A jsonl, json, csv, tsv, xlsx, parquet or txt file, perhaps with .gz or .zst; a glob or a
    list of such files; a Hub data set; or, for perplexity, files of token ids."""
    columns: list[str] | None = None
    """The names of the fields of a table that has no header."""
    limit: PositiveInt | None = None
    """Use only the first rows."""
    max_length: PositiveInt | None = None
    """A window narrower than the model's, in tokens."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as cp1250."""
    where: str | None = None
    """A Jinja expression, such as `level | int > 3`. Other rows are left out, before `limit`."""
    by: str | None = None
    """A field or a template. Each metric is also given for each of its values."""
    keep: Strings = Field(default=[])
    """Fields to copy into samples.jsonl."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            " ".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(
                f'"{name}" is not an encoding; use a name such as cp1250, latin-1 or shift_jis'
            ) from None
        return name and codecs.lookup(name).name

    @model_validator(mode="after")
    def _tokens_need_perplexity(self) -> Self:
        if self.type != "perplexity" and any(isinstance(d, TokenData) for d in self._all_data()):
            raise ValueError("only a perplexity task can read `tokens`; the others need text")
        return self

    def _all_data(self) -> list[Data]:
        return [self.data]

    def files(self) -> list[Path]:
        return [file for data in self._all_data() for file in files_of(data)]

    def reads_only_files(self) -> bool:
        return not any(isinstance(data, HubData) for data in self._all_data())

    def rows(self) -> list[Row]:
        return read_rows(self.data, self._expected(), self.limit, self._where(self.data))

    def _where(self, data: Data) -> Callable[[Row], bool] | None:
        """`where` does not apply to few-shot examples from other data, which has other fields."""
        return partial(holds, self.where) if self.where and _is_same(data, self.data) else None

    def annotated(self, examples: list[Example], rows: list[Row]) -> list[Example]:
        """Give each example its row's category and kept fields. Every `prepare` ends with this."""
        names = categories.kept_names(self.keep, self.by)
        for name in self.keep:  # a field may be null or missing in some rows, but not in all
            if not any(row.find(name) is not None for row in rows):
                rows[0].get(name, "keep")
        found = categories.categories_of(rows, self.by) if self.by else []
        for index, row in enumerate(rows if names else ()):
            kept = {name: row.find(name) for name in names}
            if self.by:
                examples[index]["category"] = found[index]
                kept |= {"category": found[index]} if is_template(self.by) else {}
            examples[index]["kept"] = as_json_data(kept)
        return examples

    def split_metric(self, name: str) -> tuple[str, str | None]:
        metric, dot, category = name.partition(".")
        return (metric, category) if self.by and dot else (name, None)

    def outputs_key(self, examples: list[Example]) -> str | None:
        if not (self.by or self.keep or self.SCORING_ONLY & self.model_fields_set):
            return None
        return self.plain_key(examples)

    def plain_key(self, examples: list[Example]) -> str:
        """Return the key that the task has without the settings that only score."""
        defaults = {name: type(self).model_fields[name].default for name in self.SCORING_ONLY}
        plain = [{k: v for k, v in e.items() if k not in ("category", "kept")} for e in examples]
        return self.model_copy(update=defaults).key(plain)

    def rescore(self, examples: list[Example], stored: list[Sample], earlier: Result) -> Scores:
        settings = earlier.provenance.definition
        was_finished = bool(earlier.metrics)
        kept = categories.kept_names(settings.get("keep", ()), settings.get("by"))
        samples = [
            self.score_again(example, categories.without_kept(sample, kept * was_finished))
            for example, sample in zip(examples, stored, strict=True)
        ]
        return replace(self.summarize(examples, samples), truncated=earlier.truncated)

    def finish(self, examples: list[Example], scores: Scores) -> Scores:
        if not (self.by or self.keep):
            return scores
        metrics = scores.metrics | categories.metrics_by_category(self, examples, scores.samples)
        pairs = zip(scores.samples, examples, strict=True)
        samples = [categories.with_kept(*pair, self.RESERVED) for pair in pairs]
        return replace(scores, metrics=metrics, samples=samples)

    def _expected(self) -> Expected:
        values = [getattr(self, name, None) for name in _NAME_FIELDS]
        values.append(self.where and f"{{{{ {self.where} }}}}")
        texts = chain.from_iterable(each if isinstance(each, list) else [each] for each in values)
        return Expected(self.columns, names_in_settings(texts), self.encoding)

    def highest_label(self, field: str, rows: list[Row]) -> int | None:
        """Return the highest label in all the data, or None if they count from 0."""
        numbers = numbers_in_column(rows, field)
        if (self.limit or self.where) and numbers and 0 not in numbers:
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
    """Solved examples to put before each prompt."""
    delimiter: str = " "
    """Joins a prompt to its choice or target."""
    chat: bool = False
    """Wrap the prompt in the model's chat template; few-shot examples become earlier turns."""
    system: str | None = None
    """The system message, with `chat`."""
    chat_options: dict[str, JsonValue] = Field(default={})
    """Further arguments of the chat template, such as `enable_thinking`."""

    @model_validator(mode="after")
    def _system_needs_chat(self) -> Self:
        if self.system is not None and not self.uses_chat():
            raise ValueError("`system` needs `chat: true`; or put that text in `prompt`")
        if checked_options(self.chat_options) and not self.uses_chat():
            raise ValueError("`chat_options` needs `chat: true`")
        return self

    def _all_data(self) -> list[Data]:
        return [self.data, *([self.fewshot.data] if self.fewshot and self.fewshot.data else [])]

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
        return self.annotated(examples, rows)

    def _shots(
        self, fewshot: FewShot, rows: list[Row], examples: list[Example]
    ) -> list[list[Example]]:
        data = fewshot.data or self.data
        is_own = _is_same(data, self.data)
        if is_own and data != self.data:
            notes.corrected(_OWN_EXAMPLE)
        places = fewshot.draw(self._pool(data), rows, own_data=is_own)
        solved = self._solved(data, {i for each in places for i in each}, rows if is_own else [])
        drawn = [[solved[i] for i in each] for each in places]
        # A shot can still equal its row: as a copy in another file, or apart from unused fields.
        if leaks := [i for i, example in enumerate(examples) if example in drawn[i]]:
            notes.corrected(_OWN_EXAMPLE)
            spare = list(self._solved(data, range(fewshot.count + _SPARE_SHOTS), []).values())
            for i in leaks:
                drawn[i] = fewshot.without_itself(examples[i], drawn[i], spare)
        return drawn

    def _pool(self, data: Data) -> Iterator[Row]:
        return filter(self._where(data), stream_rows(data, self._expected()))

    def _solved(self, data: Data, places: Collection[int], beside: list[Row]) -> dict[int, Example]:
        """Render the rows at these indices. The rows `beside` help to tell the answer format."""
        first = islice(self._pool(data), max(places) + 1)
        picked = {i: row for i, row in enumerate(first) if i in places}
        try:
            return dict(zip(picked, self.render([*picked.values(), *beside]), strict=False))
        except UserError:  # the answer format may show only in the whole column
            whole = self.render(read_rows(data, self._expected(), where=self._where(data)))
            return {i: whole[i] for i in picked}

    def full_prompt(self, example: Example) -> Prompt:
        shots = example.get("shots", ())
        if not self.chat:
            solved = "".join(f"{prompt}{self.delimiter}{answer}\n\n" for prompt, answer in shots)
            return f"{solved}{example['prompt']}"
        messages = self.opening()
        for prompt, answer in shots:
            messages += [Message("user", prompt), Message("assistant", answer)]
        turns = (*messages, Message("user", example["prompt"]))
        return self.chat_prompt(turns, self.options(example))

    def chat_prompt(self, turns: tuple[Message, ...], options: str) -> Prompt:
        return turns if options == "{}" else Chat(turns, options)

    def turns(self, example: Example) -> tuple[Message, ...]:
        """Return a conversation's messages, after `system` unless it has its own."""
        turns = [Message(*turn) for turn in example["messages"]]
        return (*([] if turns[0].role == "system" else self.opening()), *turns)

    def options(self, example: Example) -> str:
        """Return the chat template's arguments, as JSON. A row's own win over `chat_options`."""
        own = str(example.get("options", "{}"))
        return json.dumps(self.chat_options | json.loads(own)) if self.chat_options else own

    def opening(self) -> list[Message]:
        return [Message("system", self.system)] if self.system else []

    def continuations(self, example: Example, texts: list[str]) -> list[Continuation]:
        prompt = self.full_prompt(example)
        return [Continuation(prompt, self._after_prompt(text)) for text in texts]

    def bits_per_byte(self, logprob: float, answer: str) -> float:
        return -logprob / (math.log(2) * len(self._after_prompt(answer).encode()))

    def _after_prompt(self, answer: str) -> str:
        # A chat template ends where the reply starts, so nothing goes between them.
        return ("" if self.chat else self.delimiter) + answer

    def preview(self, examples: list[Example]) -> dict[str, str]:
        prompt = self.full_prompt(examples[0])
        return {"prompt": as_text(prompt), "answer": self.solution(examples[0])}


def _is_same(first: Data, second: Data) -> bool:
    if first == second:
        return True
    ours, theirs = files_of(first), files_of(second)
    with contextlib.suppress(OSError):  # reading the file reports this error later
        return len(ours) == len(theirs) > 0 and all(map(Path.samefile, ours, theirs))
    return False


def as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    messages = prompt.messages if isinstance(prompt, Chat) else prompt
    return "\n".join(f"[{message.role}] {message.content}" for message in messages)


def require_text(text: str, what: str, row: Row) -> str:
    if not text.strip():
        raise UserError(f"{row.place}: {what} is empty", "give it a value, or remove the row")
    return text
