"""Timing commands, and what every benchmark prints."""

import contextlib
import csv
import os
import platform
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "WANDB_MODE": "disabled"}


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mb: float
    """The most that the command and all its descendants had resident at one time."""


def measure(command, folder, log_name="command.log"):
    log = Path(folder, log_name)
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | OFFLINE,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        family, ticks = [], 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                if ticks % 10 == 0:  # finding children is the costly part
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            ticks += 1
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-3000:]}")
    return Measured(time.perf_counter() - started, peak / 1e6)


def ckpteval(*arguments):
    return [sys.executable, "-m", "ckpteval", *arguments]


def write_config(folder, name, **config):
    path = Path(folder, f"{name}.yaml")
    path.write_text(yaml.safe_dump({"output": str(Path(folder, name)), **config}, sort_keys=False))
    return path


def read_metrics(output):
    with Path(output, "metrics.csv").open() as file:
        rows = csv.DictReader(file)
        return {(int(r["step"]), r["task"], r["metric"]): float(r["value"]) for r in rows}


def describe_machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"


class Verdicts:
    """Prints each figure beside its target."""

    def at_least(self, what, value, target, detail=""):
        self._print(what, value, f">= {target}", value >= target, detail)

    def at_most(self, what, value, target, detail=""):
        self._print(what, value, f"<= {target}", value <= target, detail)

    def show(self, what, value, detail=""):
        """A figure that has no target."""
        self._print(what, value, "", True, detail)

    def _print(self, what, value, target, met, detail):
        print(
            f"{what:<46} {value:7.2f}  {target:<8} {'ok' if met else 'MISSED':<7} {detail}",
            flush=True,
        )
