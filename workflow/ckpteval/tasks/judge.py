"""A task's `judge`: its settings, the prompts that it gets, and the grades in its replies."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ckpteval.core.bounded import Allowance, PastLimit
from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError
from ckpteval.core.records import PlannedCheckpoint, PlannedJudge
from ckpteval.core.settings import DType, Regex, Resources, Seconds, Settings
from ckpteval.tasks.base import Example, Task
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render_template

GRADE, UNPARSED = "judge", "judge_unparsed"
"""The names of the metrics."""
JUDGE_FIELDS = frozenset({GRADE, UNPARSED, "judge_reply", "judge_replies", "judge_grades"})
"""What a judge adds to the lines of samples.jsonl."""

_FOR_A_URL = {"version", "key_env", "options", "parallel", "timeout", "retries"}
_FOR_A_LOCAL_MODEL = {"dtype", "resources"}
_THINK, _END_THINK = "<think>", "</think>"
_SET_BY_US = {"model", "messages", "stream", "n"}


class Judge(Settings):
    """A language model that grades each output."""

    model: Annotated[str, Field(min_length=1)]
    """The model's name at `url`. Without `url`, a folder or Hub id that a job loads."""
    prompt: str
    """A template over the row's fields and `output`, `prompt` and `target`."""
    extract: Regex = r"^\s*(-?\d+(?:\.\d+)?)\.?\s*$"
    """Finds the grade: the last match in the reply (its group, if it has one)."""
    grades: dict[str, float] | None = None
    """The value of each word that `extract` may find, for a judge that does not give numbers."""
    system: str | None = None
    """The judge's system message."""
    max_tokens: PositiveInt | None = None
    """The longest reply. Default: the API's own, or up to 512 tokens for a local model."""

    url: str | None = None
    """An OpenAI-compatible API, such as https://api.openai.com/v1."""
    version: str | None = None
    """Tells apart models that have one name. A new one has all outputs graded again."""
    key_env: str | None = None
    """The name of the environment variable that holds the API's key."""
    options: dict[str, Any] = Field(default={})
    """Further fields of each request. `temperature` is 0 unless it is set here; null omits it."""
    parallel: PositiveInt = 4
    """How many requests are under way at a time."""
    timeout: Annotated[Seconds, Field(gt=0)] = 120
    """How long to wait for one reply."""
    retries: NonNegativeInt = 5
    """How often a request is repeated while the API gives no reply at all."""

    dtype: DType | None = None
    """Default: the saved tensors' on a GPU, float32 on a CPU, fixed at the judge's first reply."""
    resources: Resources | None = None
    """Overrides the top-level resources for the judge's job."""

    @field_validator("url")
    @classmethod
    def _without_secrets(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        names = (name for name, _ in parse_qsl(parts.query))
        if "@" in parts.netloc or any(re.search("(?i)key|token|secret|sig", n) for n in names):
            raise ValueError("a URL is stored with the results, so put its key in `key_env`")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write it like https://api.openai.com/v1")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        return parts._replace(path=path, fragment="").geturl()

    @field_validator("key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        # The message leaves the value out, since it may well be the key.
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give a variable's name in capitals, such as JUDGE_KEY, not the key")
        return name

    @field_validator("grades", mode="before")
    @classmethod
    def _words(cls, grades: Any) -> Any:
        if isinstance(grades, dict) and any(isinstance(word, bool) for word in grades):
            raise ValueError('put words such as "yes" and "no" in quotes')
        return grades

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        unused = self.model_fields_set & (_FOR_A_LOCAL_MODEL if self.url else _FOR_A_URL)
        if unused:
            kind = "a local judge, which has no `url`" if self.url else "a judge with a `url`"
            raise ValueError(f"`{min(unused)}` is only for {kind}")
        if fixed := _SET_BY_US & self.options.keys():
            raise ValueError(f"`options` cannot set `{min(fixed)}`")
        return self

    def __str__(self) -> str:
        return f"{self.model} at {self.url}" if self.url else self.model

    def planned(self, task_key: str, model: PlannedCheckpoint | None) -> PlannedJudge:
        """Make the judge's keys. A local model counts by its files' content, not by its name.

        `url` does not count, since a server on a cluster moves to other nodes and ports.
        """
        named = model.inputs if model else [self.model, self.version]
        replies_key = digest([named, self.system, self.max_tokens, self.options, self.dtype])
        key = digest([task_key, replies_key, self.prompt, self.extract, self.grades])
        return PlannedJudge(key=key, unjudged_key=task_key, replies_key=replies_key, model=model)

    def check(self, examples: list[Example]) -> None:
        """Render each row's prompt, so that a mistake shows before any text is generated."""
        first = [self.prompt_for(example, "a") for example in examples]
        if first[0] == self.prompt_for(examples[0], "b"):
            raise UserError(
                "judge.prompt does not show the judge what the model wrote",
                'put "{{ output }}" in it',
            )

    def prompt_for(self, example: Example, output: str) -> str:
        row = Row(example["row"], example["_place"])
        targets = example["targets"] or example.get("reply")
        ours = {"prompt": example["prompt"], **({"target": targets[0]} if targets else {})}
        names = {name: text for name, text in ours.items() if name not in row.fields}
        return render_template(self.prompt, row, "judge.prompt", names | {"output": output})

    def grade_in(self, reply: str | None) -> float | None:
        """Take the last match, since a judge may quote the output before it gives its verdict."""
        if reply is None or _THINK in (reply := reply.rpartition(_END_THINK)[2]):
            return None  # a grade that the judge only considers is not its verdict
        try:
            matches = Allowance().run(partial(re.findall, self.extract, reply))
        except PastLimit as error:
            raise UserError(f"judge.extract cannot be searched for in a reply: {error}") from None
        groups = matches[-1] if matches else ""
        found = (groups if isinstance(groups, str) else next(filter(None, groups), "")).strip()
        if self.grades is not None:
            by_word = {word.casefold(): value for word, value in self.grades.items()}
            return by_word.get(found.casefold())
        try:
            return float(found) if math.isfinite(float(found)) else None
        except ValueError:
            return None


def require_distinct(judges: Mapping[str, Judge]) -> None:
    """Refuse tasks whose judges would share their replies, although they may be other models."""
    first: dict[tuple[str, str | None], str] = {}
    for name, judge in judges.items():
        other = first.setdefault((judge.model, judge.version), name) if judge.url else name
        if judges[other].url != judge.url:
            raise ValueError(
                f'the judges of {other} and {name} are both named "{judge.model}", at two URLs; '
                "give them one `url`, or give one a `version` if they are different models"
            )


def judge_of(task: Task) -> Judge | None:
    judge: Judge | None = getattr(task, "judge", None)
    return judge
