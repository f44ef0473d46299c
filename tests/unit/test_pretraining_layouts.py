"""The pretraining trainers' checkpoints: found, proved whole, held, and left behind by rotation."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from ckpteval.config.project import Project
from ckpteval.control.look import Observer
from ckpteval.control.starter import init
from ckpteval.layouts import LAYOUTS
from support import pretrainers
from support.inprocess import CONFIG, evaluate, incomplete, present
from support.models import reference_loss, text_task, tiny_tokenizer
from support.pretrainers import TOKENS_PER_STEP, WRITERS, model_of, write

RUN = Path("runs/a")
WITHOUT_TOKENS = ("torchtitan", "verl", "torchtune")


def configure(project, tasks=None, **source):
    model_of().config.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    source = {"path": "runs", "settle": 0, "model": {"base": "base"}} | source
    project.configure(checkpoints=[source], tasks=tasks or {"t": text_task(project)})


def look():
    loaded = Project.load(CONFIG)
    return Observer(loaded).look(loaded).catalog


def only_run():
    (run,) = look().runs.values()
    return run


@pytest.mark.parametrize("layout", WRITERS)
def test_a_save_counts_only_once_whole_and_then_outlives_its_run(project, layout):
    models = {10: model_of(seed=1), 20: model_of(seed=2)}
    written = [WRITERS[layout](RUN, step, model) for step, model in models.items()][-1]
    configure(project)
    contents = {file: file.read_bytes() for file in written}
    for file in written:
        file.write_text("10") if file.name.startswith("latest") else file.unlink()
    for file, content in contents.items():
        assert present(only_run()) == [10], f"before {file.name}"
        for size in (0, len(content) // 2, len(content) - 2) if len(content) > 2 else (0,):
            file.write_bytes(content[:size])
            assert present(only_run()) == [10], f"{file.name} at {size} bytes"
        file.write_bytes(content)
    assert look().warnings == ()
    tokens = {step: each.tokens for step, each in only_run().checkpoints.items()}
    assert tokens == {s: None if layout in WITHOUT_TOKENS else s * TOKENS_PER_STEP for s in models}

    def rotate():
        assert not [name for name in project.held() if "optim_world" in name]
        shutil.rmtree("runs")

    evaluate(before_jobs=rotate)
    expected = {s: pytest.approx(reference_loss(m), rel=1e-6) for s, m in models.items()}
    assert project.values("t", "loss") == expected, project.table("status")
    assert project.held() == []


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("layout", WRITERS)
def test_what_rotation_leaves_at_any_moment_is_no_other_checkpoint(project, layout, backwards):
    model = model_of(num_hidden_layers=2)
    oldest, _ = (WRITERS[layout](RUN, step, model) for step in (10, 20))
    configure(project, {"t": {"type": "logged"}}, settle=1000)
    evaluate()
    stored = project.stored()
    for file in sorted(oldest, reverse=backwards):
        if not file.name.startswith("latest"):
            file.unlink()
            run = only_run()
            assert list(run.checkpoints) == [10, 20]
            assert run.checkpoints[10].record.layout == run.checkpoints[20].record.layout, file
    assert evaluate() == []
    assert project.states("t") == {10: "done", 20: "done"}
    assert project.stored() == stored


def test_verls_other_files_are_no_checkpoints(project):
    for step in (10, 20):
        pretrainers.verl(RUN, step, model_of())
        shutil.copytree(RUN / f"global_step_{step}/actor", RUN / f"global_step_{step}/critic")
    shutil.rmtree(RUN / "global_step_10/actor")
    configure(project)
    assert [each.record.path for each in look().checkpoints()] == ["runs/a/global_step_20/actor"]
    assert (look().warnings, look().skipped) == ((), {})


def test_verls_whole_model_and_its_tokenizer_are_used_where_it_saves_them(project):
    for step in (10, 20):
        pretrainers.verl(RUN, step, model_of())
        tiny_tokenizer().save_pretrained(RUN / f"global_step_{step}/actor/huggingface")
    model_of(seed=1).save_pretrained(RUN / "global_step_20/actor/huggingface")
    configure(project, model={})
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    losses = {10: reference_loss(model_of()), 20: reference_loss(model_of(seed=1))}
    assert project.values("t", "loss") == pytest.approx(losses)


def test_olmo_cores_staging_folders_and_averages_are_no_steps(project):
    for step in (10, 20, 30):
        pretrainers.olmo_core(RUN, step, model_of("olmo2"))
    (RUN / "step20").rename(RUN / "step20-tmp")
    (RUN / "step30-merged").mkdir()
    (RUN / "step30/model_and_optim").rename(RUN / "step30-merged/model_and_optim")
    shutil.rmtree(RUN / "step30")
    configure(project, path="runs/a/step*")
    assert list(only_run().checkpoints) == [10]
    assert "an average" in look().skipped["runs/a/step30-merged"]
    model_of("olmo2").config.save_pretrained("base")
    source = {"path": "runs/a/step*-merged", "model": {"base": "base"}}
    project.configure(checkpoints=source, tasks={"t": text_task(project)})
    evaluate()
    assert project.values("t", "loss") == {30: pytest.approx(reference_loss(model_of("olmo2")))}


def test_a_first_olmo_core_checkpoint_waits_for_a_config_that_may_follow(project):
    pretrainers.olmo_core(RUN, 10, model_of())[-1].unlink()
    configure(project, settle=1000)
    assert "may still be writing" in incomplete(only_run())[10]


def test_litgpts_final_folder_is_in_its_run_and_its_secrets_are_not_held(project):
    for step, name in ((10, None), (15, "final")):
        pretrainers.litgpt(RUN, step, model_of(), name=name, arguments={"access_token": "secret-1"})
    configure(project)

    def search():
        files = [file for file in project.output.rglob("*") if file.is_file()]
        assert [file.name for file in files].count("lit_model.pth") == 2
        assert [file for file in files if b"secret-1" in file.read_bytes()] == []
        shutil.rmtree("runs")

    evaluate(before_jobs=search)
    assert project.values("t", "loss") == pytest.approx(
        dict.fromkeys((10, 15), reference_loss(model_of()))
    )
    assert [(r["run"], r["model_config.n_head"]) for r in project.table("runs")] == [("a", "6")]

    pretrainers.litgpt(RUN, 20, model_of())
    pretrainers.litgpt(RUN, 20, model_of(), name="final")
    assert look().warnings == ()
    assert only_run().checkpoints[20].record.path == "runs/a/step-00000020/lit_model.pth"


def test_litgpt_first_copies_in_the_config_of_its_tokenizers_model(project):
    config = pretrainers.litgpt(RUN, 10, model_of())[-1]
    write(config.with_name("config.json"), "{}")
    configure(project, settle=1000)
    assert present(only_run()) == []
    write(config.with_name("tokenizer_config.json"), "{}")
    write(config, config.read_text())
    assert present(only_run()) == [10]


def test_torchtunes_lora_is_not_applied_to_the_model_that_includes_it(project):
    pretrainers.torchtune(RUN, 0, model_of(), lora=True)
    configure(project)
    evaluate()
    assert project.values("t", "loss") == {0: pytest.approx(reference_loss(model_of()))}
    assert look().warnings == ()


NANOCHAT = """
import torch

