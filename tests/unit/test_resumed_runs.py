"""`run`: one run from several job folders, in which two trainings never form one curve."""

import os
import random
import shutil
from contextlib import closing
from itertools import count

import pytest

from ckpteval.checkpoints.run_hints import resumed_runs
from ckpteval.config.project import Project
from ckpteval.control.look import look
from ckpteval.core.errors import UserError
from support.inprocess import CONFIG, evaluate, open_session, run_jobs
from support.project import probe_task, wait_until

JOINED = {"path": "runs/job*", "run": "main"}
_CLOCK = count(1_700_000_000, 60)


def save(project, job, *steps):
    """Job 2's checkpoint at step 30 has the weight 2030. Each is saved a minute after the last."""
    for step in steps:
        folder, now = project.save(step, job * 1000 + step, run=f"job{job}"), next(_CLOCK)
        for path in (*folder.iterdir(), folder):
            os.utime(path, (now, now))


def curve(project, run="main"):
    return [int(float(row["value"])) for row in project.table("metrics") if row["run"] == run]


def evaluated(project, run="main"):
    evaluate()
    return curve(project, run)


def warnings():
    return "\n".join(look(Project.load(CONFIG)).warnings)


def test_the_later_folder_wins_from_its_first_step_on(project):
    save(project, 2, 10, 20, 30, 40)
    save(project, 1, 30, 45)
    project.configure(checkpoints=JOINED)
    assert evaluated(project) == [2010, 2020, 1030, 1045]
    assert project.new_calls() == [10, 20, 30, 45]
    assert project.states()[40] == "stale"
    reason = project.states(column="reason")[40]
    assert reason == "runs/job1 was saved later, and replaces runs/job2 from step 30 on"
    assert warnings() == "" and evaluate() == []


def test_a_resume_under_a_watcher_whose_trainer_rotates(project):
    project.configure(checkpoints=JOINED)
    save(project, 1, 10, 20, 30, 40)
    with closing(open_session()) as session:

        def turn():
            session.reap()
            session.look()
            run_jobs(session.plan(session.statuses))
            session.look()
            session.publish()
            return curve(project)

        assert turn() == [1010, 1020, 1030, 1040]
        project.write("runs/job2/checkpoint-30/model.safetensors", "cut off")
        assert turn() == [1010, 1020, 1030, 1040]
        save(project, 2, 30)
        assert turn() == [1010, 1020, 2030]
        assert project.values(table="stale") == {40: 1040}
        save(project, 2, 40)
        shutil.rmtree("runs/job2/checkpoint-30")
        assert turn() == [1010, 1020, 2030, 2040]
    shutil.rmtree("runs/job2")
    assert evaluated(project) == [1010, 1020, 2030, 2040]
    assert project.new_calls() == [10, 20, 30, 30, 40, 40]

    project.configure(checkpoints=JOINED | {"exclude": "job2"})
    assert evaluated(project) == [1010, 1020, 1030, 1040]


@pytest.mark.slow
def test_a_real_watcher_follows_the_run_into_new_folders(project):
    project.configure(checkpoints=JOINED, watch={"poll": 0.2})
    watcher = project.watch("--cores", "1")
    save(project, 1, 10, 20, 30, 40)
    wait_until(lambda: curve(project) == [1010, 1020, 1030, 1040])
    save(project, 2, 30)
    wait_until(lambda: curve(project) == [1010, 1020, 2030])
    save(project, 3, 50)
    shutil.rmtree("runs/job2")
    wait_until(lambda: curve(project) == [1010, 1020, 2030, 3050])
    project.ckpteval("stop")
    assert watcher.wait() == 0, watcher.text()
    assert project.states()[40] == "stale" and project.held() == []


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_resumes_gives_the_last_jobs_lineage(project, seed):
    chance, lineage, step = random.Random(seed), {}, 0
    project.configure(checkpoints=JOINED)
    for job in chance.sample(range(1, 20), 5):
        step = max(0, step - 5 * chance.randrange(5))
        lineage = {at: weight for at, weight in lineage.items() if at < step + 10}
        for _ in range(chance.randint(1, 3)):
            save(project, job, step := step + 10)
            lineage[step] = job * 1000 + step
        assert evaluated(project) == list(lineage.values())
        for path in sorted(project.root.glob("runs/*/checkpoint-*")):
            if chance.random() < 0.3:
                shutil.rmtree(path)
        assert evaluated(project) == list(lineage.values())


def test_touching_or_moving_the_folders_changes_nothing(project):
    save(project, 1, 10, 20, 30, 40)
    save(project, 2, 30, 35, 50)
    project.configure(checkpoints=JOINED)
    expected = evaluated(project)
    shutil.rmtree("runs/job2/checkpoint-35")
    for path in project.root.glob("runs/job1/*/*"):
        path.touch()
    assert evaluated(project) == expected == [1010, 1020, 2030, 2035, 2050]
    for job in ("job2", "job1"):
        shutil.copytree(f"runs/{job}", f"archive/{job}", copy_function=shutil.copyfile)
    project.new_calls()
    project.configure(checkpoints={"path": "archive", "run": "main"})
    assert evaluated(project) == expected
    assert project.new_calls() == []


def test_times_that_were_lost_in_copying(project):
    save(project, 2, 30, 50)
    save(project, 1, 10, 20, 30, 40)
    project.configure(checkpoints=JOINED)
    assert "uses no checkpoint of runs/job2" in warnings()
    project.configure(checkpoints=JOINED | {"detect_restarts": False})
    assert evaluated(project) == [1010, 1020, 2030, 2050]


