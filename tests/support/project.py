"""A user's working directory, and the commands that they would type in it."""

import contextlib
import csv
import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import fork_client
import psutil
import yaml

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent

# Reads its checkpoint's one number without torch, so that a job takes a fraction of a second.
PROBE = """
import json, os, struct, time
from pathlib import Path

def evaluate(ctx):
    call = {"run": ctx.run, "step": ctx.step, "tag": ctx.options.get("tag"), "pid": os.getpid()}
    call |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")}
    with open("calls.jsonl", "a") as calls:
        calls.write(json.dumps(call) + "\\n")
    for hook in (Path("hook-all.py"), Path(f"hook-{ctx.step}.py")):
        if hook.exists():
            exec(hook.read_text(), globals() | {"ctx": ctx})
    content = (ctx.checkpoint / "model.safetensors").read_bytes()
    return {"value": struct.unpack("<f", content[-4:])[0] * ctx.options.get("factor", 1)}

def wait_for(name):
    deadline = time.monotonic() + 300
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.05)
"""

# A CUDA build of torch on a node whose driver is too old for it.
OLD_DRIVER = """
import torch, warnings
torch.version.cuda = "13.0"
torch.cuda.is_available = lambda: bool(warnings.warn("The NVIDIA driver on your system is too old"))
"""


def probe_task(**options):
    return {"type": "python", "function": "probe.py:evaluate", "options": options}


def one_number(value):
    """A whole safetensors file."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return struct.pack("<Q", len(header)) + header + struct.pack("<f", value)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def running(pids):
    """Return those of these processes that have not ended. Any of them may end meanwhile."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def paths_below(folder):
    """List a folder that other processes are changing. `rglob` fails if a subfolder vanishes."""
    return [Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files]


class Project:
    def __init__(self, root):
        self.root = root
        self.output = root / "results"
        self.environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(root)}
        self._processes = []
        self._calls_seen = 0
        self.write("probe.py", PROBE)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write_rows(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def configure(self, **config):
        defaults = {"checkpoints": ["runs/*/checkpoint-*"], "tasks": {"probe": probe_task()}}
        self.write("configs/partial.yaml", yaml.safe_dump(defaults | config, sort_keys=False))
        (self.root / "configs/partial.yaml").replace(self.root / "configs/config.yaml")

    def save(self, step, value=None, run="a"):
        """A checkpoint whose weights are one number: by default, its step."""
        folder = f"runs/{run}/checkpoint-{step}"
        self.write(f"{folder}/config.json", "{}")
        self.write(f"{folder}/.partial", one_number(step if value is None else value))
        (self.root / folder / ".partial").replace(self.root / folder / "model.safetensors")
        return self.root / folder

    def make_checkout(self):
        """Make `snakemake` work here as it does in the repository's root."""
        for name in ("Snakefile", "workflow", "profiles", "slurm"):
            (self.root / name).symlink_to(ROOT / name)

    def in_workers(self, code, *, before_torch=False):
        """Run this code first in each job's worker. A forked one may have torch by then."""
        if before_torch:
            self.environment[fork_client.NO_TORCH_VARIABLE] = "1"
        self.environment[fork_client.HOOK_VARIABLE] = str(self.write("workers/hook.py", code))

    def command(self, *words, status=0, cwd=None):
        done = subprocess.run(
            words,
            cwd=cwd or self.root,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=500,
        )
        assert status is None or done.returncode == status, done.stdout + self.logs()
        return done

    def ckpteval(self, verb, *options, status=0):
        text = self.command("ckpteval", verb, "configs/config.yaml", *options, status=status).stdout
        assert "Traceback" not in text
        return text

    def run(self, *options, status=0):
        return self.ckpteval("run", *options, "--cores", "1", status=status)

    def start(self, *words, forked=True):
        """In a session of its own, so that a signal to its group reaches nothing else."""
        environment = dict(self.environment)
        if not forked:
            environment.pop(fork_client.FOLDER_VARIABLE, None)
        log = self.root / f"process-{len(self._processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                words,
                cwd=self.root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.text = log.read_text
        self._processes.append(process)
        return process

    def end_processes(self):
        """Those that this project started, with all their descendants."""
        for process in self._processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._processes.clear()

    def table(self, name):
        path = self.output / f"{name}.csv"
        if not path.exists():
            return []
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def values(self, task="probe", metric="value", table="metrics"):
        rows = (r for r in self.table(table) if (r["task"], r["metric"]) == (task, metric))
        return {int(row["step"]): float(row["value"]) for row in rows}

    def states(self, task="probe", column="state"):
        return {int(r["step"]): r[column] for r in self.table("status") if r["task"] == task}

    def all_done(self):
        return {row["state"] for row in self.table("status")} == {"done"}

    def samples(self, run, step, task):
        path = self.output / run / f"eval-results-{step}" / task / "samples.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()]

    def calls(self):
        path = self.root / "calls.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def new_calls(self, field="step"):
        """What the probe was called for since the last look, in ascending order."""
        calls = self.calls()[self._calls_seen :]
        self._calls_seen += len(calls)
        return sorted(call[field] for call in calls)

    def stored(self):
        """Every result that was ever computed."""
        return {str(path.relative_to(self.output)) for path in self.output.rglob(".results/*")}

    def slurm_jobs(self):
        """Slurm's description of each job that was submitted from here, oldest first."""
        listing = self.command("scontrol", "--oneliner", "show", "jobs").stdout.splitlines()
        own = (line for line in listing if f"WorkDir={self.root} " in line)
        return sorted(own, key=lambda line: int(line.split()[0].removeprefix("JobId=")))

    def held(self):
        hold = self.output / ".ckpteval/hold"
        return sorted(str(path.relative_to(hold)) for path in paths_below(hold))

    def files_with(self, text):
        """The files of the project, its home and its temporary folder that hold a text."""
        found = []
        for path in filter(Path.is_file, paths_below(self.root)):
            with contextlib.suppress(FileNotFoundError):
                if text.encode() in path.read_bytes():
                    found.append(str(path.relative_to(self.root)))
        return found

    def watch(self, *options, forked=True):
        words = ("nohup", "ckpteval", "watch", "configs/config.yaml", *options)
        process = self.start(*words, forked=forked)
        wait_until(lambda: "Results:" in process.text() or process.poll() is not None)
        assert process.poll() is None, process.text()
        return process

    def logs(self):
        logs = sorted(self.output.glob(".ckpteval/logs/*.log"))
        return "".join(log.read_text() for log in logs)


def snapshot(folder):
    """Every name below a folder, with its time and content."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }
