"""The real W&B client, offline and against a stand-in server."""

import math
import os
import shlex
import shutil
import signal
import threading

import psutil
import pytest

from support.inprocess import evaluate
from support.project import probe_task, running, wait_until
from support.wandb_server import KEY, curve, offline_records, offline_rows

IN_ARRIVAL_ORDER = [(50, 25), (20, 10), (30, 15)]
RANKED = {"tasks": {"probe": probe_task() | {"higher_is_better": False}}, "primary": "probe/value"}


def offline_files(project):
    return sorted(project.output.rglob("*.wandb"), key=lambda path: path.stat().st_mtime_ns)


def test_steps_in_any_order_across_invocations(project, server, setenv):
    """With the key in the config, and the environment of a trainer in a sweep."""
    setenv(WANDB_API_KEY=None, WANDB_SWEEP_ID="sweep", WANDB_RUN_ID="trainer", WANDB_MODE="shared")
    setenv(WANDB_PROJECT="theirs", WANDB_ENTITY="them", WANDB_NAME="x", WANDB_RUN_GROUP="x")
    setenv(WANDB_TAGS="x", WANDB_SERVICE="3-1-unix-/gone", WANDB_DIR="theirs", WANDB_NOTES="x")
    project.write("config-defaults.yaml", "theirs: {value: 1}")
    project.write("runs/a/args.yaml", "lr: 0.1\nhub_token: hf_secret\nmodel: {layers: 2}\n")
    project.configure(wandb={"project": "p", "key": KEY}, **RANKED)
    while_sending = []
    server.after_rows = lambda: while_sending.append(
        project.files_with(KEY) + command_lines_with(KEY)
    )
    for step, value in IN_ARRIVAL_ORDER:
        project.save(step, value)
        text = project.run() if step == 50 else evaluate() and project.ckpteval("publish")
        assert "W&B: sent 1 value of 1 run to p" in text
        assert KEY not in text

    run = server.only_run()
    assert run.curve() == IN_ARRIVAL_ORDER
    assert [row["_step"] for row in run.history] == [0, 1, 2]
    assert run.axes()["probe/value"] == "checkpoint_step"
    assert (run.entity, run.project) == ("me", "p")
    assert run.labels == {"displayName": "a-eval", "groupName": "a", "jobType": "eval"}
    assert run.arguments() == {"lr": 0.1, "model": {"layers": 2}}
    assert {name: value for name, value in run.summary.items() if name[0] != "_"} == {
        "checkpoint_step": 50,
        "probe/value": 25,
        "best_metric": "probe/value",
        "best_step": 20,
        "best_value": 10,
        "best_checkpoint": "runs/a/checkpoint-20",
    }
    assert server.inits == 3
    assert not any("storage" in path for path in server.paths)
    assert [*while_sending, project.files_with(KEY)] == [["configs/config.yaml"]] * 4
    assert not (project.root / "theirs").exists()


def command_lines_with(text):
    ours = psutil.Process().children(recursive=True)
    lines = (each.info["cmdline"] for each in psutil.process_iter(["cmdline"]) if each in ours)
    return [words for words in lines if text in " ".join(words or ())]


def test_offline_and_the_command_that_uploads_it(project, server, arrive, publish):
    project.configure(wandb={"project": "p", "offline": True}, output="results/a b")
    for step, _ in IN_ARRIVAL_ORDER:
        arrive(step)
        text = publish()
    files = offline_files(project)
    assert curve(row for file in files for row in offline_rows(file)) == IN_ARRIVAL_ORDER
    kinds = {record.WhichOneof("record_type") for record in offline_records(files[0])}
    assert not kinds & {"stats", "environment", "files", "output_raw"}
    assert server.paths == project.files_with(KEY) == []

    command = shlex.split(text.partition("offline files: ")[2])
    project.command(*command)
    assert server.only_run().curve() == IN_ARRIVAL_ORDER
    assert server.only_run().axes()["probe/value"] == "checkpoint_step"
    project.command(*command)
    assert len(server.only_run().history) == 3


def test_odd_names_and_values(project, server, arrive, overflow, publish):
    project.write("odd.py", "evaluate = lambda ctx: {'pass@1': 1, 'a.b': 2, 'x*y': 3}")
    name = "l'r=1e-4; #β?" + "x" * 130
    project.write(f"runs/{name}/args.yaml", "size: S\ndata: {a: 'wandb-artifact://e/p/d:v0'}\n")
    settings = {"project": "p-{{ size }}", "entity": "team", "group": "size", "tags": "nightly"}
    project.configure(
        wandb=settings, tasks={"t": {"type": "python", "function": "odd.py:evaluate"}}
    )
    arrive(1, run=name)
    overflow(3)
    publish()
    run = server.only_run()
    assert [run.curve(f"t/{n}") for n in ("pass@1", "a.b", "x*y")] == [
        [(1, 1)],
        [(1, 2)],
        [(1, math.inf)],
    ]
    assert (run.entity, run.project, run.labels["groupName"]) == ("team", "p-S", "size")
    assert run.labels["tags"] == ["nightly"]
    assert run.labels["displayName"].startswith(name[:100])
    assert len(run.labels["displayName"]) <= 128
    assert len(run.id) <= 64


def test_a_server_that_is_down_refuses_and_is_back(project, server, arrive, publish, status):
    project.configure(wandb={"project": "p", "timeout": 3})
    project.save(20, 10)
    server.stop()
    text = project.run()
    assert text.count("warning:") == 1
    assert f"could not publish a to p at {server.url}" in text
    assert project.values() == {20: 10}
    assert "W&B: 1 value to send" in status()

    server.start()
    server.upload_status = 400
    project.configure(wandb={"project": "p"})
    arrive(30)
    assert "400" in publish(succeeds=False)
    assert "W&B: 2 values to send" in status()

    server.upload_status = 200
    publish()
    assert server.only_run().curve() == [(20, 10), (30, 15)]
    assert "W&B: nothing to send" in status()


