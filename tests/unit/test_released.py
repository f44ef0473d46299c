"""Results that a release has stored open whole in this one, and nothing is computed again.

The exception is a result that a correction changes, which `CORRECTED` lists.

Each folder of tests/released is a project as that release left it. Never change one.
"""

import shutil

import pytest

import ckpteval
from support.inprocess import evaluate
from support.project import ROOT

# The tokenizer adds BOS, so this task's documents were scored after two.
CORRECTED = {"format-1": {"text": "two start tokens"}}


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
    corrected = CORRECTED.get(release.name, {})
    for task, fault in corrected.items():
        assert set(project.states(task).values()) == {"stale"}
        assert all(fault in reason for reason in project.states(task, "reason").values())
        before = [row for row in tables["metrics"] if row["task"] == task]
        stale = [row for row in project.table("stale") if row["task"] == task]
        assert [{key: row[key] for key in before[0]} for row in stale] == before
    for name, released in tables.items():
        rows = [
            {key: cell for key, cell in row.items() if key.partition("/")[0] not in corrected}
            for row in released
            if row.get("task") not in corrected
        ]
        now = [r for r in project.table(name) if name != "status" or r["task"] not in corrected]
        assert not any(key.partition("/")[0] in corrected for key in now[0])
        assert [{key: row[key] for key in rows[0]} for row in now] == rows
    assert len(ckpteval.read_samples("results", run="a", task="quiz")) > 0
