"""Sharing a checkpoint, resuming a task, and the cost of parts. See docs/performance.md.

The exit status is 1 if any of them changes a score or a text.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.session import Session
from ckpteval.core.parts import share_done
from ckpteval.core.store import Store
from ckpteval.planning.machine import Machine
from ckpteval.worker.computation import Computation
from ckpteval.worker.cursor import Cursor
from ckpteval.worker.evaluation import TaskRequests
from ckpteval.worker.runner import JobRunner
from measure import (
    OFFLINE,
    Verdicts,
    ckpteval,
    describe_machine,
    measure,
    read_metrics,
    write_config,
)
from workload import Workload, save_checkpoints


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder, self.run = options, folder, folder / "run"
        self.verdicts, self.disagreements = Verdicts(), []
        count = options.checkpoints if "cost" in options.cases else 1
        save_checkpoints(options.model, self.run, count, "float32", options.data, "cpu")
        rows = (options.data / "lambada/test.jsonl").read_text().rstrip("\n").split("\n")
        (folder / "long.jsonl").write_text("\n".join(rows[: options.rows]) + "\n")
        self._on_one_core = None

    def _long_task(self, name):
        """One checkpoint, with a long task and a few sampled texts."""
        data = {"data": str(self.folder / "long.jsonl")}
        write = {"type": "generation", "prompt": "{{text[:60]}}", "target": "text", "limit": 32}
        tasks = {
            "write": write | data | {"temperature": 0.8, "top_k": 20, "max_new_tokens": 8},
            "long": {"type": "perplexity"} | data,
        }
        source = {"path": str(self.run), "select": {"max": 1}}
        return write_config(self.folder, name, checkpoints=[source], tasks=tasks)

    def _run(self, name, cores):
        pinned = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
        command = ckpteval("run", self._long_task(name), "--cores", cores)
        return ["taskset", "-c", pinned, *map(str, command)]

    def on_one_core(self):
        self._on_one_core = self._on_one_core or measure(self._run("one", 1), self.folder).seconds
        return self._on_one_core

    def _compare(self, first, second, text_task):
        a, b = (read_metrics(self.folder / name) for name in (first, second))
        differing = [key for key in a | b if not math.isclose(a[key], b[key], rel_tol=1e-4)]
        path = f"run/eval-results-1/{text_task}/samples.jsonl"
        texts = [
            [json.loads(line)["output"] for line in (self.folder / name / path).open()]
            for name in (first, second)
        ]
        changed = sum(x != y for x, y in zip(*texts, strict=True))
        print(
            f"  {len(differing)} of {len(a)} scores and {changed} of {len(texts[0])} texts differ"
        )
        if differing or changed > 1:  # rounding may tip one draw
            self.disagreements.append(second)

    def case_share(self):
        one, two = self.on_one_core(), measure(self._run("two", 2), self.folder).seconds
        logs = (self.folder / "two/.ckpteval/logs").glob("*.log")
        jobs = sum(" 1 checkpoint" in log.read_text() for log in logs)
        detail = f"{one:.1f} s / {two:.1f} s; jobs on two cores: {jobs}"
        self.verdicts.at_least("a long task, two cores against one", one / two, 1.7, detail)
        # Cores that slow each other, or other programs, show here and not in the jobs' balance.
        alone, together = (self._seconds_of_jobs(name) for name in ("one", "two"))
        detail = f"{together:.1f} s / {alone:.1f} s"
        self.verdicts.show(
            "  the jobs' summed time, two cores against one", together / alone, detail
        )
        self._compare("one", "two", "write")

    def _seconds_of_jobs(self, name):
        return sum(each.provenance.seconds for each in Store(self.folder / name).results("run", 1))

    def case_resume(self):
        """Kill every process at 75% of the unbroken run's time, and start again."""
        whole, command = self.on_one_core(), self._run("killed", 1)
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = psutil.Popen(command, cwd=self.folder, env=os.environ | OFFLINE, **quiet)
        time.sleep(0.75 * whole)
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()
        stored = share_done(Store(self.folder / "killed").parts("run", 1))
        rest = measure(command, self.folder).seconds
        detail = f"{stored:.0%} was stored; the rest took {rest:.1f} s of {whole:.1f} s"
        self.verdicts.at_most("seconds lost to a kill, with start-up", rest - whole / 4, 30, detail)
        self._compare("one", "killed", "write")

    def case_cost(self):
        """The sweep in this process, with parts and with each task in one call, in turns."""
        tasks = Workload(self.options.data, self.folder / "tasks").tasks()
        self._sweep("warm-up", tasks, last=1)
        ratios = []
        for turn in range(self.options.rounds):
            seconds = {}
            for name in ("parts", "whole")[:: -1 if turn % 2 else 1]:
                without = mock.patch.object(Computation, "divided", Undivided)
                with without if name == "whole" else contextlib.nullcontext():
                    seconds[name] = self._sweep(name, tasks)
            ratios.append(seconds["parts"] / seconds["whole"])
        detail = f"the median of {', '.join(f'{each:.3f}' for each in ratios)}"
        self.verdicts.at_most(
            "the sweep with parts / without", statistics.median(ratios), 1.03, detail
        )
        self._compare("whole", "parts", "gsm8k")

    def _sweep(self, name, tasks, last=None):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        source = {"path": str(self.run), "select": {"max": last}}
        config = write_config(self.folder, name, checkpoints=[source], tasks=tasks)
        session = Session(Project.load(ConfigSource([config])), Machine(1), read_only=False)
        started = time.perf_counter()
        for job in session.plan(session.statuses):
            JobRunner(job, session.store, Cursor(), set()).run()
        seconds = time.perf_counter() - started
        session.look()
        session.publish()
        session.close()
        return seconds


class Undivided:
    """Stands in for `DividedTask`: it neither looks for parts, nor times pieces, nor stores any."""

    parts = ()

    def __init__(self, planned, task, prepared, checkpoint):
        self._requests = TaskRequests(task, task.examples_for(prepared, checkpoint))
        self._checkpoint = checkpoint

    def all_samples(self):
        everything = range(len(self._requests.examples))
        return list(self._requests.score(everything, self._checkpoint).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    cases = ["share", "resume", "cost"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rows", type=int, default=1200, help="documents of the long task")
    parser.add_argument("--checkpoints", type=int, default=4, help="of the sweep")
    parser.add_argument("--rounds", type=int, default=3, help="of the sweep")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="ckpteval-parts-") as scratch:
        bench = Bench(options, Path(scratch))
        for case in options.cases:
            getattr(bench, f"case_{case}")()
    return int(bool(bench.disagreements))


if __name__ == "__main__":
    sys.exit(main())
