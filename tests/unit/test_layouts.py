"""Every trainer's checkpoints: found, proved whole, held and loaded."""

import os
import shutil

import pytest
import torch

from ckpteval.config.project import Project
from ckpteval.control.look import Observer
from ckpteval.formats.arguments import cleaned
from ckpteval.layouts.steps import last_number, numbers_in
from support import savers
from support.inprocess import CONFIG, evaluate, present
from support.models import reference_loss, text_task, tiny_model, tiny_tokenizer
from support.project import one_number

LAYOUTS = [
    pytest.param(name, marks=[pytest.mark.slow] * name.startswith("zero")) for name in savers.SAVERS
]


def configure(project, tasks=None, **source):
    tiny_model().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    source = {"path": "runs", "settle": 0, "model": {"base": "base"}} | source
    project.configure(checkpoints=[source], tasks=tasks or {"t": text_task(project)})


def look():
    loaded = Project.load(CONFIG)
    return Observer(loaded).look(loaded).catalog


def whole_steps():
    return sorted(step for run in look().runs.values() for step in present(run))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_counts_only_once_whole_and_then_gives_the_models_loss(project, layout):
    if layout.startswith("zero"):
        pytest.importorskip("deepspeed", reason="`make test-slow` installs DeepSpeed")
    written = savers.SAVERS[layout](project.root / "runs/a")
    configure(project)
    contents = {file: file.read_bytes() for file in written}
    for file in written:
        if file.name == "latest":
            file.write_bytes(contents[file].replace(b"2", b"1"))
            os.utime(file, (0, 0))
        else:
            file.unlink()
    for file, content in contents.items():
        assert whole_steps() == [1], f"before {file.name}"
        for size in {0, len(content) // 2, len(content) - 2} if file.name != "latest" else {0}:
            file.write_bytes(content[:size])
            assert whole_steps() == [1], f"{file.name} at {size} bytes"
        file.write_bytes(content)

    # Jobs read from the hold, so the whole run may go as soon as it has been seen.
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    expected = pytest.approx(reference_loss(tiny_model()), rel=1e-6)
    assert project.values("t", "loss") == {1: expected, 2: expected}, project.table("status")
    assert project.held() == []


def test_a_sharded_lightning_checkpoint_gives_its_hyperparameters_and_counters(project):
    run = project.root / "runs/a"
    savers.lightning_sharded(run, filename="{epoch}", save_last=True)
    project.write("own.py", "def f(ctx):\n    return {'width': ctx.run_args.get('width', -1)}")
    tasks = {"t": {"type": "python", "function": "own.py:f"}, "own": {"type": "logged"}}
    configure(project, tasks)
    evaluate(before_jobs=lambda: shutil.copytree(run, "kept") and shutil.rmtree(run))
    assert project.values("t", "width") == {1: 32, 2: 32}
    assert project.values("own", "score") == {1: 10, 2: 11}

    # New shards beside the counters of the save before.
    os.utime("kept/checkpoints/last.ckpt/meta.pt", (0, 0))
    configure(project, tasks, path="kept/checkpoints/last.ckpt", settle=1000)
    assert whole_steps() == []


def test_deepspeeds_experts_are_named_as_the_cause(project):
    """The names are those of DeepSpeed 0.20, for four ranks in two expert groups."""
    files = {
        "mp_rank_00_model_states.pt": {"module": {"w": torch.ones(1)}, "dp_world_size": 4},
        "layer_0_expert_0_mp_rank_00_model_states.pt": {"experts.0.w": torch.ones(1)},
        "expp_rank_0_mp_rank_00_optim_states.pt": {"optimizer": None},
        "expp_rank_1_mp_rank_00_optim_states.pt": {"optimizer": None},
    }
    for name, content in files.items():
        torch.save(content, project.write(f"runs/a/global_step1/{name}", ""))
    project.write("runs/a/latest", "global_step1")
    configure(project)
    evaluate()
    assert "DeepSpeed mixture-of-experts" in project.states("t", "reason")[1]


def test_lightnings_aliases_and_twins(project):
    run = project.root / "runs/a"
    savers.lightning(run, save_last=True)
    savers.lightning(run)
    os.symlink("epoch=0-step=1.ckpt", run / "checkpoints/best.ckpt")
    configure(project, {"t": text_task(project), "own": {"type": "logged"}})
    evaluate()
    rows = [row for row in project.table("status") if row["task"] == "t"]
    assert [os.path.basename(row["checkpoint"]) for row in rows] == [
        "epoch=0-step=1-v1.ckpt",
        "epoch=1-step=2-v1.ckpt",
    ]
    assert "step=2.ckpt has the same step" in rows[1]["reason"]
    assert "last.ckpt has the same step" in rows[1]["reason"]
    assert project.values("own", "score") == {1: 10, 2: 11}
    assert project.table("runs") == [{"run": "a", "data": "some/where", "width": "32"}]

    # What is left of step 2 is a file with other bytes but the same weights.
    before = project.stored()
    for twin in run.glob("checkpoints/epoch=1*"):
        twin.unlink()
    configure(project)
    evaluate()
    assert project.states("t") == {1: "done", 2: "done"}
    assert project.stored() == before


@pytest.mark.parametrize(
    ("files", "steps", "epochs"),
    [
        ({"epoch=5.ckpt": {"global_step": 90, "epoch": 6}}, [90], [5]),
        ({"epoch_3.ckpt": {}, "resnet50_epoch10.pt": {}}, [3, 10], [3, 10]),
        ({"epoch=2-step=40-val_loss=0.31.ckpt": {"global_step": 41}}, [40], [2]),
        ({"ckpt.pt": {"iter_num": 250}, "model_bf16.pt": {}}, [250], [None]),
        ({"model_100.pt": {}, "ema_100.pt": {}, "epoch_7.pt": {}}, [100], [None]),
        ({"epoch=4-val_top1=0.75-lr=1.2e-05.ckpt": {"global_step": 50}}, [50], [4]),
        ({"resnet50_epoch1.pt": {}, "resnet50_best.pt": {}, "gpt2.pt": {}}, [1], [1]),
        ({"gpt2_latest.pt": {"step": 5000}, "step_100/gpt2.pt": {}}, [100, 5000], [None, None]),
        ({"snap3.pt": {}, "snap12.pt": {}}, [3, 12], [None, None]),
        ({"model_1.pt": {}, "optimizer.bin": {}, "state.pth": {}}, [1], [None]),
        ({"42/model_7.pt": {}, "42/best.pt": {}}, [7], [None]),
        ({"42/checkpoint-7/pytorch_model.bin": {}, "42/pytorch_model.bin": {}}, [7], [None]),
        ({"step_7/hf/pytorch_model.bin": {}, "step_7/optimizer.pt": {}}, [7], [None]),
        ({"checkpoint-7/pytorch_model.bin": {}, "merged_16bit/pytorch_model.bin": {}}, [7], [None]),
        ({"seed0/ckpt.pt": {"step": torch.tensor(12)}}, [12], [None]),
        ({"checkpoints/300/model.pt": {}, "checkpoints/300/optimizer.pt": {}}, [300], [None]),
    ],
)
def test_steps_and_epochs(project, files, steps, epochs):
    for name, fields in files.items():
        torch.save({"model": {"w": torch.ones(1)}} | fields, project.write(f"runs/a/{name}", ""))
    configure(project)
    (run,) = look().runs.values()
    assert present(run) == steps
    assert [run.checkpoints[step].record.epoch for step in steps] == epochs
    assert "ema" not in run.checkpoints[steps[0]].record.path


def test_a_curve_keeps_to_one_series_of_files(project):
    for name, seed in (("model_1", 0), ("ema_1", 1), ("ema_2", 1)):
        torch.save(tiny_model(seed=seed).state_dict(), project.write(f"runs/a/{name}.pt", ""))
    configure(project)
    evaluate()
    os.remove("runs/a/model_1.pt")
    evaluate()
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(tiny_model()))}
    configure(project, path="runs/a/ema_*.pt")
    evaluate()
    assert project.values("t", "loss")[2] == pytest.approx(reference_loss(tiny_model(seed=1)))


