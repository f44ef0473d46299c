"""What is sent when, to any tracker."""

import contextlib
import json
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from ckpteval.config.schema import Config
from ckpteval.results.publishing.backlog import backlogs
from ckpteval.results.publishing.publisher import Publisher
from ckpteval.results.table import MetricTable
from support.inprocess import evaluate, open_session, run_jobs
from support.notebook import Notebook
from support.project import probe_task, snapshot, wait_until


class Shelf:
    """Stands for the config's section, and reads what has arrived."""

    def __init__(self):
        self.tracker, self._seen = Notebook(), {}

    def news(self, *fields):
        entries, seen = self.tracker.read(), self._seen.get(self.tracker.book, 0)
        self._seen[self.tracker.book] = len(entries)
        return [
            tuple(entry[name] for name in fields or ("step", "values")) for entry in entries[seen:]
        ]

    def summary(self):
        return json.loads(Path("book-summary.json").read_text())

    def openings(self):
        return len(Path("opened").read_text().split()) if Path("opened").exists() else 0


@pytest.fixture
def shelf(project, monkeypatch):
    made = Shelf()
    monkeypatch.setattr(Config, "trackers", lambda _: {"notebook": made.tracker})
    project.configure()
    return made


def test_each_destination_gets_each_value_once(project, shelf, arrive, publish, status):
    arrive(50, 20)
    before = snapshot(project.output)
    assert "Notebook: 2 values to send to book." in status()
    assert snapshot(project.output) == before

    assert "sent 2 values of 1 run to book" in publish()
    assert shelf.news() == [(20, {"probe/value": 10}), (50, {"probe/value": 25})]
    assert "nothing to send" in publish()
    assert shelf.openings() == 1

    shelf.tracker = Notebook(book="other")
    arrive(30)
    publish()
    assert shelf.news("step") == [(20,), (30,), (50,)]
    shelf.tracker = Notebook()
    publish()
    assert shelf.news("step") == [(30,)]


def test_again_repeats_the_very_points_and_stays_owed(shelf, arrive, publish, status):
    arrive(1, 2)
    publish()
    first = shelf.news("id", "step", "values", "time")
    shelf.tracker = Notebook(refuses=["a"])
    publish(again=True, succeeds=False)
    assert "2 values to send" in status()
    shelf.tracker = Notebook()
    publish()
    assert shelf.news("id", "step", "values", "time") == first


def test_recomputed_restored_and_renamed_results(project, shelf, arrive, publish):
    arrive(10)
    for factor in (1, 3, 1):
        project.configure(tasks={"probe": probe_task(factor=factor)})
        evaluate()
        publish()
    values, times = zip(*shelf.news("values", "time"), strict=True)
    assert [each["probe/value"] for each in values] == [5, 15, 5]
    assert times[0] < times[1] < times[2]

    project.configure(tasks={"renamed": probe_task(factor=1)})
    publish()
    assert shelf.news() == [(10, {"renamed/value": 5})]


def test_only_current_results_of_training_runs_are_sent(project, shelf, arrive, publish):
    arrive(1, 2, 3)
    shutil.rmtree(project.root / "runs/a/checkpoint-3")
    project.write("hook-2.py", "raise ValueError")
    project.configure(tasks={"probe": probe_task(factor=2)})
    evaluate()
    assert project.states() == {1: "done", 2: "failed", 3: "stale"}
    publish()
    assert shelf.news() == [(1, {"probe/value": 1})]

    session = open_session(read_only=True)
    assert backlogs(session.project, session.snapshot.table)["notebook"].runs
    references = [replace(s, run=replace(s.run, is_reference=True)) for s in session.statuses]
    table = MetricTable(session.project.config, references)
    assert not backlogs(session.project, table)["notebook"].runs


def test_a_run_that_starts_over_gets_a_curve_of_its_own(project, shelf, arrive, publish):
    arrive(10, 20)
    publish()
    ((first,),) = set(shelf.news("id"))
    shutil.rmtree(project.root / "runs/a")
    os.utime(project.save(10, 7) / "model.safetensors", (2e9, 2e9))
    evaluate()
    publish()
    os.utime(project.save(20, 8) / "model.safetensors", (2e9 + 1, 2e9 + 1))
    evaluate()
    publish()
    assert shelf.news("id", "values") == [(f"{first}-2", {"probe/value": v}) for v in (7, 8)]


def test_a_run_keeps_its_id_and_a_namesake_gets_another(project, shelf, arrive, publish):
    arrive(1)
    publish()
    shutil.rmtree(project.output)
    arrive()
    publish()
    project.save(2)
    (project.root / "runs").rename(project.root / "moved")
    project.configure(checkpoints=["moved/*/checkpoint-*"])
    evaluate()
    publish()
    assert len(set(shelf.news("id"))) == 1

    project.configure(checkpoints=["moved/*/checkpoint-*"], output="elsewhere")
    evaluate()
    publish()
    assert len({entry["id"] for entry in shelf.tracker.read()}) == 2


