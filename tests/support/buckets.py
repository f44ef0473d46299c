"""S3 stores on loopback: a small stand-in that serves a folder, and the real MinIO."""

import contextlib
import hashlib
import os
import socket
import subprocess
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from ckpteval.core import buckets, s3
from support.inprocess import open_session, run_jobs
from support.project import wait_until

KEY, SECRET = "AKIATESTKEY0123", "test-secret-4567"
DOWN = (503, "ServiceUnavailable")


def point_at(port, project, monkeypatch):
    """Replace all AWS settings, here and in the project's commands, so that none reaches out."""
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
        project.environment.pop(name, None)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    project.environment |= settings
    new_process()


def new_process():
    """Forget what only a process remembers."""
    s3.client.cache_clear()
    buckets._ranges = buckets._Ranges()


def everything(key, task):
    return True


def evaluate_in_batches():
    """Return the checkpoints of each batch."""
    batches = []
    with contextlib.closing(open_session()) as session:
        while session.download(everything) or (jobs := session.plan(session.statuses)):
            batches.append(sorted(each.step for job in jobs for each in job.checkpoints))
            limit = session.project.config.hold.max_gb * 1e9
            assert sum(map(session.hold.size, session.hold.keys())) <= limit
            run_jobs(jobs)
            session.reap()
            assert len(batches) < 10
        session.publish()
    return batches


class FolderStore(ThreadingHTTPServer):
    """Each subfolder is a bucket. `refuse(key)` may return a status, and a code or a body."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.listings, self.reads, self.refuse = root, [], [], lambda key: None
        self.page = 1000
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


def _etag(path):
    return f'"{hashlib.md5(path.read_bytes()).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    """It answers only GET, so any write fails."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path[1:]).partition("/")
        root, query = self.server.root / bucket, dict(parse_qsl(url.query))
        if refusal := self.server.refuse(key or query):
            self.fail(*refusal)
        elif not root.is_dir():
            self.fail(404, "NoSuchBucket")
        elif not key:
            self.list(root, query)
        elif not (root / key).is_file():
            self.fail(404, "NoSuchKey")
        elif self.headers["If-Match"] != (etag := _etag(root / key)):
            self.fail(412, "PreconditionFailed")
        else:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.server.reads.append((key, first, last + 1))
            self.answer(206, (root / key).read_bytes()[first : last + 1], ETag=etag)

    def list(self, root, query):
        prefix, entries = query.get("prefix", ""), {}
        self.server.listings.append(prefix)
        for path in filter(os.path.isfile, (root / prefix).rglob("*")):
            key, status = str(path.relative_to(root)), path.stat()
            if "delimiter" in query and "/" in key[len(prefix) :]:
                key = key[: key.index("/", len(prefix)) + 1]
                entries[key] = f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
            else:
                time = datetime.fromtimestamp(int(status.st_mtime), UTC).isoformat()
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>"
                    f"<LastModified>{time}</LastModified><ETag>{_etag(path)}</ETag></Contents>"
                )
        start = int(query.get("continuation-token", 0))
        end = start + self.server.page
        body = "".join(entries[key] for key in sorted(entries)[start:end])
        if end < len(entries):
            body += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}"
            body += "</NextContinuationToken>"
        else:
            body += "<IsTruncated>false</IsTruncated>"
        self.answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def fail(self, status, code):
        """As real stores do, it quotes the key."""
        error = f"<Error><Code>{code}</Code><Message>for {KEY}</Message></Error>"
        self.answer(status, code if isinstance(code, bytes) else error.encode())

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Minio:
    def __init__(self, root):
        self.root, self._process = root, None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self):
        switches = ("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE")
        environment = dict.fromkeys(switches, "off") | {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "PATH": os.environ["PATH"],
            "HOME": str(self.root),
        }
        options = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", self.root / "certs"]
        self._process = subprocess.Popen(
            ["minio", "server", self.root / "data", "--quiet", *options], env=environment
        )
        wait_until(self._is_ready)

    def _is_ready(self):
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return s3.client().list_buckets()
        except (BotoCoreError, ClientError):
            return False

    def stop(self):
        self._process.kill()
        self._process.wait()