@pytest.mark.parametrize(("layout", "levels"), [("step folders", 2), ("epoch files", 0)])
def test_a_held_file_has_its_runs_files_where_the_original_had_them(project, layout, levels):
    savers.SAVERS[layout](project.root / "runs/a")
    project.write("runs/a/meta.json", '{"size": 3, "github_token": "a-secret"}')
    meta = f"(ctx.checkpoint.parents[{levels}] / 'meta.json').read_text()"
    project.write("beside.py", f"import json\ndef evaluate(ctx):\n    return json.loads({meta})")
    configure(project, {"t": {"type": "python", "function": "beside.py:evaluate"}})
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    assert project.values("t", "size") == {1: 3, 2: 3}


def test_results_in_run_leaves_what_is_in_its_way(project, trained):
    project.write("runs/a/eval-results-2", "a file")
    theirs = project.write("runs/a/eval-results-4/metrics.json", "{}")
    configure(project, results_in_run=True)
    evaluate()
    assert list(project.values("t", "loss")) == [2, 4, 6]
    assert theirs.read_text() == "{}"


def test_a_run_that_goes_by_epochs_keeps_to_them(project):
    def save(name, **fields):
        torch.save(
            {"model": tiny_model().state_dict()} | fields, project.write(f"runs/a/{name}", "")
        )

    save("epoch_1.pt")
    configure(project)
    evaluate()
    save("epoch_2.pt", step=500)
    save("step_900.pt")
    evaluate()
    assert list(project.values("t", "loss")) == [1, 2]
    assert "step_900.pt: it has no epoch" in " ".join(look().warnings)


