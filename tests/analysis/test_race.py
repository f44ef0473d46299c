"""`ckpteval race`. Its jobs run in this process, on a model whose scores the test chooses."""

import itertools
import json
import re
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scored_runs import command

from ckpteval.control import race as race_module
from ckpteval.control.controller import Controller
from ckpteval.control.launch import Batch, Launcher
from ckpteval.control.watcher import Watcher
from ckpteval.core.errors import UserError
from ckpteval.core.files import write_atomically
from ckpteval.planning.machine import Machine
from ckpteval.tasks.requests import Generated, Likelihood
from ckpteval.worker.devices import JobError
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from ckpteval.worker.runner import receipt_for
from support.inprocess import CONFIG, evaluate, run_jobs
from support.judge_server import JudgeServer, reply
from support.project import probe_task

ROWS = 300
TEXT = {"type": "perplexity", "data": "rows.jsonl"}
WRITE = {"type": "generation", "data": "rows.jsonl", "prompt": "text", "target": "word"}
# The loss is least at step 5, and step 6 is as good but for noise.
MEANS = dict(enumerate([4, 3, 2.5, 2.06, 2, 2.01, 2.3, 2.6], 1))
RNG = np.random.default_rng(0)
HARDNESS = RNG.uniform(0, 2, ROWS)
LOSSES = {step: mean + HARDNESS + RNG.normal(0, 0.1, ROWS) for step, mean in MEANS.items()}


class Model:
    """Stands in for the backend, and counts what each checkpoint is asked."""

    def __init__(self, monkeypatch):
        self.asked, self.loads, self.jobs = Counter(), Counter(), 0
        self.before = lambda step, rows: None
        self.batch = 1
        monkeypatch.setattr(LoadedCheckpoint, "backend", lambda c, **_: self._backend(c))
        monkeypatch.setattr(Controller, "_wait", lambda *_: None)
        monkeypatch.setattr(Launcher, "machine", lambda _, **kind: Machine(cores=1, **kind))
        monkeypatch.setattr(Launcher, "start", lambda _, store, jobs: self._start(store, jobs))

    def _backend(self, checkpoint):
        step = checkpoint.planned.step
        if not hasattr(checkpoint, "counted"):
            checkpoint.counted = True
            self.loads[step] += 1

        def losses(texts):
            rows = [int(text.split()[-1]) for text in texts]
            self.before(step, rows)
            self.asked.update((step, text) for text in texts)
            return LOSSES[step][rows]

        return SimpleNamespace(
            score=lambda requests, _: [
                Likelihood(-loss, 1, 0, False) for loss in losses([r.text for r in requests])
            ],
            generate=lambda prompts, *_: [
                Generated("yes" if loss < 3.5 else "no", False) for loss in losses(prompts)
            ],
            batch_size=lambda *_: self.batch,
        )

    def _start(self, store, jobs):
        for job in jobs:
            self.jobs += 1
            try:
                run_jobs([job])
            except JobError:
                continue
            write_atomically(store.receipt_of(job), receipt_for(job, store).to_json())
        return Batch(jobs, SimpleNamespace(poll=lambda: 0, wait=lambda: 0), store.log_file("none"))

    def rows_at(self, step):
        return sum(number for (each, _), number in self.asked.items() if each == step)


@pytest.fixture
def model(project, monkeypatch):
    rows = [{"text": f"row {i}", "word": "yes", "half": "ab"[i % 2]} for i in range(ROWS)]
    project.write_rows("rows.jsonl", rows)
    for step in MEANS:
        project.save(step)
    configure(project)
    return Model(monkeypatch)


def configure(project, source=None, **tasks):
    sources = [{"path": "runs"} | (source or {})]
    project.configure(checkpoints=sources, tasks=tasks or {"text": TEXT})


def race(metric="text/loss", *options):
    return json.loads(command("race", "--run", "a", "--metric", metric, "--json", *options).stdout)


def full_values(steps):
    return pytest.approx({step: LOSSES[step].mean() for step in steps})


