"""Files under `output` are emptied, cut, deleted and copied, and no weights or rows are lost."""

import contextlib
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpteval
from ckpteval.control.requests import Request
from ckpteval.control.session import OutputGone
from ckpteval.core.errors import UserError
from ckpteval.core.files import write_atomically
from ckpteval.worker.runner import receipt_for
from support.inprocess import evaluate, open_session, run_jobs
from support.project import ROOT, one_number, probe_task

SCORED = """
import struct

def evaluate(ctx):
    weight = struct.unpack("<f", (ctx.checkpoint / "model.safetensors").read_bytes()[-4:])[0]
    return {"acc": [index < weight for index in range(50)]}
"""
TASK = {"type": "python", "function": "scored.py:evaluate", "higher_is_better": True}
KEEPING = {"tasks": {"t": TASK}, "primary": "t/acc", "hold": {"keep_best": 1}}
BEST = Path("results/.ckpteval/hold/a/checkpoint-1/model.safetensors")

DAMAGES = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "cut at a line": lambda content: content[: content.rfind(b"\n", 0, len(content) // 2) + 1],
    "deleted": None,
}


def run(capfd):
    """Returns all that the command would warn of."""
    with contextlib.closing(open_session()) as session:
        run_jobs(session.plan(session.statuses))
        session.look()
        session.publish()
        return "\n".join([*session.snapshot.warnings, capfd.readouterr().err])


def tables():
    return {path.name: path.read_text() for path in Path("results").glob("*.csv")}


def copy_over(folder, copy_function=shutil.copy):
    """As `cp -r` does, which gives every file a new time."""
    shutil.copytree(folder, "copy", symlinks=True, copy_function=copy_function)
    shutil.rmtree("results")
    os.rename("copy", "results")


@pytest.fixture
def kept(project):
    """The best step is 1, and only the hold has it. Step 2 is gone, and step 3 is on disk."""
    project.write("scored.py", SCORED)
    project.write("runs/a/args.yaml", "lr: 1")
    for step, value in {1: 40, 2: 39, 3: 10}.items():
        project.save(step, value)
    project.configure(**KEEPING)
    evaluate()
    for step in (1, 2):
        shutil.rmtree(f"runs/a/checkpoint-{step}")
    evaluate()
    assert BEST.read_bytes() == one_number(40)
    return project


@pytest.fixture
def released(project):
    """As the first release left it: without checksums, and with a run whose weights are gone."""
    shutil.copytree(ROOT / "tests/released/format-1", ".", dirs_exist_ok=True, symlinks=True)
    evaluate()
    return project


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("kept", {".held.json", ".mirrored.json", "model.safetensors", "args.yaml", "t"}),
        ("released", {".dtype", ".corrections.json", "quiz"}),
    ],
)
def test_each_file_in_turn_is_emptied_cut_and_deleted(request, capfd, state, expected):
    request.getfixturevalue(state)
    before = tables()
    shutil.copytree("results", "whole", symlinks=True)
    paths = sorted(p for p in Path("results").rglob("*") if p.is_symlink() or p.is_file())
    kinds = {re.sub(r"[0-9a-f]{20,}", "", str(path)): path for path in paths}
    common = {"history.json", "result.json", "samples.jsonl", "terms.json", "metrics.json"}
    assert {path.name for path in kinds.values()} >= expected | common
    for path in kinds.values():
        for how, damage in DAMAGES.items():
            is_skipped = how == "cut at a line" and path.suffix != ".jsonl"
            if is_skipped or (damage and path.is_symlink()):
                continue
            copy_over("whole", shutil.copy2)
            if damage:
                path.write_bytes(damage(path.read_bytes()))
            else:
                path.unlink()
            said, case = run(capfd), f"{path} was {how}"
            assert tables() == before or str(path) in said, case
            if path.name in ("samples.jsonl", "terms.json"):
                original = Path("whole", *path.parts[1:]).read_bytes()
                assert str(path) in said or path.read_bytes() == original, case
            if path.name in (".dtype", "metrics.json", "t", "quiz"):
                assert tables() == before and path.exists(), case
            if state == "kept" and path != BEST:
                assert BEST.read_bytes() == one_number(40), case
            if path == BEST:
                assert str(path) in said and path.exists() == bool(damage), case


