"""Calling judges' URLs from where the command runs, since jobs may have no network.

Each judge is served by a child process. It takes no job slot, and the loop never waits for it.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ckpteval.control.active_jobs import new_job_id
from ckpteval.control.look import Snapshot
from ckpteval.core.console import announce, errors_in, say
from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.records import Job
from ckpteval.core.replies import Replies
from ckpteval.core.store import Store
from ckpteval.planning.judge_jobs import by_judge, judge_job
from ckpteval.planning.machine import Machine
from ckpteval.planning.status import CheckpointStatus, awaits_primary
from ckpteval.tasks.generation import Generation
from ckpteval.tasks.judging import Judging

_CALLER = (sys.executable, "-P", str(Path(__file__).parents[1] / "worker/launch.py"), "--judge")
_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 1800.0
_SECONDS_TO_END = 2.0


@dataclass(frozen=True)
class _Caller:
    job: Job
    process: "subprocess.Popen[bytes]"


class RemoteJudges:
    def __init__(self, store: Store, machine: Machine) -> None:
        self._store, self._machine = store, machine
        self._callers: dict[str, _Caller] = {}
        """By `PlannedJudge.replies_key`, as are the two below."""
        self._failures: Counter[str] = Counter()
        self._not_before: dict[str, float] = {}
        self._ended: list[_Caller] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._callers)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def has_fresh_work(self) -> bool:
        """Whether any caller is more than another try after an outage."""
        return bool(self._callers.keys() - self._failures.keys())

    def signs_of_change(self) -> object:
        return [caller.process.poll() for caller in self._callers.values()]

    def reap(self) -> None:
        """Note which callers have ended. The session must look again before `start`."""
        for key in [key for key, each in self._callers.items() if each.process.poll() is not None]:
            self._ended.append(self._callers.pop(key))
            _stop(self._ended[-1])

    def start(self, snapshot: Snapshot, due: Iterable[CheckpointStatus]) -> None:
        """Start a caller for each judge that has work among `due`, unless it has one."""
        project = snapshot.project
        if not any(task.judge for task in project.tasks.values()):
            self._failures.clear()
            return
        while self._ended:
            self._note_end(self._ended.pop(), snapshot)
        waiting = by_judge(project, snapshot.statuses, is_local=False) if self._failures else {}
        self._failures = Counter({k: n for k, n in self._failures.items() if k in waiting})
        for key, checkpoints in by_judge(project, due, is_local=False).items():
            is_put_off = key in self._failures and time.monotonic() < self._not_before[key]
            if key not in self._callers and not is_put_off:
                project.freeze_examples()
                job = judge_job(project, self._machine, checkpoints, new_job_id())
                self._callers[key] = _Caller(job, self._spawn(job))
                tasks = some_of({name: None for each in checkpoints for name in each.tasks})
                announce(f"Judging {tasks} for {count(len(checkpoints), 'checkpoint')}")

    def try_again(self) -> None:
        """Forget the pauses, as after an edit to the config."""
        self._failures.clear()

    def close(self) -> None:
        """Stop the callers. One that waits for a reply goes on until it has stored that."""
        for caller in self._callers.values():
            _stop(caller)
            with contextlib.suppress(subprocess.TimeoutExpired):
                caller.process.wait(_SECONDS_TO_END)
        self._callers.clear()

    def _spawn(self, job: Job) -> "subprocess.Popen[bytes]":
        log = self._store.log_file(f"{job.id}-judge")
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            process = subprocess.Popen(
                _CALLER, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # its log says why
            process.stdin.write(job.to_json() + b"\n")
            process.stdin.flush()
        return process

    def _note_end(self, caller: _Caller, snapshot: Snapshot) -> None:
        """Explain a caller that has left work undone. Only a watcher tries again, after a pause."""
        job, key = caller.job, caller.job.replies_key
        assert key
        given = {(c.run, c.step, *pair) for c in job.checkpoints for pair in c.to_judge.items()}
        left = by_judge(snapshot.project, snapshot.statuses, is_local=False).get(key, ())
        undone = [
            name
            for each in left
            for name, result in each.to_judge.items()
            if (each.run, each.step, name, result) in given
            if job.tasks[name].key == snapshot.project.tasks[name].judged.key
        ]
        if not undone:
            self._failures.pop(key, None)
            return
        pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(self._failures[key], 10))
        self._failures[key] += 1
        retries = self._machine.open_ended
        self._not_before[key] = time.monotonic() + pause if retries else float("inf")
        log = self._store.log_file(f"{job.id}-judge")
        lines = errors_in(log) or ["error: the process that calls the judge was killed"]
        then = f"it is tried again in {pause:g} s" if retries else "the next run goes on from there"
        kept = f"  the outputs and the replies so far are stored, and {then}"
        say("\n".join([*lines, kept]), "red")


def _stop(caller: _Caller) -> None:
    assert caller.process.stdin
    with contextlib.suppress(BrokenPipeError):
        caller.process.stdin.close()


def calls_ahead(snapshot: Snapshot) -> Iterator[str]:
    """Say how many prompts a run would give each judge. Outputs yet to be written count in full."""
    project, store = snapshot.project, snapshot.project.store
    for name, planned in project.tasks.items():
        task, examples = project.config.tasks[name], project.examples[name]
        if not (planned.judge and isinstance(task, Generation) and task.judge):
            continue
        replies = Replies(store.replies_dir(planned.judge.replies_key))
        missing, unwritten = set[str](), 0
        for status in snapshot.statuses:
            if not ((outcome := status.outcomes.get(name)) and outcome.work):
                continue
            try:
                if outcome.unjudged:
                    judging = Judging(task, examples, store.samples(outcome.unjudged))
                    missing.update(map(digest, replies.missing(judging.prompts())))
                    continue
            except UserError:  # the run reports it
                pass
            unwritten += len(examples) * task.samples
        # A task with `select: {best}` has no pending results until the best are known.
        calls = "up to " * bool(unwritten) + count(len(missing) + unwritten, "call")
        later = ", and more once the best checkpoints are known" * _awaits_best(snapshot, name)
        yield f"A run would make {calls} to the judge of {name}, {task.judge}{later}."
        if task.judge.key_env and not os.environ.get(task.judge.key_env):
            yield f"warning: the variable {task.judge.key_env}, for the judge's key, is not set"


def _awaits_best(snapshot: Snapshot, name: str) -> bool:
    config = snapshot.project.config
    is_undecided = (awaits_primary(config, status) for status in snapshot.statuses)
    return name in config.tasks_for_best() and any(is_undecided)