def test_a_job_that_starts_over_in_its_own_folder(project):
    save(project, 1, 10)
    save(project, 2, 20, 30, 40)
    project.configure(checkpoints=JOINED)
    evaluate()
    shutil.rmtree("runs/job2")
    project.save(20, 7, run="job2")
    assert evaluated(project) == [1010, 7]


def test_each_held_checkpoint_keeps_its_own_folders_files(project):
    project.write(
        "own.py",
        "def evaluate(ctx):\n"
        "    note = (ctx.run_dir / 'note.txt').read_text()\n"
        "    return {'value': ctx.run_args['batch'] * 1000 + int(note)}",
    )
    for job in (1, 2):
        save(project, job, job * 10)
        project.write(f"runs/job{job}/args.yaml", f"batch: {job * 4}")
        project.write(f"runs/job{job}/note.txt", str(job))
    project.configure(
        checkpoints=JOINED | {"tokens_per_step": "{{ batch * 100 }}"},
        tasks={"own": {"type": "python", "function": "own.py:evaluate"}},
        x_axis="tokens",
    )
    open_session().close()
    shutil.rmtree("runs")
    assert evaluated(project) == [4001, 8002]
    assert [row["tokens"] for row in project.table("metrics")] == ["4000", "12000"]
    assert evaluate() == [] and project.held() == []


def test_a_source_for_each_job_with_its_own_batch_size(project):
    save(project, 1, 10, 20)
    save(project, 2, 30)
    rates = {"runs/job1": 100, "runs/job2": 300}
    sources = [{"path": path, "run": "main", "tokens_per_step": n} for path, n in rates.items()]
    project.configure(checkpoints=sources, x_axis="tokens")
    for step in (10, 20, None):
        assert evaluated(project) == [1010, 1020, 2030]
        assert [row["tokens"] for row in project.table("metrics")] == ["1000", "2000", "5000"]
        shutil.rmtree(f"runs/job1/checkpoint-{step}", ignore_errors=True)


def test_joining_runs_that_have_results_and_parting_them_again(project):
    save(project, 1, 10, 20, 30)
    save(project, 2, 25, 40)
    tasks = {"probe": probe_task() | {"higher_is_better": True}}
    project.configure(checkpoints="runs/job*", tasks=tasks)
    evaluate()
    assert "job1, job2 look like one run that was resumed; if so" in project.ckpteval("check")
    shutil.rmtree("runs/job1/checkpoint-10")
    project.new_calls()

    project.configure(checkpoints=JOINED | {"run": "job1"}, tasks=tasks)
    assert evaluated(project, "job1") == [1010, 1020, 2025, 2040]
    assert project.new_calls() == [25, 40]
    shutil.rmtree("runs/job2/checkpoint-25")
    evaluate()
    assert [row["run"] for row in project.table("best")] == ["job1"]
    assert hints() == []

    project.configure(checkpoints="runs/job*", tasks=tasks)
    assert evaluated(project, "job1") == [1010, 1020, 1030]
    assert curve(project, "job2")[-1] == 2040


@pytest.mark.parametrize("name", ["job1", "main"])
def test_a_late_join_knows_where_a_job_resumed_although_that_checkpoint_is_gone(project, name):
    save(project, 1, 10, 20, 30)
    save(project, 2, 20, 30, 40)
    project.configure(checkpoints="runs/job*")
    evaluate()
    for step in (20, 30):
        shutil.rmtree(f"runs/job2/checkpoint-{step}")
    project.configure(checkpoints=JOINED | {"run": name})
    assert evaluated(project, name) == evaluated(project, name) == [1010, 2040]
    assert curve(project, "job2") == [2020, 2030]


def test_a_reference_cannot_have_a_joined_runs_name(project):
    save(project, 1, 10)
    project.configure(checkpoints=JOINED, references={"main": str(project.save(1))})
    with pytest.raises(UserError, match='two folders give the run name "main"'):
        evaluate()


def hints():
    return list(resumed_runs(look(Project.load(CONFIG)).catalog))


@pytest.mark.parametrize(
    ("second", "arguments", "is_resume"),
    [
        ((30, 40), "seed: 1\nbatch: 8", True),
        ((90, 100), "seed: 1", True),
        ((30, 40), "seed: 2", False),
        ((10, 20, 30, 40), "seed: 1", False),
        ((30, 60), "seed: 1", False),
    ],
)
def test_what_looks_like_a_resume(project, second, arguments, is_resume):
    save(project, 1, 10, 20, 30)
    save(project, 2, *second)
    project.write("runs/job1/args.yaml", "seed: 1")
    project.write("runs/job2/args.yaml", arguments)
    project.configure(checkpoints="runs")
    assert ['`run: "job1"`' in hint for hint in hints()] == [True] * is_resume


def test_a_resume_is_paired_with_the_run_of_a_like_name(project):
    save(project, 9, 10, 20, 30, 40)
    os.rename("runs/job9", "runs/baseline")
    save(project, 1, 10, 20, 30)
    save(project, 2, 30, 40)
    project.configure(checkpoints="runs")
    assert [hint.partition(" look")[0] for hint in hints()] == ["job1, job2"]


def test_runs_that_train_side_by_side_are_no_resume_and_init_says_when_they_are(project):
    for job, step in ((1, 30), (2, 40), (1, 40), (2, 50)):
        save(project, job, step)
    project.configure(checkpoints="runs")
    assert hints() == []
    save(project, 3, 60)
    assert "job3 look like one run" in project.command("ckpteval", "init", "runs").stdout
