"""What comes from the Hub is fetched by the controller, so that jobs need no network."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.models import reference_loss, save_model, text_task, tiny_tokenizer

COMMIT = "c" * 40


@pytest.fixture
def hub(project):
    """A stand-in for the Hub on loopback, with the one repository lab/base."""
    folder = project.root / "served"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            if self.path.startswith("/api/models/lab/base"):
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                body = json.dumps({"id": "lab/base", "sha": COMMIT, "siblings": files}).encode()
            elif self.path.startswith("/lab/base/resolve/"):
                body = (folder / name).read_bytes()
                server.fetched.add(name)
            else:
                return self.send_error(404)
            self.send_response(200)
            for key, value in {
                "ETag": f'"{hashlib.sha1(body).hexdigest()}"',
                "X-Repo-Commit": COMMIT,
                "Content-Length": len(body),
            }.items():
                self.send_header(key, str(value))
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.fetched = set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    project.environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(project.root / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    yield server
    server.shutdown()
    server.server_close()


def test_jobs_need_no_network(project, hub):
    save_model(project.root / "served")
    model = save_model(project.root / "runs/a/checkpoint-1", seed=1, tokenizer=False)
    offline_jobs = {"env": {"HF_HUB_OFFLINE": "1", "HF_HOME": str(project.root / "empty")}}
    source = {"path": "runs", "model": {"base": "lab/base"}}
    project.configure(
        checkpoints=[source], tasks={"text": text_task(project)}, resources=offline_jobs
    )
    project.run()
    assert project.values("text", "loss") == {
        1: pytest.approx(reference_loss(model, tiny_tokenizer()))
    }
    assert "tokenizer.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched

    project.environment["HF_HUB_OFFLINE"] = "1"
    assert "1 done" in project.ckpteval("status")
    project.configure(checkpoints=[source | {"model": {"base": "lab/none"}}])
    assert 'model.base: "lab/none" is not a folder' in project.ckpteval("check", status=1)
