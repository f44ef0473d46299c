"""Checkpoints in a bucket, through botocore and a stand-in store. MinIO's tests are slow."""

import contextlib
import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from ckpteval.checkpoints import downloads
from ckpteval.config.project import Project
from ckpteval.control import commands, starter
from ckpteval.control.look import look
from ckpteval.core import s3
from ckpteval.core.errors import UserError
from ckpteval.planning.machine import Machine
from ckpteval.planning.status import State, tally
from support.buckets import (
    DOWN,
    KEY,
    SECRET,
    evaluate_in_batches,
    everything,
    new_process,
)
from support.inprocess import CONFIG, evaluate, open_session
from support.models import reference_loss, save_model, text_task, tiny_model, tiny_tokenizer
from support.pretrainers import WRITERS, model_of
from support.project import one_number, probe_task
from support.saved import loss_of, save
from support.savers import SAVERS
from support.zero3 import save_as_zero3

pytest.importorskip("botocore")

ONE = len(one_number(0)) + 2  # the bytes of a checkpoint of `project.save`


def snapshot():
    return look(Project.load(CONFIG))


def described(project, path, **source):
    project.configure(checkpoints={"path": path, "settle": 0, **source})
    catalog = snapshot().catalog
    return [
        (
            c.key,
            c.record.path.removeprefix("s3://"),
            c.record.layout,
            c.incomplete,
            c.tokens,
            c.inputs,
            sorted(c.record.needed_files),
            c.record.versions and c.record.version.sketch,
        )
        for c in catalog.checkpoints()
    ], {path.removeprefix("s3://"): why for path, why in catalog.skipped.items()}


@pytest.mark.slow
def test_every_pretraining_layout_reads_as_on_disk_and_gives_the_models_loss(project, store):
    model = model_of()
    model.config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    for layout, writer in WRITERS.items():
        writer(project.root / "runs/all" / layout, 2, model)
    assert described(project, "s3://runs/all") == described(project, "runs/all")
    source = {"path": "s3://runs/all", "model": {"base": "base"}, "settle": 0}
    project.configure(checkpoints=source, tasks={"text": text_task(project)})
    evaluate_in_batches()
    losses = {
        r["run"].split("/")[0]: float(r["value"])
        for r in project.table("metrics")
        if r["metric"] == "loss"
    }
    assert losses == pytest.approx(dict.fromkeys(WRITERS, reference_loss(model)))
    assert project.held() == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", [name for name in SAVERS if not name.startswith("zero")])
def test_the_other_layouts_read_as_on_disk_and_give_its_losses(project, store, layout):
    SAVERS[layout](project.root / "runs/a")
    assert described(project, "s3://runs/a") == described(project, "runs/a")
    tiny_model().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    source = {"settle": 0, "model": {"base": "base"}}
    outcomes = []
    for path in ("runs/a", "s3://runs/a"):
        shutil.rmtree(project.output, ignore_errors=True)
        project.configure(checkpoints=source | {"path": path}, tasks={"t": text_task(project)})
        evaluate_in_batches()
        outcomes.append(project.values("t", "loss"))
    assert outcomes[0] == outcomes[1] != {}


