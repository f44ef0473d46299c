"""Which results of earlier releases were wrong. Only those that a correction changes are outdated.

To add a correction, raise `REVISION` unless this release has, and add an entry to `CORRECTIONS`.
"""

import re
from collections.abc import Callable

from ckpteval.config.project import Project
from ckpteval.core.digest import digest
from ckpteval.core.records import REVISION, PlannedTask, Result
from ckpteval.corrections import wrong_models
from ckpteval.corrections.case import TOKENISING_TASKS, Case
from ckpteval.tasks.prompted import DataTask
from ckpteval.tasks.requests import Continuation

_UNCONFIRMED = (
    "this depends on the tokenizer, which can no longer be read; "
    "set model.tokenizer to a copy of it, and the results that were right come back"
)


Test = Callable[[Case], bool]
"""Whether a fault has changed a result."""


def _of_tokens(cause: str, guess: Test = lambda _: False) -> Test:
    """The tokenizer decides. Where it is gone, `guess` says whether the task is in doubt."""

    def changes(case: Case) -> bool:
        if not isinstance(case.task, TOKENISING_TASKS):
            return False
        if case.tokens is None:
            suspects, key = case.log.suspect_tasks, (cause, case.planned.key)
            if key not in suspects:
                suspects[key] = guess(case)
            return suspects[key]
        return case.tokens.causes.get(case.planned.name) == cause

    return changes


def _had_two_start_tokens(case: Case) -> bool:
    record = case.checkpoint.record
    is_mistrals = record.contents.model_type == "mistral" and any(
        name.endswith(("tekken.json", ".model.v2", ".model.v3")) for name in record.files
    )
    # mistral-finetune's own tokenizer never had the fault.
    if case.task.type != "perplexity" or (is_mistrals and case.tokens is None):
        return False
    return case.tokens is None or case.tokens.causes.get(case.planned.name) == "start"


def _has_target_within_a_word(case: Case) -> bool:
    task = case.task
    if not isinstance(task, DataTask) or task.uses_chat():
        return False
    requests = (request for example in case.examples for request in task.requests(example))
    continuations = (each for each in requests if isinstance(each, Continuation))
    return any(str(c.prompt)[-1:].isalnum() and c.text[:1].isalnum() for c in continuations)


def _had_tools_or_reasoning(case: Case) -> bool:
    rows = case.examples if case.planned.earlier_key else ()
    originals = (each for row in rows for message in row["messages"] for each in message[2:])
    return any("options" in row for row in rows) or any(
        re.search(r'"(tool_calls|reasoning_content|thinking)": (?!"")', each) for each in originals
    )


def _kept_an_end_token(case: Case) -> bool:
    if case.task.type != "generation":
        return False
    outputs = (sample["output"] for sample in case.samples)
    if case.tokens and case.tokens.end_texts is not None:
        return any(output.endswith(tuple(case.tokens.end_texts)) for output in outputs)
    case.is_guess = True
    return any(re.search(r"<(\|\w+\||end\w*|eo\w+)>$", output) for output in outputs)


def _ignored_ends(case: Case) -> bool:
    if "end_tokens" not in case.checkpoint.inputs:
        return False
    used_the_model = case.task.type == "python" and "dtype" in case.result.inputs
    return used_the_model or any("output" in sample for sample in case.samples)


CORRECTIONS: dict[int, dict[str, Test]] = {
    1: {
        "the adapter beside the model's weights was not applied": wrong_models.ignored_the_adapter,
        "the averaged weights were taken for the raw ones": wrong_models.took_the_average,
        "the hyperparameters in meta.pt were not read": wrong_models.lacked_hyperparameters,
        "some of the model's own files were taken for optimizer state": wrong_models.lacked_files,
        "an OLoRA adapter before it had changed the base model": wrong_models.followed_olora,
        "a Lily adapter mixed the rows of a batch": wrong_models.was_batched_lily,
        "each document was scored after two start tokens (BOS)": _had_two_start_tokens,
        "a start token was added to the chat template's text": _of_tokens("chat_start"),
        "the start of a target was lost where it merges with the prompt's last token": _of_tokens(
            "boundary", guess=_has_target_within_a_word
        ),
        "the chat template was given the day's date, not a fixed one": _of_tokens("date"),
        "the text scored was not what the chat template makes of the whole row": _of_tokens(
            "conversation", guess=_had_tools_or_reasoning
        ),
        "an end token was left in the outputs": _kept_an_end_token,
        "the end tokens of the adapter's generation config were ignored": _ignored_ends,
    }
}
"""The faults that each revision has corrected, in words for the user."""


def corrected_reading(project: Project, task: PlannedTask, old: Result) -> str | None:
    """Why a task has other examples than it had, although its settings are the same."""
    faults = project.notes[task.name].corrections
    is_explained = faults and old.revision == 0 and old.provenance.definition == task.settings
    return _reason(" and ".join(faults)) if is_explained and not task.has_key_of(old) else None


def _reason(fault: str) -> str:
    return f"a correction in this release outdates it: {fault}"


def why_outdated(case: Case) -> str:
    """Empty if the result stands, or is another task's."""
    log, result, task = case.log, case.result, case.planned
    if not (task.has_key_of(result) or task.has_outputs_of(result)):
        return ""
    key = digest([REVISION, result.run, result.step, result.key, task.outputs_key or task.key])
    if (known := log.reason(key)) is not None:
        return known
    reason, is_guess = "", False
    later = (faults for revision, faults in CORRECTIONS.items() if revision > result.revision)
    for fault, has_changed in (each for faults in later for each in faults.items()):
        case.is_guess = False
        if has_changed(case):
            reason = _reason(fault) + f" ({_UNCONFIRMED})" * case.is_guess
            is_guess = case.is_guess
            break
        is_guess |= case.is_guess
    log.add(key, reason, is_guess=is_guess)
    return reason
