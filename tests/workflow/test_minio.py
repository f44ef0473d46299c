"""s3:// paths through the real commands, against MinIO."""

import contextlib
import json
import shutil
import signal
import time
from multiprocessing.pool import ThreadPool

import pytest

from ckpteval.core import s3
from support.buckets import KEY, SECRET, Minio, new_process, point_at
from support.inprocess import open_session
from support.models import save_model, tiny_tokenizer
from support.project import one_number, probe_task, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("minio"), reason="no minio (conda-forge's minio-server)"),
]

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX = json.dumps({"weight_map": dict(zip("vw", SHARDS, strict=True))}).encode()
ONE = len(one_number(0)) + 2

READ_LAST_SHARD = f"""
import probe, struct

def evaluate(ctx):
    print(ctx.step, file=open("calls.txt", "a"))
    held = ctx.checkpoint.parent.glob("checkpoint-*")
    content = (ctx.checkpoint / "{SHARDS[-1]}").read_bytes()
    return {{"value": struct.unpack("<f", content[-4:])[0], "held": len(list(held))}}
"""


@pytest.fixture
def minio(project, monkeypatch, tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    point_at(server.port, project, monkeypatch)
    server.start()
    s3.client().create_bucket(Bucket="runs")
    yield server
    server.stop()


def put(key, content):
    s3.client().put_object(Bucket="runs", Key=key, Body=content)


def upload(step):
    put(f"a/checkpoint-{step}/config.json", b"{}")
    put(f"a/checkpoint-{step}/model.safetensors", one_number(step))


def assert_no_keys(project, *texts):
    for key in (KEY, SECRET):
        assert not project.files_with(key) and not any(key in text for text in texts)


def test_watch_while_shards_arrive_and_the_server_stops(project, minio):
    project.write("shards.py", READ_LAST_SHARD)
    size = 2 * len(one_number(0)) + len(INDEX) + 2
    project.configure(
        checkpoints="s3://runs/a",
        tasks={"probe": probe_task() | {"function": "shards.py:evaluate"}},
        hold={"max_gb": 2.5 * size / 1e9},
        watch={"poll": 0.2},
    )

    def begin(step):
        put(f"a/checkpoint-{step}/config.json", b"{}")
        put(f"a/checkpoint-{step}/model.safetensors.index.json", INDEX)
        put(f"a/checkpoint-{step}/{SHARDS[0]}", one_number(0).replace(b'"w"', b'"v"'))

    def finish(step):
        put(f"a/checkpoint-{step}/{SHARDS[1]}", one_number(step))

    watcher = project.watch("--cores", "1")
    for step in range(1, 7):
        begin(step)
    wait_until(lambda: project.states() == dict.fromkeys(range(1, 7), "incomplete"))
    for step in range(1, 6):
        finish(step)
    wait_until(lambda: "Starting" in watcher.text())
    minio.stop()
    wait_until(lambda: "cannot be listed" in watcher.text() and "done" in project.states().values())
    for _ in range(20):
        assert set(project.states().values()) <= {"done", "running", "pending", "incomplete"}
        time.sleep(0.1)
    shown = project.ckpteval("status")
    assert "cannot be listed" in shown and "lost" not in shown and "stale" not in shown
    minio.start()
    finish(6)
    wait_until(project.all_done, 180)
    project.ckpteval("stop")
    assert watcher.wait() == 0, watcher.text()
    assert "answers again" in watcher.text()
    assert project.values() == {step: step for step in range(1, 7)}
    assert sorted(map(int, (project.root / "calls.txt").read_text().split())) == [*range(1, 7)]
    assert max(project.values(metric="held").values()) <= 2 and project.held() == []
    assert len(s3.list_objects("runs", "", deep=True)) == 24
    assert_no_keys(project, shown)


def test_plain_snakemake_by_path_and_in_batches(project, minio):
    project.make_checkout()
    for step in range(1, 6):
        upload(step)
    project.configure(checkpoints="s3://runs/*/checkpoint-*", hold={"max_gb": 2.5 * ONE / 1e9})
    assert "5 pending" in project.command("snakemake", "-n").stdout and project.held() == []
    project.command("snakemake", "-c1", "results/a/eval-results-2/metrics.json")
    assert project.new_calls() == [2]
    project.command("snakemake", "-c1")
    assert project.new_calls() == [1, 3, 4, 5]
    assert project.values() == {step: step for step in range(1, 6)} and project.held() == []
    project.environment["AWS_SECRET_ACCESS_KEY"] = f"{SECRET}-wrong"
    text = project.run(status=1)
    assert "SignatureDoesNotMatch" in text and project.all_done()
    assert_no_keys(project, text)


def test_a_download_that_is_killed_goes_on(project, minio):
    upload(1)
    put("a/checkpoint-1/large.dat", bytes(300 << 20))
    project.configure(checkpoints="s3://runs/a")
    process, hold = project.start("ckpteval", "run", "--cores", "1"), project.output / ".ckpteval"

    def unfinished():
        return [p for p in hold.glob("hold/.downloads/*/.large*") if p.stat().st_size > 130 << 20]

    (part,) = wait_until(unfinished)
    process.send_signal(signal.SIGKILL)
    process.wait()
    starts = []
    s3.client().meta.events.register(
        "before-send.s3.GetObject", lambda request, **_: starts.append(request.headers["Range"])
    )
    with contextlib.closing(open_session()) as session:
        session.download(lambda key, task: True)
        assert (session.hold.folder(("a", 1)) / "large.dat").read_bytes() == bytes(300 << 20)
    assert not part.exists() and f"bytes={8 << 20}-{(16 << 20) - 1}".encode() not in starts
    assert 0 < len(starts) <= 24


def test_check_and_try_with_a_chat_template(project, minio):
    save_model(project.root / "model")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained("model")
    for path in (project.root / "model").iterdir():
        put(f"a/checkpoint-1/{path.name}", path.read_bytes())
    project.write_rows("rows.jsonl", [{"q": "Well?"}])
    task = {"type": "generation", "data": "rows.jsonl", "prompt": "{{ q }}", "target": "{{ q }}"}
    project.configure(
        checkpoints="s3://runs", tasks={"chat": task | {"chat": True, "max_new_tokens": 2}}
    )
    shown = project.ckpteval("check")
    assert "[user]" in shown and "warning, at" not in shown and "Downloading" not in shown
    assert "exact_match" in project.ckpteval("try", "a@1", "--task", "chat")


def test_an_idle_look_at_1000_checkpoints_sends_only_the_listing(project, minio):
    with ThreadPool(4) as pool:
        pool.map(upload, range(1000))
    project.configure(checkpoints="s3://runs/a")
    open_session().close()
    new_process()
    sent = []
    s3.client().meta.events.register(
        "before-send.s3", lambda event_name, **_: sent.append(event_name)
    )
    with contextlib.closing(open_session()) as session:
        assert sum(status.checkpoint.is_present for status in session.statuses) == 1000
        session.look()
    assert sent == ["before-send.s3.ListObjectsV2"] * 4  # two looks, at 1,000 keys a page
