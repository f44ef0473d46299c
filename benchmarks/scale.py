"""The workflow's own cost, with a task that costs nothing. See docs/performance.md."""

import argparse
import json
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from browser import chromium, click_milliseconds, new_page, settled
from measure import Verdicts, ckpteval, describe_machine, measure, write_config

TASKS = {"free": {"type": "python", "function": "free.py:evaluate"}}
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
CHECKPOINTS_PER_RUN = 500
SCORED = """
import numpy as np

def evaluate(ctx):
    noise = np.random.default_rng([ctx.step, *ctx.run.encode()]).normal(size=(5, 200))
    right = {f"acc_{i}": noise[i] < ctx.step / 500 for i in range(3)}
    return right | {f"loss_{i}": 3 + noise[i] / 3 - ctx.step / 500 for i in (3, 4)}
"""
# The report's controls, by their `data-key`, in the order in which they are clicked.
CLICKS = (
    *("run run3", "all metrics", "run run4", "logX", "no runs", "all runs", "more runs"),
    *("runs at latest", "sort runs Step", "more best", "metric scored/acc_1", "no metrics"),
)


def save(runs, number):
    run, step = divmod(number, CHECKPOINTS_PER_RUN)
    folder = runs / f"run{run}/checkpoint-{step + 1}"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(
        struct.pack("<Q", len(HEADER)) + HEADER + struct.pack("<f", number)
    )


def rows_in(output):
    table = output / "metrics.csv"
    return table.read_bytes().count(b"\n") - 1 if table.exists() else 0


def empty_workflow_seconds(folder):
    (folder / "Snakefile").write_text("rule all:\n    input: []\n")
    command = [sys.executable, "-m", "snakemake", "--cores", "2"]
    empty = statistics.median(measure(command, folder).seconds for _ in range(3))
    (folder / "Snakefile").unlink()
    return empty


def judge_rerun(folder, config, empty, verdicts):
    again = sorted(
        (measure(ckpteval("run", config, "--cores", "2"), folder) for _ in range(3)),
        key=lambda m: m.seconds,
    )[1]
    verdicts.at_most(
        "nothing to do at 10,000 / an empty workflow",
        again.seconds / empty,
        5,
        f"{again.seconds:.1f} s / {empty:.1f} s",
    )
    verdicts.at_most("  its peak memory, MB", again.peak_mb, 500)


def case_backlog(folder, verdicts):
    empty = empty_workflow_seconds(folder)
    seconds = {}
    for size in (1000, 10_000):
        for number in range(size):
            save(folder / f"runs{size}", number)
        config = write_config(
            folder, f"out{size}", checkpoints=[f"runs{size}/*/checkpoint-*"], tasks=TASKS
        )
        seconds[size] = measure(ckpteval("run", config, "--cores", "2"), folder).seconds
        if rows_in(folder / f"out{size}") != size:
            sys.exit(f"one command left some of {size} checkpoints without a result")
    large = seconds[10_000]
    verdicts.at_most(
        "10,000 checkpoints / 1,000",
        large / seconds[1000],
        13,
        f"{large:.1f} s / {seconds[1000]:.1f} s",
    )
    verdicts.at_most(
        "10,000 checkpoints / an empty workflow",
        large / empty,
        200,
        f"{large:.1f} s / {empty:.1f} s",
    )
    judge_rerun(folder, config, empty, verdicts)


def case_report(folder, verdicts):
    """With five metrics of 200 examples each, so that every checkpoint is tested and drawn."""
    (folder / "scored.py").write_text(SCORED)
    for number in range(10_000):
        save(folder / "sweep", number)
    tasks = {"scored": {"type": "python", "function": "scored.py:evaluate"}}
    config = write_config(
        folder, "scored", checkpoints=["sweep/*/checkpoint-*"], tasks=tasks, primary="scored/acc_0"
    )
    run, report = ckpteval("run", config, "--cores", "2"), folder / "scored/report.html"
    measure(run, folder)
    print("with 50,000 values that have per-example scores:")
    judge_rerun(folder, config, empty_workflow_seconds(folder), verdicts)
    report.unlink()
    print(f"a rerun that builds the report again: {measure(run, folder).seconds:.1f} s")
    shutil.rmtree(folder / "scored/.ckpteval/cache")
    print(f"a rerun that also makes every test again: {measure(run, folder).seconds:.1f} s")
    verdicts.at_most("report.html, MB", report.stat().st_size / 1e6, 15)
    if not shutil.which("chromium"):
        print("chromium is not on PATH, so the report was not opened")
        return
    judge_page(report, verdicts)


def judge_page(report, verdicts):
    troubles = []
    with chromium() as browser:
        page, started = new_page(browser, troubles), time.perf_counter()
        page.goto(report.as_uri())
        settled(page).screenshot()
        seconds, lines = time.perf_counter() - started, page.locator(".series").count()
        clicks = {
            key: click_milliseconds(page, page.locator(f'[data-key="{key}"]')) for key in CLICKS
        }
    verdicts.at_most("  its errors", len(troubles), 0, f"{lines} curves drawn in {seconds:.1f} s")
    slowest, typical = max(clicks, key=clicks.get), statistics.median(clicks.values())
    detail = f'"{slowest}"; the median of {len(clicks)} is {typical:.0f}'
    verdicts.at_most("  its slowest click, ms", clicks[slowest], 200, detail)


def case_watch(folder, verdicts):
    config = write_config(
        folder, "watched", checkpoints=["live/*/checkpoint-*"], tasks=TASKS, watch={"poll": 1}
    )
    saved = 0

    def arrive(number):
        nonlocal saved
        for _ in range(number):
            save(folder / "live", saved)
            saved += 1
        started = time.perf_counter()
        while rows_in(folder / "watched") < saved:
            if watcher.poll() is not None or time.perf_counter() - started > 300:
                sys.exit(f"the watcher has stopped:\n{(folder / 'watch.log').read_text()[-3000:]}")
            time.sleep(0.02)
        return time.perf_counter() - started

    with (folder / "watch.log").open("w") as log:
        watcher = psutil.Popen(
            ckpteval("watch", str(config), "--cores", "2"), cwd=folder, stdout=log, stderr=log
        )
    try:
        arrive(1)
        delays = [time.sleep(1.3) or arrive(1) for _ in range(9)]
        memory = {}
        while saved < 1010:
            arrive(50)
            memory[saved - 10] = watcher.memory_info().rss / 1e6
    finally:
        subprocess.run(
            ckpteval("stop", str(config)), cwd=folder, stdout=subprocess.DEVNULL, check=True
        )
        watcher.wait()
    print(
        f"from a finished save to its CSV row, polling each second: "
        f"{statistics.median(delays):.1f} s (at most {max(delays):.1f} s)"
    )
    detail = f"{memory[1000]:.0f} MB / {memory[100]:.0f} MB"
    verdicts.at_most(
        "watcher's memory after 1,000 / 100 arrivals", memory[1000] / memory[100], 1.2, detail
    )
    left = [path for path in (folder / "watched/.ckpteval").rglob("*") if path.is_file()]
    print(f"work files and logs left afterwards: {len(left)}")


def main():
    cases = {"backlog": case_backlog, "report": case_report, "watch": case_watch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    chosen, verdicts = parser.parse_args().cases, Verdicts()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="ckpteval-scale-") as name:
        Path(name, "free.py").write_text("def evaluate(ctx):\n    return {'step': ctx.step}\n")
        for case in chosen:
            cases[case](Path(name), verdicts)


if __name__ == "__main__":
    main()
