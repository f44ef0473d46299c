"""Resuming a task from its parts, and sharing a checkpoint among jobs, with a real model."""

import contextlib
import shutil

import numpy as np
import pytest

from ckpteval.control.clean import clean
from ckpteval.control.commands import forget_failures
from ckpteval.core.store import Store
from ckpteval.planning.machine import Machine
from ckpteval.planning.status import State
from ckpteval.worker import pace
from ckpteval.worker.devices import JobError
from ckpteval.worker.evaluation import TaskRequests
from support.inprocess import evaluate, open_session, run_jobs
from support.models import SENTENCES, save_model

FOLDER = "runs/a/checkpoint-1"
ROWS = [{"text": SENTENCES[i % 6][i // 6 :].strip(), "word": "the"} for i in range(12)]
TEXT = {"type": "perplexity", "data": "rows.jsonl"}
WRITE = {"type": "generation", "data": "rows.jsonl", "prompt": "text", "target": "word"}
# With the seed 3, a draw falls on two tokens whose logits differ only by rounding.
WRITE |= {"temperature": 1.0, "seed": 4, "max_new_tokens": 5}


class Scoring:
    """Records the examples that are scored. The node fails once `stop_after` of them are."""

    def __init__(self, monkeypatch):
        self.indices, self.stop_after, score = [], None, TaskRequests.score

        def recorded(requests, indices, checkpoint):
            if self.stop_after is not None and len(self.indices) >= self.stop_after:
                raise JobError("the node has failed")
            self.indices += indices
            return score(requests, indices, checkpoint)

        monkeypatch.setattr(TaskRequests, "score", recorded)

    def interrupt(self, after):
        self.indices, self.stop_after = [], after
        with pytest.raises(JobError):
            evaluate()
        self.stop_after = None
        return self.take()

    def take(self):
        taken, self.indices = sorted(self.indices), []
        return taken


@pytest.fixture
def scoring(project, monkeypatch):
    """Every piece is one example, or one batch of two, and is stored at once."""
    for name in ("PIECE_SECONDS", "WHOLE_SECONDS", "_FIRST_PIECE"):
        monkeypatch.setattr(pace, name, 0)
    project.write_rows("rows.jsonl", ROWS)
    save_model(FOLDER)
    configure(project, text=TEXT)
    return Scoring(monkeypatch)


def configure(project, jobs="auto", **tasks):
    project.configure(tasks=tasks, resources={"batch_tokens": 32, "jobs_per_checkpoint": jobs})


def stored_parts(project):
    return sorted(path for path in project.output.glob(".ckpteval/parts/*/*"))


def outcome(task="text"):
    return open_session(read_only=True).statuses[0].outcomes[task]


def close_to(value):
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def assert_as_if_unbroken(project, monkeypatch, *tasks):
    """Evaluate again from nothing, in one job and one piece."""

    def read():
        return (
            project.stored(),
            project.table("metrics"),
            [project.samples("a", 1, t) for t in tasks],
        )

    keys, rows, samples = read()
    shutil.rmtree(project.output)
    for name in ("PIECE_SECONDS", "WHOLE_SECONDS", "_FIRST_PIECE"):
        monkeypatch.setattr(pace, name, 1e9)
    evaluate()
    whole_keys, whole_rows, whole_samples = read()
    assert keys == whole_keys and len(keys) == len(tasks)
    assert [r["metric"] for r in rows] == [r["metric"] for r in whole_rows]
    values = [float(r["value"]) for r in whole_rows]
    assert [float(r["value"]) for r in rows] == pytest.approx(values, rel=1e-4)
    for own, whole in zip(samples, whole_samples, strict=True):
        assert own == [{key: close_to(value) for key, value in each.items()} for each in whole]


@pytest.mark.parametrize("task", [TEXT, WRITE], ids=["perplexity", "sampled"])
def test_the_next_job_does_only_the_rest(project, monkeypatch, scoring, task):
    configure(project, text=task)
    first = scoring.interrupt(after=8)
    assert (outcome().state, outcome().reason) == ("pending", "66% of its examples are scored")
    assert "66% of its examples" in project.ckpteval("status")
    assert not project.stored()
    evaluate()
    assert sorted(first + scoring.take()) == list(range(12))
    assert not list(project.output.glob(".ckpteval/parts/*"))
    assert_as_if_unbroken(project, monkeypatch, "text")


@pytest.mark.parametrize("change", ["weights", "rows", "setting", "dtype"])
def test_parts_of_another_checkpoint_or_task_are_not_used(project, monkeypatch, scoring, change):
    scoring.interrupt(after=9)
    if change == "weights":
        save_model(FOLDER, seed=5)
    elif change == "rows":
        project.write_rows("rows.jsonl", ROWS[::-1])
    elif change == "setting":
        configure(project, text=TEXT | {"max_length": 16})
    else:
        source = {"path": "runs/*/checkpoint-*", "model": {"dtype": "float64"}}
        project.configure(tasks={"text": TEXT}, checkpoints=[source])
    evaluate()
    assert scoring.take() == list(range(12))
    assert not stored_parts(project)
    assert_as_if_unbroken(project, monkeypatch, "text")


def test_parts_outlast_a_new_name_and_a_touched_file(project, scoring):
    scoring.interrupt(after=9)
    (project.root / FOLDER / "model.safetensors").touch()
    configure(project, renamed=TEXT)
    open_session().close()
    evaluate()
    assert len(scoring.take()) == 3 and project.all_done()


def test_text_is_not_generated_again_when_its_scoring_changes(project, monkeypatch, scoring):
    configure(project, text=WRITE)
    first = scoring.interrupt(after=8)
    configure(project, text=WRITE | {"extract": "[aeiou]", "target": "text", "metrics": ["f1"]})
    open_session().close()
    assert outcome().reason == "66% of its examples are scored"
    evaluate()
    assert sorted(first + scoring.take()) == list(range(12))
    assert not stored_parts(project)
    assert_as_if_unbroken(project, monkeypatch, "text")


def test_a_damaged_part_is_scored_again(project, monkeypatch, scoring):
    scoring.interrupt(after=9)
    cut, changed, *_ = stored_parts(project)
    cut.write_bytes(cut.read_bytes()[:-9])
    changed.write_bytes(changed.read_bytes().replace(b'"logprob": -', b'"logprob": -1'))
    evaluate()
    assert len(scoring.take()) == 3 + 2
    assert_as_if_unbroken(project, monkeypatch, "text")


@pytest.mark.parametrize("hold", ["auto", "none"])
def test_a_checkpoint_that_is_deleted_between_parts(project, scoring, hold):
    project.configure(tasks={"text": TEXT}, hold={"mode": hold})
    save_model("runs/a/checkpoint-0")
    scoring.interrupt(after=9)
    shutil.rmtree(FOLDER)
    evaluate()
    assert project.states("text") == {0: "done", 1: "done" if hold == "auto" else "lost"}
    assert len(scoring.take()) == 12 + 3 * (hold == "auto")
    assert not stored_parts(project)


@contextlib.contextmanager
def planned_shares(slots):
    with contextlib.closing(open_session(Machine(1, cluster_jobs=slots))) as session:
        yield session, session.plan(session.statuses)
        session.look()
        session.publish()


def test_shares_give_the_table_and_text_of_one_job(project, monkeypatch, scoring):
    configure(project, jobs=3, text=TEXT, write=WRITE)
    with planned_shares(8) as (_, jobs):
        assert len(jobs) == 3
        for job in reversed(jobs):
            assert not project.stored()
            run_jobs([job])
    assert scoring.take() == sorted(2 * list(range(12)))
    assert not stored_parts(project)
    assert len({sample["output"] for sample in project.samples("a", 1, "write")}) > 6
    assert_as_if_unbroken(project, monkeypatch, "text", "write")


def test_shares_divide_what_is_left_and_keep_prefixes_together(project, scoring):
    rows = [{"text": f"{SENTENCES[i % 2][:20]} number {i:02}"} for i in range(12)]
    project.write_rows("rows.jsonl", rows)
    configure(project, jobs=2, text=TEXT)
    with planned_shares(2) as (_, jobs):
        run_jobs(jobs[:1])
    first = scoring.take()
    assert first in (list(range(0, 12, 2)), list(range(1, 12, 2)))
    with planned_shares(2) as (_, jobs):
        run_jobs(jobs[:1])
        second = scoring.take()
        run_jobs(jobs[1:])
    assert len(second) == 3 and sorted(first + second + scoring.take()) == list(range(12))
    assert project.all_done()


def test_each_share_gets_some_of_every_kind_of_example(project, monkeypatch, scoring):
    monkeypatch.setattr("ckpteval.worker.divided_task._SHORTEST_STRETCH", 3)
    project.write_rows("rows.jsonl", [{"text": f"{'ab'[i // 6]} row {i:02}"} for i in range(12)])
    configure(project, jobs=2, text=TEXT)
    with planned_shares(2) as (_, jobs):
        run_jobs(jobs[:1])
        assert scoring.take() == [0, 1, 2, 6, 7, 8]
        run_jobs(jobs[1:])
    assert scoring.take() == [3, 4, 5, 9, 10, 11] and project.all_done()


def test_an_average_on_token_files_is_resumed_by_shares_after_clean(project, scoring):
    np.save("ids.npy", np.arange(49, dtype=np.uint16) % 7 + 5)
    save_model("runs/a/checkpoint-0", seed=5)
    source = {"path": "runs/*/checkpoint-*", "average": {"last": 2}}
    ids = {"type": "perplexity", "data": {"tokens": "ids.npy"}, "max_length": 4}
    project.configure(
        checkpoints=[source], tasks={"ids": ids}, resources={"jobs_per_checkpoint": 2}
    )
    with planned_shares(6) as (_, jobs):
        run_jobs([job for job in jobs if job.checkpoints[0].share.number == 0])
    assert len(scoring.take()) == 3 * 6
    clean(open_session(read_only=True).project, dry_run=False)
    shutil.rmtree("runs/a/checkpoint-0")
    with planned_shares(6) as (_, jobs):
        run_jobs(jobs)
    assert len(scoring.take()) == 3 * 6 and not stored_parts(project)
    shared = [float(row["value"]) for row in project.table("metrics")]
    shutil.rmtree(project.output)
    save_model("runs/a/checkpoint-0", seed=5)
    evaluate()
    assert len(set(shared)) == 6
    assert shared == pytest.approx([float(row["value"]) for row in project.table("metrics")])


def test_two_jobs_that_finish_at_once_store_one_result(project, monkeypatch, scoring):
    configure(project, jobs=2, text=TEXT)
    commit, commits = Store.commit, []

    with planned_shares(2) as (_, jobs):

        def other_job_first(store, *arguments):
            commits.append(arguments[1].provenance.job)
            if len(commits) == 1:
                run_jobs(jobs[:1])
            return commit(store, *arguments)

        run_jobs(jobs[:1])
        monkeypatch.setattr(Store, "commit", other_job_first)
        run_jobs(jobs[1:])
    assert commits == [jobs[1].id, jobs[0].id] and scoring.take() == list(range(12))
    assert project.all_done() and not stored_parts(project)
    assert_as_if_unbroken(project, monkeypatch, "text")


def test_parts_that_no_job_saw_together_are_joined_without_the_model(project, monkeypatch, scoring):
    configure(project, jobs=2, text=TEXT)
    with planned_shares(2) as (_, jobs), monkeypatch.context() as lagging:
        lagging.setattr(Store, "parts", lambda *_, **__: [])
        run_jobs(jobs)
    assert outcome().state == State.PENDING
    with planned_shares(2) as (_, jobs), monkeypatch.context() as unloadable:
        unloadable.setattr("ckpteval.worker.loaded_checkpoint.LoadedCheckpoint._loader", None)
        assert len(jobs) == 1
        run_jobs(jobs)
    assert_as_if_unbroken(project, monkeypatch, "text")


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_share_fails_the_task_until_it_is_retried(
    project, monkeypatch, scoring, failing
):
    configure(project, jobs=2, text=TEXT)
    with planned_shares(2) as (_, jobs):
        for number, job in enumerate(jobs):
            with monkeypatch.context() as patch:
                if number == failing:
                    patch.setattr(TaskRequests, "score", lambda *_: 1 / 0)
                run_jobs([job])
    assert "ZeroDivisionError" in outcome().reason and project.states("text") == {1: "failed"}
    assert not project.table("metrics")
    assert forget_failures(open_session(read_only=True).project) == 1
    evaluate()
    assert scoring.take() == list(range(12)) and project.all_done()
