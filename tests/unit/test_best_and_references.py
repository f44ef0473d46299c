"""Tasks for the best checkpoints only, and fixed reference models."""

import shutil

import pytest

from ckpteval.config.project import Project
from ckpteval.core.errors import UserError
from support.inprocess import CONFIG, evaluate
from support.project import probe_task

TASKS = {
    "probe": probe_task() | {"higher_is_better": True},
    "test": probe_task(factor=2) | {"select": {"best": 2}},
}


def test_one_command_finds_the_best_and_then_tests_them(project):
    for step, value in {1: 5, 2: 9, 3: 7, 4: 1}.items():
        project.save(step, value)
    project.configure(tasks=TASKS, primary="probe/value")
    assert "pending" not in project.run()
    assert project.values("test") == {2: 18, 3: 14}
    assert len(project.calls()) == 6


def test_the_best_so_far_is_held_until_the_rest_are_in(project):
    from support.inprocess import open_session, run_jobs

    for step, value in {1: 1, 2: 2, 3: 8, 4: 9}.items():
        project.save(step, value)
    project.configure(tasks=TASKS, primary="probe/value", resources={"checkpoints_per_job": 2})
    session = open_session()
    run_jobs(session.plan(session.statuses)[:1])
    session.look()
    assert not any("test" in status.outcomes for status in session.statuses)
    session.close()
    shutil.rmtree("runs")
    evaluate()
    evaluate()
    assert project.values("test") == {3: 16, 4: 18}
    assert project.held() == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tasks": TASKS}, "tasks.test.select.best: finding the best checkpoint needs `primary`"),
        (
            {"tasks": {"t": TASKS["probe"] | TASKS["test"]}, "primary": "t/value"},
            "cannot run on only that",
        ),
        ({"checkpoints": {"path": "runs", "select": {"best": 1}}}, "only a task's own"),
        ({"references": {"base": {"path": "x", "settle": 1}}}, "takes no `settle`"),
        ({"references": ["a/base", "b/base"]}, 'two references would be called "base"'),
    ],
)
def test_config_errors(project, config, cause):
    project.configure(**config)
    with pytest.raises(UserError, match=cause):
        Project.load(CONFIG)


@pytest.mark.parametrize("references", [{"base": "models/base"}, ["models/base/"]])
def test_a_reference_is_evaluated_once_whatever_the_selection(project, references):
    shutil.move(project.save(1, 42), project.write("models/x", "").with_name("base"))
    project.save(100)
    project.configure(
        tasks={"probe": probe_task() | {"select": {"min": 50}}}, references=references
    )
    evaluate()
    assert [(r["run"], r["value"]) for r in project.table("references")] == [("base", "42.0")]
    assert project.values() == {100: 100}
    assert evaluate() == []
    project.configure(references={"base": "models"})
    with pytest.raises(UserError, match=r"references\.base: models is not a model"):
        evaluate()


def test_the_test_set_does_not_choose_its_own_best(project):
    test = probe_task(factor=-1) | {"select": {"best": 1}, "higher_is_better": True}
    project.configure(tasks=TASKS | {"test": test}, primary="probe/value")
    for step in (1, 2):
        project.save(step)
        evaluate()
        evaluate()
    assert project.values("test") == {1: -1, 2: -2}
    assert project.values("test", table="best") == {2: -2}
    shutil.rmtree("runs")
    project.configure(
        tasks={"probe": TASKS["probe"] | {"version": "2"}, "test": test}, primary="probe/value"
    )
    evaluate()
    assert project.values("test") and not project.values("test", table="best")
