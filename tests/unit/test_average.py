"""`average`. Each expected loss is that of weights averaged by hand, under plain transformers."""

import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from test_peft_methods import fresh_base, save_base, trained

from ckpteval.core.errors import UserError
from ckpteval.worker.weights import mean
from support.inprocess import evaluate, open_session, run_jobs
from support.models import (
    by_hand,
    reference_loss,
    save_model,
    text_task,
    tiny_model,
    tiny_tokenizer,
)
from support.pretrainers import WRITERS, model_of
from support.project import probe_task
from support.saved import loss_of, save
from support.zero3 import save_as_zero3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def configure(project, last=3, source=None, **more):
    source = {"path": "runs", "settle": 0, "average": {"last": last}} | (source or {})
    project.configure(**({"checkpoints": [source], "tasks": {"t": text_task(project)}} | more))


def probed(project, last=3, source=None, **more):
    configure(project, last, source, tasks={"probe": probe_task()}, **more)


def values(project, run="a-avg3", metric="value", table="metrics"):
    rows = (r for r in project.table(table) if (r["run"], r["metric"]) == (run, metric))
    return {int(row["step"]): float(row["value"]) for row in rows}


def states(project, run="a-avg3", column="state"):
    return {int(row["step"]): row[column] for row in project.table("status") if row["run"] == run}


def held(project):
    return sorted(int(p.name.split("-")[1]) for p in project.output.glob(".ckpteval/hold/a/*/"))


def loss(models):
    return pytest.approx(reference_loss(by_hand(models)), rel=1e-5)


def test_the_loss_and_the_saved_folder(project):
    models = [save_model(f"runs/a/checkpoint-{n}", seed=n, max_shard_size="30KB") for n in range(4)]
    configure(project, source={"tokens_per_step": 10}, primary="t/loss", x_axis="tokens")
    evaluate()
    found = values(project, metric="loss")
    assert found == {2: loss(models[:3]), 3: loss(models[1:])}
    assert len(values(project, "a", "loss")) == 4
    row = project.table("metrics")[-1]
    assert (row["checkpoint"], row["tokens"]) == ("the mean of a at steps 1 2 3", "30")
    assert evaluate() == []
    save("a-avg3@best", "out")
    assert loss_of("out") == min(found.values())


def in_layout(model, layout, folder):
    os.makedirs(folder)
    weights = model.state_dict()
    if layout == "dcp":
        dcp.save({"model": weights}, checkpoint_id=folder)
    elif layout == "zero3":
        save_as_zero3(weights, folder, ranks=2)
    else:
        torch.save({"model": weights}, folder / "model.pt")


