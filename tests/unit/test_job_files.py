"""A job may wait in a queue during an upgrade, so the worker must know its job file's format.

tests/queued-job holds the files that release 3dbface wrote for one job. Never change them.
"""

import json
import os
import sys

import pytest

from ckpteval.core.records import FORMAT
from ckpteval.core.store import Store
from support.project import ROOT

LAUNCH = ROOT / "workflow/ckpteval/worker/launch.py"


@pytest.fixture
def job(project):
    """The released job, with the checkpoint and the code that it was planned for."""
    folder = ROOT / "tests/queued-job"
    job = json.loads((folder / "job.json").read_text().replace("/PROJECT", str(project.root)))
    examples = f"results/.ckpteval/examples/{job['tasks']['probe']['key']}.json"
    project.write(examples, (folder / "examples.json").read_text())
    project.write("probe.py", (ROOT / "tests/released/format-1/probe.py").read_text())
    for file in project.save(3, 2.5).iterdir():
        os.utime(file, (1_700_000_000, 1_700_000_000))
    return job


def run(project, content, status):
    path = project.write("job.json", content)
    output = project.command(sys.executable, LAUNCH, path, status=status).stdout
    assert "Traceback" not in output
    return output, Store(project.output).results("a", 3)


def test_a_job_that_the_release_planned_is_run(project, job):
    assert "format" not in job
    _, (result,) = run(project, json.dumps(job), status=0)
    assert result.metrics["value"].value == 2.5
    assert result.task_key == job["tasks"]["probe"]["key"]
    assert Store(project.output).receipt_file(job["id"]).exists()


@pytest.mark.parametrize("changed", [{}, {"members": "in a form that is not known yet"}])
def test_a_job_of_a_later_format_is_refused(project, job, changed):
    output, results = run(project, json.dumps(job | changed | {"format": FORMAT + 1}), status=1)
    assert f"job.json has format {FORMAT + 1}" in output and "upgrade ckpteval" in output
    assert results == []


def test_a_job_file_that_was_cut_short_is_named(project, job):
    output, results = run(project, json.dumps(job)[:200], status=1)
    assert "job.json is missing or damaged" in output
    assert results == []
