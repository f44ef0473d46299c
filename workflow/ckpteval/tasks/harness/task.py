"""The `lm_eval` task type. Only jobs import the harness, because it is slow to import."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from ckpteval.core.digest import digest_files
from ckpteval.core.errors import UserError, missing_extra
from ckpteval.core.settings import Strings
from ckpteval.core.text import what_is_near
from ckpteval.tasks.base import CheckpointReader, Example, Sample, Scores, Task
from ckpteval.tasks.conversations import checked_options
from ckpteval.tasks.requests import AnyRequest


class HarnessTask(Task):
    """Runs tasks or groups of lm-evaluation-harness."""

    NOT_IN_KEY: ClassVar = Task.NOT_IN_KEY | {"tasks", "include_path", "confirm_run_unsafe_code"}
    HAS_SUBTASKS: ClassVar = True

    type: Literal["lm_eval"]
    tasks: Annotated[Strings, Field(min_length=1)]
    """The names of the harness's tasks, groups or tags."""
    num_fewshot: NonNegativeInt | None = None
    """The harness's --num_fewshot."""
    limit: PositiveInt | None = None
    """Use only the first rows of each task."""
    include_path: str | None = None
    """A folder of further task files."""
    max_length: PositiveInt | None = None
    """A window narrower than the model's, in tokens."""
    confirm_run_unsafe_code: bool = False
    """For tasks that execute what the model writes."""
    chat: bool = False
    """The harness's --apply_chat_template."""
    fewshot_as_multiturn: bool = True
    """With `chat`: few-shot examples are earlier turns. False puts them all in one message."""
    chat_options: dict[str, JsonValue] = Field(default={})
    """Further arguments of the chat template, such as `enable_thinking`."""
    system: str | None = None
    """The harness's --system_instruction."""
    gen_kwargs: dict[str, JsonValue] = Field(default={})
    """Replaces these keys of each generating task's `generation_kwargs`."""
    repeats: PositiveInt | None = None
    """Replaces each generating task's `repeats`: how many outputs are sampled for a document."""

    @model_validator(mode="after")
    def _options_need_chat(self) -> Self:
        if (checked_options(self.chat_options) or not self.fewshot_as_multiturn) and not self.chat:
            raise ValueError("`chat_options` and `fewshot_as_multiturn` need `chat: true`")
        return self

    def uses_chat(self) -> bool:
        return self.chat

    def generates(self, examples: list[Example]) -> bool:
        return bool(examples[0]["_generates"])

    def example_count(self, prepared: list[Example]) -> int:
        return int(prepared[0]["_count"])

    def files(self) -> list[Path]:
        if self.include_path is None:
            return []
        folder = Path(self.include_path).expanduser()
        if not folder.is_dir():
            raise UserError(f"include_path: {folder} is not a folder", what_is_near(folder))
        return sorted(file for pattern in ("*.yaml", "*.py") for file in folder.rglob(pattern))

    def prepare(self) -> list[Example]:
        """Build the tasks and fetch their data in another process, as they may import torch."""
        if importlib.util.find_spec("lm_eval") is None:
            raise missing_extra("an lm_eval task", "lm-eval")
        code = digest_files(file for file in self.files() if file.suffix == ".py")
        command = [sys.executable, "-P", "-m", "ckpteval.tasks.harness.building"]
        done = subprocess.run(command, input=self.model_dump_json(), capture_output=True, text=True)
        if done.returncode:
            raise UserError(done.stdout.strip() or f"the harness failed:\n{done.stderr[-2000:]}")
        return [json.loads(done.stdout) | {"code": code}]

    def files_named_in(self, examples: list[Example]) -> list[str]:
        return list(examples[0]["_data_files"])

    def preview(self, examples: list[Example]) -> dict[str, str]:
        return dict(examples[0]["_preview"])

    def first_rows(self, prepared: list[Example], count: int) -> tuple[Self, list[Example]]:
        task = self.model_copy(update={"limit": min(count, self.limit or count)})
        return task, task.prepare()

    def examples_for(self, prepared: list[Example], checkpoint: CheckpointReader) -> list[Example]:
        from ckpteval.tasks.harness.scoring import examples_of

        return examples_of(self.model_dump(mode="json"), prepared[0])

    def requests(self, example: Example) -> Sequence[AnyRequest]:
        return list(example["requests"])

    def score(self, example: Example, answers: Sequence[Any]) -> Sample:
        """Only keep the answers. The harness filters and scores a task's documents together."""
        truncated = any(answer.truncated for answer in answers)
        return {"answers": [answer._asdict() for answer in answers], "truncated": truncated}

    def summarize(self, prepared: list[Example], samples: list[Sample]) -> Scores:
        """Let the harness score the answers. It needs the samples of all documents, in order."""
        from ckpteval.tasks.harness.scoring import summarize

        return summarize(self.model_dump(mode="json"), prepared[0], samples)

    def summarize_some(
        self, prepared: list[Example], samples: Mapping[int, Sample], metrics: Collection[str]
    ) -> Scores:
        from ckpteval.tasks.harness.scoring import summarize_some

        return summarize_some(self.model_dump(mode="json"), prepared[0], samples)
