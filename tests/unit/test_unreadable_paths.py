"""A path that cannot be read is named, and hides no other checkpoint."""

import contextlib
import os

import pytest

from support.inprocess import open_session, present

PATTERNS = ["runs", "runs/*", "runs/*/*", "runs/*/checkpoint-*", "runs/**/model.safetensors"]


@contextlib.contextmanager
def without_root(project):
    """Root may read everything. The project is reached by relative paths and open parents."""
    if os.geteuid() != 0:
        yield
        return
    modes = {folder: folder.stat().st_mode for folder in (project.root, *project.root.parents[:2])}
    for folder, mode in modes.items():
        folder.chmod(mode | 0o001)
    project.root.chmod(0o755)
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)
        for folder, mode in modes.items():
            folder.chmod(mode)


def look(project, pattern):
    project.configure(checkpoints=[pattern])
    open_session(read_only=True)  # imports what the other user may not be able to read
    with without_root(project):
        scan = open_session(read_only=True).snapshot.catalog
    return {name: present(run) for name, run in scan.runs.items()}, "\n".join(scan.warnings)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("place", ["runs", "runs/a", "runs/a/checkpoint-1"])
@pytest.mark.parametrize("target", ["itself", "private/inner", "probe.py/inner"])
def test_a_link_that_leads_nowhere_hides_nothing(project, pattern, place, target):
    project.save(1)
    project.save(2, run="b")
    project.write("private/inner/file", "")
    os.chmod("private", 0)
    os.symlink("latest" if target == "itself" else project.root / target, f"{place}/latest")
    assert look(project, pattern)[0] == {"a": [1], "b": [2]}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("folder", ["runs/a", "runs/a/checkpoint-1"])
@pytest.mark.parametrize("mode", [0o000, 0o444, 0o111])
def test_a_folder_that_may_not_be_read_is_named(project, pattern, folder, mode):
    project.save(1)
    project.save(2, run="b")
    os.chmod(folder, mode)
    found, warnings = look(project, pattern)
    assert found == {"b": [2]}
    assert folder in warnings and "Permission denied" in warnings
