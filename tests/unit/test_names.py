"""Steps from the names that trainers give, and what is said of those that give none."""

import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpteval.core.errors import UserError
from ckpteval.layouts.steps import parse_names
from support.inprocess import evaluate, open_session, present
from support.project import one_number

READ = "def f(ctx):\n    return {'w': ctx.state_dict['w'].item()}"


def save(project, *names, **own):
    """In this order, each holding its number in the order of all saves."""
    for name in names:
        project.saves = number = getattr(project, "saves", 0) + 1
        path = project.write(f"runs/a/{name}", one_number(number))
        if not name.endswith(".safetensors"):
            torch.save({"model": {"w": torch.tensor([float(number)])}} | own, path)
        os.utime(path, (1e9 + number,) * 2)


def configure(project, **source):
    project.write("read.py", READ)
    task = {"type": "python", "function": "read.py:f"}
    project.configure(checkpoints=[{"path": "runs"} | source], tasks={"t": task})


def look(project, **source):
    """The name that each step has, and the warnings."""
    configure(project, **source)
    found = open_session(read_only=True).snapshot
    run = found.catalog.runs["a"]
    names = {
        step: os.path.relpath(run.checkpoints[step].record.path, "runs/a") for step in present(run)
    }
    return names, "\n".join(found.warnings)


CLEAR = [
    ("step_{}/model.safetensors", ["500", "1k", "1.5k", "1M"], [500, 1000, 1500, 10**6]),
    ("step_{}/net.pt", ["1k", "2K"], [1000, 2000]),
    ("model_{}.pt", ["2k"], [2000]),
    ("model_{}.pt", ["500k", "1M", "1.5M"], [500_000, 10**6, 1_500_000]),
    ("ckpt_{}.pt", ["1B", "2B"], [10**9, 2 * 10**9]),
    ("step_{}.pt", ["1e3", "2,000"], [1000, 2000]),
    ("llama_32k_7b_{}.pt", ["10", "20"], [10, 20]),
    ("gpt_124M_{}.pt", ["100"], [100]),
    ("model_epoch_{}.pt", ["1_acc_91"], [1]),
    ("model_epoch_{}.pt", ["1_acc_91", "2_acc_89", "3_acc_91"], [1, 2, 3]),
    ("model_epoch_{}.pt", ["1_91", "2_93", "3_94"], [1, 2, 3]),
    ("model_epoch_{}.pt", ["1_kappa_812", "2_kappa_901"], [1, 2]),
    ("Epoch{}.pth", ["1_top1_75", "2_top1_76"], [1, 2]),
    ("model_epoch{}.pt", ["1_20260101", "2_20260101", "3_20260102"], [1, 2, 3]),
    ("model_epoch{}.pt", ["1_2026-01-01_23-50-07", "2_2026-01-02_00-10-09"], [1, 2]),
    ("model_epoch{}.pt", ["1_1767225601", "2_1767229977"], [1, 2]),
    ("model_{}.pt", ["100_20260101_235007", "200_20260102_001009"], [100, 200]),
    ("ckpt_{}.pt", ["100_epoch_1"], [100]),
    ("ckpt_{}.pt", ["100_epoch_1", "200_epoch_1", "300_epoch_2"], [100, 200, 300]),
    ("net_{}.pt", ["100_epoch_1", "200_epoch_2"], [100, 200]),
    ("run_2_epoch{}.pt", ["3", "4"], [3, 4]),
    ("epoch_{}.pt", ["1_50", "2_100"], [50, 100]),
    ("epoch_{}.pt", ["1_batch_900", "2_batch_300"], [1, 2]),
    ("epoch_{}.pt", ["1_step_100", "2_step_100", "3_step_100"], [1, 2, 3]),
    ("model_{}_256.pt", ["1000", "2000"], [1000, 2000]),
    ("model_{}.pt", ["1000_93", "2000_91", "3000_95"], [1000, 2000, 3000]),
    ("model_{}_v2.pt", ["1000"], [1000]),
    ("model_{}_rank0.pt", ["5", "6"], [5, 6]),
    ("model_{}.pt", ["5_loss_0.31", "6_loss_0.2"], [5, 6]),
    ("ep0-ba{}-rank0.pt", ["100", "200"], [100, 200]),
    ("warmup_steps_50_step_{}.pt", ["100"], [100]),
    ("sft_steps1000_{}.pt", ["5", "10"], [5, 10]),
    ("rl_model_{}_steps.pt", ["100", "200"], [100, 200]),
    ("reward_{}.pt", ["100", "200"], [100, 200]),
    ("agent_{}.pt", ["100_reward_57", "200_reward_91"], [100, 200]),
    ("epoch1step_{}.pt", ["100", "200"], [100, 200]),
    ("modelStep{}.pt", ["100", "200"], [100, 200]),
    ("step_{}.pt", ["20260101"], [20260101]),
    ("ppo_{}.pt", ["1499996160", "1500004352"], [1499996160, 1500004352]),
    ("model_v_{}.pt", ["100"], [100]),
    ("model_v_{}.pt", ["7", "14"], [7, 14]),
    ("model_v{}.pt", ["1", "2"], [1, 2]),
    ("part_{}.pt", ["3", "4"], [3, 4]),
    ("version_{}/model.safetensors", ["100", "200"], [100, 200]),
    ("vit_mae_{}.pth", ["10", "20"], [10, 20]),
    ("softmax_iter_{}.pt", ["3"], [3]),
    ("epoch_{}.pt", ["1_total_steps_70", "2_total_steps_150"], [70, 150]),
    ("gemma-2b-it-4bit-{}.pt", ["100", "200"], [100, 200]),
    ("gemma_it_512_{}.pt", ["100", "200"], [100, 200]),
    ("llama-it-7b-step{}.pt", ["100"], [100]),
    ("checkpoint-{}-bitfit/model.safetensors", ["100"], [100]),
    ("model_epoch_{}.pt", ["3_samples_1000", "4_samples_1500"], [1000, 1500]),
    ("ep{}_iter100.pt", ["1", "2"], [1, 2]),
    ("best_model_{}.pt", ["12_val_acc=0.91", "13_val_acc=0.92"], [12, 13]),
    ("global_step_{}/actor/huggingface/model.safetensors", ["10", "20"], [10, 20]),
    ("checkpoints/step_{}/policy/weights/hf/model.safetensors", ["10"], [10]),
]


