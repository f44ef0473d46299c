"""Saving and resuming a hand-written loop, and what the pipeline makes of its checkpoints."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import yaml

from ckpteval.config.project import Project
from ckpteval.control.look import look
from ckpteval.training import Checkpointer, CheckpointError, Console
from ckpteval.training.randomness import random_state, set_random_state
from support.inprocess import CONFIG, evaluate, incomplete, present
from support.loop import Loop
from support.models import reference_loss, save_model, text_task, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("project")


def saved(run="runs/a"):
    return sorted(int(path.name.split("-")[1]) for path in Path(run).glob("checkpoint-*"))


def test_resuming_is_bit_identical_to_an_unbroken_run():
    unbroken = Loop("runs/whole").until(12)
    Loop(save_every=2).until(5)
    os.utime("runs/a/checkpoint-2", (2e9, 2e9))
    resumed = Loop(seed=1, resume=True)
    assert (resumed.run.step, resumed.run.epoch, resumed.run.position) == (5, 1.25, 40)
    resumed.until(9)
    assert (
        Loop(seed=2, resume="runs/a/checkpoint-9/model.safetensors").until(12).values()
        == unbroken.values()
    )
    assert resumed.values() != unbroken.values()


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"save_every": 3}, [3, 6, 9, 11]),
        ({"save_every": 3, "keep": 2}, [9, 11]),
        ({"save_every": 0}, [11]),
        ({"save_every": 3, "enabled": False}, []),
    ],
)
def test_what_is_kept(options, steps):
    Loop(**options).until(11)
    assert saved() == steps
    assert Path("runs").exists() == bool(steps)


def test_nothing_is_saved_after_an_error():
    loop = Loop()
    with pytest.raises(ZeroDivisionError), loop.run:
        loop.step()
        print(1 / 0)
    assert saved() == []


def test_a_new_run_from_a_checkpoints_weights():
    first = Loop().until(3)
    second = Loop("runs/b", seed=1, init_from="runs/a/checkpoint-3", resume=True)
    assert second.values() == first.values()
    assert (second.run.step, second.optimizer.state) == (0, {})


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({}, "already has checkpoints, up to step 4.*resume that run"),
        ({"init_from": "runs/a/checkpoint-2"}, "already has checkpoints"),
        ({"folder": "runs/b", "resume": "runs/a/checkpoint-4"}, "not a checkpoint of.*init_from"),
        ({"resume": "runs/a/checkpoint-2"}, "not the last.*move the later ones"),
        ({"resume": "runs/a/checkpoint-7"}, "does not exist"),
        ({"resume": True, "width": 5}, r"7 wrongly shaped keys \(body.0.bias"),
        ({"resume": True, "args": {"lr": 2, "steps": 9}}, "lr was 1 and is 2\n.*may_change"),
    ],
)
def test_refusals(options, refusal):
    Loop(save_every=2, args={"lr": 1, "steps": 4}).until(4)
    with pytest.raises(CheckpointError, match=f"(?s){refusal}"):
        Loop(**options)
    assert saved() == [2, 4]
    assert Loop(resume=True, args={"lr": 2, "steps": 9}, may_change=["lr"]).run.step == 4


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "ckpteval.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda f: f.write_bytes(b"x" * f.stat().st_size)])
def test_a_checkpoint_that_cannot_be_loaded_is_an_error(name, damage):
    Loop(save_every=2).until(4)
    damage(Path("runs/a/checkpoint-4", name))
    with pytest.raises(CheckpointError, match=r"(?s)checkpoint-4.*move it away"):
        Loop(resume=True)


def test_state_that_could_not_be_resumed_is_refused_at_the_first_save():
    loop = Loop()
    loop.run.position = argparse.Namespace()
    with pytest.raises(CheckpointError, match=r"argparse\.Namespace"):
        loop.run.save()
    assert os.listdir("runs/a") == []


def test_a_schedule_written_with_numpy_resumes():
    def loop(**options):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 0.5)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, np.cos)
        args = {"lr": np.float64(0.5), "wandb": argparse.Namespace(key="a-secret"), "o": object()}
        return Checkpointer("runs/a", model, optimizer, scheduler, args=args, **options)

    loop(resume=None, save_every=1).advance()
    assert loop(resume=True).step == 1
    assert "a-secret" not in Path("runs/a/args.yaml").read_text()


def test_trained_weights_that_an_adapter_would_leave_out_are_refused():
    model = with_lora()
    model.get_base_model().model.norm.weight.requires_grad = True
    with pytest.raises(CheckpointError, match=r"(?s)norm\.weight.*modules_to_save"):
        Checkpointer("runs/a", model)


def test_arguments_are_saved_without_secrets():
    Loop(args=argparse.Namespace(lr=1e-4, data=Path("x"), hub_token="a-secret")).until(1)
    assert yaml.safe_load(Path("runs/a/args.yaml").read_text()) == {"lr": 1e-4, "data": "x"}
    assert not any(b"a-secret" in f.read_bytes() for f in Path("runs").rglob("*") if f.is_file())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_point_of_a_save_leaves_only_whole_checkpoints(project):
    """The child kills itself at its n-th call of the operating system's files, for every n."""
    expected, seen = {step: Loop(enabled=False).until(step).values() for step in (2, 3)}, set()
    loop, state = Loop(save_every=1, keep=2).until(2), random_state()
    os.rename("runs/a", "before")
    project.configure(checkpoints={"path": "runs/a", "settle": 0})
    for point in range(1, 1000):
        shutil.copytree("before", "runs/a")
        if (child := os.fork()) == 0:
            set_random_state(state)
            calls = iter(range(point - 1, -1, -1))

            def count(frame, event, function, calls=calls):
                by_files = getattr(function, "__module__", None) in ("posix", "_io", "io")
                if event == "c_call" and by_files and function is not os.fspath and not next(calls):
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                sys.setprofile(count)
                loop.step()
            finally:
                sys.setprofile(None)
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        steps = saved()
        seen.add(tuple(steps))
        loaded = Project.load(CONFIG)
        (run,) = look(loaded).catalog.runs.values()
        assert (present(run), incomplete(run)) == (steps, {})
        assert Loop(resume=True).values() == expected[steps[-1]]
        assert not list(Path("runs/a").glob(".*"))
        os.rename("runs/a", f"killed-{point}")
        shutil.rmtree(project.output, ignore_errors=True)
        if status == 0:
            break
    assert seen == {(1, 2), (1, 2, 3), (2, 3)} and point > 20


