"""A correction outdates the results that it changes, and no others.

The earlier results are made by the earlier code itself, taken from the repository's history.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.control.notices import notices
from support.chats import CALLS, TOOLS, assistant, chat_tokenizer, user
from support.inprocess import CONFIG, evaluate, open_session, run_jobs
from support.models import CHAT_TEMPLATE, text_task, tiny_model
from support.project import ROOT

REVISION_0 = "3dbface"
PAIRS = {"type": "completion", "data": "rows.jsonl", "prompt": "q", "target": "a"}
WRITE = PAIRS | {"type": "generation", "max_new_tokens": 3, "stop": []}
CHAT = {"type": "completion", "messages": "messages"}
TASKS = {
    "spaced": PAIRS,
    "merged": PAIRS | {"delimiter": ""},
    "asked": PAIRS | {"chat": True},
    "write": WRITE,
    "write_chat": WRITE | {"chat": True},
    "turns": CHAT | {"data": "turns.jsonl"},
    "calls": CHAT | {"data": "calls.jsonl"},
    "own_shots": PAIRS | {"fewshot": {"count": 1, "data": "./rows.jsonl"}},
    "header": PAIRS | {"data": "rows.csv"},
}
EVERYWHERE = {"merged": "start of a target", "own_shots": "its own few-shot", "header": "header"}
# What was wrong, by run and task. The template of "plain" has no use for tools.
FAULTS = {
    "plain": EVERYWHERE | {"write": "an end token was left"},
    "dated": EVERYWHERE
    | {"text": "two start tokens"}
    | dict.fromkeys(("asked", "write_chat", "turns", "calls"), "date"),
    "tools": EVERYWHERE
    | {"text": "two start tokens"}
    | dict.fromkeys(("turns", "calls"), "whole row")
    | dict.fromkeys(("asked", "write_chat"), "a start token was added"),
}


def save_runs():
    tokenizers = {
        "plain": chat_tokenizer(CHAT_TEMPLATE, added="$A"),
        "dated": chat_tokenizer("dated"),
        "tools": chat_tokenizer("reasoning"),
    }
    model = tiny_model()
    prompt = tokenizers["plain"]("Open th", return_tensors="pt").input_ids
    first_written = int(model(prompt).logits[0, -1].argmax())
    for run, tokenizer in tokenizers.items():
        model.generation_config.eos_token_id = [1, first_written] if run == "plain" else 1
        for step in (1, 2):
            for part in (model, tokenizer):
                part.save_pretrained(f"runs/{run}/checkpoint-{step}")


def evaluate_with_the_earlier_code(project):
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", REVISION_0, "workflow", "tests/support"], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history does not reach {REVISION_0}")
    (earlier := project.root / "earlier").mkdir()
    subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
    folders = (earlier / "workflow", earlier / "tests", ROOT / "tests/support/startup")
    project.environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    project.command(sys.executable, "-c", "from support.inprocess import evaluate; evaluate()")


def states(project):
    return {(r["run"], int(r["step"]), r["task"]): r for r in project.table("status")}


def values(project):
    rows = project.table("metrics")
    return {(r["run"], int(r["step"]), r["task"], r["metric"]): float(r["value"]) for r in rows}


def test_only_the_results_that_were_wrong_are_outdated(project, capsys):
    save_runs()
    project.write_rows("rows.jsonl", [{"q": "Open th", "a": "e old book"}, {"q": "A", "a": "cat"}])
    project.write("rows.csv", "q,a\nQ,A\nThe,cat\n")
    turns = [user("A") | {"id": 7}, assistant("B"), user("C"), assistant("D")]
    project.write_rows("turns.jsonl", [{"messages": turns}])
    calls = [user("A"), assistant("B", tool_calls=CALLS)]
    project.write_rows("calls.jsonl", [{"messages": calls, "tools": TOOLS}])
    tasks = TASKS | {"text": text_task(project)}
    project.configure(tasks=tasks)
    evaluate_with_the_earlier_code(project)
    assert {row["state"] for row in project.table("status")} == {"done"}
    before, stored = values(project), project.stored()
    for run in FAULTS:
        shutil.rmtree(f"runs/{run}/checkpoint-1")
    os.utime("runs/plain/checkpoint-2/model.safetensors")  # a job must look at every result here

    with contextlib.closing(open_session()) as session:
        run_jobs(session.plan(session.statuses))
        session.look()
        session.publish()
        said = "\n".join(notices(session.snapshot))
    assert re.search("text: .* of dated@2, tools@2 was computed again.*two start tokens", said)
    after, now = values(project), states(project)
    for run, faults in FAULTS.items():
        for task in tasks:
            assert now[run, 2, task]["state"] == "done"
            assert now[run, 1, task]["state"] == ("stale" if task in faults else "done"), (
                run,
                task,
            )
            assert faults.get(task, "") in now[run, 1, task]["reason"], (run, task)
    assert len(project.stored() - stored) == sum(map(len, FAULTS.values()))
    for (run, step, task, metric), value in before.items():
        if task not in FAULTS[run]:
            assert after[run, step, task, metric] == value
        elif step == 1:
            assert (run, step, task, metric) not in after
        elif metric == "loss":
            assert after[run, step, task, metric] != pytest.approx(value, abs=1e-6)

    # What has been kept or replaced is what a fresh start gives.
    project.configure(tasks=tasks, output="fresh")
    evaluate()
    project.output = project.root / "fresh"
    kept = {key: value for key, value in after.items() if key[1] == 2}
    assert values(project) == pytest.approx(kept, rel=1e-5)  # a perplexity magnifies rounding

    # What the tokenizers have shown outlives them.
    project.configure(tasks=tasks)
    project.output = project.root / "results"
    shutil.rmtree("runs")
    shutil.rmtree("results/.ckpteval")
    assert evaluate() == [] and values(project) == after
    commands.status(Project.load(CONFIG), as_json=False)
    assert "a correction in this release outdates it" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_copy_of_its_tokenizer_brings_back_a_deleted_checkpoints_result(project):
    save_runs()
    project.configure(checkpoints=["runs/plain"], tasks={"text": text_task(project)})
    evaluate_with_the_earlier_code(project)
    before = values(project)
    for step in (1, 2):
        shutil.rmtree(f"runs/plain/checkpoint-{step}")
    evaluate()
    assert values(project) == {}
    assert "set model.tokenizer to a copy" in project.states("text", "reason")[1]

    copy = chat_tokenizer(CHAT_TEMPLATE, added="$A")
    copy.save_pretrained("copy")
    source = {"path": "runs/plain", "model": {"tokenizer": "copy"}}
    project.configure(checkpoints=[source], tasks={"text": text_task(project)})
    assert evaluate() == [] and values(project) == before

    # The Trainer saves one in the run's folder when it ends.
    (project.output / ".corrections.json").unlink()
    copy.save_pretrained("runs/plain")
    project.configure(checkpoints=["runs/plain"], tasks={"text": text_task(project)})
    assert evaluate() == [] and values(project) == before
