"""`start`: the model at step 0."""

import os
import shutil

import pytest
import torch
import transformers
from test_peft_methods import fresh_base, save_base, trained

from ckpteval.core.errors import UserError
from ckpteval.worker import runtime
from ckpteval.worker.models import huggingface
from support.inprocess import evaluate, open_session, run_jobs
from support.models import (
    reference_loss,
    save_model,
    text_task,
    tiny_model,
    tiny_tokenizer,
)
from support.project import probe_task
from support.saved import loss_of, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def configure(project, start, source=None, **more):
    source = {"path": "runs", "settle": 0, "start": start} | (source or {})
    project.configure(checkpoints=[source], **more)


def save_start(project, value=0.5):
    shutil.rmtree("first", ignore_errors=True)
    project.save(77, value, run="other").rename("first")
    os.rmdir("runs/other")


def test_a_trainers_checkpoint_becomes_step_zero(project, trainer_run):
    shutil.copytree(trainer_run, "runs/a")
    shutil.move("runs/a/checkpoint-2", "earlier/checkpoint-2")
    tasks = {"t": text_task(project), "log": {"type": "logged"}}
    source = {"select": {"latest": 1}, "tokens_per_step": 10}
    configure(project, "earlier/checkpoint-2", source, tasks=tasks, x_axis="tokens")
    evaluate()
    assert list(project.values("t", "loss")) == [0, 6]
    assert project.values("t", "loss")[0] == loss_of("earlier/checkpoint-2")
    rows = [row for row in project.table("metrics") if row["step"] == "0"]
    assert {(r["task"], r["epoch"], r["tokens"], r["checkpoint"]) for r in rows} == {
        ("t", "0.0", "0", "earlier/checkpoint-2")
    }
    assert evaluate() == []


def test_the_base_is_scored_with_the_adapters_tokenizer_after_rotation(project):
    save_base()
    tokenizer = tiny_tokenizer(texts=("quite another vocabulary, the cat and the dog",))
    tokenizer.chat_template = "{{ messages[0].content }}"
    model = trained(fresh_base(), "LORA", {"target_modules": ["q_proj"]})
    for each in (model, tokenizer):
        each.save_pretrained("runs/a/checkpoint-1")
    configure(
        project, "base", tasks={"t": text_task(project)}, hold={"keep_best": 1}, primary="t/loss"
    )
    evaluate(before_jobs=lambda: shutil.rmtree("runs/a/checkpoint-1"))
    expected = reference_loss(fresh_base(), tokenizer)
    assert expected != pytest.approx(reference_loss(fresh_base()))
    assert project.values("t", "loss")[0] == pytest.approx(expected)
    save("a@0", "out")
    assert loss_of("out") == expected
    assert evaluate() == []
    configure(project, "base", tasks={"t": text_task(project)}, hold={"keep_best": 0})
    assert evaluate() == evaluate() == []
    assert (project.held(), project.states("t")) == ([], {0: "done", 1: "done"})


@pytest.mark.parametrize("tied", [False, True])
def test_tokens_that_training_added_start_as_the_mean_of_the_others(project, tied):
    save_base(tie_word_embeddings=tied)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<extra{n}>" for n in range(40)])
    before = fresh_base(len(tokenizer))  # as a trainer has it before its first step
    assert len(tokenizer) > fresh_base().config.vocab_size
    model = trained(fresh_base(len(tokenizer)), "LORA", {"target_modules": ["q_proj"]})
    for each in (model, tokenizer):
        each.save_pretrained("runs/a/checkpoint-1")
    texts = ["one <extra39> and <extra38> two"]
    task = text_task(project)
    project.write_rows("text.jsonl", [{"text": text} for text in texts])
    configure(project, "base", tasks={"t": task})
    evaluate()
    expected = pytest.approx(reference_loss(before, tokenizer, texts), rel=1e-3)
    assert project.values("t", "loss")[0] == expected
    save("a@0", "out")
    saved = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert reference_loss(saved, tokenizer, texts) == expected


