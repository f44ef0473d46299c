"""`model.convert`, on formats that nothing else here can read."""

import os
import pickle
import shutil
import sys

import pytest
import torch

from ckpteval.core.errors import UserError
from support.inprocess import evaluate, open_session
from support.models import by_hand, reference_loss, text_task, tiny_model, tiny_tokenizer
from support.saved import loss_of, save

# It needs no torch, and so starts quickly. The format is a pickle of the files to write.
CONVERTER = """
import pathlib, pickle, sys
source, out = map(pathlib.Path, sys.argv[1:3])
with open("converted.txt", "a") as log:
    print(source, file=log)
print("reading", source)
source = source / "params/.blob" if source.is_dir() else source
for name, content in pickle.loads(source.read_bytes()).items():
    (out / name).write_bytes(content)
"""
COMMAND = [sys.executable, "to_hf.py", "{{ checkpoint }}", "{{ out }}"]


def blob(project, model, tokenizer=None):
    folder = project.root / "staging"
    for each in (model, tokenizer or tiny_tokenizer()):
        each.save_pretrained(folder)
    content = pickle.dumps({path.name: path.read_bytes() for path in folder.iterdir()})
    shutil.rmtree(folder)
    return content


def configure(project, source=None, command=COMMAND, script=CONVERTER, **more):
    project.write("to_hf.py", script)
    source = {"path": "runs", "settle": 0, "model": {"convert": command}} | (source or {})
    tasks = {"t": text_task(project), "u": text_task(project, limit=2)}
    project.configure(checkpoints=[source], tasks=tasks, **more)


def conversions(project):
    log = project.root / "converted.txt"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return len(lines)


def test_each_is_converted_once_from_the_hold_with_its_own_config_and_tokenizer(project):
    models = {1: tiny_model(seed=1), 2: tiny_model(seed=2, num_hidden_layers=1)}
    tokenizers = {1: tiny_tokenizer(), 2: tiny_tokenizer(texts=("the cat and the dog",))}
    for step, model in models.items():
        project.write(f"runs/a; b/{step}/params/.blob", blob(project, model, tokenizers[step]))
    configure(project)
    evaluate(before_jobs=lambda: shutil.rmtree("runs"))
    expected = {step: reference_loss(model, tokenizers[step]) for step, model in models.items()}
    assert project.values("t", "loss") == pytest.approx(expected)
    assert conversions(project) == 2
    assert not os.listdir(project.output / ".ckpteval/drafts")
    assert evaluate() == []


def test_results_follow_the_script_and_every_byte_of_the_file(project):
    project.write("runs/a/model_1.pkl", blob(project, tiny_model()))
    configure(project)
    evaluate()
    assert conversions(project) == 1
    project.write("moved.py", CONVERTER)
    configure(project, command=[COMMAND[0], "moved.py", *COMMAND[2:]])
    assert evaluate() == []
    configure(project, script=CONVERTER + "print('done')")
    evaluate()
    assert conversions(project) == 1
    project.write("runs/a/model_1.pkl", blob(project, tiny_model(seed=1)))
    evaluate()
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(tiny_model(seed=1)))}


def test_a_failure_costs_one_checkpoint_and_shows_the_output(project):
    project.write("runs/a/step_1.own", blob(project, tiny_model()))
    project.write("runs/a/step_2.own", b"damaged")
    project.write("runs/a/step_3.own", pickle.dumps({"notes.txt": b""}))
    configure(project)
    evaluate()
    for task in "tu":
        assert project.states(task) == {1: "done", 2: "failed", 3: "failed"}
        reasons = project.states(task, "reason")
        assert "exited with status 1" in reasons[2] and "UnpicklingError" in reasons[2]
        assert "has notes.txt; reading" in reasons[3]
    assert conversions(project) == 3
    assert "reading" in (project.output / "a/eval-results-2/problems.log").read_text()
    assert not os.listdir(project.output / ".ckpteval/drafts")
    assert evaluate() == []


def test_converted_checkpoints_are_averaged_saved_and_a_start(project):
    models = [tiny_model(seed=n) for n in range(3)]
    for path, model in zip(
        ("init.own", "runs/a/step_1.own", "runs/a/step_2.own"), models, strict=True
    ):
        project.write(path, blob(project, model))
    configure(project, {"average": {"last": 2}, "start": "init.own", "select": {"latest": 1}})
    evaluate()
    losses = [float(row["t/loss"]) for row in project.table("summary")]
    expected = [reference_loss(each) for each in (models[0], models[2], by_hand(models[1:]))]
    assert losses == pytest.approx(expected)
    for label, value in zip(("a@0", "a@2", "a-avg2@2"), expected, strict=True):
        save(label, f"out/{label}")
        assert loss_of(f"out/{label}") == value
    assert len(os.listdir("out")) == 3


