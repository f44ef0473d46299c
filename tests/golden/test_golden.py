"""Every task type and every layout gives the keys, samples and tables of the first release.

The files in expected/ were written by `ckpteval run` of commit 3dbface, through regenerate.py. A
changed key means that users' results would be computed again, so do not regenerate them to pass.
No input is one that a correction in corrections/faults.py changes.
"""

import csv
import json
from pathlib import Path

import pytest
from golden_project import TABLES, TASKS, stored_results, write_project

from ckpteval.layouts import LAYOUTS
from support.inprocess import evaluate
from support.project import Project

pytestmark = pytest.mark.xdist_group("golden")

EXPECTED = Path(__file__).parent / "expected"
RESULTS = {
    each["result"]: each
    for each in map(json.loads, (EXPECTED / "results.jsonl").read_text().splitlines())
}


@pytest.fixture(scope="module")
def inspected():
    """The names of the layouts that have read a checkpoint."""
    return set()


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, inspected):
    project = Project(tmp_path_factory.mktemp("golden"))

    def recording(name, inspect):
        return lambda *given: inspected.add(name) or inspect(*given)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.root)
        patch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
        for name, layout in LAYOUTS.items():
            patch.setattr(type(layout), "inspect", recording(name, type(layout).inspect))
        write_project(project)
        evaluate()
    return project


def within_rounding(expected):
    if isinstance(expected, dict):
        return {name: within_rounding(each) for name, each in expected.items()}
    if isinstance(expected, list):
        return [within_rounding(each) for each in expected]
    if isinstance(expected, float):
        return pytest.approx(expected, rel=1e-5, abs=1e-5)
    return expected


def released_part(rows, expected):
    """Later releases may add fields. The number of rows must be the same."""
    return [{name: row[name] for name in old} for row, old in zip(rows, expected, strict=True)]


def cells(file):
    def parsed(cell):
        try:
            return cell if cell.isdigit() else float(cell)
        except ValueError:
            return cell

    with file.open(newline="", encoding="utf-8") as lines:
        return [{name: parsed(cell) for name, cell in row.items()} for row in csv.DictReader(lines)]


def test_the_releases_twelve_task_types_and_eight_layouts_have_a_case(evaluated, inspected):
    assert len({task["type"] for task in TASKS.values()}) == 12
    assert len(inspected) == 8


def test_keys_and_digests(evaluated):
    keys = {name: each["keys"] for name, each in stored_results(evaluated).items()}
    assert keys == {name: each["keys"] for name, each in RESULTS.items()}


def test_samples_in_their_order(evaluated):
    stored = stored_results(evaluated)
    for name, result in RESULTS.items():
        samples = released_part(stored[name]["samples"], result["samples"])
        assert samples == within_rounding(result["samples"]), name


@pytest.mark.parametrize("table", TABLES)
def test_tables(evaluated, table):
    rows, expected = cells(evaluated.output / f"{table}.csv"), cells(EXPECTED / f"{table}.csv")
    assert list(rows[0])[: len(expected[0])] == list(expected[0]), "new columns go last"
    assert released_part(rows, expected) == within_rounding(expected)
