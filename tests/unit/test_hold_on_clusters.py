"""The hold and discovery on simulated Lustre and NFS, and on a login node with no network."""

import contextlib
import errno
import os
import shutil
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest

from ckpteval.checkpoints import hold, hub
from ckpteval.core.errors import UserError
from support.inprocess import evaluate, incomplete, open_session, present, run_jobs
from support.models import reference_loss, save_model, text_task, tiny_tokenizer


def keep_times(monkeypatch, tick):
    """As a file system that rounds to `tick` nanoseconds does; with None, one that refuses."""
    real = os.utime

    def utime(path, *, ns):
        if tick is None:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        real(path, ns=tuple(each - each % tick for each in ns))

    monkeypatch.setattr(os, "utime", utime)


def save_run(project):
    """Its tokenizer is among the run's files. Returns the loss."""
    model = save_model(project.root / "runs/a/checkpoint-1", tokenizer=False)
    tiny_tokenizer().save_pretrained(project.root / "runs/a")
    project.configure(tasks={"t": text_task(project)}, hold={"mode": "copy"})
    return pytest.approx(reference_loss(model))


@pytest.mark.parametrize("tick", [10**9, 2 * 10**9, 100, None])
@pytest.mark.parametrize("restart", [False, True])
def test_a_copy_with_coarser_times_stands_in_for_its_original(project, monkeypatch, tick, restart):
    expected = save_run(project)
    keep_times(monkeypatch, tick)
    monkeypatch.setattr("ckpteval.control.session._QUICK_COPY", None)
    if restart:
        open_session().close()
        shutil.rmtree("runs/a/checkpoint-1")
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    assert project.values("t", "loss") == {1: expected}


def test_a_job_that_is_planned_during_the_copy_finds_it(project, monkeypatch):
    expected = save_run(project)
    keep_times(monkeypatch, 10**9)
    go_on, copy = threading.Event(), hold.copy_checkpoint
    monkeypatch.setattr(hold, "copy_checkpoint", lambda *given: go_on.wait(30) and copy(*given))
    with contextlib.closing(open_session()) as session:
        packs = session.plan(session.statuses)
        assert session.hold.is_copying(("a", 1))
        go_on.set()
        session.hold.await_copies(None)
        shutil.rmtree("runs")
        run_jobs(packs)
        session.look()
        session.publish()
    assert project.values("t", "loss") == {1: expected}


def test_a_runs_file_is_copied_once_for_each_change(project, monkeypatch):
    project.save(1)
    original, copy = (
        project.write("runs/a/notes.txt", "one"),
        project.output / ".ckpteval/hold/a/notes.txt",
    )
    os.utime(original, ns=(10**18 + 1,) * 2)
    project.configure()
    with monkeypatch.context() as patch:
        keep_times(patch, 10**9)
        open_session().close()
        os.link(copy, "first")
        open_session().close()
    assert copy.samefile("first")
    original.write_text("two")
    os.utime(original, ns=(10**18 + 2,) * 2)
    keep_times(monkeypatch, 10**9)
    open_session().close()
    assert copy.read_text() == "two"


def failing(monkeypatch, function, ending, code, times):
    real, left = getattr(os, function), iter(range(times))

    def call(path=".", **options):
        if str(path).endswith(ending) and next(left, None) is not None:
            raise OSError(code, os.strerror(code), str(path))
        return real(path, **options)

    monkeypatch.setattr(os, function, call)


@pytest.mark.parametrize(("function", "ending"), [("stat", ".safetensors"), ("scandir", "runs/a")])
def test_a_stale_handle_hides_no_checkpoint(project, monkeypatch, function, ending):
    project.save(1)
    project.configure(checkpoints=["runs"])
    failing(monkeypatch, function, ending, errno.ESTALE, 1)
    assert present(open_session(read_only=True).snapshot.catalog.runs["a"]) == [1]


def test_a_hold_that_cannot_be_read_is_not_cleared(project, monkeypatch):
    project.save(1)
    project.configure()
    open_session().close()
    shutil.rmtree("runs")
    failing(monkeypatch, "scandir", "hold/a", errno.EIO, 1)
    with pytest.raises(OSError, match="hold/a"):
        hold.Hold(SimpleNamespace(hold_dir=lambda: project.output / ".ckpteval/hold"))
    evaluate()
    assert project.values() == {1: 1}


@pytest.mark.parametrize("skew", [-600, 600])
def test_a_file_servers_wrong_clock_does_not_cut_settling_short(project, monkeypatch, skew):
    project.save(1)
    project.configure(checkpoints=[{"path": "runs", "settle": 100}])
    with contextlib.closing(open_session()) as session:
        project.write("runs/a/checkpoint-2/optimizer.pt", "")
        for file in project.save(2).iterdir():
            os.utime(file, (time.time() + skew,) * 2)
        session.look()
        assert list(incomplete(session.snapshot.catalog.runs["a"])) == [2]
        later = time.monotonic() + 101
        monkeypatch.setattr(time, "monotonic", lambda: later)
        session.look()
        assert present(session.snapshot.catalog.runs["a"]) == [1, 2]


def test_an_unreachable_hub_is_asked_ever_more_rarely(project, monkeypatch):
    asked, clock, cache = [], SimpleNamespace(now=0), {}

    def unreachable(*_, **__):
        asked.append(clock.now)
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, f, **__: cache.get(f))
    monkeypatch.setattr(hub, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(hub, "_failures", {})
    for clock.now in range(0, 1000, 10):
        with pytest.raises(UserError, match="no route"):
            hub.local_folder("nobody/nothing", "model.base")
    assert asked == [0, 60, 180, 420, 900]

    # Someone fills the cache from another machine.
    cache["config.json"] = str(project.write("snapshot/config.json", "{}"))
    assert hub.local_folder("nobody/nothing", "model.base") == str(project.root / "snapshot")