def train(model, steps, **options):
    optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], 0.01)
    with Checkpointer("runs/a", model, optimizer, tokenizer=tiny_tokenizer(), **options) as run:
        while run.step < steps:
            ids = torch.randint(300, (2, 8))
            optimizer.zero_grad()
            (loss := model.train()(input_ids=ids, labels=ids).loss).backward()
            optimizer.step()
            run.advance({"loss": loss})
    return run


def with_lora():
    model = tiny_model()
    model.name_or_path = "base"
    return peft.get_peft_model(model, peft.LoraConfig())


def with_frozen_layers():
    model = tiny_model()
    model.model.layers.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("build", "weights"),
    [
        (lambda: tiny_model(tie_word_embeddings=True), "all"),
        (with_lora, "trainable"),
        (with_lora, "merged"),
        (with_frozen_layers, "trainable"),
    ],
)
def test_the_pipeline_reads_what_is_saved(project, build, weights):
    save_model("base")
    train(unbroken := build(), 4, enabled=False)
    train(build(), 2, weights=weights)
    run = train(model := build(), 4, weights=weights, resume=True)
    assert all(map(torch.equal, model.parameters(), unbroken.parameters()))
    files = {file.name: file.stat().st_size for file in Path("runs/a/checkpoint-4").iterdir()}
    size = files.get("model.safetensors") or files["adapter_model.safetensors"]
    assert (size < 0.8 * os.path.getsize("base/model.safetensors")) == (weights == "trainable")
    project.write(
        "build.py",
        "from test_checkpointer import *\ndef build(args):\n    return with_frozen_layers()\n",
    )
    source = {
        "path": "runs",
        "model": {"factory": "build.py:build"} if build is with_frozen_layers else {},
    }
    project.configure(
        checkpoints=source, tasks={"t": text_task(project), "own": {"type": "logged"}}
    )
    assert run.results() == {}
    evaluate()
    assert run.results()[4]["t/loss"] == pytest.approx(reference_loss(model), rel=1e-5)
    assert run.results()[4]["own/loss"] == run.metrics["loss"].item()


def test_a_marked_checkpoint_is_evaluated_whatever_the_selection(project):
    loop = Loop(save_every=1)
    project.write("runs/a/control", "eval@3\nexport@4")
    loop.follow(Console(loop.run, 8, eval_every=7, stdin=False))
    project.configure(
        checkpoints={"path": "runs", "select": {"every": 5}}, tasks={"own": {"type": "logged"}}
    )
    evaluate()
    assert project.states("own") == {3: "done", 5: "done", 7: "done"}


def test_importing_it_pulls_in_neither_snakemake_nor_transformers(project):
    code = "import sys, ckpteval.training\n"
    code += "assert not {'snakemake', 'transformers'} & {*sys.modules}"
    project.command(sys.executable, "-c", code)


def test_the_grok_demos_checkpoints_work_with_the_arithmetic_task(project):
    from ckpteval.demo.grok import train

    project.write("runs/a/control", "eval@3")
    train(Path("runs/a"), steps=4, save_every=2, keep=None, resume=False)
    train(Path("runs/a"), steps=6, save_every=2, keep=None, resume=True)
    assert saved() == [2, 3, 4, 6]
    source = {"path": "runs", "select": {"steps": 3}}
    project.configure(
        checkpoints=source, tasks={"t": {"type": "arithmetic"}, "own": {"type": "logged"}}
    )
    evaluate()
    for metric in ("loss", "acc"):
        assert project.values("t", metric)[3] == pytest.approx(
            project.values("own", f"val_{metric}")[3], abs=1e-4
        )