def test_a_known_layout_keeps_its_proof_and_is_held_whole(project, trainer_run):
    shutil.copytree(trainer_run, "runs/a")
    os.remove("runs/a/checkpoint-6/trainer_state.json")
    script = 'test -f "$1/optimizer.pt" && cp "$1/model.safetensors" "$2"'
    configure(project, command=["sh", "-c", script, "sh", *COMMAND[2:]])
    expected = loss_of("runs/a/checkpoint-2")
    evaluate(before_jobs=lambda: shutil.rmtree("runs/a/checkpoint-2"))
    assert project.states("t") == {2: "done", 4: "done", 6: "incomplete"}
    assert project.values("t", "loss")[2] == expected


@pytest.mark.slow
def test_a_worker_that_dies_in_a_conversion_leaves_no_scratch_space(project):
    project.write("runs/a/step_1.own", blob(project, tiny_model()))
    project.write("runs/a/step_2.own", blob(project, tiny_model()))
    dies = "if source.name == 'step_2.own':\n    import os; os.kill(os.getppid(), 9)\n"
    configure(project, script=CONVERTER + dies)
    project.run("--task", "t", status=None)
    assert project.states("t")[1] == "done" != project.states("t")[2]
    assert not os.listdir(project.output / ".ckpteval/drafts")


FOUND = [
    ("runs", ["a/100/params/0/.zarray", "a/100/_METADATA"], {"a@100": "a/100"}),
    ("runs", ["0/100/x", "0/200/x"], {"0@100": "0/100", "0@200": "0/200"}),
    ("runs", ["7/model_5.gguf", "7/slurm-12.out", "7/step_5.json"], {"7@5": "7/model_5.gguf"}),
    ("runs", ["a/step_5/w.npz", "a/step_5/optimizer.pt", "a/logs2/x"], {"a@5": "a/step_5"}),
    ("runs", ["a/step_5/rank0.pt", "a/step_5/rank1.pt"], {"a@5": "a/step_5"}),
    ("runs", ["a/checkpoint_5", "a/train.bin"], {"a@5": "a/checkpoint_5"}),
    ("runs", ["a/model_00005.bin", "a/state_5.log"], {"a@5": "a/model_00005.bin"}),
    ("runs/*", ["lr1/log.txt", "lr2/snap-5/model.h5"], {"lr2@5": "lr2/snap-5"}),
    ("runs/*/snap-*", ["a/snap-5/shard_0", "a/snap-5/shard_1"], {"a@5": "a/snap-5"}),
    ("runs/*/*.own", ["a/w5000.own", "a/w_1.txt"], {"a@5000": "a/w5000.own"}),
    ("runs/*/step_*/w.own", ["a/step_5/w.own"], {"a@5": "a/step_5/w.own"}),
    ("runs/*/step_*/params", ["a/step_5/params/x", "a/step_5/y"], {"a@5": "a/step_5/params"}),
]


@pytest.mark.parametrize(("pattern", "files", "expected"), FOUND)
def test_what_counts_as_a_checkpoint(project, pattern, files, expected):
    for name in files:
        project.write(f"runs/{name}", "content")
    configure(project, {"path": pattern})
    statuses = open_session(read_only=True).statuses
    found = {s.label: s.path.removeprefix("runs/") for s in statuses if s.checkpoint.is_present}
    assert found == expected


def test_an_unknown_format_has_to_settle(project):
    project.write("runs/a/step_1/weights.own", "half")
    configure(project, {"settle": 60})
    assert (evaluate(), project.states("t")) == ([], {1: "incomplete"})


def test_a_torch_file_is_given_as_it_is(project):
    os.makedirs("runs/a")
    torch.save({"w": torch.zeros(1), "step": 9}, "runs/a/ckpt.pt")
    configure(project)
    assert [s.label for s in open_session(read_only=True).statuses] == ["a@9"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (COMMAND[:3], "must be told where to write"),
        (["python", "to_fh.py", "{{ out }}"], "model.convert: to_fh.py does not exist"),
        (["cp", "{{ chekpoint }}", "{{ out }}"], "chekpoint"),
    ],
)
def test_mistakes_are_named_before_any_job(project, command, message):
    project.write("runs/a/step_1.own", "content")
    configure(project, command=command)
    with pytest.raises(UserError, match=message):
        open_session(read_only=True)
