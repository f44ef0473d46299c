"""Whatever users' code does to its process, it costs its own result and leaves nothing running."""

import os
import signal
from pathlib import Path

import pytest

from support.project import probe_task, running, wait_until

POOL = """
import multiprocessing, subprocess, sys
sys.pool = multiprocessing.Pool(2)
daemon = subprocess.run("setsid sleep 300 > /dev/null & echo $!", shell=True, stdout=-1, text=True)
stubborn = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 300"])
pids = [daemon.stdout, stubborn.pid, *(each.pid for each in sys.pool._pool)]
Path("pids").write_text(" ".join(map(str, pids)))
"""
FORK = "if (pid := os.fork()) == 0:\n    {}\nelse:\n    assert os.waitpid(pid, 0)[1] >> 8 == {}"
HARMLESS = [
    FORK.format("raise SystemExit(3)", 3),
    FORK.format("raise ValueError", 1),
    FORK.format("ctx.options['factor'] = -1", 0),
    "import signal; signal.setitimer(signal.ITIMER_REAL, 2)",
    "time.sleep(2.2)",
    "import threading; threading.Thread(target=time.sleep, args=[300]).start()",
    "import sys; sys.stdout.close(); assert os.read(0, 1) == b''",
]
FATAL = {
    "os._exit(0)": "exited with status 0",
    "os.abort()": "killed by SIGABRT",
    "os.kill(os.getpid(), 40)": "killed by signal 40",
    "os.execv('/bin/true', ['true'])": "exited with status 0",
    "os.killpg(0, 15)": "killed by SIGTERM",
    "raise KeyboardInterrupt": "KeyboardInterrupt",
    "raise ValueError('\\ud800' * 10**6)": "ValueError",
    "open('/dev/full', 'wb', 0).write(b'x')": "No space left",
}


def with_hooks(project, hooks, **task):
    """A checkpoint for each hook. They run in this order, and the steps are returned."""
    steps = range(len(hooks), 0, -1)
    for step, hook in zip(steps, hooks, strict=True):
        project.save(step)
        project.write(f"hook-{step}.py", hook)
    project.configure(tasks={"probe": probe_task() | task})
    return steps


def still_running():
    return running(map(int, Path("pids").read_text().split()))


def test_forks_alarms_threads_and_closed_streams_cost_nothing(project):
    steps = with_hooks(project, [*HARMLESS, ""])
    project.run()
    assert project.values() == {step: step for step in steps}
    assert project.new_calls() == sorted(steps)


def test_each_way_of_dying_costs_one_result(project):
    *fatal, last = with_hooks(project, [*FATAL, ""])
    project.run(status=1)
    assert project.states() == dict.fromkeys(fatal, "failed") | {last: "done"}
    for step, cause in zip(fatal, FATAL.values(), strict=True):
        assert cause in project.states(column="reason")[step]


def test_a_crash_after_a_task_that_left_processes_ends_them_all(project):
    with_hooks(project, [""])
    project.write("hook-1.py", f"if ctx.options['tag'] == 'crash': os.abort()\nexec({POOL!r})")
    tasks = {tag: probe_task(tag=tag) for tag in ("pool", "crash")}
    project.configure(tasks=tasks | {"last": {"type": "command", "command": ["false"]}})
    project.run(status=1)
    states = {row["task"]: row["reason"] or row["state"] for row in project.table("status")}
    assert states == {
        "pool": "done",
        "crash": "the worker was killed by SIGABRT",
        "last": "false exited with status 1",
    }
    assert still_running() == []


def test_a_thread_that_ends_the_worker_later_fails_no_other_result(project):
    late = "import threading\ndef end():\n    wait_for('next')\n    os._exit(7)\n"
    innocent = "if not Path('next').exists():\n    Path('next').touch()\n    time.sleep(60)"
    with_hooks(project, [late + "threading.Thread(target=end).start()", innocent])
    project.run()
    assert project.values() == {1: 1, 2: 2}


