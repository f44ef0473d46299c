"""Tokens seen: where they come from, and the tables, selections and plots that go by them."""

import json
import re
import shutil
from contextlib import closing

import pytest

from ckpteval.config.project import Project
from ckpteval.control.look import look
from ckpteval.core.errors import UserError
from ckpteval.core.settings import Select
from ckpteval.planning.selection import steps_matching
from support.inprocess import CONFIG, evaluate, open_session
from support.project import probe_task

RUNS = "runs/*/checkpoint-*"


def save(project, step, tokens, run="a", **state):
    """A checkpoint of the Trainer, which saves 0 unless it is told to count tokens."""
    folder = project.save(step, run=run)
    state = {"global_step": step, "num_input_tokens_seen": tokens, **state}
    (folder / "trainer_state.json").write_text(json.dumps(state))


def tokens(project, table="metrics"):
    return {(row["run"], int(row["step"])): row["tokens"] for row in project.table(table)}


def warnings():
    return "\n".join(look(Project.load(CONFIG)).warnings)


def test_the_trainers_count_comes_first_and_a_new_axis_computes_nothing(project):
    for step in (2, 4):
        save(project, step, step * 1000)
        save(project, step, 0, run="b")
    tasks = {"probe": probe_task() | {"higher_is_better": True}}
    project.configure(tasks=tasks)
    evaluate()
    before = {name: project.table(name) for name in ("metrics", "summary", "best")}
    assert not any("tokens" in rows[0] for rows in before.values())

    for rate in (64, "5e9"):
        source = {"path": RUNS, "tokens_per_step": rate}
        project.configure(x_axis="tokens", checkpoints=source, tasks=tasks)
        assert evaluate() == []
        by_rate = {("b", step): str(step * int(float(rate))) for step in (2, 4)}
        assert tokens(project) == {("a", 2): "2000", ("a", 4): "4000"} | by_rate
        assert tokens(project, "summary") == tokens(project)
        assert tokens(project, "best") == {("a", 4): "4000", ("b", 4): by_rate["b", 4]}
    for name in ("metrics", "summary"):
        assert [list(row)[-1] for row in project.table(name)] == ["tokens"] * 4
        assert [dict(list(row.items())[:-1]) for row in project.table(name)] == before[name]
    assert warnings() == ""


def test_a_template_over_each_runs_arguments(project):
    for run, arguments in {"a": "data: {batch: 4}", "b": "data: {batch: 8}", "c": "x: 1"}.items():
        project.write(f"runs/{run}/args.yaml", arguments)
        project.save(10, run=run)
    source = {"path": RUNS, "tokens_per_step": "{{ data.batch * 128 }}"}
    project.configure(x_axis="tokens", checkpoints=source)
    evaluate()
    assert tokens(project) == {("a", 10): "5120", ("b", 10): "10240", ("c", 10): ""}
    assert "c has none at step 10" in warnings()
    assert 'tokens_per_step uses "data", which the run "c" does not have' in warnings()
    shutil.rmtree("runs/a")
    evaluate()
    assert tokens(project)["a", 10] == "5120"


@pytest.mark.parametrize("rate", [0, -1, 1.5, True, "many", "{{ a *", [1]])
def test_a_bad_rate(project, rate):
    project.configure(checkpoints={"path": RUNS, "tokens_per_step": rate})
    with pytest.raises(UserError, match=r"tokens_per_step.*(whole number|not a valid template)"):
        Project.load(CONFIG)


def test_unknown_tokens_are_named_with_the_remedy(project):
    save(project, 1, 0)
    project.configure(x_axis="tokens")
    assert re.search(r"x_axis is tokens, and a has none at step 1.*\n.*tokens_per_step", warnings())
    project.configure(checkpoints={"path": RUNS, "select": {"by": "tokens", "every": 5}})
    assert re.search(r"counts in tokens, and a has none at step 1\n.*tokens_per_step", warnings())


def test_a_count_that_starts_anew_at_a_resume_is_not_used(project):
    for step, count in {10: 1000, 20: 2000, 30: 1000}.items():
        save(project, step, count)
    project.configure(x_axis="tokens")
    assert "does not rise at step 30" in warnings()
    project.configure(x_axis="tokens", checkpoints={"path": RUNS, "tokens_per_step": 100})
    evaluate()
    assert list(tokens(project).values()) == ["1000", "2000", "3000"]


def test_selection_by_tokens(project):
    for step in range(1, 7):
        save(project, step, step * 100)
        save(project, step, step * 200, run="b")
    project.configure(checkpoints={"path": RUNS, "select": {"by": "tokens", "every": 600}})
    evaluate()
    assert [(call["run"], call["step"]) for call in sorted(project.calls(), key=str)] == [
        *(("a", 6), ("b", 3), ("b", 6))
    ]
    known = {step: step * 10**12 for step in range(1, 101)}
    assert steps_matching(Select(by="tokens", steps=["3e12"]), known, known) == {3}
    spaced = Select(by="tokens", log_spaced={"count": 3})
    assert steps_matching(spaced, known, known) == {1, 10, 100}


def test_a_history_without_tokens_gets_them_from_what_can_still_be_read(project):
    logged = [{"step": 1, "num_input_tokens_seen": 100}]
    save(project, 1, 100, log_history=logged)
    for step in (2, 3):
        save(project, step, step * 100)
    project.configure()
    evaluate()
    save(project, 4, 400)
    with closing(open_session()):  # it holds step 4
        pass
    for step in (1, 2, 4):
        shutil.rmtree(f"runs/a/checkpoint-{step}")
    file = project.output / "a/history.json"
    history = json.loads(file.read_text())
    for record in history["steps"].values():
        del record["tokens_read"], record["contents"]["tokens"]
    file.write_text(json.dumps(history))
    project.new_calls()

    project.configure(x_axis="tokens")
    evaluate()
    assert project.new_calls() == [4]
    assert list(tokens(project).values()) == ["100", "", "300", "400"]


def test_plain_files_and_distributed_checkpoints(project):
    import torch
    from torch.distributed import checkpoint as dcp

    project.write("runs/file/notes.txt", "")
    weights = {"w": torch.ones(2)}
    torch.save({"model": weights, "tokens_seen": 7 * 10**12}, "runs/file/step_3.pt")
    for run, key in {"dcp": "consumed_tokens", "one-rank": "ntokens_seen"}.items():
        saved = {"model": weights, "state": {key: 640}}
        dcp.save(saved, checkpoint_id=f"runs/{run}/step-5", no_dist=True)
    project.configure(checkpoints="runs")
    found = {each.run: each.tokens for each in look(Project.load(CONFIG)).catalog.checkpoints()}
    assert found == {"file": 7 * 10**12, "dcp": 640, "one-rank": None}


@pytest.mark.parametrize(("axis", "last_mark"), [("tokens", "8M"), ("epoch", "0.5")])
def test_the_plot_goes_by_the_axis(project, axis, last_mark):
    for step in (1, 2):
        save(project, step, step * 4 * 10**6, epoch=step / 4)
    project.save(1, run="unknown")
    project.configure(x_axis=axis)
    evaluate()
    text = project.ckpteval("plot", "out.svg", "--metric", "probe/value")
    assert f"unknown: left out 1 point with no {axis}" in text
    labels = re.findall(r">([^<>]+)</text>", (project.root / "out.svg").read_text())
    assert labels[labels.index(axis) - 1] == last_mark
    assert "a" in labels and "unknown" not in labels