def test_the_runs_settings_apply_only_to_files_like_its_own(project):
    save_model("pretrained", seed=5)
    models = [tiny_model(seed=n) for n in (1, 2)]
    os.makedirs("runs/a")
    for path, model in zip(("init.pt", "runs/a/step_1.pt"), models, strict=True):
        torch.save({"ema": model.state_dict(), "model": tiny_model().state_dict()}, path)
    source = {"model": {"base": "pretrained", "weights_key": "ema"}}
    for start, model in (("pretrained", tiny_model(seed=5)), ("init.pt", models[0])):
        configure(project, start, source, tasks={"t": text_task(project)})
        evaluate()
        expected = {0: reference_loss(model), 1: reference_loss(models[1])}
        assert project.values("t", "loss") == pytest.approx(expected)


def test_on_a_gpu_it_takes_the_runs_dtype_even_if_its_job_is_first(project, monkeypatch):
    """The device is a stand-in: any other than "cpu" makes the saved dtype the default."""
    monkeypatch.setattr(runtime, "choose_device", lambda resources: "cpu:0")
    monkeypatch.setattr(runtime.Runtime, "device_name", lambda self: "stand-in")
    monkeypatch.setattr(huggingface, "device_map", lambda *_: None)
    tiny_model().half().save_pretrained("pretrained")
    tiny_tokenizer().save_pretrained("pretrained")
    tiny_model().bfloat16().save_pretrained("runs/a/checkpoint-1")
    configure(project, "pretrained", tasks={"t": text_task(project)})
    session = open_session()
    run_jobs(session.plan(session.statuses[:1]))
    session.close()
    assert [result.inputs["dtype"] for result in session.store.results("a", 0)] == ["bfloat16"]


def test_it_is_not_averaged_or_held_and_is_no_sign_of_a_restart(project):
    project.save(1), project.save(2)
    configure(project, None, {"average": {"last": 2}})
    evaluate()
    project.new_calls()
    shutil.rmtree("runs/a/checkpoint-1")
    save_start(project)
    configure(project, "first", {"average": {"last": 2}})
    evaluate()
    assert project.new_calls() == [0]
    assert [(r["run"], r["step"]) for r in project.table("metrics")] == [
        *(("a", "0"), ("a", "1"), ("a", "2"), ("a-avg2", "2"))
    ]
    assert not any("first" in name for name in project.held())


def test_its_results_follow_its_weights_and_outlast_them(project):
    project.save(1)
    save_start(project)
    configure(project, "first")
    evaluate()
    save_start(project, 0.25)
    evaluate()
    assert project.values() == {0: 0.25, 1: 1}
    project.configure()
    assert (evaluate(), project.values()) == ([], {1: 1})
    configure(project, "first")
    assert evaluate() == []
    shutil.rmtree(project.output / ".ckpteval")
    (project.output / "a/history.json").unlink()
    evaluate()
    shutil.rmtree("first")
    assert (evaluate(), project.values()) == ([], {0: 0.25, 1: 1})
    assert project.new_calls() == [0, 0, 1]


def test_the_trainers_own_step_zero_wins(project):
    project.save(0, 7), project.save(1)
    save_start(project)
    configure(project, "first")
    evaluate()
    assert project.values() == {0: 7, 1: 1}


def test_a_wrong_start_stops_a_command_but_not_a_watcher(project):
    configure(project, "base")
    project.write("runs/a/checkpoint-1/config.json", "{}")
    session = open_session()
    project.save(1)
    session.look()
    session.close()
    assert "write ./base" in session.snapshot.warnings[-1]
    assert "a/checkpoint-1" in project.held()
    with pytest.raises(UserError, match=r"line \d+: checkpoints\[0\].start: `base` means"):
        open_session(read_only=True)
    configure(project, "./no/such/model", tasks={"probe": probe_task()})
    with pytest.raises(UserError, match=r"start: .*no/such/model.* does not exist"):
        open_session(read_only=True)