@pytest.mark.parametrize(("pattern", "numbers", "steps"), CLEAR)
def test_every_file_gets_its_step(project, pattern, numbers, steps):
    save(project, *map(pattern.format, numbers))
    names, warnings = look(project)
    assert (sorted(names), warnings) == (steps, "")
    assert all(number in names[step] for number, step in zip(numbers, steps, strict=True))


@pytest.mark.parametrize(
    ("names", "steps", "key", "stated"),
    [
        (["net_1500_3.pt", "net_3000_4.pt"], [1500, 3000], r"_(\d)\.", [3, 4]),
        (["checkpoint_3_1500.pt", "checkpoint_4_2000.pt"], [1500, 2000], r"_(\d)_", [3, 4]),
        (["unet_mse_100.pt", "unet_mse_200.pt"], [100, 200], r"_(\d)", [1, 2]),
        (["unet_mse_100.pt"], [100], r"_(\d)", [1]),
        (["model_1000_256.pt"], [256], r"l_(\d+)", [1000]),
        (["a_20260101.pt", "a_20260102.pt"], [20260101, 20260102], r"(\d\d)\.", [1, 2]),
    ],
)
def test_an_unclear_step_is_said_and_the_key_settles_it(project, names, steps, key, stated):
    save(project, *names)
    found, warnings = look(project)
    assert sorted(found) == steps
    assert f"{names[0]} as step {steps[0]}" in warnings and "set `step`" in warnings
    assert look(project, step=key) == (dict(zip(stated, names, strict=True)), "")


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [("model_acc_{}.pt", [90, 95]), ("net_acc_{}.pt", [9123, 9201]), ("net_fold_{}.pt", [1, 2])],
)
def test_a_score_or_a_fold_that_rises_is_no_step(project, pattern, numbers):
    save(project, *map(pattern.format, numbers))
    with pytest.raises(UserError, match="no step in its name"):
        look(project)


def test_epochs_among_steps_are_pointed_out(project):
    """These are fairseq's names."""
    save(project, "checkpoint_1_500.pt", "checkpoint_1_1000.pt", "checkpoint1.pt")
    assert "took checkpoint1.pt as step 1, but" in look(project)[1]


