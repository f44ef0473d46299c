"""Distributed checkpoints in a bucket are downloaded without their optimizer state."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from ckpteval.checkpoints import downloads
from ckpteval.core import s3
from support.buckets import (
    DOWN,
    evaluate_in_batches,
    everything,
)
from support.inprocess import evaluate, open_session
from support.models import reference_loss, text_task, tiny_model, tiny_tokenizer
from support.saved import loss_of, save

pytest.importorskip("botocore")


def save_with_adam(folder, files=1):
    """Save a model after one step, as FSDP does. Return it, and where each value lies."""
    model = tiny_model()
    adam = torch.optim.Adam(model.parameters())
    model(ids := torch.arange(8)[None], labels=ids).loss.backward()
    adam.step()
    weights, moments = get_state_dict(model, adam)
    state = {"optim": moments, "model": weights}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=files), no_dist=True)
    for each in (model.config, tiny_tokenizer()):
        each.save_pretrained("base")
    pieces = dcp.FileSystemReader(folder).read_metadata().storage_data
    return model.eval(), {
        index.fqn: (where.relative_path, where.offset, where.offset + where.length)
        for index, where in pieces.items()
    }


def configure_shards(project, model=None, tasks=None, **more):
    source = {"path": "s3://runs/a", "settle": 0, "model": {"base": "base"} | (model or {})}
    project.configure(checkpoints=source, tasks={"t": text_task(project)} | (tasks or {}), **more)


@pytest.mark.parametrize("files", [1, 3])
def test_the_optimizer_state_within_shards_is_not_downloaded(project, store, files, monkeypatch):
    monkeypatch.setattr(downloads, "RANGE", 4096)
    model, pieces = save_with_adam("runs/a/step_1", files)
    moments = [piece for name, piece in pieces.items() if ".state." in name]
    size = sum(each.stat().st_size for each in Path("runs/a/step_1").iterdir())
    wanted = size - sum(end - start for _, start, end in moments)
    assert wanted < size / 2
    configure_shards(project, hold={"max_gb": (wanted + 1) / 1e9})
    evaluate()

    store.reads, store.refuse = [], lambda asked: len(store.reads) > 30 and DOWN
    assert evaluate_in_batches() == []
    before, store.reads, store.refuse = store.reads, [], lambda asked: None
    assert evaluate_in_batches() == [[1]]
    assert sum(end - start for _, start, end in {*before, *store.reads}) == wanted
    assert len({*before} & {*store.reads}) <= 2 * s3.CONNECTIONS
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(model))}

    save("a@1", "saved")
    assert loss_of("saved") == pytest.approx(reference_loss(model))


def test_shards_without_their_optimizer_state_outlive_the_bucket_and_new_times(project, store):
    model, _ = save_with_adam("runs/a/step_1")
    configure_shards(project, hold={"keep_best": 1}, primary="t/loss")
    evaluate_in_batches()
    (shard,) = project.output.rglob("*.distcp")
    weights = {"model": tiny_model().state_dict()}
    dcp.load(weights, checkpoint_id=shard.parent, no_dist=True)
    torch.testing.assert_close(weights["model"], model.state_dict())
    moment = {"optim": {"state": {"model.norm.weight": {"exp_avg": model.model.norm.weight + 0}}}}
    dcp.load(moment, checkpoint_id="runs/a/step_1", no_dist=True)
    with pytest.raises(dcp.CheckpointException):  # and never zeros
        dcp.load(moment, checkpoint_id=shard.parent, no_dist=True)

    shutil.rmtree("runs/a/step_1")
    project.write("runs/a/.keep", "")
    os.utime(shard, (1, 1))
    project.configure(
        checkpoints={"path": "s3://runs/a", "model": {"base": "base"}},
        tasks={"t": text_task(project), "later": text_task(project) | {"max_length": 16}},
    )
    evaluate_in_batches()
    assert project.all_done() and project.values("later", "loss")


@pytest.mark.parametrize(
    "own_code",
    [
        {"model": {"convert": ["python", "own.py", "{{ checkpoint }}", "{{ out }}"]}},
        {"model": {"factory": "own.py:run"}},
        {"tasks": {"own": {"type": "python", "function": "own.py:run"}}},
        {
            "tasks": {
                "own": {"type": "command", "command": ["python", "own.py", "{{ metrics_file }}"]}
            }
        },
    ],
)
def test_users_code_gets_whole_shards_even_if_the_hold_has_sparse_ones(project, store, own_code):
    save_with_adam("runs/a/step_1")
    whole = Path("runs/a/step_1/__0_0.distcp").read_bytes()
    project.write("own.py", "def run(ctx): ...")
    for settings in ({}, own_code):
        configure_shards(project, **settings)
        with contextlib.closing(open_session()) as session:
            session.download(everything)
            held = session.hold.folder(("a", 1)) / "__0_0.distcp"
            assert (held.read_bytes() == whole) == bool(settings)