@pytest.mark.slow
def test_zero3_and_a_converter_give_the_models_loss(project, store):
    model = tiny_model(seed=3)
    for each in (model, tiny_tokenizer()):
        each.save_pretrained("base")
    save_as_zero3(model.state_dict(), project.root / "runs/a/global_step1", ranks=2)
    project.write("runs/a/latest", "global_step1")
    shutil.copytree("base", "runs/b/step_1/params")
    for path in list(Path("runs/b/step_1/params").iterdir()):
        path.rename(path.with_name(f".{path.name}.blob"))
    script = """import pathlib, sys
for path in pathlib.Path(sys.argv[1], "params").iterdir():
    pathlib.Path(sys.argv[2], path.stem[1:]).write_bytes(path.read_bytes())
"""
    project.write("convert.py", script)
    convert = [sys.executable, "convert.py", "{{ checkpoint }}", "{{ out }}"]
    sources = [
        {"path": "s3://runs/a", "model": {"base": "base"}},
        {"path": "s3://runs/b", "model": {"convert": convert}, "settle": 0},
    ]
    project.configure(checkpoints=sources, tasks={"text": text_task(project)})
    evaluate_in_batches()
    rows = (row for row in project.table("metrics") if row["metric"] == "loss")
    losses = {row["run"]: float(row["value"]) for row in rows}
    assert losses == pytest.approx(dict.fromkeys("ab", reference_loss(model)))
    assert project.held() == []


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "/", "/a", "/*/checkpoint-*", "/**/model.safetensors", "/a/checkpoint-1"),
        *("/b c/checkpoints", "/loose/step_3.safetensors", "/loose/*.safetensors", "/[ab]*", "/no"),
        "/lr=[1,2]",
    ],
)
def test_a_pattern_finds_what_it_does_on_disk(project, store, pattern):
    for step, run in ((1, "a"), (2, "a"), (1, "b c/checkpoints"), (5, ".hidden"), (6, "lr=[1,2]")):
        project.save(step, run=run)
    project.write("runs/b c/tokenizer.json", "{}")
    project.write("runs/a/checkpoint-3/model.safetensors", one_number(3)[:-1])
    for name in ("step_3.safetensors", "step_4.safetensors", "notes.gguf"):
        project.write(f"runs/loose/{name}", one_number(3))
    assert described(project, f"s3://runs{pattern}") == described(project, f"runs{pattern}")


def test_exclude_takes_urls_and_a_converter_gets_every_file(project, store):
    project.write("convert.py", "")
    for name in ("step_1/.zarray", "step_1/params/0", "step_2/params/0", "step_3/params/0"):
        project.write(f"runs/a/{name}", name)
    model = {"convert": ["python", "convert.py", "{{ checkpoint }}", "{{ out }}"]}
    found = described(project, "s3://runs/a", model=model, exclude="s3://runs/a/step_2")
    assert found == described(project, "runs/a", model=model, exclude="runs/a/step_2")
    assert [each[0] for each in found[0]] == [("a", 1), ("a", 3)]


def test_batches_fit_the_hold_and_bring_no_optimizer(project, store):
    for step in range(1, 6):
        project.write(f"{project.save(step)}/optimizer.pt", "state")
    source = {"path": "s3://runs/a", "settle": 0}
    project.configure(checkpoints=source, hold={"max_gb": 2.5 * ONE / 1e9, "mode": "none"})
    assert evaluate_in_batches() == [[4, 5], [2, 3], [1]]
    assert project.values() == {step: step for step in range(1, 6)}
    assert project.table("metrics")[0]["checkpoint"] == "s3://runs/a/checkpoint-1"
    assert project.held() == [] and not any("optimizer" in key for key, _, _ in store.reads)


def test_an_idle_look_only_lists_also_in_a_new_process(project, store):
    for step in (1, 2, 3):
        project.save(step)
    project.write("runs/a/tokenizer.json", "{}")
    project.configure(checkpoints=["s3://runs/a/checkpoint-*", "s3://runs/a/checkpoint-2"])
    evaluate_in_batches()
    new_process()
    store.listings, store.reads = [], []
    assert tally(snapshot().statuses) == {State.DONE: 3}
    assert (store.listings, store.reads) == (["a/"], [])
    project.write("runs/a/checkpoint-4/model.safetensors", one_number(4)[:-1])
    with contextlib.closing(open_session()) as session:
        store.listings, store.reads = [], []
        session.look()
        assert (store.listings, store.reads) == (["a/"], [])