@pytest.mark.parametrize(("key", "reason"), [(None, "wandb login"), ("f" * 40, "not logged in")])
def test_without_the_right_key(project, server, setenv, arrive, publish, key, reason):
    setenv(WANDB_API_KEY=key)
    project.configure(wandb={"project": "p"})
    arrive(1)
    assert reason in publish(succeeds=False)
    assert server.runs == {}


@pytest.mark.unforked
def test_a_publisher_that_is_killed_while_sending(project, server, arrive, publish, status):
    """The rows have arrived, and the publisher never learns of it: they are sent once more."""
    project.configure(wandb={"project": "p"})
    arrive(20, 30)
    arrived, killed = threading.Event(), threading.Event()
    server.after_rows = lambda: arrived.set() or killed.wait()
    process = project.start("ckpteval", "publish", "configs/config.yaml")
    wait_until(arrived.is_set)
    project.end_processes()
    killed.set()
    assert process.returncode == -signal.SIGKILL
    assert "W&B: 2 values to send" in status()

    before = server.only_run().curve()
    publish()
    assert server.only_run().curve() == [*before, (20, 10), (30, 15)]


@pytest.mark.slow
def test_a_killed_sender_leaves_no_process_behind(project, server, arrive):
    project.configure(wandb={"project": "p"})
    arrive(1)
    server.upload_status = 503
    process = project.start("ckpteval", "publish", "configs/config.yaml")
    wait_until(lambda: any("file_stream" in path for path in server.paths))
    sender, *helpers = psutil.Process(process.pid).children(recursive=True)
    os.kill(sender.pid, signal.SIGKILL)
    assert process.wait() == 1
    assert "killed by signal 9" in process.text()
    assert helpers
    wait_until(lambda: not running(each.pid for each in helpers))


def test_a_deleted_run_gets_a_successor(project, server, arrive, publish):
    project.configure(wandb={"project": "p"})
    arrive(20)
    publish()
    deleted = server.only_run()
    server.delete(deleted)
    arrive(30)
    assert "a new run replaces the deleted run of a" in publish()
    assert server.only_run().id == f"{deleted.id}-2"
    assert server.only_run().curve() == [(20, 10), (30, 15)]


@pytest.mark.slow
def test_a_deleted_run_that_the_ledger_does_not_know(project, server, arrive, publish):
    project.configure(wandb={"project": "p"})
    arrive(20)
    publish()
    server.delete(server.only_run())
    shutil.rmtree(project.output / ".ckpteval")
    assert "a new run replaces" in publish()
    assert server.only_run().curve() == [(20, 10)]


def test_the_users_mode_and_server(project, server, setenv, arrive, publish, status):
    project.configure(wandb={"project": "p"})
    arrive(1)
    setenv(WANDB_MODE="disabled")
    assert "nothing is sent to W&B, since its mode is `disabled`" in publish(succeeds=False)
    assert "1 value to send" in status()
    setenv(WANDB_MODE="offline")
    assert "to send to p (offline)" in status()
    setenv(WANDB_MODE=None)
    settings = project.write("wandb/settings", "[default]\nmode = offline\n")
    assert "to send to p (offline)" in status()
    assert server.paths == offline_files(project) == []

    # What `wandb login --host` leaves.
    settings.unlink()
    setenv(WANDB_BASE_URL=None, WANDB_API_KEY=None)
    project.write("home/.config/wandb/settings", f"[default]\nbase_url = {server.url}\n")
    host = server.url.removeprefix("http://")
    project.write("home/.netrc", f"machine {host}\n  login user\n  password {KEY}\n").chmod(0o600)
    assert f"to send to p at {server.url}" in status()
    publish()
    assert server.only_run().curve() == [(1, 0.5)]


def test_a_watcher_works_on_while_the_server_hangs(project, server):
    project.configure(wandb={"project": "p", "timeout": 300}, watch={"poll": 0.2})
    hanging, released = threading.Event(), threading.Event()
    server.after_rows = lambda: hanging.set() or released.wait()
    project.save(50, 25)
    watcher = project.watch("--cores", "1")
    wait_until(hanging.is_set)
    project.save(20, 10)
    wait_until(lambda: len(project.values()) == 2)
    by_hand = project.start("ckpteval", "publish", "configs/config.yaml")
    wait_until(lambda: "2 values to send" in by_hand.text())
    released.set()
    assert by_hand.wait() == 0, by_hand.text()

    project.save(30, 15)
    wait_until(lambda: len(project.values()) == 3)
    project.ckpteval("stop")
    assert watcher.wait() == 0, watcher.text()
    assert server.only_run().curve() == IN_ARRIVAL_ORDER
    assert "warning" not in watcher.text()


@pytest.mark.slow
def test_a_dry_run_sends_nothing_and_an_idle_one_loads_no_library(project, server, setenv, publish):
    project.configure(wandb={"project": "p"})
    project.save(1)
    evaluate()
    project.run("--dry-run")
    assert server.paths == []
    assert not (project.output / ".ckpteval/trackers").exists()

    publish()
    for library in ("wandb", "mlflow", "torch", "transformers"):
        project.write(f"traps/{library}.py", f"open({str(project.root / 'loaded')!r}, 'w')")
    setenv(
        PYTHONPATH=os.pathsep.join([str(project.root / "traps"), os.environ.get("PYTHONPATH", "")])
    )
    assert "W&B" not in project.run()
    assert not (project.root / "loaded").exists()