@pytest.mark.parametrize("how", ["emptied", "cut", "deleted"])
@pytest.mark.parametrize("kind", ["plans", "receipts", "failures", "requests", "examples"])
def test_what_a_killed_run_left_is_emptied_cut_and_deleted(project, capfd, kind, how):
    for step in (1, 2):
        project.save(step)
    project.write("hook-2.py", "raise ValueError")
    project.configure()
    with contextlib.closing(open_session()) as session:
        (pack,) = session.plan(session.statuses)
        run_jobs([pack])
        receipt = receipt_for(pack, session.store)
        write_atomically(session.store.receipt_of(pack), receipt.to_json())
        project.save(3)
        session.look()
        session.plan(session.statuses)
        Request(run="a", step=3).leave(session.store)
        shutil.copytree("results", "killed", symlinks=True)
    copy_over("killed", shutil.copy2)
    shutil.rmtree("runs/a/checkpoint-3")
    paths = damage_all(kind, how)
    said = run(capfd)
    assert project.values() == {1: 1, 3: 3} and project.states()[2] == "failed"
    assert kind != "requests" or how == "deleted" or str(paths[0]) in said


def damage_all(kind, how):
    paths = list(Path("results/.ckpteval", kind).iterdir())
    assert paths
    for path in paths:
        if damage := DAMAGES[how]:
            path.write_bytes(damage(path.read_bytes()))
        else:
            path.unlink()
    return paths


@pytest.mark.parametrize("how", ["emptied", "cut", "deleted"])
def test_examples_that_are_damaged_under_a_watcher_are_written_again(project, how):
    project.save(1)
    project.configure()
    with contextlib.closing(open_session()) as session:
        damage_all("examples", how)
        run_jobs(session.plan(session.statuses))
        session.look()
        session.publish()
    assert project.values() == {1: 1}


@pytest.mark.parametrize("cause", ["a lower limit", "a folder kept in doubt", "a new best"])
def test_a_full_hold_keeps_an_only_copy_until_it_is_evaluated(kept, cause):
    room_for_two = KEEPING | {"hold": {"keep_best": 1, "max_gb": 2.5e-9 * len(one_number(0))}}
    kept.configure(**room_for_two)
    kept.save(4, 5)
    open_session().close()
    shutil.rmtree("runs/a/checkpoint-4")
    if cause == "a lower limit":
        kept.configure(**KEEPING | {"hold": {"keep_best": 1, "max_gb": 1e-9}})
    elif cause == "a folder kept in doubt":
        BEST.write_bytes(b"")
    else:
        kept.save(1, 7, run="b")
        with contextlib.closing(open_session()) as session:
            run_jobs(session.plan(s for s in session.statuses if s.run.name == "b"))
    open_session().close()
    assert len(list(BEST.parents[2].glob("*/checkpoint-*"))) == 2
    evaluate()
    assert kept.values("t", "acc")[4] == 0.1 and "a/checkpoint-4" not in kept.held()


