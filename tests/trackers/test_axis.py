"""Both trackers draw against `x_axis`, and no run of theirs mixes two axes."""

import contextlib
import json
import sqlite3

import pytest

from support.inprocess import evaluate

MLFLOW = {"tracking_uri": "sqlite:///mlflow.db", "experiment_name": "e"}


def configure(project, axis, rate, **tracker):
    source = {"path": "runs/*/checkpoint-*", "tokens_per_step": rate}
    project.configure(x_axis=axis, checkpoints=source, **tracker)


def mlflow_curves():
    """Each run's points, oldest run first."""
    query = "SELECT run_uuid, step, value FROM metrics JOIN runs USING (run_uuid) "
    curves = {}
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        for run, step, value in database.execute(f"{query} ORDER BY start_time, step"):
            curves.setdefault(run, []).append((step, value))
    return list(curves.values())


@pytest.mark.slow
def test_mlflow(project, arrive, publish, status):
    for step in (2, 4):
        state = {"global_step": step, "epoch": step / 4}
        project.write(f"runs/a/checkpoint-{step}/trainer_state.json", json.dumps(state))
    configure(project, "step", 100, mlflow=MLFLOW)
    arrive(2, 4)
    publish()
    configure(project, "step", 10**10, mlflow=MLFLOW)
    assert "nothing to send" in status()
    for axis in ("tokens", "epoch"):
        configure(project, axis, 10**10, mlflow=MLFLOW)
        assert evaluate() == []
        publish()
        assert "nothing to send" in status()
    assert mlflow_curves() == [
        [(2, 1), (4, 2)],
        [(2 * 10**10, 1), (4 * 10**10, 2)],
        [(500, 1), (1000, 2)],
    ]


def test_wandb(project, server, arrive, publish, status):
    configure(project, "tokens", None, wandb={"project": "p"})
    arrive(2)
    assert "tokens_per_step" in status()
    configure(project, "tokens", 100, wandb={"project": "p"})
    publish()
    configure(project, "tokens", 300, wandb={"project": "p"})
    arrive(4)
    publish()
    runs = list(server.runs.values())
    assert [run.axes()["probe/value"] for run in runs] == ["tokens", "tokens"]
    curves = [[(row["tokens"], row["probe/value"]) for row in run.history] for run in runs]
    assert curves == [[(200, 1)], [(600, 1), (1200, 2)]]
    assert runs[1].curve() == [(2, 1), (4, 2)]
