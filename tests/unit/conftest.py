import pytest

from support.buckets import FolderStore, point_at


@pytest.fixture
def store(project, monkeypatch):
    """The project's folder `runs` is the bucket s3://runs."""
    server = FolderStore(project.root)
    point_at(server.server_port, project, monkeypatch)
    project.configure(checkpoints="s3://runs/a")
    yield server
    server.shutdown()
    server.server_close()
