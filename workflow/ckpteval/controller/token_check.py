"""Asking the tokenizer of an earlier result whether the corrections change that result's tokens."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from ckpteval.controller.checkpoints.hold import Hold
from ckpteval.controller.checkpoints.model_files import FILES_OF
from ckpteval.controller.checkpoints.runs import Run
from ckpteval.controller.checkpoints.scan import Scan
from ckpteval.controller.terminal.console import warn
from ckpteval.core.files import changed_files
from ckpteval.core.records import Result, TokenFindings, TokenQuestion
from ckpteval.tasks.perplexity import Perplexity
from ckpteval.tasks.prompted import PromptedTask

TOKENISING_TASKS = (Perplexity, PromptedTask)

_DIGESTS_OF = {"tokenizer": ("tokenizer", "chat_template"), "config": ("config",)}


def token_findings(scan: Scan, result: Result) -> TokenFindings | None:
    """None if no tokenizer like the result's is left, or it cannot be loaded."""
    known = scan.project.correction_log.token_findings
    key = tuple(result.inputs.get(name) for name in ("tokenizer", "chat_template", "config"))
    if key not in known:
        question = _question(scan, result)
        known[key] = _ask(question) if question else None
    return known[key]


def _question(scan: Scan, result: Result) -> TokenQuestion | None:
    """For all the tasks at once, since the answer takes some seconds to start."""
    project, hold = scan.project, Hold(scan.project.store)
    tokenizer, config = (next(_copies(scan, hold, result, part), None) for part in _DIGESTS_OF)
    if tokenizer is None:
        return None
    run, step, folder = tokenizer
    is_chat = "chat_template" in result.inputs
    return TokenQuestion(
        model_type=run.recipes[step].model_type,
        model=run.model,
        parts={"tokenizer": folder} | ({"config": config[2]} if config else {}),
        tasks={
            name: (project.tasks[name].settings, project.examples[name])
            for name, task in project.config.tasks.items()
            if isinstance(task, TOKENISING_TASKS) and task.uses_chat() == is_chat
        },
    )


def _copies(scan: Scan, hold: Hold, result: Result, part: str) -> Iterator[tuple[Run, int, str]]:
    """Any checkpoint, held copy or base with the same files can speak for one that is gone."""
    wanted = {name: result.inputs[name] for name in _DIGESTS_OF[part] if name in result.inputs}
    for run in scan.runs.values():
        for step, recipe in reversed(run.recipes.items()):
            if part not in recipe.suppliers or not wanted.items() <= recipe.inputs.items():
                continue
            supplier = recipe.suppliers[part]
            folders = [supplier.folder]
            if step in run.held:
                folders += [str(hold.folder((run.name, step))), str(hold.run_dir(run.name))]
            for there in (supplier.at(os.path.abspath(folder)) for folder in folders):
                if not changed_files(there.stamps(FILES_OF[part])):
                    yield run, step, there.path


def _ask(question: TokenQuestion) -> TokenFindings | None:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ckpteval.worker.earlier_tokens"],
        input=json.dumps(question.model_dump(mode="json")).encode(),
        capture_output=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    if done.returncode == 0:
        return TokenFindings.model_validate_json(done.stdout.splitlines()[-1])
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    warn(
        f"the tokenizer in {question.parts['tokenizer']} could not be asked whether this release's "
        f"corrections change the earlier results: {cause or 'its process was killed'}"
    )
    return None