@settings(max_examples=60)
@given(
    every=st.sampled_from([7, 50, 1000]),
    scores=st.lists(st.integers(1, 99), min_size=3, max_size=6),
    fields=st.permutations(["{step}", "acc_{score}", "2026-03-0{n}", "512", "seed3"]),
)
def test_the_step_is_found_wherever_it_stands(every, scores, fields):
    pattern = f"net_{'_x_'.join(fields)}.pt"
    steps = {
        pattern.format(step=every * n, score=s, n=n): every * n for n, s in enumerate(scores, 1)
    }
    assert {name: each.step for name, each in parse_names(steps).items()} == steps


@pytest.mark.parametrize(
    "pair",
    [
        ("step={}.ckpt", "step={}-EMA.ckpt"),
        ("checkpoint-{}/model.safetensors", "checkpoint-{}-ema/model.safetensors"),
        ("checkpoint-{}/model.safetensors", "ema-checkpoint-{}/model.safetensors"),
        ("net_{}.pt", "modelEMA_{}.pt"),
        ("schema_{}.pt", "model_swa_{}.pt"),
        ("step_{}/net/model.safetensors", "step_{}/ema/model.safetensors"),
    ],
)
def test_raw_weights_come_before_averaged_ones(project, pair):
    raw, averaged = pair
    save(project, averaged.format(10))
    configure(project)
    evaluate()
    save(project, raw.format(20), averaged.format(20), averaged.format(30))
    evaluate()
    assert project.values("t", "w") == {20: 2}
    assert "has averaged weights" in project.states("t", "reason")[10]
    assert averaged.format(30).removesuffix("/model.safetensors") in look(project)[1]


def test_the_actor_comes_before_the_critic(project):
    save(
        project, *(f"global_step_10/{n}/huggingface/model.safetensors" for n in ("actor", "critic"))
    )
    save(project, "global_step_10/actor/model_world_size_2_rank_1.pt")
    assert look(project)[0] == {10: "global_step_10/actor/huggingface"}


def test_a_number_in_the_models_name_yields_to_the_files_own_step(project):
    configure(project)
    for step in (1, 2, 5):
        save(project, "resnet_50.pt", step=step)
        evaluate()
    assert project.values("t", "w") == {1: 1, 2: 2, 5: 3}
    project.write("runs/a/resnet_50.pt", "")
    evaluate()
    assert list(project.states("t")) == [1, 2, 5]


def test_a_deletion_changes_no_reading(project):
    save(project, "model_1000_256.pt", "model_2000_256.pt")
    configure(project)
    evaluate()
    os.remove("runs/a/model_1000_256.pt")
    evaluate()
    assert project.values("t", "w") == {1000: 1, 2000: 2}


def test_a_step_that_a_later_name_disproves_leaves_the_curve(project):
    save(project, "model_1000_256.pt")
    configure(project)
    evaluate()
    save(project, "model_2000_256.pt")
    for _ in range(2):
        evaluate()
        assert project.values("t", "w") == {1000: 1, 2000: 2}
        assert project.states("t")[256] == "stale"
        assert "now gives step 1000" in project.states("t", "reason")[256]
    assert len(project.stored()) == 3


def test_held_checkpoints_follow_their_new_steps(project):
    """Each new step is the old one of another checkpoint."""
    save(project, *(f"net_{n}_{n + 1}/model.safetensors" for n in (1, 2, 3)))
    configure(project, step=r"net_(\d+)")
    open_session().close()
    shutil.rmtree("runs")
    configure(project, step=r"_(\d+)$")
    open_session().close()
    evaluate()
    assert project.values("t", "w") == {2: 1, 3: 2, 4: 3}
    assert set(project.states("t").values()) == {"done"}
    assert project.held() == []


def test_a_run_names_whatever_looks_like_a_checkpoint_and_gets_no_row(project):
    project.save(1)
    save(project, "final/model.safetensors", "best.pt", "model.safetensors")
    missed = ["b/global_step_10/actor/unknown_rank_0.pt", "c/weights.01.h5"]
    ordinary = ["a/checkpoint-1/onnx/model.onnx", "a/optimizer.pt", "a/logs/123/out.txt"]
    for name in (*missed, *ordinary, "d/step_5/left_out.pt"):
        project.write(f"runs/{name}", json.dumps(name))
    project.configure(checkpoints=[{"path": "runs", "exclude": "left_out.pt"}])
    said = " ".join(project.run().split())
    for name in ("a/final", "a/best.pt", "b/global_step_10", "c/weights.01.h5", "a: the model in"):
        assert f"runs/{name}" in said
    assert not [name for name in ("onnx", "optimizer", "logs/123", "step_5") if name in said]
    assert project.values() == {1: 1}
