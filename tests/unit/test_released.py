"""Results that a release has stored open whole in this one, and nothing is computed again.

Each folder of tests/released is a project as that release left it. Never change one.
"""

import shutil

import pytest

import ckpteval
from support.inprocess import evaluate
from support.project import ROOT


@pytest.mark.parametrize("release", sorted(ROOT.glob("tests/released/*")), ids=lambda p: p.name)
def test_stored_results_open_as_they_are(project, release):
    # As after a download: every file has a new time.
    shutil.copytree(
        release, project.root, dirs_exist_ok=True, symlinks=True, copy_function=shutil.copy
    )
    tables = {name: project.table(name) for name in ("metrics", "summary", "best", "status")}
    stored = project.stored()
    for table in project.output.glob("*.csv"):
        table.unlink()
    evaluate()
    assert project.stored() == stored and len(stored) >= 10
    assert project.calls() == []
    for name, rows in tables.items():
        now = project.table(name)
        assert [{key: row[key] for key in rows[0]} for row in now] == rows
    assert len(ckpteval.read_samples("results", run="a", task="quiz")) > 0
