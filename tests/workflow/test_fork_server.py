"""The suite would pass without support/fork_server.py too, so this notices if it stops serving."""

RECORD = """
import psutil
Path("command-line").write_text(" ".join(psutil.Process().cmdline()))
"""


def test_a_worker_is_forked(project):
    project.save(1)
    project.configure()
    project.write("hook-1.py", RECORD)
    project.run()
    assert "fork_server.py" in (project.root / "command-line").read_text()
