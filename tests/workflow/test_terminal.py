"""What a run shows while it works and when it ends, and what is there in the meantime."""

import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from rich.console import Console

from ckpteval.config.file import ConfigSource
from ckpteval.control.terminal import progress
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.console import console
from ckpteval.planning.timings import Outlook
from support.inprocess import evaluate, open_session, run_jobs
from support.project import probe_task, wait_until

LOGGED = {"type": "logged"}


def log(project, step, **numbers):
    state = {"global_step": step, "log_history": [{"step": step, **numbers}]}
    project.write(f"runs/a/checkpoint-{step}/trainer_state.json", json.dumps(state))


def summary(capsys):
    console.cache_clear()
    capsys.readouterr()
    session = open_session(read_only=True)
    print_summary(session.snapshot, session.hold)
    return capsys.readouterr().err


def test_the_summary_is_short_and_says_where_the_best_is(project, capsys):
    for step in range(1, 11):
        project.save(step, value=abs(step - 4))
        log(project, step, loss=1, learning_rate=0.1, **{f"reward_{n}": n for n in range(30)})
    shutil.move(project.save(0, value=7), "base")
    config = {
        "tasks": {"trainer": LOGGED, "probe": probe_task() | {"higher_is_better": False}},
        "references": {"untrained": "base"},
        "primary": "probe/value",
    }
    project.configure(**config)
    evaluate()
    lines = summary(capsys).splitlines()
    assert len(lines) <= 20 and "learning_rate" not in "".join(lines)
    assert lines[1].split()[2:] == ["a@7", "a@8", "a@9", "a@10", "untrained"]
    assert lines[3].split() == ["probe/value", "3", "4", "5", "6", "7"]
    best = lines.index("Best probe/value: 0 at a@4")
    assert lines[best + 1 : best + 3] == ["  runs/a/checkpoint-4", "Reference models: untrained 7"]

    shutil.rmtree("runs/a/checkpoint-4")
    project.configure(**config | {"tasks": config["tasks"] | {"new": probe_task(tag=1)}})
    said = summary(capsys)
    assert "its weights are gone" in said
    assert re.search(r"lost: a@4 \(new\).*\n.*ckpteval watch", said)


def test_a_terminal_gets_a_bar_and_samples_are_there_once_done(project):
    for step in (1, 2, 3):
        project.save(step)
    project.write("probe.py", (project.root / "probe.py").read_text() + _WITH_SAMPLES)
    project.write("hook-1.py", "wait_for('go')")
    project.configure(tasks={"probe": probe_task() | {"function": "probe.py:with_samples"}})
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = project.environment | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(["ckpteval", "run", "--cores", "1"], env=environment, **streams) as run:
        os.close(theirs)
        shown = b""
        try:
            while not re.search(rb"2 of 3 results, about .* left.*a@1 probe", shown):
                shown += os.read(ours, 4096)
            rows = json.loads(project.ckpteval("status", "--json"))
            assert [row["step"] for row in rows if row["state"] == "done"] == [2, 3]
            assert project.samples("a", 2, "probe") == [{"value": 2}]
        finally:
            project.write("go", "")
        with pytest.raises(OSError):  # which is how a terminal ends
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert run.returncode == 0 and "━".encode() in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back


_WITH_SAMPLES = "\ndef with_samples(ctx):\n    return {'value': [evaluate(ctx)['value']]}\n"


@pytest.mark.slow
@pytest.mark.parametrize("calls", [1, 2], ids=["in-snakemake", "in-our-loop"])
def test_ctrl_c_is_no_error(project, calls):
    project.save(1)
    project.write("hook-1.py", f"if ctx.options['tag'] == {calls}: wait_for('go')")
    first = probe_task(tag=1) | {"higher_is_better": True}
    tasks = {"first": first, "later": probe_task(tag=2) | {"select": {"best": 1}}}
    project.configure(tasks=tasks, primary="first/value")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    words = ["env", "--default-signal=INT", "ckpteval", "run", "--cores", "1"]
    with subprocess.Popen(words, env=project.environment, process_group=0, **streams) as run:
        try:
            wait_until(lambda: len(project.calls()) == calls)
        finally:
            os.killpg(run.pid, signal.SIGINT)
        said = run.stdout.read()
    assert said.startswith("Evaluating 1 checkpoint") and "run the same command again" in said
    assert run.returncode == 1 and "error" not in said.lower(), said


