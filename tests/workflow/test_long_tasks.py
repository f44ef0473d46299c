"""Long tasks through the whole workflow: kills, time limits and shared checkpoints.

The model is a stand-in that sleeps, so a job starts at once. unit/test_parts.py has a real one.
"""

import re
import signal

import pytest

from support.project import wait_until

# A document of n characters has a log-probability of -n. hook.py runs before each document.
MODEL = """
import json, os, time
from pathlib import Path
from ckpteval.tasks.requests import Likelihood
from ckpteval.worker import pace
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint

def once(name):
    return not Path(name).exists() and not Path(name).touch()

class Model:
    def __init__(self, checkpoint, **_):
        self.checkpoint = checkpoint

    def score(self, requests, max_length):
        for done, request in enumerate(requests, 1):
            row = int(request.text.split()[0])
            exec(Path("hook.py").read_text(), globals() | {"row": row})
            call = {"row": row, "pid": os.getpid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}
            with open("calls.jsonl", "a") as calls:
                calls.write(json.dumps(call) + "\\n")
            self.checkpoint.progress(done / len(requests))
        return [Likelihood(-len(request.text), 1, 0, False) for request in requests]

LoadedCheckpoint.backend = lambda checkpoint, **_: Model(checkpoint)
"""
ONE_BY_ONE = "pace.PIECE_SECONDS = pace.WHOLE_SECONDS = pace._FIRST_PIECE = 0"
WATCH = ("watch", "--until-idle", "1")


def prepare(project, rows, hook, pace="", **resources):
    texts = [f"{row:03} {'x' * (row % 3)}" for row in range(rows)]
    project.write_rows("rows.jsonl", [{"text": text} for text in texts])
    project.write("hook.py", hook)
    project.in_workers(MODEL + pace, before_torch=True)
    project.save(1)
    project.configure(
        tasks={"text": {"type": "perplexity", "data": "rows.jsonl"}},
        resources={"threads": 1, "mem_mb": 1000} | resources,
        watch={"poll": 0.5},
    )
    return [-len(text) for text in texts]


def assert_whole(project, expected):
    assert [sample["logprob"] for sample in project.samples("a", 1, "text")] == expected
    assert project.values("text", "loss") == {1: pytest.approx(-sum(expected) / len(expected))}
    assert not list(project.output.glob(".ckpteval/parts/*/*"))


def start(project, verb, *options):
    return project.start("ckpteval", verb[0], "configs/config.yaml", *verb[1:], *options)


def kill_once_at(*rows, number=signal.SIGKILL):
    return f"if row in {rows} and once(f'hit-{{row}}'): os.kill(os.getpid(), {int(number)})"


@pytest.mark.parametrize("verb", [("run",), pytest.param(WATCH, marks=pytest.mark.slow)])
def test_a_job_that_makes_progress_is_started_as_often_as_it_takes(project, verb):
    expected = prepare(project, 6, kill_once_at(1, 2, 3, 5), ONE_BY_ONE)
    said = project.ckpteval(*verb, "--cores", "1")
    assert project.new_calls("row") == list(range(6))
    assert len({call["pid"] for call in project.calls()}) == 5
    assert_whole(project, expected)
    assert verb == WATCH or said.count("the next one does the rest") == 4


@pytest.mark.slow
def test_three_deaths_without_progress_fail_the_task_and_keep_its_parts(project):
    hook = "if row == 4: open('deaths', 'a', buffering=1).write('x\\n'); os.kill(os.getpid(), 9)"
    expected = prepare(project, 6, hook, ONE_BY_ONE)
    project.run(status=1)
    assert project.states("text") == {1: "failed"} and not project.table("metrics")
    assert len((project.root / "deaths").read_text().split()) == 1 + 3
    project.write("hook.py", "")
    project.ckpteval("retry", "--cores", "1")
    assert project.new_calls("row") == list(range(6))
    assert_whole(project, expected)


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["os.getpid()", "os.getppid()"], ids=["worker", "supervisor"])
def test_sigterm_stores_the_examples_that_no_part_has_yet(project, whom):
    hook = f"if row == 3 and once('hit'): os.kill({whom}, 15); time.sleep(60)"
    expected = prepare(project, 6, hook, "pace._FIRST_PIECE = 18")  # three rows, then the rest
    project.run()
    assert project.new_calls("row") == list(range(6))
    assert "saved 3 more of its 6 examples" in project.logs()
    assert_whole(project, expected)


@pytest.mark.slow
def test_a_run_that_is_killed_at_three_quarters_does_little_again(project):
    """With the real lengths of pieces. The task takes 40 s."""
    expected = prepare(project, 80, "time.sleep(0.5)")
    start(project, ("run",), "--cores", "1")
    wait_until(lambda: len({call["row"] for call in project.calls()}) >= 20)
    status = project.ckpteval("status")
    assert re.search(r"running: a@1 \(text\): text \d+% with \d+ s left", status), status
    assert re.search(r"Backlog: 1 checkpoint; about \d+ s", status)
    wait_until(lambda: len({call["row"] for call in project.calls()}) >= 60)
    project.end_processes()
    before = set(project.new_calls("row"))
    assert re.search(r"pending: a@1 \(text\): \d+% of its examples", project.ckpteval("status"))
    project.run()
    assert 0.5 * len(before & set(project.new_calls("row"))) <= 30
    assert_whole(project, expected)


