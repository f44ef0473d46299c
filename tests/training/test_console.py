"""The console's commands, through a real pipe on stdin."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ckpteval.training import Console
from support.loop import Loop
from support.ranks import run_on_two_ranks

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def keyboard(capfd):
    reading, writing = os.pipe()
    before = os.dup(0)
    os.dup2(reading, 0)
    with open(writing, "wb", buffering=0) as pipe:
        yield pipe
    os.dup2(before, 0)
    for descriptor in (before, reading):
        os.close(descriptor)


@pytest.fixture
def typed(keyboard, capfd):
    """Types the lines before the first of ten steps. Returns the loop and what it has said."""

    def run(*lines, **options):
        keyboard.write("".join(f"{line}\n" for line in lines).encode())
        loop = Loop()
        return loop.follow(Console(loop.run, 10, **options)), capfd.readouterr().err

    return run


def manifests():
    found = (json.loads(file.read_text()) for file in Path("runs/a").glob("*/ckpteval.json"))
    return {each["step"]: each for each in found}


def marks():
    return {step: each["evaluate"] for step, each in manifests().items()}


@pytest.mark.parametrize(
    ("lines", "last_step", "saves"),
    [
        ([], 10, {10: False}),
        (["save", " SAVE @ 4 "], 10, {0: False, 4: False, 10: False}),
        (["save@3", "eval@3", "eval@10"], 10, {3: True, 10: True}),
        (["quit"], 0, {}),
        (["quit@4"], 4, {4: False}),
        (["quit nosave@4"], 4, {}),
        (["eval_quit@6"], 6, {6: True}),
        (["quit@4", "event clear"], 10, {10: False}),
    ],
)
def test_saving_and_quitting(typed, lines, last_step, saves):
    loop, _ = typed(*lines)
    with loop.run:
        assert loop.run.step == last_step
    assert marks() == saves


def test_eval_calls_the_loops_function_and_disturbs_nothing(keyboard):
    def evaluate():
        loop.models["body"](torch.randn(4, 2))
        return {"score": torch.tensor(loop.run.step / 2)}

    keyboard.write(b"eval@2\n")
    loop = Loop()
    loop.follow(Console(loop.run, 10, evaluate=evaluate, eval_every=5))
    assert {step: each["metrics"]["score"] for step, each in manifests().items()} == {
        2: 1,
        5: 2.5,
        10: 5,
    }
    assert loop.values() == Loop(enabled=False).until(10).values()


@pytest.mark.parametrize(
    ("line", "options", "step"),
    [
        ("export@3", {}, 3),
        ("save@3", {"export_on_save": True}, 10),
        ("quit nosave@4", {"export_on_quit": True}, 4),
    ],
)
def test_export(typed, line, options, step):
    typed(line, **options)
    assert os.listdir("runs/a/export") == ["model.safetensors"]
    expected = Loop(enabled=False).until(step).models["head"].weight
    assert torch.equal(load_file("runs/a/export/model.safetensors")["head.weight"], expected)


def test_a_schedule_goes_on_from_the_new_learning_rate(typed):
    loop, _ = typed("lr 1e-3@8")
    assert loop.optimizer.param_groups[0]["lr"] == pytest.approx(1e-3 * 0.9**2)


def test_the_loss_scale_and_the_schedule_outlast_a_restart(typed):
    typed("loss_scale 0.25@2", "quit@3", "save@5")
    loop = Loop(resume=True)
    console = Console(loop.run, 6)
    assert console.loss_scale == 0.25
    loop.follow(console)
    assert sorted(marks()) == [3, 5, 6]


@pytest.mark.parametrize("ending", ["quit@4", "quit nosave@4"])
def test_a_command_at_a_step_that_is_saved_already_outlasts_a_restart(keyboard, ending):
    for run, lines in (("whole", "lr 0.01@4\n"), ("a", f"lr 0.01@4\n{ending}\n")):
        keyboard.write(lines.encode())
        loop = Loop(f"runs/{run}", save_every=4)
        loop.follow(Console(loop.run, 8))
    resumed = Loop(resume=True)
    resumed.follow(Console(resumed.run, 8, evaluate=lambda: {"score": 3}, eval_every=8))
    assert resumed.values() == Loop("runs/whole", resume=True).values()
    assert manifests()[8]["metrics"]["score"] == 3


def test_time_events_and_help(typed):
    _, said = typed("time", "time@4", "time to 1,000,000@4", "lr 0.5@20", "event", "help")
    assert "step 0: 0 steps in 0:00:00\n" in said
    assert "s each; step 10 is 0:00:" in said
    assert "step 1000000 is " in said
    assert "scheduled: time@4, time to 1,000,000@4, lr 0.5@20" in said
    assert "loss_scale NUMBER" in said


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("svae", 'did you mean "save"'),
        ("lr", "write it as: lr NUMBER"),
        ("lr fast@3", '"fast" is not a number'),
        ("loss_scale nan", "not a number"),
        ("quit@soon", '"soon" is not a step'),
        ("time to never", "not a step"),
        ("@", "no such command"),
        ("\x00\x1b[A", "no such command"),
    ],
)
def test_a_bad_command_is_reported_and_training_goes_on(typed, line, complaint):
    loop, said = typed(line)
    assert complaint in said
    assert loop.values() == Loop(enabled=False).until(10).values()


def test_an_evaluation_that_fails_does_not_end_training(typed):
    loop, said = typed("eval@2", evaluate=lambda: 1 / 0)
    assert "ZeroDivisionError" in said
    assert (loop.run.step, marks()) == (10, {2: True, 10: False})


def test_typing_between_steps_and_closing_stdin(keyboard, capfd):
    loop = Loop()
    console = Console(loop.run)
    for keys in (b"", b"sa", b"", b"ve\nsave@1\n\xff\n", b"quit@7"):
        keyboard.write(keys)
        assert console.poll()
        loop.step()
    keyboard.close()
    loop.follow(console)
    assert sorted(marks()) == [3, 7]
    assert "step 1 is past" in capfd.readouterr().err


def test_the_control_file_is_obeyed_once(project):
    project.write("runs/a/control", "quit@2\r\n")
    for last_step in (2, 5):
        loop = Loop(resume=True)
        assert loop.follow(Console(loop.run, 5, stdin=False)).run.step == last_step


def test_two_ranks_act_at_one_step(project):
    project.write("again", "lr 0.5@2")
    run_on_two_ranks(
        "-m", "support.loop", typed=(b"lr 0.5@2\neval@3\nnonsense\nquit@5\n", b"quit\n")
    )
    (rates, evaluated, same), other = (json.loads(Path(f"rank{r}.json").read_text()) for r in "01")
    assert list(rates.values()) == pytest.approx([0.1, 0.09, 0.5, 0.45, 0.405])
    assert other == [rates, [], True]
    assert (evaluated, same) == ([3], True)
    assert marks() == {3: True, 5: False, 8: False}
