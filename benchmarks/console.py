"""What polling the console and counting a step cost, against a training step of 10 ms."""

import os
import statistics
import tempfile
import time

import torch

from ckpteval.training import Checkpointer, Console
from measure import Verdicts, describe_machine

STEP_SECONDS, STEPS = 0.010, 1000


def main():
    print(describe_machine())
    reading, _ = os.pipe()  # open and silent, as a terminal is
    os.dup2(reading, 0)
    matrix, polls, steps = torch.randn(256, 256), [], []
    with tempfile.TemporaryDirectory() as folder:
        run = Checkpointer(folder, torch.nn.Linear(1, 1))
        console = Console(run, eval_every=10**9)
        for _ in range(STEPS):
            started = time.perf_counter()
            while time.perf_counter() - started < STEP_SECONDS:  # real work, which cools the caches
                loss = (matrix @ matrix).sum()
            worked = time.perf_counter()
            run.advance({"loss": loss})
            console.poll()
            polls.append(time.perf_counter() - worked)
            steps.append(worked - started)
    poll, step = statistics.fmean(polls), statistics.fmean(steps)
    detail = f"{poll * 1e6:.0f} µs / {step * 1e3:.1f} ms"
    Verdicts().at_most("polling, in % of a step", 100 * poll / step, 1, detail)


if __name__ == "__main__":
    main()