def test_it_finds_the_best_and_only_full_results_enter_the_tables(project, model):
    configure(project, text=TEXT, other=probe_task())
    assert race() == {
        "run": "a",
        "metric": "text/loss",
        "best": min(LOSSES, key=lambda step: LOSSES[step].mean()),
        "tied": [5, 6],
        "examples_scored": model.asked.total(),
        "examples_in_all": 8 * ROWS,
    }
    finished = [step for step in MEANS if model.rows_at(step) == ROWS]
    assert [model.rows_at(step) for step in (1, 2, 3, 7)] == [32] * 4
    assert project.values("text", "loss") == full_values(finished)
    assert {row["n"] for row in project.table("metrics")} == {str(ROWS)}
    assert len(list(project.output.glob("a/*/metrics.json"))) == len(finished)
    assert (set(model.loads.values()), model.jobs, project.calls()) == ({1}, 1, [])

    printed = command("race", "--run", "a", "--metric", "text/loss").stdout
    assert model.jobs == 1
    assert re.search(r"1 +32 +8 +4\n", printed)
    assert "at a@5\nNot measurably worse: 6\n" in printed
    assert f"scored {model.asked.total():,} of 2,400 examples" in printed

    evaluate()
    assert project.values("text", "loss") == full_values(MEANS)
    assert set(model.asked.values()) == {1}  # the full run has used all of the race's work
    assert race()["examples_scored"] == 8 * ROWS


def test_it_ignores_the_selection_and_a_stored_result_leads_from_the_start(project, model):
    configure(project, {"select": {"steps": [5]}})
    evaluate()
    assert race("text/perplexity", "--from", "2")["tied"] == [5, 6]
    assert [model.rows_at(step) for step in (1, 2, 8)] == [0, 32, 32]
    assert set(project.states("text").values()) == {"done"}


def test_an_interrupted_race_goes_on_where_it_was(project, model):
    def fail(step, rows):
        if step == 6 and len(rows) > 32:
            raise JobError("the node has failed")

    model.before = fail
    with pytest.raises(UserError, match="got no result"):
        race()
    assert 6 not in project.values("text", "loss")
    model.before = lambda *_: None
    found = race()
    assert (found["best"], found["examples_scored"]) == (5, model.asked.total())
    assert set(model.asked.values()) == {1}


def test_a_changed_checkpoint_is_raced_again_and_the_others_need_no_model(
    project, model, monkeypatch
):
    race()
    model.loads.clear()
    project.save(1, value=99)
    monkeypatch.setitem(LOSSES, 1, LOSSES[5] - 1)
    found = race()
    assert (found["best"], found["tied"], set(model.loads)) == (1, [1], {1})


def test_those_that_a_failed_leader_has_dropped_get_back_in(project, model, monkeypatch):
    def fail(step, rows):
        if step == 8 and len(rows) > 64:
            raise UserError("the scores are NaN")

    monkeypatch.setitem(LOSSES, 8, LOSSES[5] - 1)
    model.before = fail
    done = command("race", "--run", "a", "--metric", "text/loss")
    assert "passing over a@8 (failed: the scores are NaN)" in done.stderr
    assert "at a@5" in done.stdout


def test_a_watcher_races_its_backlog_and_then_finishes_it(project, model, monkeypatch):
    configure(project, probe=probe_task())
    watcher = Watcher(CONFIG, [], None)
    configure(project, text=TEXT)  # the watcher has yet to see this

    def turn(*_):
        watcher.step(lambda *_: True)

    monkeypatch.setattr(race_module, "pause_after", turn)
    try:
        assert race()["tied"] == [5, 6]
        assert model.rows_at(1) == 32
        for _ in range(3):
            turn()
    finally:
        watcher.session.close()
    assert project.values("text", "loss") == full_values(MEANS)
    assert set(model.asked.values()) == {1}
    assert not watcher.dispatcher.backoffs


def test_a_checkpoint_that_is_saved_again_meanwhile_gets_back_in(project, model, monkeypatch):
    def save_again(step, rows):
        if step == 5 and model.rows_at(2) == 32:
            model.before = lambda *_: None
            project.save(2, value=99)
            monkeypatch.setitem(LOSSES, 2, LOSSES[5] - 1)

    model.before = save_again
    assert race()["best"] == 2


def test_a_composite_with_a_part_that_is_done_in_places(project, model):
    project.write_rows("more.jsonl", [{"text": f"ask {i}", "word": "yes"} for i in range(100)])
    core = {"type": "composite", "of": {"text/loss": {"weight": -1}, "write/exact_match": None}}
    configure(project, {"select": {"steps": [1, 5]}}, text=TEXT)
    evaluate()
    configure(project, text=TEXT, write=WRITE | {"data": "more.jsonl"}, core=core)
    found = race("core/score")
    scores = {step: np.mean(each[:100] < 3.5) - each.mean() for step, each in LOSSES.items()}
    assert found["best"] == max(scores, key=scores.get)
    assert (found["examples_scored"], found["examples_in_all"]) == (model.asked.total(), 8 * 400)
    assert [model.rows_at(step) for step in (1, 2)] == [ROWS + 32, 64]


