"""A stored result of an earlier revision, and what its tokenizer says about the corrections."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckpteval.checkpoints.catalog import Catalog, Checkpoint, Run
from ckpteval.checkpoints.model_files import FILES_OF
from ckpteval.checkpoints.parts import Parts, parts_in
from ckpteval.config.project import Project
from ckpteval.core.console import warn
from ckpteval.core.files import changed_files
from ckpteval.core.records import ABSENT, PlannedTask, Result, TokenFindings, TokenQuestion
from ckpteval.core.settings import ModelSettings
from ckpteval.core.worker_calls import call
from ckpteval.corrections.log import CorrectionLog
from ckpteval.tasks.base import Example, Task
from ckpteval.tasks.perplexity import Perplexity
from ckpteval.tasks.prompted import PromptedTask

TOKENISING_TASKS = (Perplexity, PromptedTask)

_DIGESTS_OF = {"tokenizer": ("tokenizer", "chat_template"), "config": ("config",)}


class _Copy(NamedTuple):
    """Where a tokenizer or a config can still be read, and how a job would load it."""

    parts: Parts
    model_type: str
    model: ModelSettings


@dataclass
class Case:
    project: Project
    catalog: Catalog
    log: CorrectionLog
    checkpoint: Checkpoint
    result: Result
    planned: PlannedTask
    is_guess: bool = False
    """Whether something that would have settled it is gone."""

    @property
    def task(self) -> Task:
        return self.project.config.tasks[self.planned.name]

    @property
    def examples(self) -> list[Example]:
        return self.project.examples[self.planned.name]

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        with contextlib.suppress(OSError, ValueError):
            return self.project.store.samples(self.result)
        return []

    @property
    def tokens(self) -> TokenFindings | None:
        """None if no tokenizer like the result's is left, or it cannot be loaded."""
        findings = _token_findings(self)
        self.is_guess |= findings is None
        return findings


def _token_findings(case: Case) -> TokenFindings | None:
    known, catalog, result = case.log.token_findings, case.catalog, case.result
    tokenizer, template, config = map(result.inputs.get, ("tokenizer", "chat_template", "config"))
    if (key := (tokenizer, template, config)) not in known:
        known[key] = None
        if copy := next(_copies(catalog, result, "tokenizer"), None):
            of_config = next(_copies(catalog, result, "config"), None)
            known[key] = _ask(_question(case.project, copy, of_config))
            # The answer serves the tasks that use this copy's template, and those that use none.
            for other in (None, copy.parts.digests.get("chat_template")):
                known[tokenizer, other, config] = known[key]
    return known[key]


def _question(project: Project, tokenizer: _Copy, config: _Copy | None) -> TokenQuestion:
    """Ask about all the tasks at once, since the answer takes some seconds to start."""
    return TokenQuestion(
        model_type=tokenizer.model_type,
        model=tokenizer.model,
        parts={"tokenizer": tokenizer.parts.path}
        | ({"config": config.parts.path} if config else {}),
        tasks={
            name: (project.tasks[name].settings, project.examples[name])
            for name, task in project.config.tasks.items()
            if isinstance(task, TOKENISING_TASKS)
        },
    )


def _copies(catalog: Catalog, result: Result, part: str) -> Iterator[_Copy]:
    """Any folder with the same files can speak for a checkpoint that is gone."""
    wanted = {name: result.inputs[name] for name in _DIGESTS_OF[part] if name in result.inputs}
    for run in catalog.runs.values():
        for parts, model_type in _folders(run):
            is_same = all(parts.digests.get(name, ABSENT) == each for name, each in wanted.items())
            if part in parts.digests and is_same:
                there = parts.at(os.path.abspath(parts.folder))
                if not changed_files(there.stamps(FILES_OF[part])):
                    yield _Copy(there, model_type, run.model)


def _folders(run: Run) -> Iterator[tuple[Parts, str]]:
    """The folders that have parts of the run's models, each with the type of model."""
    of_run = list(filter(None, map(parts_in, (run.folder, run.held_in))))
    for checkpoint in reversed(list(run.checkpoints.values())):
        record, model = checkpoint.record, checkpoint.model
        folders = [record.own, *(model.parts.values() if model else ()), *of_run]
        folders += [record.own.at(checkpoint.held_in)] if checkpoint.held_in else []
        model_type = model.type if model else record.contents.model_type
        yield from ((each, model_type or "hf") for each in folders if record.versions)


def _ask(question: TokenQuestion) -> TokenFindings | None:
    findings = call("earlier_tokens", question, TokenFindings, quiet=True)
    if findings.error is None:
        return findings
    warn(
        f"the tokenizer in {question.parts['tokenizer']} could not be asked whether this release's "
        f"corrections change the earlier results: {findings.error}"
    )
    return None