def build(run_args):
    width = run_args["model_config"]["n_embd"]
    attention = torch.nn.ModuleDict({"c_q": torch.nn.Linear(width, 1, bias=False)})
    layers = torch.nn.ModuleList([torch.nn.ModuleDict({"attn": attention})])
    return torch.nn.ModuleDict({"transformer": torch.nn.ModuleDict({"h": layers})})

def evaluate(ctx):
    return {"sum": sum(weight.sum().item() for weight in ctx.model.parameters())}
"""


def test_nanochats_factory_gets_the_settings_that_follow_the_weights(project):
    project.write("own.py", NANOCHAT)
    tasks = {"t": {"type": "python", "function": "own.py:evaluate"}, "own": {"type": "logged"}}
    configure(project, tasks, model={"factory": "own.py:build"})
    write(RUN / "model_000010.pt", {"transformer.h.0.attn.c_q.weight": torch.ones(1, 3)})
    assert "meta_000010.json" in incomplete(only_run())[10]
    settings = {"step": 10, "val_bpb": 1.5, "model_config": {"n_embd": 3}, "total_batch_size": 64}
    write(RUN / "meta_000010.json", json.dumps(settings)[:-1])
    assert present(only_run()) == []
    write(RUN / "meta_000010.json", json.dumps(settings))
    write(RUN / "optim_000010_rank0.pt", pretrainers.adam_state())
    assert only_run().checkpoints[10].tokens == 640
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    assert (project.values("t", "sum"), project.values("own", "val_bpb")) == ({10: 3}, {10: 1.5})


def test_shards_that_are_written_anew_beside_old_metadata_must_settle(project):
    metadata = pretrainers.torchtitan(RUN, 10, model_of())[-1]
    configure(project, settle=1000)
    for age, whole in ((60, []), (0.5, [10])):  # `cp -r` copies the metadata first
        os.utime(metadata, (0, next(metadata.parent.glob("*.distcp")).stat().st_mtime - age))
        assert present(only_run()) == whole


def test_a_checkpoint_that_an_earlier_release_could_not_read_is_read_now(project, monkeypatch):
    pretrainers.megatron(RUN, 10, model_of())
    configure(project)
    with monkeypatch.context() as earlier:
        earlier.setattr(LAYOUTS["megatron"], "recognise_folder", lambda *_: False)
        evaluate()
    assert project.states("t") == {10: "failed"}
    evaluate()
    assert project.values("t", "loss") == {10: pytest.approx(reference_loss(model_of()))}


@pytest.mark.parametrize("path", ["a/*/*", "a/**/*.pt", "a/iter_*/mp_rank_00/model_optim_rng.pt"])
def test_a_pattern_that_names_megatrons_ranks_means_their_checkpoint(project, path):
    pretrainers.megatron_ranks(RUN, 10, model_of(num_hidden_layers=2))
    configure(project, path=f"runs/{path}")
    (found,) = look().checkpoints()
    assert (found.key, len(found.record.weights)) == (("a", 10), 2)


def test_megatrons_ranks_that_were_copied_alone_say_what_they_need(project):
    tracker = pretrainers.megatron_ranks(RUN, 10, model_of(num_hidden_layers=2))[-1]
    tracker.unlink()
    configure(project)
    assert "or write 10 into it" in incomplete(only_run())[10]


@pytest.mark.parametrize("layout", ["megatron 0.19", "olmo_core"])
def test_a_checkpoint_that_was_copied_under_another_name_can_be_a_reference(project, layout):
    model = model_of(num_hidden_layers=2)
    WRITERS[layout](RUN, 10, model)[-1].parent.rename("chosen")
    tiny_tokenizer().save_pretrained("words")
    references = {"chosen": {"path": "chosen", "model": {"tokenizer": "words"}}}
    project.configure(checkpoints="runs", references=references, tasks={"t": text_task(project)})
    evaluate()
    losses = [float(r["value"]) for r in project.table("references") if r["metric"] == "loss"]
    assert losses == [pytest.approx(reference_loss(model))]


def test_what_earlier_releases_took_for_runs_and_steps_leaves_the_tables(project, monkeypatch):
    model = model_of(num_hidden_layers=2)
    pretrainers.megatron_ranks(Path("runs/m"), 10, model)
    pretrainers.litgpt(Path("runs/l"), 10, model, name="final")
    pretrainers.save_shards(Path("runs/o/step10-merged/model_and_optim"), {"w": torch.ones(2)})
    project.write("own.py", "def evaluate(ctx):\n    return {'n': len(ctx.state_dict)}")
    configure(project, {"t": {"type": "python", "function": "own.py:evaluate"}})

    def states():
        evaluate()
        return {(row["run"], int(row["step"])): row["state"] for row in project.table("status")}

    with monkeypatch.context() as earlier:
        for name, kind in (("megatron", "folder"), ("olmo_core", "folder"), ("litgpt", "file")):
            earlier.setattr(LAYOUTS[name], f"recognise_{kind}", lambda *_: False)
        misread = states()
    assert (len(misread), {*misread.values()}) == (4, {"done"})
    expected = dict.fromkeys(misread, "stale") | {("m", 10): "done", ("l", 10): "done"}
    assert states() == expected
    shutil.rmtree("runs")
    assert states() == expected


@pytest.mark.parametrize(("factor", "warnings"), [(None, 1), (32.0, 1), (8.0, 0)])
def test_a_hub_config_without_torchtitans_rotary_scaling_is_warned_of(project, factor, warnings):
    pretrainers.torchtitan(RUN, 10, model_of(num_hidden_layers=2))
    configure(project)
    scaling = factor and {"rope_type": "llama3", "factor": factor}
    config = {"model_type": "llama", "rope_theta": 500000.0, "rope_scaling": scaling}
    project.write("base/config.json", json.dumps(config))
    assert ["rotary scaling" in each for each in look().warnings] == [True] * warnings


def test_init_names_each_layout_and_what_it_lacks(project, capsys):
    for name, writer in WRITERS.items():
        writer(Path("runs", name.replace(" ", "-")), 10, model_of(num_hidden_layers=2))
    pretrainers.save_shards(Path("runs/other/step-10"), {"w": torch.ones(2)})
    write(Path("runs/plain/model_000010.pt"), {"w": torch.ones(2)})
    init(None)
    said = capsys.readouterr().out
    rows = {words[0]: words[-2:] for words in map(str.split, said.splitlines()) if words}
    expected = {
        "megatron": ["megatron", "megatron"],
        "megatron-ranks": ["megatron", "megatron"],
        "torchtitan/checkpoint": ["torchtitan", "unknown"],
        "olmo_core": ["olmo_core", "olmo_core"],
        "verl": ["verl", "hf"],
        "litgpt": ["litgpt", "litgpt"],
        "other": ["distributed", "unknown"],
        "plain": ["single_file", "unknown"],
    }
    assert {name: rows.get(name) for name in expected} == expected, said
    assert "torchtitan records no architecture" in said and "set model.tokenizer" in said
