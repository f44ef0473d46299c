"""Real MLflow, on SQLite and as a server. The tests read its database, not its client."""

import contextlib
import shutil
import socket
import sqlite3
import sys
import urllib.request

import pytest

from support.inprocess import evaluate
from support.project import probe_task, wait_until

LOCAL = {"tracking_uri": "sqlite:///db/mlflow.db", "experiment_name": "e"}
ODD = """
def evaluate(ctx):
    return {"pass@1": 1, "pass_1": 2, "pass#1": 3, "acc,none": 4, "ppl": 99}
"""


def sql(statement, *values):
    with contextlib.closing(sqlite3.connect("db/mlflow.db")) as database, database:
        return database.execute(statement, values).fetchall()


def curve(name="probe/value"):
    return sql(
        "SELECT step, value FROM metrics JOIN runs USING (run_uuid) "
        "WHERE key = ? AND lifecycle_stage = 'active' ORDER BY step, timestamp",
        name,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_server(project, port):
    (project.root / "db").mkdir(exist_ok=True)
    project.environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    options = (
        f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///db/mlflow.db"
    )
    process = project.start("mlflow", "server", *options.split())

    def answers():
        assert process.poll() is None, process.text()
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).read()

    wait_until(answers, 180)


def test_steps_in_any_order_across_invocations(project, arrive, publish):
    ranked = {"probe": probe_task() | {"higher_is_better": False}}
    project.configure(mlflow=LOCAL, tasks=ranked, primary="probe/value")
    for step in (50, 20, 30):
        project.write("runs/it's/args.yaml", f"lr: {step}\nhub_token: hf_x\nmodel: {{'a,b': 2}}\n")
        arrive(step, run="it's")
        assert "MLflow: sent 1 value of 1 run to e at sqlite:///" in publish()
    assert curve() == [(20, 10), (30, 15), (50, 25)]
    assert sql("SELECT name, status FROM runs") == [("it's-eval", "FINISHED")]
    assert sql("SELECT step, value FROM latest_metrics") == [(50, 25)]
    assert sql("SELECT value FROM tags WHERE key = 'best_step'") == [("20",)]
    assert sql("SELECT substr(key, 1, 9), value FROM params") == [("lr", "50"), ("model.a_b", "2")]


@pytest.mark.slow
def test_odd_names_recomputed_results_and_deletions(project, arrive, overflow, publish):
    project.write("odd.py", ODD)
    odd = {"type": "python", "function": "odd.py:evaluate"}
    for factor in (1, 3, 1):
        project.configure(mlflow=LOCAL, tasks={"probe": probe_task(factor=factor), "t": odd})
        arrive(10)
        overflow(99)
        publish()
        assert sql("SELECT value FROM latest_metrics WHERE key = 'probe/value'") == [(5 * factor,)]
    publish(again=True)
    assert curve() == [(10, 5), (10, 15), (10, 5)]
    shutil.rmtree(project.output / ".ckpteval")
    assert "sent 6 values" in publish()
    assert curve() == [(10, 5), (10, 15), (10, 5)]
    assert len(sql("SELECT * FROM runs")) == 1
    mapped = dict(sql("SELECT value, key FROM metrics WHERE key LIKE 't/%'"))
    assert len(set(mapped.values())) == 5
    assert (mapped[2], mapped[sys.float_info.max]) == ("t/pass_1", "t/ppl")
    assert project.values("t", "pass@1") == {10: 1}

    sql("UPDATE runs SET lifecycle_stage = 'deleted'")
    assert "a new run replaces the deleted run of a" in publish()
    assert (curve(), curve("t/pass_1")) == ([(10, 5)], [(10, 2)])

    sql("UPDATE experiments SET lifecycle_stage = 'deleted' WHERE name = 'e'")
    assert "mlflow experiments restore -x 1" in publish(succeeds=False)


def test_a_server_that_is_down_and_a_password(project, arrive, publish, status):
    uri = f"http://me:s3%2Fcret@127.0.0.1:{free_port()}"
    project.configure(mlflow={"tracking_uri": uri, "experiment_name": "e"})
    arrive(1)
    text = publish(succeeds=False) + status()
    assert "Connection refused" in text
    assert "MLflow: 1 value to send to e at http://127.0.0.1:" in text
    assert "cret" not in text
    assert project.files_with("cret") == ["configs/config.yaml"]


@pytest.mark.slow
def test_a_server_that_comes_and_goes(project, status):
    port = free_port()
    project.configure(mlflow={"tracking_uri": f"http://127.0.0.1:{port}", "experiment_name": "e"})
    start_server(project, port)
    for step in (50, 20, 30):
        project.save(step, step / 2)
        assert "MLflow: sent 1 value" in project.run()
    assert curve() == [(20, 10), (30, 15), (50, 25)]

    project.end_processes()
    project.save(40, 20)
    assert project.run().count("warning:") == 1
    assert "MLflow: 1 value to send" in status()
    start_server(project, port)
    project.run()
    assert curve() == [(20, 10), (30, 15), (40, 20), (50, 25)]
    assert len(sql("SELECT * FROM runs")) == 1


@pytest.mark.slow
def test_a_publisher_that_is_killed_while_sending_repeats_nothing(project, arrive, publish, status):
    project.write("many.py", "evaluate = lambda ctx: {f'm{i}': ctx.step for i in range(500)}")
    project.configure(mlflow=LOCAL, tasks={"t": {"type": "python", "function": "many.py:evaluate"}})
    arrive(*range(1, 41))
    project.start("ckpteval", "publish", "configs/config.yaml")
    wait_until(lambda: (project.root / "db/mlflow.db").exists() and curve("t/m0"))
    project.end_processes()
    assert len(curve("t/m0")) < 40
    assert "20,000 values to send" in status()
    publish()
    assert sql("SELECT count(*) FROM metrics") == [(20_000,)]
    assert curve("t/m499") == [(step, step) for step in range(1, 41)]


@pytest.mark.slow
def test_a_folder_and_a_file_that_is_no_database(project, setenv, publish):
    project.write("two.py", "def evaluate(ctx): return {'value': 2, 'value/top5': 3}")
    task = {"type": "python", "function": "two.py:evaluate"}
    project.configure(tasks={"probe": task}, mlflow={"experiment_name": "e"})
    project.save(4, 2)
    evaluate()
    project.write("mlflow.db", "not a database, but long enough for a header " * 9)
    assert "file is not a database" in publish(succeeds=False)
    setenv(MLFLOW_TRACKING_URI="mlruns")
    publish()
    (file,) = project.root.glob("mlruns/*/*/metrics/probe/value")
    assert file.read_text().split()[1:] == ["2.0", "4"]
