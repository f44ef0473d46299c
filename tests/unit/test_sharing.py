"""When a checkpoint is divided among jobs, and what is said of the time that is left."""

import json
import struct
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpteval.core.activity import Activity
from ckpteval.core.records import PlannedCheckpoint, Share
from ckpteval.planning.machine import Machine
from ckpteval.planning.sharing import Load
from ckpteval.planning.timings import outlook
from ckpteval.tasks.requests import Likelihood
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from support.inprocess import evaluate, open_session
from support.project import probe_task

TEXT = {"type": "perplexity", "data": "rows.jsonl"}
CLUSTER = Machine(1, cluster_jobs=8)


class Model:
    def score(self, requests, max_length):
        return [Likelihood(-1.0, 1, 0, False)] * len(requests)


@pytest.fixture
def timed(project, monkeypatch):
    """Evaluates step 1, as if each task had taken so many seconds, and saves further steps."""
    monkeypatch.setattr(LoadedCheckpoint, "backend", lambda *_, **__: Model())

    def prepare(seconds, pending=1, rows=20, **resources):
        project.write_rows("rows.jsonl", [{"text": f"row {row}"} for row in range(rows)])
        tasks = {name: TEXT if name == "text" else probe_task(tag=name) for name in seconds}
        project.configure(tasks=tasks, resources=resources)
        project.save(1)
        evaluate()
        for path in project.output.glob("a/*/.results/*/result.json"):
            result = json.loads(path.read_text())
            result["provenance"]["seconds"] = seconds[result["task"]]
            path.write_text(json.dumps(result))
        for step in range(pending):
            project.save(2 + step)

    return prepare


def plan(machine, most=None):
    session = open_session(machine, read_only=True)
    return session.plan(session.statuses, most)


@pytest.mark.parametrize(
    ("seconds", "settings", "machine", "jobs"),
    [
        (3600, {}, CLUSTER, [8]),
        (100, {}, CLUSTER, [3]),  # a fourth would work for less time than it takes to start
        (40, {}, CLUSTER, [1]),
        (40, {}, Machine(8, gpus=list("01")), [2]),
        (15, {}, Machine(8, gpus=list("01")), [1]),
        (3600, {}, Machine(1), [1]),
        (3600, {"pending": 3}, CLUSTER, [2, 3, 3]),
        (1000, {"pending": 8}, CLUSTER, [1] * 8),
        (3600, {"jobs_per_checkpoint": 1}, CLUSTER, [1]),
        (1, {"jobs_per_checkpoint": 3}, CLUSTER, [3]),
        (1, {"jobs_per_checkpoint": 30}, CLUSTER, [8]),
        (1, {"jobs_per_checkpoint": 30, "rows": 3}, CLUSTER, [3]),
        (3600, {"rows": 1}, CLUSTER, [1]),
        (3600, {"pending": 2, "checkpoints_per_job": 2}, CLUSTER, [1, 1]),
    ],
)
def test_how_many_jobs_share_each_checkpoint(timed, seconds, settings, machine, jobs):
    timed({"text": seconds}, **settings)
    steps = Counter(each.step for job in plan(machine) for each in job.checkpoints)
    assert sorted(steps.values()) == jobs


def test_a_watcher_shares_only_the_free_slots(timed):
    timed({"text": 3600})
    assert len(plan(CLUSTER, most=3)) == 3


def test_whole_tasks_are_dealt_out_and_examples_fill_the_gaps(timed):
    timed({"text": 400, "long": 1000, "short": 800})
    first, second = (job.checkpoints[0] for job in plan(Machine(1, cluster_jobs=2)))
    assert (first.tasks, second.tasks) == (["text", "long"], ["text", "short"])
    assert first.share.end == second.share.start == pytest.approx(100 / 400, abs=1e-3)


def test_no_job_is_added_beside_a_whole_task_that_outlasts_the_rest(timed):
    timed({"text": 400, "long": 1000})
    assert [job.checkpoints[0].tasks for job in plan(CLUSTER)] == [["long"], ["text"]]


@pytest.mark.parametrize(("values", "jobs"), [(1, 1), (10_000_000, 2)])
def test_a_task_that_was_never_timed_goes_by_its_size_and_the_models(project, values, jobs):
    project.write_rows("rows.jsonl", [{"text": f"{row} " + "word " * 200} for row in range(400)])
    project.configure(tasks={"text": TEXT})
    tensor = {"dtype": "F32", "shape": [values], "data_offsets": [0, 4 * values]}
    header = json.dumps({"w": tensor}).encode()
    with (project.save(1) / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + 4 * values)
    assert len(plan(Machine(2, memory=1 << 34))) == jobs


TIMES = st.lists(st.floats(1e-3, 1e5), max_size=5)


@given(divisible=TIMES.filter(bool), whole=TIMES, jobs=st.integers(2, 9))
def test_shares_cover_all_the_work_once(divisible, whole, jobs):
    load = Load(
        {f"d{i}": each for i, each in enumerate(divisible)},
        {f"w{i}": each for i, each in enumerate(whole)},
    )
    planned = PlannedCheckpoint.model_construct(tasks=[*load.divisible, *load.whole], hash_for=[])
    shares = load.shares(planned, "group", jobs)
    for name in load.whole:
        assert sum(name in each.tasks for each in shares) == 1
    for name in load.divisible:
        own = [each.share for each in shares if name in each.tasks]
        assert [0, *(each.end for each in own)] == [*(each.start for each in own), 1]


def test_the_time_left_follows_results_and_then_running_jobs(timed):
    timed({"text": 600}, pending=3)

    def ahead(slots):
        found = outlook(open_session(read_only=True).statuses, slots)
        return found.done, found.seconds_left, found.jobs

    assert ahead(1) == (0.25, 20 + 1800, 1)
    assert ahead(8) == (0.25, 20 + 600, 3)
    store = open_session(read_only=True).store
    halves = [Share(group="g", number=n, count=2, start=n / 2, end=n / 2 + 0.5) for n in (0, 1)]
    with store.checkpoint_lock("a", 4, halves[0]) as one, store.checkpoint_lock("a", 4) as other:
        for lock, share in zip((one, other), halves, strict=True):
            said = Activity(task="text", share=share, done=0.5, seconds_left=150)
            lock.announce(said.model_dump_json())
        assert ahead(2) == (900 / 2400, 1500 / 2, 2)
        reason = open_session(read_only=True).statuses[-1].outcomes["text"].reason
    assert "text 50% with 2 min left (job 2 of 2)" in reason


def test_the_time_left_is_unknown_until_each_task_is_timed(project, timed):
    timed({"text": 600})
    project.configure(tasks={"text": TEXT, "new": probe_task()})
    found = outlook(open_session(read_only=True).statuses, 1)
    assert (found.done, found.seconds_left) == (0.25, None)


@pytest.mark.parametrize(("said", "shown"), [("text 40%", "text 40%"), ('{"task": "te', "")])
def test_an_announcement_of_the_first_release_or_a_torn_one(said, shown):
    assert str(Activity.parse(said)) == shown
