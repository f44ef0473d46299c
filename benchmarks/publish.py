"""Publishing a large backlog, and what a broken tracker costs. See docs/trackers.md."""

import argparse
import contextlib
import os
import socket
import sqlite3
import statistics
import struct
import sys
import tempfile
from pathlib import Path

from measure import Verdicts, ckpteval, describe_machine, measure, write_config
from scale import HEADER

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.wandb_server import KEY, WandbServer, kept_at_home

METRICS = 10
TASK = f"evaluate = lambda ctx: {{f'm{{i}}': ctx.step + i for i in range({METRICS})}}"


class Bench:
    def __init__(self, folder, runs, steps):
        self.folder, self.runs, self.steps = folder, runs, range(1, steps + 1)
        self.verdicts = Verdicts()
        (folder / "task.py").write_text(TASK)
        for run in range(runs):
            for step in self.steps:
                checkpoint = folder / f"runs/run{run}/checkpoint-{step}"
                checkpoint.mkdir(parents=True)
                (checkpoint / "config.json").write_text("{}")
                weights = struct.pack("<Q", len(HEADER)) + HEADER + struct.pack("<f", step)
                (checkpoint / "model.safetensors").write_bytes(weights)

    def time(self, verb, variables=(), **trackers):
        tasks = {"t": {"type": "python", "function": "task.py:evaluate"}}
        config = write_config(self.folder, "out", checkpoints=["runs"], tasks=tasks, **trackers)
        # `measure` switches W&B off.
        command = ["env", "-u", "WANDB_MODE", *variables, *ckpteval(verb, config)]
        return measure(command, self.folder).seconds

    def idle(self, **trackers):
        return statistics.median(self.time("run", **trackers) for _ in range(3))

    def warnings(self):
        return (self.folder / "command.log").read_text().count("warning:")


def case_backlog(bench, server):
    wandb = {"project": "p"}
    seconds = bench.time("publish", wandb=wandb)
    expected = [(step, step + 3) for step in bench.steps]
    if [run.curve("t/m3") for run in server.runs.values()] != [expected] * bench.runs:
        sys.exit("W&B did not get each point once")
    detail = f"{server.inits} for {bench.runs} runs, in {seconds:.1f} s"
    bench.verdicts.at_most("wandb.init per run, online", server.inits / bench.runs, 1, detail)

    seconds = bench.time("publish", wandb=wandb | {"offline": True})
    files = len(list(bench.folder.rglob("*.wandb")))
    detail = f"{files} for {bench.runs} runs, in {seconds:.1f} s"
    bench.verdicts.at_most("wandb.init per run, offline", files / bench.runs, 1, detail)

    mlflow = {"tracking_uri": "sqlite:///mlflow.db", "experiment_name": "e"}
    seconds = bench.time("publish", mlflow=mlflow)
    with contextlib.closing(sqlite3.connect(bench.folder / "mlflow.db")) as database:
        (values,) = database.execute("SELECT count(*) FROM metrics").fetchone()
    if values != bench.runs * len(bench.steps) * METRICS:
        sys.exit("MLflow did not get each point once")
    print(f"MLflow on a new SQLite file: {values:,} values in {seconds:.1f} s")

    both, none = bench.idle(wandb=wandb, mlflow=mlflow), bench.idle()
    detail = f"{both:.1f} s / {none:.1f} s"
    bench.verdicts.at_most("nothing to do, two trackers / none", both / none, 1.2, detail)


def case_outages(bench, server):
    idle = bench.idle()

    def cost(what, variables=(), **trackers):
        seconds = bench.time("run", variables, **trackers) - idle
        bench.verdicts.at_most(f"{what}, s", seconds, 30, f"warnings: {bench.warnings()}")

    wandb = {"project": "outage"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mute = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for what, url in {"is down": "http://127.0.0.1:1", "never answers": mute}.items():
            cost(f"W&B {what}", [f"WANDB_BASE_URL={url}"], wandb=wandb)
            cost(f"MLflow {what}", mlflow={"tracking_uri": url, "experiment_name": "e"})
    cost("W&B has no key", ["-u", "WANDB_API_KEY"], wandb=wandb)
    for server.upload_status in (400, 503):
        cost(f"W&B answers rows with {server.upload_status}", wandb=wandb)
    server.upload_status = 200


def main():
    cases = {"backlog": case_backlog, "outages": case_outages}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=50, help="checkpoints per run")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="ckpteval-publish-") as name:
        server = WandbServer()
        os.environ.update(kept_at_home(name), WANDB_BASE_URL=server.url, WANDB_API_KEY=KEY)
        bench = Bench(Path(name), options.runs, options.steps)
        bench.time("run")
        for case in options.cases:
            cases[case](bench, server)


if __name__ == "__main__":
    main()
