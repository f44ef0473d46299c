"""`ckpteval clean` frees space, and never costs a row or a checkpoint."""

import contextlib
import shutil

import pytest

from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.clean import clean
from ckpteval.core.console import console
from ckpteval.core.errors import UserError
from support.inprocess import CONFIG, evaluate, open_session
from support.project import probe_task, snapshot


def cleaned(capsys, *assignments, dry_run=False):
    console.cache_clear()
    capsys.readouterr()
    clean(Project.load(ConfigSource(CONFIG.files, assignments=assignments)), dry_run=dry_run)
    return capsys.readouterr().out


def tables(project):
    return {file.name: file.read_text() for file in project.output.glob("*.csv")}


@pytest.fixture
def edited(project):
    """Step 1 was deleted before an edit to `probe`. Steps 2 and 3 have both of its results."""
    folders = [project.save(step) for step in (1, 2, 3)]
    project.configure(tasks={"probe": probe_task(), "dropped": probe_task(tag="dropped")})
    evaluate()
    shutil.rmtree(folders[0])
    project.configure(tasks={"probe": probe_task(factor=2)})
    evaluate()
    return project


def test_only_replaced_results_and_caches_are_removed(edited, capsys):
    stored, before, files = edited.stored(), tables(edited), snapshot(edited.output)
    listed = cleaned(capsys, dry_run=True)
    assert snapshot(edited.output) == files
    assert cleaned(capsys) == listed.replace("Would remove", "Removed")
    removed = stored - edited.stored()
    assert sorted(path.split("/")[1] for path in removed) == ["eval-results-2", "eval-results-3"]
    assert all(path in listed for path in removed)
    assert cleaned(capsys) == "Nothing to remove.\n"
    assert evaluate() == [] and tables(edited) == before
    assert edited.values(table="stale") == {1: 1}
    edited.configure(tasks={"dropped": probe_task(tag="dropped")})
    assert evaluate() == [] and edited.values("dropped") == {1: 1, 2: 2, 3: 3}


def test_what_the_tables_show_stays_under_another_config(edited, capsys):
    stored = edited.stored()
    cleaned(capsys, "tasks.probe.options={}", "tasks.probe.options.factor=null")
    assert edited.stored() == stored


def test_the_only_copy_of_a_checkpoint_stays(project, capsys):
    folder = project.save(1)
    project.configure()
    open_session().close()
    shutil.rmtree(folder)
    cleaned(capsys)
    evaluate()
    assert project.values() == {1: 1}


def test_an_output_in_use_is_only_listed(edited, capsys):
    with contextlib.closing(open_session()):
        assert "Would remove" in cleaned(capsys, dry_run=True)
        with pytest.raises(UserError, match="is in use by"):
            cleaned(capsys)


def test_no_output_is_made(project, capsys):
    project.configure()
    assert "Nothing to remove" in cleaned(capsys)
    assert not project.output.exists()
