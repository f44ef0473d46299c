"""A stand-in for W&B's server, on loopback. It shows what the real client sends."""

import base64
import contextlib
import gzip
import json
import re
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "5ec2e7" * 6 + "abcd"
USER = "me"


def kept_at_home(home):
    """Environment variables with which neither tracker's library reaches beyond loopback."""
    return {
        "HOME": str(home),
        "WANDB_BASE_URL": "http://127.0.0.1:1",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "no_proxy": "127.0.0.1",
    }


@dataclass
class Run:
    entity: str
    project: str
    id: str
    labels: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)

    def arguments(self):
        return {name: each["value"] for name, each in self.config.items() if name != "_wandb"}

    def axes(self):
        """The x-axis of each metric that has one. W&B's config numbers the fields."""
        metrics = self.config["_wandb"]["value"]["m"]
        return {m.get("1") or m["2"]: metrics[m["5"] - 1]["1"] for m in metrics if "5" in m}

    def curve(self, name="probe/value"):
        return curve(self.history, name)


def curve(rows, name="probe/value"):
    return [(row["checkpoint_step"], row[name]) for row in rows if name in row]


class WandbServer:
    def __init__(self):
        self.runs, self.deleted, self.inits, self.paths = {}, set(), 0, []
        self.upload_status = 200
        self.after_rows = lambda: None
        """Called when rows have been stored, before the client is told so."""
        self._port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    def start(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._http.owner, self._port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def only_run(self):
        (run,) = self.runs.values()
        return run

    def delete(self, run):
        self.deleted.add(run.id)
        del self.runs[run.entity, run.project, run.id]

    def query(self, operation, given):
        entity = given.get("entity") or USER
        key = entity, given.get("project"), given.get("name")
        if operation == "RunResumeStatus":
            self.inits += 1
            return 200, {"data": {"model": {"bucket": _resume_status(self.runs.get(key))}}}
        if operation == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/storage/{n}"} for n in given["files"]]
            return 200, {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        if operation != "UpsertBucket":
            return 200, {"data": {}}
        if key[2] in self.deleted:
            message = f"run {key[2]} was previously created and deleted; try a new run id"
            return 409, {"errors": [{"message": message}]}
        run = self.runs.setdefault(key, Run(*key))
        run.config = json.loads(given["config"]) if given.get("config") else run.config
        names = ("displayName", "groupName", "jobType", "tags", "sweep", "description", "notes")
        run.labels |= {name: given[name] for name in names if given.get(name)}
        bucket = {
            "id": run.id,
            "name": run.id,
            "displayName": run.labels.get("displayName"),
            "historyLineCount": len(run.history),
            "project": {"name": run.project, "entity": {"name": entity}},
        }
        return 200, {"data": {"upsertBucket": {"bucket": bucket}}}

    def upload(self, key, files):
        if self.upload_status != 200:
            return self.upload_status, {"error": "refused by the stand-in"}
        run = self.runs[key]
        for line in files.get("wandb-summary.json", {}).get("content", ()):
            run.summary = json.loads(line)
        if rows := files.get("wandb-history.jsonl", {}).get("content"):
            run.history += map(json.loads, rows)
            self.after_rows()
        return 200, {}


def _resume_status(run):
    return run and {
        "id": run.id,
        "name": run.id,
        "config": json.dumps(run.config),
        "wandbConfig": '{"t": 1}',
        "summaryMetrics": json.dumps(run.summary),
        "historyLineCount": len(run.history),
        "eventsLineCount": 0,
        "logLineCount": 0,
        "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
        "eventsTail": "[]",
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, content = self.server.owner, self.rfile.read(int(self.headers["Content-Length"]))
        server.paths.append(self.path)
        if (
            self.headers["Authorization"]
            != "Basic " + base64.b64encode(b"api:" + KEY.encode()).decode()
        ):
            return self._answer(401, {"errors": [{"message": "user is not logged in"}]})
        body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] else content)
        if stream := re.fullmatch(r"/files/(.*)/(.*)/(.*)/file_stream", self.path):
            return self._answer(*server.upload(stream.groups(), body.get("files") or {}))
        operation = re.search(r"(query|mutation)\s+(\w+)", body["query"])[2]
        return self._answer(*server.query(operation, body.get("variables") or {}))

    def do_PUT(self):
        self.server.owner.paths.append(self.path)
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(200, {})

    def _answer(self, status, body):
        content = json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def offline_records(path):
    """The records of a .wandb file, which is a LevelDB log of 32 KB blocks after a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if 0 < (padding := -position % 32768) < 7:
            position += padding
            continue
        size, kind = struct.unpack_from("<HB", content, position + 4)
        pieces += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def offline_rows(path):
    items = (r.history.item for r in offline_records(path) if r.HasField("history"))
    return [
        {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in row} for row in items
    ]