# Each job waits for the other, which shows that they run at one time.
MEET = """
Path(f"here-{os.getpid()}").touch()
while len(list(Path().glob("here-*"))) < 2: time.sleep(0.05)
"""


def test_two_local_gpus_share_one_checkpoint(project):
    expected = prepare(project, 12, MEET, jobs_per_checkpoint=4)
    project.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
    assert "1 checkpoint in 2 jobs" in project.ckpteval("run", "--cores", "4")
    assert project.new_calls("row") == list(range(12))
    assert sorted(call["gpu"] for call in project.calls()) == ["0"] * 6 + ["1"] * 6
    assert_whole(project, expected)


@pytest.mark.slow
@pytest.mark.parametrize("verb", [("run", "results/a/eval-results-1/metrics.json"), WATCH])
def test_a_share_that_is_killed_is_finished_by_its_next_attempt(project, verb):
    hook = MEET + kill_once_at(0, 8)
    expected = prepare(project, 12, hook, ONE_BY_ONE, jobs_per_checkpoint=2)
    assert "did not finish its work" not in project.ckpteval(*verb, "--cores", "2")
    assert project.new_calls("row") == list(range(12))
    assert_whole(project, expected)
    assert not list(project.output.glob(".ckpteval/failures/*"))


@pytest.mark.slow
def test_a_share_that_always_dies_fails_the_task_whatever_the_other_does(project):
    hook = "if row == 0: os.kill(os.getpid(), 9)\ntime.sleep(0.3)"
    prepare(project, 12, hook, ONE_BY_ONE, jobs_per_checkpoint=2)
    project.ckpteval("run", "--cores", "2", status=1)
    assert project.states("text") == {1: "failed"}
    assert project.new_calls("row") == list(range(6, 12))


# No job sees a part that another job of its group has stored.
LAG = """
from ckpteval.core.store import Store
_parts = Store.parts
def parts(*arguments, **options):
    return _parts(*arguments, **options) if not Path(f"here-{os.getpid()}").exists() else []
Store.parts = parts
"""


@pytest.mark.slow
@pytest.mark.parametrize("verb", [("run",), WATCH])
def test_one_more_job_joins_parts_that_showed_up_late(project, verb):
    expected = prepare(project, 12, MEET, LAG, jobs_per_checkpoint=2)
    said = project.ckpteval(*verb, "--cores", "2")
    assert project.logs().count("this job's share is done") == 2 and "error" not in said
    assert project.new_calls("row") == list(range(12))
    assert_whole(project, expected)


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("cluster")
def test_two_slurm_jobs_share_one_checkpoint(cluster):
    expected = prepare(cluster, 12, MEET, jobs_per_checkpoint=2, runtime=5)
    cluster.ckpteval("run", "--profile", "slurm")
    assert len(cluster.slurm_jobs()) == 2
    assert sorted(call["gpu"] for call in cluster.calls()) == ["0"] * 6 + ["1"] * 6
    assert_whole(cluster, expected)


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("cluster")
def test_a_task_of_three_time_limits_ends_with_no_help(cluster):
    """Slurm's shortest limit is a minute. No retry is allowed, so each attempt must be free."""
    expected = prepare(cluster, 190, "time.sleep(1)", runtime=1, gpu=0, jobs_per_checkpoint=1)
    process = start(cluster, ("run",), "--profile", "slurm", "--retries", "0")
    assert process.wait(timeout=900) == 0, process.text() + cluster.logs()
    assert_whole(cluster, expected)
    assert cluster.logs().count("ended as TIMEOUT") >= 2
    assert "error" not in process.text().lower()
    assert all("TimeLimit=00:01:00" in job for job in cluster.slurm_jobs())
    attempts = len({call["pid"] for call in cluster.calls()})
    assert attempts >= 3 and len(cluster.calls()) - 190 <= 20 * (attempts - 1)


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("cluster")
def test_scancel_ends_a_job_although_it_makes_progress(cluster):
    """`race` is under the controller's loop, which must not start another job either."""
    hook = "if row == 2: Path('reached').write_text(os.environ['SLURM_JOB_ID']); time.sleep(300)"
    prepare(cluster, 6, hook, ONE_BY_ONE, runtime=5, gpu=0)
    verb = ("race", "--run", "a", "--metric", "text/loss")
    process = start(cluster, verb, "--profile", "slurm", "--retries", "0")
    reached = cluster.root / "reached"
    cluster.command("scancel", wait_until(lambda: reached.exists() and reached.read_text()))
    assert process.wait(timeout=200) == 1, process.text()
    assert "ended as CANCELLED" in process.text() and len(cluster.slurm_jobs()) == 1
    assert "33% of its examples are scored" in cluster.ckpteval("status")