def test_a_task_that_hangs_fails_alone_at_its_timeout(project):
    holds_the_interpreter = (
        "import re; Path('quick').exists() or re.match('(a+)+$', 'a' * 99 + 'b')"
    )
    with_hooks(project, ["", POOL + holds_the_interpreter, ""], timeout="5s")
    project.run(status=1)
    assert project.states() == {3: "done", 2: "failed", 1: "done"}
    assert project.states(column="reason")[2] == "it was ended after its timeout of 5 s"
    assert 'probe.py", line' in project.logs(), "the log shows where it hung"
    assert still_running() == []

    project.new_calls()
    project.write("quick", "")
    project.configure(tasks={"probe": probe_task() | {"timeout": "1h"}})
    project.run()
    assert project.new_calls() == [2], "a new timeout retries the failure, and nothing else"


def test_the_log_shows_where_a_task_hung_even_on_a_busy_node(project):
    frozen = "os.system('kill -STOP $PPID; sleep 4; kill -CONT $PPID'); time.sleep(60)"
    with_hooks(project, [frozen], timeout="3s")
    project.run(status=1)
    assert project.states(column="reason") == {1: "it was ended after its timeout of 3 s"}
    assert 'probe.py", line' in project.logs()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_that_is_killed_leaves_no_process_and_keeps_its_log(project, number):
    pool = POOL.replace("setsid ", "") if number == signal.SIGKILL else POOL
    first_try = (
        f"print('the first try')\nexec({pool!r})\nos.kill(os.getppid(), {number:d})\ntime.sleep(60)"
    )
    with_hooks(project, [f"if not Path('pids').exists(): exec({first_try!r})"])
    project.environment["PYTHONUNBUFFERED"] = "1"
    project.run()
    assert project.values() == {1: 1}
    wait_until(lambda: not still_running(), 10)
    first, second = sorted(project.output.glob(".ckpteval/logs/2*.log"))
    assert first.name.endswith("-attempt1.log") and "the first try" in first.read_text()
    assert "probe: value 1" in second.read_text()


DAEMON = """
if (child := os.fork()) == 0:
    os.setsid()
    if (daemon := os.fork()) == 0:
        time.sleep(120)
        Path("outlived").touch()
    else:
        Path("pids").write_text(str(daemon))
    os._exit(0)
os.waitpid(child, 0)
"""


@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_daemon_of_a_job_that_is_killed_does_not_hold_up_the_retry(project, is_noticed):
    first_try = f"{DAEMON}time.sleep({5 * is_noticed})\nos.kill(os.getppid(), 9)\ntime.sleep(60)"
    with_hooks(project, [f"if not Path('pids').exists(): exec({first_try!r})"])
    try:
        project.run()
        assert project.values() == {1: 1} and not Path("outlived").exists()
        assert not (is_noticed and still_running())
    finally:
        for daemon in still_running():
            daemon.kill()


def test_a_result_over_the_file_size_limit_fails_alone(project):
    for step in (1, 2, 3):
        project.save(step)
    project.write(
        "many.py", "def evaluate(ctx):\n    return {'v': [0.5] * (10**5 if ctx.step == 2 else 1)}"
    )
    project.configure(tasks={"probe": {"type": "python", "function": "many.py:evaluate"}})
    command = "ulimit -f 500; ckpteval run configs/config.yaml --cores 1"
    assert "Traceback" not in project.command("bash", "-c", command, status=1).stdout
    assert project.states() == {1: "done", 2: "failed", 3: "done"}
    assert "ulimit -f" in project.states(column="reason")[2]
    assert os.listdir(project.output / ".ckpteval/drafts") == []


def test_a_task_that_ignores_its_children_does_not_hide_a_commands_failure(project):
    with_hooks(project, ["import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)"])
    project.write("fails.sh", """echo '{"v": 1}' > "$1"; exit 3""")
    fails = {"type": "command", "command": ["sh", "fails.sh", "{{ metrics_file }}"]}
    project.configure(tasks={"probe": probe_task(), "fails": fails})
    project.run(status=1)
    assert "exited with status 3" in project.states("fails", "reason")[1]