@pytest.mark.parametrize(
    "refuse",
    [
        lambda asked: DOWN,
        lambda asked: (403, "AccessDenied"),
        lambda asked: (404, "NoSuchBucket"),
        lambda asked: (404, "NoSuchKey"),  # the endpoint has the bucket's name in it
        lambda asked: (200, b"<html><body>Sign in</body></html>"),
        lambda asked: (200, b"<!doctype html><p>Sign in"),
        lambda asked: (200, b"<R><IsTruncated>true</IsTruncated><NextMarker>a</NextMarker></R>"),
        lambda asked: DOWN if "continuation-token" in asked else None,
    ],
)
def test_a_failed_listing_changes_no_state(project, store, refuse):
    project.save(1)
    project.write("runs/a/tokenizer.json", "{}")
    evaluate_in_batches()
    project.save(2)
    evaluate()
    new_process()
    store.page, store.refuse = 2, refuse
    assert evaluate_in_batches() == []
    assert project.states() == {1: "done", 2: "pending"}
    warning = snapshot().warnings[0]
    assert "s3://runs/a/ cannot be listed" in warning and KEY not in warning
    (project.output / ".ckpteval/cache/s3").unlink()
    with pytest.raises(UserError, match="cannot be listed"):
        snapshot()
    store.refuse = lambda asked: None
    assert evaluate_in_batches() == [[2]]


def test_a_read_that_fails_is_never_taken_for_damage(project, store):
    """Whichever request is the first to fail, the step in the file is found afterwards."""
    project.write("runs/a/.keep", "")
    state = {f"w{n}": torch.ones(2000) for n in range(3)}
    for allowed in itertools.count():
        torch.save({"model": state, "step": 10 + allowed}, "runs/a/last.pt")
        store.reads, store.refuse = (
            [],
            lambda asked, n=allowed: isinstance(asked, str) and len(store.reads) >= n and DOWN,
        )
        with contextlib.closing(open_session(Machine(cores=1, open_ended=True))) as session:
            if not session.snapshot.catalog.outages:
                break
            store.refuse = lambda asked: None
            session.look()
            present = [s.step for s in session.statuses if s.checkpoint.is_present]
            assert present == [10 + allowed]
    assert allowed > 3


def test_an_interrupted_download_goes_on(project, store, monkeypatch):
    monkeypatch.setattr(downloads, "RANGE", 64)
    content = os.urandom(4000)
    project.write(f"{project.save(1)}/weights.extra", content)
    evaluate()
    store.reads, store.refuse = [], lambda asked: len(store.reads) > 45 and DOWN
    assert evaluate_in_batches() == [] and project.states() == {1: "pending"}
    store.reads, store.refuse = [], lambda asked: None
    with contextlib.closing(open_session()) as session:
        session.download(everything)
        assert (session.hold.folder(("a", 1)) / "weights.extra").read_bytes() == content
    assert {key for key, _, _ in store.reads} == {"a/checkpoint-1/weights.extra"}
    assert min(start for _, start, _ in store.reads) >= 2000


def test_weights_that_are_replaced_within_a_second_are_noticed(project, store):
    weights = project.save(1) / "model.safetensors"
    saved = weights.stat().st_mtime_ns
    evaluate_in_batches()
    project.save(1, value=7)
    os.utime(weights, ns=(saved, saved))
    evaluate_in_batches()
    assert project.values() == {1: 7}


def test_a_download_outlives_rotation_and_the_rest_is_lost(project, store):
    for step in (1, 2):
        project.save(step)
    project.configure(checkpoints="s3://runs/a", hold={"max_gb": 1.5 * ONE / 1e9})
    with contextlib.closing(open_session()) as session:
        session.download(everything)
    shutil.rmtree("runs/a")
    evaluate_in_batches()
    assert project.states() == {1: "lost", 2: "done"}


def test_what_rotation_has_yet_to_delete_is_no_new_checkpoint(project, store):
    tokenizer = project.write(f"{project.save(1)}/tokenizer.json", "{}")
    with contextlib.closing(open_session()) as session:
        tokenizer.unlink()
        session.look()
        assert session.statuses[0].checkpoint.incomplete == "its files are being deleted"


def test_a_new_command_sees_a_deletion_too_until_it_has_settled(project, store):
    tokenizer = project.write(f"{project.save(1)}/tokenizer.json", "{}")
    project.write(f"{project.save(2)}/tokenizer.json", "{}")
    evaluate()
    tokenizer.unlink()
    for _ in range(2):
        evaluate()
        assert "its files are being deleted" in snapshot().statuses[0].checkpoint.incomplete
    project.configure(checkpoints={"path": "s3://runs/a", "settle": 0})
    assert snapshot().statuses[0].checkpoint.incomplete is None


