"""What NFS, Lustre and DVS answer where a local disk never does. Their answers are simulated."""

import builtins
import contextlib
import errno
import fcntl
import os
import shutil

import pytest

from ckpteval.core import files
from ckpteval.core.locks import Lock
from ckpteval.core.store import Store
from ckpteval.worker.runner import receipt_for
from support.inprocess import evaluate, open_session, run_jobs


def fail(monkeypatch, module, name, code, times=1, before=lambda: None):
    """The next calls of the function fail with this code."""
    real, left = getattr(module, name), [times]

    def failing(*arguments, **options):
        if left[0] <= 0:
            return real(*arguments, **options)
        left[0] -= 1
        before()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, name, failing)
    return left


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_a_run_needs_no_locks(project, monkeypatch, code):
    project.save(1)
    project.configure()
    fail(monkeypatch, fcntl, "flock", code, times=10**6)
    evaluate()
    assert project.values() == {1: 1}


def test_other_errors_of_a_lock_are_raised(tmp_path, monkeypatch):
    fail(monkeypatch, fcntl, "flock", errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        Lock(tmp_path / "lock").acquire()


@pytest.mark.parametrize(
    ("module", "name", "read", "expected"),
    [
        (builtins, "open", files.read_if_present, b"new"),
        (os, "stat", lambda path: files.stamp(path)[0], 3),
        (os, "listdir", lambda path: files.names_in(path.parent), ["file"]),
    ],
)
def test_a_replaced_file_is_opened_again(tmp_path, monkeypatch, module, name, read, expected):
    path = tmp_path / "file"
    path.write_bytes(b"new")
    left = fail(monkeypatch, module, name, errno.ESTALE, times=2)
    assert (read(path), left) == (expected, [0])


def test_a_deleted_file_is_absent_but_a_broken_mount_is_an_error(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        fail(patch, builtins, "open", errno.ESTALE, times=100)
        files.read_if_present(path)
    fail(monkeypatch, builtins, "open", errno.ESTALE, before=path.unlink)
    assert files.read_if_present(path) is None


def test_a_lock_whose_file_another_node_has_replaced(tmp_path, monkeypatch):
    lock, other = Lock(tmp_path / "lock"), Lock(tmp_path / "lock")
    descriptors = len(os.listdir("/dev/fd"))
    fail(monkeypatch, fcntl, "flock", errno.ESTALE)
    assert lock.acquire()
    lock.announce("busy")
    fail(monkeypatch, os, "pwrite", errno.ESTALE)
    lock.announce("lost")
    fail(monkeypatch, fcntl, "flock", errno.ESTALE)
    assert other.holder() == "busy"
    assert not other.acquire()
    lock.release()
    assert len(os.listdir("/dev/fd")) == descriptors


def test_the_first_dtype_stands_although_nfs_remembers_it_as_missing(tmp_path, monkeypatch):
    store, opened = Store(tmp_path), set()
    store.fix_dtype("a", "bfloat16")
    real_open, real_read = os.open, files.read_if_present
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.add(path) or real_open(path, *rest))
    monkeypatch.setattr(
        files, "read_if_present", lambda path: real_read(path) if path.parent in opened else None
    )
    store.fix_dtype("a", "float32")
    assert store.dtype_file("a").read_text() == "bfloat16"


def test_two_nodes_store_the_same_result(project, monkeypatch):
    project.save(1)
    project.configure()
    rename = os.rename

    def second(source, target):
        if "/.results/" in str(target):
            shutil.copytree(source, target)
        rename(source, target)

    monkeypatch.setattr(os, "rename", second)
    evaluate()
    assert project.values() == {1: 1}


@pytest.mark.parametrize("was_read", [False, True])
def test_a_missing_result_is_late_unless_it_was_read(project, was_read):
    project.save(1)
    project.configure()
    with contextlib.closing(open_session()) as session:
        (job,) = session.plan(session.statuses)
        run_jobs([job])
        receipt = receipt_for(job, Store(job.output))
        files.write_atomically(session.store.receipt_of(job), receipt.to_json())
        session.store.reader = Store(session.store.output).reader  # the job has used the other
        if was_read:
            assert session.store.results("a", 1)
        shutil.rmtree(project.output / "a/eval-results-1")
        assert session.jobs.has_all_results(job) == was_read