def test_the_summary_follows_without_repeating_a_point(project, shelf, arrive, publish, status):
    project.write("runs/a/args.yaml", "lr: 0.1\nhub_token: hf_secret\n")
    arrive(1, 2, 3)
    publish()
    assert shelf.summary() == {"best": None, "arguments": {"lr": 0.1}}
    shelf.news()

    shutil.rmtree(project.root / "runs")
    task = probe_task() | {"higher_is_better": False}
    project.configure(tasks={"probe": task}, primary="probe/value")
    assert "new names or summaries of 1 run to send" in status()
    publish()
    best = ["probe/value", 0.5, 1, "runs/a/checkpoint-1"]
    assert shelf.summary() == {"best": best, "arguments": {"lr": 0.1}}
    assert shelf.news() == []


def test_a_refused_run_blocks_no_other(shelf, arrive, publish, status):
    for run in "abc":
        arrive(1, run=run)
    shelf.tracker = Notebook(refuses=["a", "b"])
    text = publish(succeeds=False)
    assert "could not publish a, b to book: *** is the wrong password" in text
    assert shelf.news("run") == [("c",)]
    assert "2 values to send" in status()


def test_a_tracker_that_hangs_is_given_up(project, shelf, arrive, publish):
    for run in "ab":
        arrive(1, run=run)
    shelf.tracker = Notebook(timeout=0.3)
    hang = project.write("hang", "")
    assert "no answer within 0.3 s" in publish(succeeds=False)
    hang.unlink()
    shelf.tracker = Notebook()
    publish()
    assert shelf.news("run") == [("b",), ("a",)]


def test_two_publishers_at_once_send_nothing_twice(project, shelf, arrive):
    arrive(1, 2)
    hang = project.write("hang", "")
    session, publishers = open_session(read_only=True), [Publisher(), Publisher()]
    for publisher in publishers:
        publisher.advance(
            session.project, session.snapshot.table
        )  # returns while the tracker hangs
    wait_until(shelf.openings)
    hang.unlink()
    for publisher in publishers:
        publisher.finish(session.project, session.snapshot.table)
    assert shelf.news("step") == [(1,), (2,)]
    assert shelf.openings() == 1


def test_an_outage_is_one_warning_however_many_tries(project, shelf, arrive, capsys):
    project.configure(watch={"poll": 0.01})
    arrive(1)
    shelf.tracker = Notebook(refuses=["a"])
    session, publisher, threads = (
        open_session(read_only=True),
        Publisher(),
        threading.active_count(),
    )
    wait_until(
        lambda: publisher.advance(session.project, session.snapshot.table) or shelf.openings() > 2
    )
    publisher.finish(session.project, session.snapshot.table)
    assert capsys.readouterr().err.count("warning:") == 1
    assert threading.active_count() <= threads


def test_a_damaged_ledger_loses_nothing(project, shelf, arrive, publish):
    arrive(1)
    publish()
    (ledger,) = project.output.glob(".ckpteval/trackers/notebook/ledger/*.json")
    ledger.write_text(ledger.read_text()[:20])
    arrive(2)
    publish()
    assert shelf.news("step") == [(1,), (1,), (2,)]


@pytest.mark.parametrize(("results_too", "steps"), [(True, [5, 10]), (False, [10, 20])])
def test_a_training_that_replaces_another_unseen(
    project, shelf, arrive, publish, results_too, steps
):
    arrive(10, 20)
    publish()
    ((first,),) = set(shelf.news("id"))
    for folder in ("runs/a", "results/a")[: 1 + results_too]:
        shutil.rmtree(folder)
    for step in steps:
        project.save(step, 100 + step)
    evaluate()
    publish()
    assert shelf.news("id", "step") == [(f"{first}-2", step) for step in steps]


def test_one_step_that_is_saved_again_stays_in_its_curve(project, shelf, arrive, publish):
    for value in (1, 2):
        os.utime(project.save(10, value) / "model.safetensors", (value, value))
        evaluate()
        publish()
    ids, values = zip(*shelf.news("id", "values"), strict=True)
    assert ids[0] == ids[1] and [each["probe/value"] for each in values] == [1, 2]


@pytest.mark.parametrize("run", [None, "main"])
def test_a_resume_over_several_steps_gets_a_new_curve_only_with_run(
    project, shelf, arrive, publish, run
):
    project.configure(checkpoints={"path": "runs", "run": run})
    arrive(10, 20, 30)
    publish()
    ((first,),) = set(shelf.news("id"))
    for step in (20, 30):
        project.save(step, 100 + step, run="b" if run else "a")
    evaluate()
    publish()
    name, steps = (f"{first}-2", (10, 20, 30)) if run else (first, (20, 30))
    assert shelf.news("id", "step") == [(name, step) for step in steps]


def test_the_best_goes_by_the_direction_that_a_result_tells(project, shelf, arrive, publish):
    project.configure(primary="probe/value")
    arrive(2, 4)
    for file in project.output.rglob(".results/*/result.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"higher_is_better": {"value": False}})
        )
    publish()
    assert shelf.summary()["best"][2] == 2


def test_a_new_training_is_known_by_its_first_result(project, shelf, arrive, publish):
    arrive(0, 10, 20)
    publish()
    ((first,),) = set(shelf.news("id"))
    for step in (10, 20):
        project.save(step, 100 + step)
    project.configure(resources={"checkpoints_per_job": 1})
    with contextlib.closing(open_session()) as session:
        run_jobs(session.plan(session.statuses)[:1])
    publish()
    assert shelf.news("id", "step") == [(f"{first}-2", 0), (f"{first}-2", 20)]