@pytest.mark.parametrize("width", [30, 50, 120])
def test_the_bar_gives_way_to_the_time_left(width):
    words, out = "5%, 1 of 20, about 3 min left", Console(width=width, file=io.StringIO())
    out.print(progress._bar(1, words, "a@1 probe " * 20, width))
    (line,) = out.file.getvalue().splitlines()
    assert words in line and len(line) <= width and ("━" in line) == (width > 30)


def test_a_suggested_command_reads_the_same_config_and_shows_no_secret():
    changes = ["output=my results", "wandb.key=hush", "tasks.t.env={A: hush}"]
    command = ConfigSource([Path("a b.yaml")], assignments=changes).command("save", "a@1", "DIR")
    assert command == "ckpteval save 'a b.yaml' a@1 DIR --set 'output=my results'"


def test_a_primary_metric_that_is_pending_is_not_called_a_mistake(project, capsys):
    project.save(1)
    project.configure()
    evaluate()
    tasks = {"probe": probe_task(), "new": probe_task(tag=1)}
    for primary, ending in {"new/value": "yet.", "probe/valu": 'mean "probe/value"?'}.items():
        project.configure(tasks=tasks, primary=primary)
        assert re.search("No checkpoint has.*", summary(capsys))[0].endswith(ending)


def test_eval_shows_the_checkpoint_that_it_was_asked_for(project):
    for step in range(1, 7):
        project.save(step, value=step + 0.5)
    project.configure()
    evaluate()
    assert re.search(r"a@1\n.*\nprobe/value +1.5\n", project.ckpteval("eval", "a@1", "-c1"))


def test_a_log_gets_few_lines_however_long_the_run(project, monkeypatch, capsys):
    project.save(1)
    project.configure()
    statuses, now = open_session(read_only=True).statuses, [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    console.cache_clear()
    view = progress.ProgressView()
    for now[0] in range(0, 3600, 10):
        view.update(statuses, Outlook(now[0] / 3600, 3600 - now[0], 1))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 6 and "\x1b" not in "".join(lines)
    assert lines[-1].endswith("83%, 0 of 1 results, about 10 min left; waiting for a job to start")


def test_an_older_look_leaves_a_new_results_link(project):
    project.save(1)
    project.configure()
    session = open_session()
    run_jobs(session.plan(session.statuses))
    session.publish()
    assert (project.output / "a/eval-results-1/probe/result.json").is_file()
    session.close()


def test_logged_values_need_no_weights(project):
    project.save(1)
    log(project, 1, loss=2.5)
    project.configure(tasks={"trainer": LOGGED})
    (job,) = evaluate()
    assert not job.needs_weights and not (project.output / ".ckpteval/hashes").exists()
    assert project.values("trainer", "loss") == {1: 2.5} and evaluate() == []

    log(project, 1, loss=1.5)
    evaluate()
    shutil.rmtree("runs/a/checkpoint-1"), shutil.rmtree(project.output / ".ckpteval")
    (project.output / "a/history.json").unlink()
    project.save(2)
    evaluate()
    assert project.values("trainer", "loss") == {1: 1.5}


def test_logged_values_wait_for_no_job_slot(project):
    project.save(1)
    project.write("hook-1.py", "wait_for('go')")
    slow = probe_task() | {"select": {"steps": [1]}}
    project.configure(tasks={"probe": slow, "trainer": LOGGED}, watch={"poll": 0.2})
    project.watch("--cores", "1")
    wait_until(project.calls)
    log(project, 2, loss=3)
    project.save(2)
    wait_until(lambda: project.values("trainer", "loss") == {2: 3})
    assert project.states()[1] == "running"
    project.write("go", "")