def test_damaged_samples_are_never_read_in_part(released):
    samples = Path("results/a/eval-results-1/quiz/samples.jsonl")
    samples.write_text("".join(samples.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(UserError, match=r"samples\.jsonl is damaged"):
        ckpteval.read_samples("results", run="a", task="quiz")


def test_an_idle_rerun_reads_no_samples(kept, monkeypatch):
    opened, real = [], open
    monkeypatch.setattr("builtins.open", lambda p, *a, **k: opened.append(p) or real(p, *a, **k))
    evaluate()
    names = {os.path.basename(str(path)) for path in opened}
    assert "result.json" in names and not names & {"samples.jsonl", "terms.json"}


def test_the_best_weights_outlive_a_copy_of_the_output_and_are_still_evaluated(kept):
    before = tables()
    copy_over("results")
    assert evaluate() == [] and tables() == before
    kept.configure(**KEEPING | {"tasks": {"t": TASK, "probe": probe_task()}})
    evaluate()
    assert kept.values() == {1: 40, 3: 10}
    assert BEST.read_bytes() == one_number(40)


@pytest.mark.parametrize(("place", "state"), [(-1, "stale"), (-9000, "lost")])
def test_held_weights_with_other_bytes_are_kept_and_give_no_number(project, capfd, place, state):
    """Only the hash that a job takes can find a change to a single byte."""
    weights = project.save(1) / "model.safetensors"
    save_file({"w": np.ones(10_000, "float32")}, weights)
    project.write("scored.py", SCORED)
    project.configure(**KEEPING)
    evaluate()
    shutil.rmtree("runs")
    changed = BEST.read_bytes()[:place] + b"x" * -place
    BEST.write_bytes(changed)
    project.configure(**KEEPING | {"tasks": {"t": TASK, "probe": probe_task()}})
    assert "changed in the hold" in run(capfd)
    assert project.states() == {1: state} and project.values("t", "acc") == {1: 0.02}
    assert evaluate() == [] and BEST.read_bytes() == changed


def test_weights_stay_when_nothing_is_left_to_describe_them(kept, capfd):
    before = kept.table("metrics")
    shutil.rmtree("results/.ckpteval/histories")
    Path("results/a/history.json").write_text("")
    for marker in (None, BEST.with_name(".held.json")):
        if marker:
            marker.unlink()
        assert f"kept {BEST.parent}" in run(capfd)
        assert BEST.exists() and kept.table("metrics") == before


@pytest.mark.parametrize(
    "change",
    [
        {"primary": "t/misspelt"},
        {"hold": {"keep_best": 1, "max_gb": 1e-9}},
        {"checkpoints": ["elsewhere/*"], "hold": {}},
        {"tasks": {"probe": probe_task()}, "primary": None, "hold": {}},
        {
            "checkpoints": [{"path": "runs", "select": {"latest": 1}}],
            "tasks": {"t": TASK | {"options": {"edited": True}}},
        },
    ],
)
def test_the_best_weights_outlive_a_config_that_cannot_rank_them(kept, change):
    kept.configure(**KEEPING | change)
    evaluate()
    assert BEST.exists()


@pytest.mark.parametrize("how", ["a better one", "keep_best: 0"])
def test_the_best_weights_are_released_for_a_reason(kept, how):
    if how == "a better one":
        kept.save(4, 45)
    else:
        kept.configure(**KEEPING | {"hold": {"keep_best": 0}})
    evaluate()
    assert not BEST.exists()


def test_a_config_with_fewer_tasks_says_so_once_and_keeps_what_the_others_need(project, capfd):
    both = {"probe": probe_task(), "twice": probe_task(factor=2)}
    project.save(1)
    project.configure(tasks=both)
    evaluate()
    project.save(2)
    open_session().close()
    shutil.rmtree("runs")
    project.configure(tasks={"renamed": probe_task()})
    assert "no longer has twice, which left the tables; the results are kept" in run(capfd)
    assert "left the tables" not in run(capfd)
    project.configure(tasks=both)
    evaluate()
    assert project.values("twice") == {1: 2, 2: 4} and project.held() == []


def test_best_csv_follows_when_a_task_gains_select_best(project):
    for step in (1, 2):
        project.save(step)
    up = {"higher_is_better": True}
    tasks = {"probe": probe_task() | up, "test": probe_task(factor=-1) | up}
    for select, step in (({}, "1"), ({"select": {"best": 1}}, "2")):
        project.configure(tasks=tasks | {"test": tasks["test"] | select}, primary="probe/value")
        evaluate()
        assert {row["task"]: row["step"] for row in project.table("best")}["test"] == step


def test_a_session_shows_the_result_that_replaces_a_deleted_one(project):
    project.save(1)
    project.configure()
    evaluate()
    with contextlib.closing(open_session()) as session:
        shutil.rmtree("results/a/eval-results-1")
        project.write("hook-1.py", "ctx.options['factor'] = 7")
        session.look()
        run_jobs(session.plan(session.statuses))
        session.look()
        session.publish()
    assert project.values() == {1: 7}


@pytest.mark.parametrize("results_first", [False, True])
def test_a_watchers_turn_falls_anywhere_in_the_deletion_of_a_folder(project, results_first):
    """`rm -r` removes one name at a time, and goes on past a folder that has been written to."""

    def delete(paths):
        for path in paths:
            with contextlib.suppress(OSError):
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()

    def turn(after_look=()):
        session.reap()
        session.look()
        delete(after_look)
        run_jobs(session.plan(session.statuses))
        session.publish()

    project.save(1)
    project.configure()
    evaluate()
    folder = Path("results/a/eval-results-1")
    view = [folder / "metrics.json", folder / "probe"]
    stored = [*sorted(folder.glob(".results/**/*"), reverse=True), folder / ".results"]
    paths = [*stored, *view, folder] if results_first else [*view, *stored, folder]
    moments = itertools.combinations_with_replacement(range(len(paths) + 1), 2)
    with contextlib.closing(open_session()) as session:
        for factor, (looked, published) in enumerate(moments, 2):
            project.write("hook-1.py", f"ctx.options['factor'] = {factor}")
            delete(paths[:looked])
            turn(paths[looked:published])
            delete(paths[published:])
            turn()
            turn()
            assert project.values() == {1: factor} and not session.snapshot.warnings
            assert json.loads(view[0].read_text())["metrics"] == {"probe/value": factor}
            assert (view[1] / "result.json").is_file()


def test_a_result_that_is_deleted_as_its_job_ends_is_not_waited_for(project):
    project.save(1)
    project.configure()
    with contextlib.closing(open_session()) as session:
        (pack,) = session.plan(session.statuses)
        run_jobs([pack])
        receipt = receipt_for(pack, session.store)
        shutil.rmtree("results/a/eval-results-1")
        write_atomically(session.store.receipt_of(pack), receipt.to_json())
        assert receipt.files and session.reap() == []


def test_a_hold_on_a_disk_that_is_not_mounted_is_not_forgotten(project):
    project.save(1)
    project.configure(hold={"dir": "disk"})
    open_session().close()
    shutil.rmtree("runs")
    os.rename("disk", "unmounted")
    with pytest.raises(UserError, match="mount its disk"):
        open_session(read_only=True)
    os.rename("unmounted", "disk")
    evaluate()
    assert project.values() == {1: 1}


def test_a_copy_of_the_output_deletes_nothing_from_a_hold_that_they_share(project, capfd):
    project.write("scored.py", SCORED)
    project.save(1)
    config = KEEPING | {"hold": {"keep_best": 1, "dir": "disk"}}
    project.configure(**config)
    evaluate()
    shutil.rmtree("runs")
    shutil.copytree("results", "copy", symlinks=True)
    project.save(2)
    project.configure(**config, output="copy")
    assert "shares this hold" in run(capfd) and BEST.exists()
    shutil.rmtree("results")
    evaluate()
    assert [path.name for path in Path("disk").glob("*/a/checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize("how", ["moved", "deleted", "replaced"])
def test_a_session_writes_nothing_once_its_output_is_gone(kept, how):
    session = open_session()
    if how == "moved":
        os.rename("results", "away")
    elif how == "deleted":
        shutil.rmtree("results")
    else:
        copy_over("results")
    before = set(kept.output.rglob("*"))
    for action in (session.look, session.publish, session.reap):
        with pytest.raises(OutputGone):
            action()
    session.close()
    assert set(kept.output.rglob("*")) == before and kept.output.exists() == bool(before)
