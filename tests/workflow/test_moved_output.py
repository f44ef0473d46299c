"""`output` is moved away under the real commands."""

from support.project import wait_until


def test_a_watcher_shows_a_new_number_and_ends_when_its_output_is_moved(project):
    project.save(1)
    project.configure(watch={"poll": 0.2})
    watcher = project.watch("--cores", "1")
    wait_until(lambda: project.values() == {1: 1} and not any(project.output.glob("*/plans/*")))
    project.write("hook-1.py", "ctx.options['factor'] = 7")
    # In one step, since the watcher writes to a folder that is half deleted.
    (project.output / "a/eval-results-1").rename("deleted")
    wait_until(lambda: project.values() == {1: 7})
    project.output.rename("away")
    assert watcher.wait(60) == 1
    assert "was moved, deleted or replaced" in watcher.text() and "Traceback" not in watcher.text()


def test_a_run_ends_when_its_output_is_moved(project):
    project.save(1)
    project.configure()
    project.write("hook-1.py", "os.rename('results', 'away')")
    assert "was moved, deleted or replaced" in project.run(status=1)
    assert not project.table("metrics")
