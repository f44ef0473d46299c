import json
import shutil
import signal

import pytest
from scored_runs import command

from ckpteval.control.bisection import Search
from ckpteval.core.errors import UserError
from support.inprocess import evaluate
from support.project import probe_task, wait_until

ASK = ("--run", "a", "--metric", "probe/value", "--threshold")


def answer(printed):
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))


@pytest.mark.parametrize("sign", [1, -1])
def test_any_crossing_among_256_takes_at_most_10_evaluations(sign):
    for after in range(1, 256):
        search = Search(range(256), {}, sign * (after - 0.5))
        search.run(lambda step: sign * step)
        assert search.crossings() == [(after - 1, after)]
        assert len(search.evaluated) <= 10


def test_failures_are_passed_over_but_not_without_end():
    search = Search(range(9), {}, 3.5)
    search.run(lambda step: None if step in (4, 8) else step)
    assert (search.crossings(), search.skipped) == ([(3, 5)], [8, 4])
    with pytest.raises(UserError, match="the steps 8, 7, 6 gave no value"):
        Search(range(9), {}, 3.5).run(lambda step: None)


def test_it_evaluates_one_task_and_uses_and_adds_to_the_results(project):
    for step in range(1, 17):
        project.save(step)
    tasks = {"probe": probe_task(tag="asked"), "other": probe_task(tag="other")}
    project.configure(checkpoints=[{"path": "runs", "select": {"every": 4}}], tasks=tasks)
    evaluate()
    project.new_calls()
    project.write("hook-10.py", "raise ValueError('broken')")

    printed = project.ckpteval("bisect", *ASK, "8.5", "--cores", "1")
    for text in ("only once", "passing over a@10 (failed: ValueError: broken)", "8.5 at a@9"):
        assert text in printed
    assert project.new_calls("tag") == ["asked"] * 2
    assert list(project.values()) == [4, 8, 9, 12, 16]
    assert (project.output / "a/eval-results-9/metrics.json").exists()

    shutil.rmtree(project.root / "runs")
    assert answer(command("bisect", *ASK, "8.5", "--json").stdout) == {
        "run": "a",
        "metric": "probe/value",
        "threshold": 8.5,
        "rises": True,
        "before": 8,
        "after": 9,
        "evaluated": [],
    }


def test_it_leaves_requests_for_a_watcher(project):
    for step in (1, 2, 3):
        project.save(step, -step)
    source = {"path": "runs", "select": {"steps": [1, 3]}}
    project.configure(checkpoints=[source], watch={"poll": 0.2})
    evaluate()
    watcher = project.watch("--cores", "1")
    printed = project.ckpteval("bisect", *ASK, "-1.5")
    assert "Leaving requests for a watcher" in printed
    assert "falls below -1.5 at a@2" in printed
    project.ckpteval("stop")
    assert watcher.wait() == 0
    assert watcher.text().count("Starting 1 job") == 1
    assert list(project.output.glob(".ckpteval/requests/*")) == []


def test_no_crossing_several_crossings_and_bad_input(project):
    for step, value in enumerate([0, 5, 5, 0], 1):
        project.save(step, value)
    project.configure()
    evaluate()
    assert "there are more between 3 and 4" in command("bisect", *ASK, "1").output
    assert "falls below 1 at a@4" in command("bisect", *ASK, "1", "--from", "2").output
    for options, message in [
        ([*ASK, "9"], "no crossing of 9 was found: probe/value is 0 at step 1 and 0 at step 4"),
        ([*ASK, "nan"], "must be a finite number"),
        ([*ASK, "1", "--to", "1"], "needs two checkpoints"),
        ([*ASK, "1", "--run", "aa"], 'did you mean "a"'),
        ([*ASK, "1", "--metric", "probe/valu"], 'did you mean "probe/value"'),
        ([*ASK, "1", "--metric", "prob/value"], 'did you mean "probe"'),
    ]:
        with pytest.raises(UserError, match=message):
            command("bisect", *options)


@pytest.mark.slow
def test_256_checkpoints_through_the_workflow(project):
    for step in range(1, 257):
        project.save(step)
    project.configure()
    found = answer(project.ckpteval("bisect", *ASK, "171", "--json", "--cores", "1"))
    assert (found["before"], found["after"]) == (170, 171)
    assert project.new_calls() == sorted(found["evaluated"]) == list(project.values())
    assert len(found["evaluated"]) <= 10


@pytest.mark.slow
def test_it_waits_for_a_run_and_takes_over_from_a_watcher(project):
    for step in (1, 2, 3):
        project.save(step)
    project.configure(checkpoints=[{"path": "runs", "select": {"steps": [3]}}])
    project.write("hook-3.py", "wait_for('go')")
    for verb in ("run", "watch"):
        holder = project.start("ckpteval", verb, "configs/config.yaml", "--cores", "1")
        wait_until(project.new_calls)
        project.ckpteval("stop")
        search = project.start("ckpteval", "bisect", "configs/config.yaml", *ASK, "2")
        wait_until(lambda: f"process {holder.pid}" in search.text())  # noqa: B023
        project.write("go", "")
        assert (holder.wait(), search.wait()) == (0, 0), search.text()
        assert project.new_calls() == [1, 2]
        shutil.rmtree(project.output)
        (project.root / "go").unlink()


@pytest.mark.slow
def test_ctrl_c_ends_its_job_and_frees_the_output(project):
    for step in (1, 2):
        project.save(step)
    project.configure()
    project.write("hook-2.py", "wait_for('go')")
    search = project.start("ckpteval", "bisect", "configs/config.yaml", *ASK, "2")
    wait_until(project.calls)
    search.send_signal(signal.SIGINT)
    assert search.wait() == 130
    assert "Traceback" not in search.text()
    status = project.ckpteval("status")
    assert "No watcher or run is active" in status
    assert "2 pending" in status


@pytest.mark.slow
@pytest.mark.slurm
def test_on_slurm(cluster):
    for step in (1, 2):
        cluster.save(step)
    cluster.configure(resources={"mem_mb": 500, "threads": 1})
    assert "reaches 2 at a@2" in cluster.ckpteval("bisect", *ASK, "2", "--profile", "slurm")
    assert [bool(call["SLURM_JOB_ID"]) for call in cluster.calls()] == [True, True]