def test_other_files_are_skipped_and_listed(project):
    savers.SAVERS["step folders"](project.root / "runs/a")
    run = project.root / "runs/a"
    shutil.copy(run / "checkpoints/it_2/hypermod.pt", run)
    project.write("runs/a/train_1.bin", bytes(range(1, 200)))
    torch.save(torch.arange(5), run / "tokens_7.pt")
    torch.save({"sampler": savers.optimizer_of(tiny_model()).state_dict()}, run / "adam_9.pt")
    torch.save({"w": torch.ones(1)}, run / "optimizer_8.pt")
    configure(project)
    assert whole_steps() == [1, 2]
    listing = project.ckpteval("check")
    for name in ("hypermod.pt", "train_1.bin", "tokens_7.pt", "adam_9.pt", "optimizer_8.pt"):
        assert f"skipped runs/a/{name}" in listing


def test_loose_files_are_never_linked(project):
    """A link changes the ctime, by which loops choose the file to resume from."""
    (file,) = savers.SAVERS["epoch files"](project.root / "runs/a")
    configure(project)
    before = file.stat().st_ctime_ns
    evaluate(before_jobs=lambda: None if project.held() else pytest.fail("nothing is held"))
    assert file.stat().st_ctime_ns == before


def test_shards_within_a_trainers_folder(project):
    import torch.distributed.checkpoint as dcp

    savers.trainer(project.root / "runs/a")
    for folder in (project.root / "runs/a").glob("checkpoint-*"):
        (folder / "model.safetensors").unlink()
        saved = {"model": tiny_model().state_dict()}
        dcp.save(saved, checkpoint_id=folder / "pytorch_model_fsdp_0")
        dcp.save({"state": torch.ones(2)}, checkpoint_id=folder / "optimizer_0")
    configure(project, model={})
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    expected = pytest.approx(reference_loss(tiny_model()))
    assert project.values("t", "loss") == {1: expected, 2: expected}


