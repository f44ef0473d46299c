"""A watcher beside a trainer, steered from another shell."""

import os
import pty
import shutil
import subprocess
import time

import pytest
import torch
import transformers

from support.models import by_hand, reference_loss, text_task, tiny_model, tiny_tokenizer, train
from support.project import probe_task, wait_until

FAST = {"watch": {"poll": 0.2}}
RECEIPT_WAITS = """
import os, time
from ckpteval.worker import supervisor

def receipt_for(*arguments, make=supervisor.receipt_for):
    receipt = make(*arguments)
    open("listed", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
    return receipt

supervisor.receipt_for = receipt_for
"""


def is_held(project, name):
    return (project.output / ".ckpteval/hold/a" / name).is_dir()


def test_a_trainer_that_keeps_one_checkpoint(project):
    """No result can land before training ends, so each checkpoint but the last is gone by then."""
    project.write("hook-all.py", "wait_for('trained')")
    project.configure(tasks={"text": text_task(project), "probe": probe_task()}, **FAST)
    watcher, expected = project.watch("--cores", "1"), {}

    class Pace(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            expected[state.global_step] = reference_loss(model)
            wait_until(lambda: is_held(project, f"checkpoint-{state.global_step}"))

    train(project.root / "runs/a", steps=6, save_steps=1, save_total_limit=1, callbacks=[Pace()])
    project.write("trained", "")
    wait_until(lambda: len(project.values()) == 6)
    project.ckpteval("stop")

    assert watcher.wait() == 0, watcher.text()
    assert project.values("text", "loss") == pytest.approx(expected)
    assert len(set(expected.values())) == 6
    assert [path.name for path in (project.root / "runs/a").iterdir()] == ["checkpoint-6"]
    assert project.held() == []
    assert "done: a@6: text/loss" in watcher.text()


@pytest.mark.slow
def test_averages_beside_a_trainer_that_keeps_one_checkpoint(project):
    """The first job waits until training has ended, so the averages are made from the hold."""
    project.write("hook-all.py", "wait_for('trained')")
    source = {"path": "runs", "average": {"last": 3}}
    tasks = {"text": text_task(project), "probe": probe_task()}
    project.configure(checkpoints=[source], tasks=tasks, **FAST)
    watcher, models = project.watch("--cores", "1"), []

    class Pace(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            models.append(by_hand([model]))
            wait_until(lambda: is_held(project, f"checkpoint-{state.global_step}"))

    train(project.root / "runs/a", steps=6, save_steps=1, save_total_limit=1, callbacks=[Pace()])
    project.write("trained", "")
    wait_until(lambda: len(project.table("status")) == 20 and project.all_done(), 200)
    project.ckpteval("stop")

    assert watcher.wait() == 0, watcher.text()
    rows = (row for row in project.table("summary") if row["run"] == "a-avg3")
    expected = {step: reference_loss(by_hand(models[step - 3 : step])) for step in range(3, 7)}
    assert {int(row["step"]): float(row["text/loss"]) for row in rows} == pytest.approx(expected)
    assert [path.name for path in (project.root / "runs/a").iterdir()] == ["checkpoint-6"]
    assert [n for n in range(1, 7) if is_held(project, f"checkpoint-{n}")] == [4, 5, 6]


def test_a_file_that_is_rewritten_in_place(project):
    tiny_model().config.save_pretrained(project.root / "base")
    tiny_tokenizer().save_pretrained(project.root / "base")
    source = {"path": "runs/*/ckpt.pt", "model": {"base": "base"}}
    project.configure(checkpoints=[source], tasks={"text": text_task(project)}, **FAST)
    watcher, expected = project.watch("--cores", "1", "--until-idle", "4s"), {}
    path = project.write("runs/a/ckpt.pt", "")
    inode = path.stat().st_ino
    for step in range(1, 6):
        model = tiny_model(seed=step)
        expected[step] = reference_loss(model)
        torch.save({"model": model.state_dict(), "iter_num": step, "optimizer": {}}, path)
        wait_until(lambda: is_held(project, f"ckpt-{step}"))  # noqa: B023

    assert watcher.wait() == 0, watcher.text()
    assert project.values("text", "loss") == pytest.approx(expected)
    assert (path.stat().st_ino, project.held()) == (inode, [])


def test_new_checkpoints_start_beside_running_jobs_within_the_limit(project):
    for step in (1, 2, 3):
        project.write(f"hook-{step}.py", f"wait_for('go-{step}')")
    project.save(1)
    project.configure(resources={"threads": 1}, **FAST)
    watcher = project.watch("--cores", "2", forked=False)
    wait_until(lambda: len(project.calls()) == 1)
    project.save(2, run="b")
    wait_until(lambda: len(project.calls()) == 2)
    project.save(3)
    wait_until(lambda: project.states() == {1: "running", 2: "running", 3: "pending"})
    status = project.ckpteval("status")
    assert f"In use by a watcher: process {watcher.pid}" in status
    assert "Backlog: 3 checkpoints" in status
    assert f"in use by a watcher: process {watcher.pid}" in project.ckpteval("watch", status=1)
    assert watcher.text().count("Starting 1 job") == 2

    project.ckpteval("stop")
    project.write("go-1", "")
    project.write("go-2", "")
    assert watcher.wait() == 0
    assert project.states() == {1: "done", 2: "done", 3: "pending"}
    status = project.ckpteval("status")
    assert "No watcher" in status
    assert "Backlog: 1 checkpoint; about" in status
    assert list(project.root.glob(".snakemake/log/*")) == []


def test_requests_go_ahead_of_the_backlog(project):
    for step in range(1, 7):
        project.save(step)
    project.write("hook-6.py", "wait_for('go')")
    project.write("hook-5.py", "wait_for('end')")
    source = {"path": "runs", "select": {"min": 2, "max": 6}}
    project.configure(checkpoints=[source], resources={"checkpoints_per_job": 9}, **FAST)
    watcher = project.watch("--cores", "1")
    wait_until(project.calls)
    assert "Left for a watcher" in project.ckpteval("eval", "a@1")
    assert "not been saved yet" in project.ckpteval("eval", "a@9")
    assert 'did you mean "a"' in project.ckpteval("eval", "aa@1", status=1)
    wait_until(lambda: list(project.output.glob(".ckpteval/receipts/*.give-way")))
    project.write("go", "")

    wait_until(lambda: list(project.values()) == [1, 6])  # while their job is still at step 5
    project.ckpteval("eval", "a@2")
    project.write("end", "")
    wait_until(lambda: len(project.values()) == 6)
    project.save(8)
    project.save(9)
    wait_until(lambda: 9 in project.values())
    project.ckpteval("stop")
    assert watcher.wait() == 0
    assert [call["step"] for call in project.calls()] == [6, 1, 5, 2, 4, 3, 9]
    assert list(project.output.glob(".ckpteval/requests/*")) == []


def test_eval_with_no_watcher_serves_itself(project):
    for step in (1, 2, 3):
        project.save(step)
    project.configure(checkpoints=[{"path": "runs", "select": {"latest": 1}}])
    project.ckpteval("eval", "a@1", "--cores", "1")
    assert project.states() == {1: "done", 3: "pending"}


def test_edits_and_retries_are_taken_up(project):
    project.save(1)
    project.write("hook-1.py", "raise OSError('flaky')")
    project.configure(**FAST)
    watcher = project.watch("--cores", "1")
    wait_until(lambda: "failed: a@1: probe: OSError: flaky" in watcher.text())
    project.write("hook-1.py", "")
    project.ckpteval("retry")
    wait_until(lambda: project.values() == {1: 1})

    project.configure(tasks={"probe": probe_task(factor=2)}, **FAST)
    wait_until(lambda: project.values() == {1: 2})
    project.write(
        "probe.py",
        (project.root / "probe.py").read_text().replace('{"value": ', '{"value": 100 + '),
    )
    wait_until(lambda: project.values() == {1: 102})

    project.configure(taks={}, **FAST)
    wait_until(lambda: "last good config" in watcher.text())
    project.save(2)
    wait_until(lambda: project.values() == {1: 102, 2: 104})
    project.ckpteval("stop")
    assert watcher.wait() == 0
    assert watcher.text().count('did you mean "tasks"') == 1


def test_a_retry_just_before_the_job_ends_is_taken_up_at_once(project):
    """The receipt lists the failure's file, which is gone by the time the watcher reads that."""
    project.save(1)
    project.write("hook-1.py", "raise OSError('flaky')")
    project.in_workers(RECEIPT_WAITS)
    project.configure(**FAST)
    watcher = project.watch("--cores", "1")
    wait_until(lambda: "failed: a@1" in watcher.text() and (project.root / "listed").exists())
    project.write("hook-1.py", "")
    project.ckpteval("retry")
    project.write("go", "")
    wait_until(lambda: project.values() == {1: 1})
    assert "tried again" not in watcher.text()


def test_jobs_that_cannot_start_are_not_submitted_without_end(project):
    project.save(1)
    project.configure(**FAST)
    project.in_workers("import os; print('error: bad node', flush=True); os._exit(1)")
    printed = project.ckpteval("watch", "--cores", "1", "--until-idle", "2", status=1)
    assert "bad node" in printed
    assert printed.count("Starting 1 job") == 1
    assert project.states() == {1: "pending"}


def test_a_terminal_gets_a_live_table(project):
    project.save(1)
    project.configure(**FAST)
    leader, follower = pty.openpty()
    command = [
        shutil.which("ckpteval", path=project.environment["PATH"]),
        "watch",
        "configs/config.yaml",
        "--until-idle",
        "1",
    ]
    environment = project.environment | {"TERM": "xterm"}
    with subprocess.Popen(
        command, env=environment, stdin=follower, stdout=follower, stderr=follower
    ) as process:
        os.close(follower)
        shown, deadline = b"", time.monotonic() + 90
        try:
            while time.monotonic() < deadline:
                shown += os.read(leader, 1 << 16)
        except OSError:  # the other end has closed
            os.close(leader)
        else:
            process.kill()
    assert process.returncode == 0
    assert b"waiting for checkpoints" in shown
    assert b"\x1b[2K" in shown, "the table is redrawn in place"


def test_code_that_is_broken_while_watching_does_not_start_job_after_job(project):
    project.configure(**FAST)
    watcher, working = project.watch("--cores", "1"), (project.root / "probe.py").read_text()
    project.write("probe.py", "def evaluate(:")
    wait_until(lambda: "last good config" in watcher.text())
    project.save(1)
    wait_until(lambda: "a@1 will be tried again in 15 s" in watcher.text())
    project.configure(tasks={"probe": probe_task() | {"depends_on": "later.txt"}}, **FAST)
    project.write("probe.py", working)
    wait_until(lambda: 'nothing matches "later.txt"' in watcher.text())
    project.write("later.txt", "")
    wait_until(project.values)

    project.save(1, run="x/b")
    project.save(1, run="y/b")
    project.configure(checkpoints=["runs/a", "runs/x", "runs/y"], **FAST)
    wait_until(lambda: "two folders give the run name" in watcher.text())
    project.ckpteval("stop")
    assert watcher.wait(timeout=60) == 0
    assert watcher.text().count("Starting 1 job") == 2