def test_text_is_generated_in_whole_batches(project, model):
    configure(project, write=WRITE)
    model.batch = 100
    assert {5, 6} <= set(race("write/exact_match")["tied"])
    assert model.rows_at(1) == 128


def test_a_category(project, model):
    configure(project, write=WRITE | {"by": "half"})
    assert {5, 6} <= set(race("write/exact_match.b")["tied"])
    assert model.rows_at(1) <= 64


@pytest.mark.slow
def test_a_scorer_starts_once_for_a_checkpoint_and_sees_each_output_once(project, model):
    scorer = """
import os
def score(row, output):
    with open("scored", "a") as file:
        print(os.getpid(), row["text"], file=file)
    return output == row["word"]
"""
    project.write("check.py", scorer)
    configure(project, write=WRITE | {"scorer": "check.py:score"})
    assert race("write/score", "--to", "2")["tied"] == [2]
    assert model.rows_at(1) <= 64
    assert project.values("write", "score") == {2: pytest.approx(np.mean(LOSSES[2] < 3.5))}
    calls = (project.root / "scored").read_text().splitlines()
    assert len(calls) == model.asked.total()
    assert len({call.split()[0] for call in calls}) == 2


def test_a_server_and_the_model_do_not_take_turns_in_every_round(project, model):
    core = {"type": "composite", "of": {"write/exact_match": None, "text/loss": {"weight": -1}}}
    project.write_rows("more.jsonl", [{"text": f"ask {i}", "word": "yes"} for i in range(ROWS)])
    server = {"model": {"server": {"command": ["true", "{{ model }}", "{{ port }}"]}}}
    configure(project, server, write=WRITE | {"data": "more.jsonl"}, text=TEXT, core=core)
    assert race("core/score", "--to", "2")["tied"] == [2]
    turns = itertools.groupby((step, text.split()[0]) for step, text in model.asked)
    assert [turn for turn, _ in turns] == [(2, "row"), (2, "ask"), (1, "row"), (1, "ask")]


def test_a_category_of_token_files(project, model, monkeypatch):
    def windows(checkpoint):
        def score(asked, _):
            model.asked.update((checkpoint.planned.step, each) for each in asked)
            losses = LOSSES[checkpoint.planned.step]
            return [Likelihood(-losses[each.start], 1, 0, False) for each in asked]

        return SimpleNamespace(score=score)

    monkeypatch.setattr(LoadedCheckpoint, "token_windows", windows)
    for name in ("web", "code"):
        (project.root / name).mkdir()
        np.save(project.root / name / "ids.npy", np.arange(201, dtype=np.uint16))
    ids = {"type": "perplexity", "data": {"tokens": "*/ids.npy"}, "max_length": 2}
    configure(project, ids=ids | {"by": "_folder"})
    assert race("ids/loss.web", "--to", "2")["tied"] == [2]
    assert model.rows_at(1) <= 64


@pytest.mark.slow
def test_a_judge_grades_only_whole_results(project, model, monkeypatch):
    monkeypatch.setattr(Controller, "_wait", lambda *_: time.sleep(0.2))
    with JudgeServer(lambda prompt: reply(f"Grade: {int(prompt == 'yes')}")) as server:
        judge = {"url": server.url, "model": "m", "prompt": "{{ output }}", "extract": r"(\d)"}
        configure(project, write=WRITE | {"judge": judge})
        assert race("write/exact_match", "--to", "2")["tied"] == [2]
        assert list(project.values("write", "judge")) == [2]
        done = command("race", "--run", "a", "--metric", "write/judge", "--to", "2")
    assert "the judge of write grades only whole results" in done.stderr
    assert project.values("write", "judge") == {1: 0, 2: np.mean(LOSSES[2] < 3.5)}


def test_a_task_that_cannot_be_divided_goes_whole(project, model):
    configure(project, probe=probe_task() | {"higher_is_better": False})
    done = command("race", "--run", "a", "--metric", "probe/value", "--json")
    assert "probe cannot be divided into examples" in done.stderr
    assert json.loads(done.stdout)["tied"] == [1]
    assert project.new_calls() == list(MEANS)


def test_bad_input(project, model):
    configure(
        project, text=TEXT, probe=probe_task(), up=probe_task(n=1) | {"higher_is_better": True}
    )
    for options, message in [
        (["text/los"], 'did you mean "loss"'),
        (["text/loss", "--run", "aa"], 'did you mean "a"'),
        (["text/loss", "--from", "9"], "widen --from and --to"),
        (["probe/value"], "set `higher_is_better` on its task"),
        (["up/valu"], 'did you mean "up/value"'),
    ]:
        with pytest.raises(UserError, match=message):
            race(*options)
    assert not model.asked