@pytest.mark.parametrize("layout", ["vall-e sft", "trainer"])
def test_results_in_run_only_where_the_trainer_leaves_them_alone(project, layout):
    savers.SAVERS[layout](project.root / "runs/a")
    configure(project, results_in_run=True)
    if layout == "trainer":
        evaluate()
        folder = project.root / "runs/a/eval-results-2"
        assert (folder / "metrics.json").read_text() == (
            project.output / "a/eval-results-2/metrics.json"
        ).read_text()
        assert (folder / "t/samples.jsonl").is_file()
        assert whole_steps() == [1, 2]
    else:
        assert "would take a folder in runs/a/ckpt/ar" in project.ckpteval("check", status=1)


def test_secrets_reach_nothing_under_the_output(project, trained):
    project.write(
        "runs/a/args.yaml",
        "wandb: {key: secret-1, project: p}\nuri: https://me:secret-2@host/db\nlr: 1e-4\n"
        "argv: [--hub_token=secret-3, --password, secret-4]\n"
        "mode: !!python/object/apply:some.Enum [steps]\n",
    )
    project.write("show.py", "def evaluate(ctx):\n    raise ValueError(ctx.run_args)\n")
    configure(project, {"t": {"type": "python", "function": "show.py:evaluate"}})

    def search():
        files = [file for file in project.output.rglob("*") if file.is_file()]
        assert any(file.name == "args.yaml" for file in files)  # a failed checkpoint stays held
        assert [
            f for f in files if b"secret-" in f.read_bytes() or b"hf_secret" in f.read_bytes()
        ] == []

    evaluate(before_jobs=search)
    search()
    assert "'mode': 'steps'" in project.states("t", "reason")[2]
    assert project.table("runs")[0] | {"argv": ""} == {
        "run": "a",
        "argv": "",
        "lr": "0.0001",
        "mode": "steps",
        "uri": "https://host/db",
        "wandb.project": "p",
    }


def test_the_trainers_own_numbers(project):
    savers.train(project.root / "runs/a", steps=3, save_steps=1, logging_steps=2)
    configure(project, {"own": {"type": "logged"}})
    evaluate()
    assert project.states("own") == {1: "done", 2: "done", 3: "done"}
    state = (project.root / "runs/a/checkpoint-2/trainer_state.json").read_text()
    assert list(project.values("own", "loss")) == [2]
    assert f'"loss": {project.values("own", "loss")[2]}' in state


def test_which_names_are_secrets():
    secret = "HF_READ_TOKEN bearer_token private_key db_pwd Authorization slack_webhook_url"
    plain = ["pad_token", "max_new_tokens", "label_key", "pwd", "bot_token", "use_webhook"]
    assert list(cleaned(dict.fromkeys([*secret.split(), *plain], "x")).values) == plain


@pytest.mark.parametrize(
    ("name", "step"),
    [("ckpt_500_seed1.pt", 500), ("seed0", None), ("multiseed_10.pt", 10), ("seed_3/it_7", 7)],
)
def test_a_seed_is_no_step(name, step):
    assert numbers_in(name)[0] == last_number(name) == step


@pytest.mark.parametrize("ending", [".safetensors", "/model.safetensors"])
def test_two_seeds_in_one_folder_form_no_single_curve(project, ending):
    for step, seed in ((100, 1), (100, 2), (200, 2), (200, 1)):
        project.write(f"runs/a/model_{step}_seed{seed}{ending}", one_number(seed))
    project.configure(checkpoints={"path": "runs", "settle": 0}, tasks={"t": {"type": "logged"}})
    evaluate()
    assert ["seed1" in path for path in project.states("t", "checkpoint").values()] == [True] * 2
    assert all("seed2" in reason for reason in project.states("t", "reason").values())


def test_a_weight_file_in_a_folder_of_shards_is_no_checkpoint_of_its_own(project):
    configure(project)
    savers.SAVERS["trainer"](project.root / "runs/a")
    (inner := project.root / "runs/a/step_7/model").mkdir(parents=True)
    (inner / ".metadata").touch()  # its shards have been deleted
    torch.save(tiny_model().state_dict(), inner / "ema.pt")
    assert whole_steps() == [1, 2]