def test_a_tokenizer_that_is_uploaded_last_is_awaited(project, store):
    project.write(f"{project.save(1)}/tokenizer.json", "{}")
    folder = project.save(2)
    now = time.time()
    os.utime(folder / "model.safetensors", (now, now))
    assert evaluate_in_batches() == [[1]]
    project.write(f"{folder}/tokenizer.json", "{}")
    assert evaluate_in_batches() == [[2]]


def test_an_empty_listing_costs_nothing_once_it_is_over(project, store):
    project.save(1)
    project.write("runs/a/tokenizer.json", "{}")
    evaluate_in_batches()
    project.save(2)
    evaluate()
    store.refuse = lambda asked: (200, b"<R><IsTruncated>false</IsTruncated></R>")
    assert evaluate_in_batches() == [] and project.states()[1] == "done"
    store.refuse = lambda asked: None
    assert evaluate_in_batches() == [[2]] and project.all_done()


def test_a_folder_called_s3_is_on_the_disk(project, store):
    """A trainer that is given a URL for its output makes such a folder."""
    project.save(1, run="a")
    shutil.copytree(project.save(1, value=7, run="b"), "job/s3:/runs/a/checkpoint-1")
    project.configure(checkpoints=["s3://runs/a", {"path": "job/s3:/runs/a", "name": "disk"}])
    evaluate_in_batches()
    values = {row["run"]: float(row["value"]) for row in project.table("metrics")}
    assert values == {"a": 1, "disk/a": 7}
    os.rename("job/s3:", "s3:")
    with pytest.raises(UserError, match="cannot be told from the bucket"):
        snapshot()


def test_odd_keys_are_read_or_named(project, store, monkeypatch):
    project.write(f"{project.save(1, run='a/é +%20#?')}/notes é+.txt", "text")
    odd = ("a//checkpoint-2/config.json", "a/é +%20#?/checkpoint-1/../../x", "a/./y", "/a/z")
    listed = s3.list_objects
    extra = dict.fromkeys(odd, s3.Object(1, 1, "e"))
    monkeypatch.setattr(s3, "list_objects", lambda *a, **k: listed(*a, **k) | extra)
    assert evaluate_in_batches() == [[1]] and project.values() == {1: 1}
    (warning,) = snapshot().warnings
    assert "'a//checkpoint-2/config.json' and 1 more cannot be read" in warning


def test_a_store_whose_etags_never_change_still_shows_new_content(project, store, monkeypatch):
    monkeypatch.setattr("support.buckets._etag", lambda path: f'"{"0" * 32}-1"')
    project.write("runs/a/.keep", "")
    project.configure(checkpoints={"path": "s3://runs/a", "settle": 0})
    for step in (1, 2):
        torch.save({"model": {"w": torch.ones(2)}, "step": step}, "runs/a/last.pt")
        os.utime("runs/a/last.pt", (step, step))
        assert list(snapshot().by_key) == [("a", step)]


def test_a_run_that_has_left_the_config_takes_one_listing_and_no_rights(project, store):
    for step, run in ((1, "a"), (1, "b"), (2, "b")):
        project.save(step, run=run)
    project.configure(checkpoints="s3://runs/*")
    evaluate()
    project.configure(checkpoints="s3://runs/a")
    store.listings = []
    assert not any(each.is_gone for each in snapshot().catalog.checkpoints())
    assert store.listings == ["a/", "b/"]
    evaluate()
    store.refuse = lambda asked: "'b/" in str(asked) and (403, "AccessDenied")
    assert evaluate_in_batches() == [[1]] and not snapshot().catalog.outages


def test_the_best_gives_way_to_pending_work_and_comes_back(project, store):
    project.configure(
        checkpoints="s3://runs/a",
        hold={"max_gb": 1.5 * ONE / 1e9, "keep_best": 1},
        primary="probe/value",
        tasks={"probe": probe_task() | {"higher_is_better": True}},
    )
    for step, value in ((1, 1), (2, 2), (3, 9)):
        project.save(step, value)
    assert evaluate_in_batches() == [[3], [2], [1]]
    assert "a/checkpoint-3/model.safetensors" in project.held()