@pytest.mark.parametrize("layout", ["dcp", "zero3", "torch"])
def test_bfloat16_is_summed_in_float32_a_block_at_a_time(project, monkeypatch, layout):
    monkeypatch.setattr(mean, "_BLOCK", 100)
    save_base()
    models = [tiny_model(seed=n).bfloat16() for n in range(3)]
    for step, model in enumerate(models):
        in_layout(model, layout, project.root / f"runs/a/global_step{step}")
    configure(project, source={"model": {"base": "base"}})
    for dtype in (torch.float32, torch.bfloat16):
        save("a-avg3@2", str(dtype), str(dtype).removeprefix("torch."))
        expected = {n: each.to(dtype) for n, each in by_hand(models).state_dict().items()}
        torch.testing.assert_close(
            load_file(f"{dtype}/model.safetensors"), expected, rtol=0, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("layout", WRITERS)
def test_each_pretrainers_layout_from_the_hold(project, layout):
    models = [model_of(seed=n) for n in range(3)]
    for step, model in enumerate(models, 1):
        WRITERS[layout](Path("runs/a"), step, model)
    model.config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    configure(project, source={"model": {"base": "base"}, "select": {"latest": 1}, "run": "a"})
    evaluate(before_jobs=lambda: shutil.rmtree("runs/a"))
    assert list(values(project, metric="loss").values()) == [loss(models)]
    save("a-avg3@latest", "out")
    assert loss_of("out") == reference_loss(by_hand(models))


def test_adapters_are_merged_first(project):
    save_base()
    merged = []
    for step in range(3):
        settings = {"target_modules": "all-linear", "modules_to_save": ["norm"], "r": 2 + step}
        trained(fresh_base(), "LORA", settings).save_pretrained(f"runs/a/checkpoint-{step}")
        model = peft.PeftModel.from_pretrained(fresh_base(), f"runs/a/checkpoint-{step}")
        merged.append(model.merge_and_unload())
    project.write(
        "own.py",
        "import transformers\n"
        "def evaluate(ctx):\n"
        "    if ctx.run == 'a':\n        return {'none': 0}\n"
        "    name = 'model.layers.0.mlp.up_proj.weight'\n"
        "    from_files = transformers.AutoModelForCausalLM.from_pretrained(ctx.checkpoint)\n"
        "    files = from_files.state_dict()[name]\n"
        "    return {'files': files.sum(), 'dict': ctx.state_dict[name].sum()}",
    )
    tasks = {"t": text_task(project), "own": {"type": "python", "function": "own.py:evaluate"}}
    configure(project, tasks=tasks, source={"select": {"latest": 1}})
    evaluate()
    assert values(project, metric="loss") == {2: loss(merged)}
    total = by_hand(merged).model.layers[0].mlp.up_proj.weight.sum().item()
    for metric in ("files", "dict"):
        assert values(project, metric=metric) == {2: pytest.approx(total, rel=1e-4)}
    assert values(project, "a", "loss") == {2: loss(merged[2:])}
    save("a-avg3@2", "out")
    assert loss_of("out") == values(project, metric="loss")[2]


@pytest.mark.parametrize("tied", [False, True])
def test_adapters_that_train_the_embeddings_share_their_mean(project, tied):
    save_base(tie_word_embeddings=tied)
    merged = []
    for step in range(3):
        settings = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
        model = trained(fresh_base(), "LORA", settings)
        model.save_pretrained(f"runs/a/checkpoint-{step}")
        merged.append(model.merge_and_unload())
    configure(project)
    save("a-avg3@2", "out")
    weights = [each.state_dict() for each in merged]
    expected = {name: sum(each[name] for each in weights) / 3 for name in weights[0]}
    found = transformers.AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(found, expected)


def test_a_factorys_integer_buffers_are_the_newests(project):
    project.write(
        "net.py",
        "import torch\n"
        "def build(args):\n    return torch.nn.BatchNorm1d(1)\n"
        "def evaluate(ctx):\n"
        "    return {'mean': ctx.model.running_mean[0], 'n': ctx.model.num_batches_tracked}\n",
    )
    os.makedirs("runs/a")
    for step in (1, 2, 6):
        weights = torch.nn.BatchNorm1d(1).state_dict()
        weights |= {
            "running_mean": torch.tensor([1.0 * step]),
            "num_batches_tracked": torch.tensor(step),
        }
        torch.save(weights, f"runs/a/step_{step}.pt")
    tasks = {"own": {"type": "python", "function": "net.py:evaluate"}}
    configure(project, source={"model": {"factory": "net.py:build"}}, tasks=tasks)
    evaluate()
    assert (values(project, metric="mean"), values(project, metric="n")) == ({6: 3}, {6: 6})
    assert "not a transformers model; see pytorch_model.bin" in save("a-avg3@6", "out")[-1]
    assert torch.load("out/pytorch_model.bin")["running_mean"] == 3


def test_the_hold_keeps_what_the_next_average_needs_and_no_more(project):
    probed(project, source={"select": {"every": 2}})
    for step in range(1, 7):
        project.save(step, step**2)
        shutil.rmtree(f"runs/a/checkpoint-{step - 1}", ignore_errors=True)
        evaluate()
        assert held(project) == list(range(max(1, step - 2), step + 1))
    expected = {3: (1 + 4 + 9) / 3, 4: (4 + 9 + 16) / 3, 6: (16 + 25 + 36) / 3}
    assert values(project) == pytest.approx(expected)
    assert project.all_done()
    assert not os.listdir(project.output / ".ckpteval/drafts")


def test_a_queued_job_reads_the_hold(project):
    probed(project)
    for step in (1, 2, 3):
        project.save(step)
    evaluate(before_jobs=lambda: shutil.rmtree("runs/a"))
    assert values(project) == {3: 2}


def test_the_best_average_can_be_saved_after_rotation(project):
    models = {}
    configure(project, 2, primary="t/loss", hold={"keep_best": 1})
    for step, seed in enumerate([1, 2, 3, 3, 3], 1):  # unlike models cancel, which lowers the loss
        models[step] = save_model(f"runs/a/checkpoint-{step}", seed=seed)
        shutil.rmtree(f"runs/a/checkpoint-{step - 1}", ignore_errors=True)
        evaluate()
    found = values(project, "a-avg2", "loss")
    assert (best := min(found, key=found.get)) < 4
    save("a-avg2@best", "out")
    assert loss_of("out") == reference_loss(by_hand([models[best - 1], models[best]]))


def test_the_best_average_is_released_only_on_request(project, capsys):
    settings = {"tasks": {"probe": probe_task() | {"higher_is_better": True}}}
    settings["primary"] = "probe/value"
    configure(project, 2, hold={"keep_best": 1}, **settings)
    for step, value in enumerate([1, 7, 7, 0, 9, 0, 0], 1):
        project.save(step, value)
        shutil.rmtree(f"runs/a/checkpoint-{step - 1}", ignore_errors=True)
        evaluate()
    assert held(project) == [2, 3, 5, 6, 7]
    configure(project, 2, **settings)
    evaluate()
    assert held(project) == [2, 3, 5, 6, 7]
    assert "checkpoint-3" in capsys.readouterr().err
    configure(project, 2, hold={"keep_best": 0}, **settings)
    evaluate()
    assert held(project) == [6, 7]


def test_a_run_that_has_ended_leaves_its_room_to_one_that_goes_on(project):
    probed(project, 2)
    for step in (1, 2):
        for file in project.save(step).iterdir():
            os.utime(file, (step, step))
    evaluate()
    size = sum(file.stat().st_size for file in Path("runs/a/checkpoint-1").iterdir())
    shutil.rmtree("runs/a")
    probed(project, 2, hold={"max_gb": 2.5 * size / 1e9})
    evaluate()
    assert held(project) == [1, 2]
    for step in (1, 2):
        project.save(step, run="b")
    evaluate(before_jobs=lambda: shutil.rmtree("runs/b"))
    assert (values(project, "b"), values(project, "b-avg2")) == ({1: 1, 2: 2}, {2: 1.5})


def test_a_changed_member_outdates_only_its_averages(project):
    probed(project, 2)
    for step in (1, 2, 3, 4):
        project.save(step)
    evaluate()
    project.new_calls()
    os.utime("runs/a/checkpoint-2/model.safetensors")
    evaluate()
    assert project.new_calls() == []
    project.save(1, 11)  # as by a training that starts over and deletes nothing
    evaluate()
    assert (project.new_calls(), list(values(project, "a-avg2"))) == ([1], [3, 4])
    assert "may be of two trainings" in states(project, "a-avg2", "reason")[2]
    probed(project, 2, {"detect_restarts": False})
    evaluate()
    assert project.new_calls() == [2]
    assert values(project, "a-avg2") == {2: 6.5, 3: 2.5, 4: 3.5}


def test_a_touched_member_is_compared_although_another_is_gone(project):
    probed(project, 2, hold={"mode": "none"})
    for step in (1, 2):
        project.save(step)
    evaluate()
    shutil.rmtree("runs/a/checkpoint-1")
    os.utime("runs/a/checkpoint-2/model.safetensors")
    evaluate()
    assert states(project, "a-avg2") == {2: "done"}


def test_a_deleted_member_loses_the_average_and_shifts_none(project):
    probed(project, 2, hold={"mode": "none"})
    for step in (1, 2, 3, 4, 5):
        project.save(step)
    open_session().close()
    shutil.rmtree("runs/a/checkpoint-2")
    evaluate()
    assert values(project, "a-avg2") == {4: 3.5, 5: 4.5}
    assert states(project, "a-avg2")[2] == "lost"
    assert "a@2 was deleted before the average" in states(project, "a-avg2", "reason")[3]
    with pytest.raises(UserError, match="checkpoint-2 is gone"):
        save("a-avg2@3", "out")


def test_two_trainings_are_never_averaged(project):
    probed(project, 2)
    for step in (1, 2, 3):
        project.save(step)
    evaluate()
    shutil.rmtree("runs/a")
    project.save(1, 10)
    evaluate()
    assert states(project, "a-avg2") == {2: "stale", 3: "stale"}
    project.save(2, 20)
    evaluate()
    assert values(project, "a-avg2") == {2: 15}


def test_a_config_without_it_keeps_its_rows_and_its_only_copies(project, capsys):
    probed(project, 2)
    for step in (1, 2):
        project.save(step)
    evaluate()
    shutil.rmtree("runs/a/checkpoint-1")
    project.configure()
    assert evaluate() == []
    assert (values(project, "a-avg2"), held(project)) == ({2: 1.5}, [1])
    assert "does not ask for a-avg2" in capsys.readouterr().err
    probed(project, 2)
    assert evaluate() == []


def test_an_average_is_a_setting_of_its_own(project):
    for seed, run in enumerate("ab"):
        project.write(f"runs/{run}/args.yaml", f"lr: 0.1\nseed: {seed}")
        for step in (1, 2):
            project.save(step, run=run)
    for group_by in (None, "lr"):
        tasks = {"probe": probe_task() | {"higher_is_better": True}}
        configure(project, 2, tasks=tasks, primary="probe/value", group_by=group_by)
        evaluate()
        settings = {
            row["run"]: (row["setting"], row["seeds"]) for row in project.table("leaderboard")
        }
        assert settings["a"] == settings["b"] != settings["a-avg2"] == settings["b-avg2"]
        assert {seeds for _, seeds in settings.values()} == {"2"}


def test_what_cannot_be_averaged(project):
    probed(project, 2)
    project.save(1)
    save_file({"w": torch.zeros(2)}, project.save(2) / "model.safetensors")
    evaluate()
    assert states(project, "a-avg2") == {2: "failed"}
    assert "cannot be averaged" in states(project, "a-avg2", "reason")[2]
    project.save(1, run="a-avg2")
    with pytest.raises(UserError, match=r"checkpoints\[0\].average: there is a run a-avg2 already"):
        evaluate()


def test_a_checkpoint_is_completed_without_a_new_scan(project):
    probed(project, 2)
    for step in (1, 2):
        project.save(step)
    session = open_session()
    run_jobs(session.plan([session.snapshot.by_key["a-avg2", 2]]))
    status = session._observer.look_at(
        session.snapshot, session.snapshot.catalog.runs["a-avg2"], 2, {"probe"}
    )
    session.close()
    assert status.results()["probe"].metrics["value"].value == 1.5