@pytest.mark.slow
def test_run_average_and_save(project, store):
    models = {
        step: save_model(project.root / f"runs/job-{job}/checkpoint-{step}", seed=step)
        for job, step in ((1, 1), (1, 2), (2, 3))
    }
    source = {"run": "a", "average": {"last": 2}}
    size = sum(each.stat().st_size for each in Path("runs/job-2").rglob("*.*"))
    tasks, hold, losses = {"text": text_task(project)}, {"max_gb": 2.5 * size / 1e9}, {}
    for path in ("runs/job-*", "s3://runs/job-*"):
        shutil.rmtree(project.output, ignore_errors=True)
        project.configure(checkpoints=source | {"path": path}, tasks=tasks, hold=hold)
        evaluate_in_batches()
        rows = (row for row in project.table("metrics") if row["metric"] == "loss")
        losses[path] = {(row["run"], int(row["step"])): float(row["value"]) for row in rows}
    remote = losses["s3://runs/job-*"]
    assert remote == losses["runs/job-*"] and len(remote) == 5
    assert remote["a", 3] == pytest.approx(reference_loss(models[3]))
    save("a-avg2@3", "mean")
    assert loss_of("mean") == pytest.approx(remote["a-avg2", 3])
    assert not list(Path().glob(".partial*"))


def test_logged_numbers_and_rescoring_need_no_download(project, store):
    folder = project.root / "runs/a/checkpoint-1"
    save_model(folder)
    state = {"global_step": 1, "log_history": [{"step": 1, "loss": 2.5}]}
    project.write(f"{folder}/trainer_state.json", json.dumps(state))
    project.write_rows("rows.jsonl", [{"q": "the cat"}])
    task = {"type": "generation", "data": "rows.jsonl", "prompt": "{{ q }}", "target": "{{ q }}"}
    task |= {"max_new_tokens": 2}
    project.configure(checkpoints="s3://runs/a", tasks={"text": task})
    evaluate_in_batches()
    tasks = {"text": task | {"extract": "(.)"}, "trainer": {"type": "logged"}}
    project.configure(checkpoints="s3://runs/a", tasks=tasks)
    store.reads = []
    assert evaluate_in_batches() == [[1]] and store.reads == []
    assert project.all_done() and project.values("trainer", "loss") == {1: 2.5}


def test_check_and_init_read_only_headers(project, store, capsys):
    project.write(f"{project.save(1)}/model.safetensors", one_number(1) + bytes(1 << 20))
    project.configure(checkpoints="s3://runs/a", hold={"max_gb": 1e-4})
    commands.check(Project.load(CONFIG))
    assert "a@1 cannot be downloaded" in capsys.readouterr().out
    assert evaluate_in_batches() == []
    Path("configs/config.yaml").unlink()
    starter.init("s3://runs")
    assert "Found 1 checkpoint in 1 run" in capsys.readouterr().out
    assert list(snapshot().by_key) == [("a", 1)]
    assert sum(end - start for _, start, end in store.reads) < 50_000


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"checkpoints": f"s3://{KEY}:{SECRET}@runs/a"}, "must look like s3://bucket/prefix"),
        ({"checkpoints": "s3://run*/a"}, "no wildcard in the bucket's name"),
        ({"checkpoints": "s3://other/a"}, "NoSuchBucket"),
        ({"checkpoints": "s3://runs/typo"}, "s3://runs/typo holds: nothing"),
        ({"checkpoints": "gs://runs/a"}, "gs:// paths cannot be read"),
        ({"checkpoints": {"path": "s3://runs/a", "results_in_run": True}}, "nothing is written"),
        ({"checkpoints": {"path": "runs/a", "start": "s3://runs/b"}}, "only a run's checkpoints"),
        ({"references": {"b": "s3://runs/b"}}, "only a run's checkpoints"),
    ],
)
def test_mistakes(project, store, config, message):
    project.save(1)
    project.configure(**config)
    with pytest.raises(UserError, match=message) as error:
        evaluate()
    assert SECRET not in str(error.value) and KEY not in str(error.value)
