"""`model.factory` and the `command` task."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from ckpteval.config.project import Project
from ckpteval.core.errors import UserError
from ckpteval.tasks import user_code
from support import nanogpt
from support.inprocess import CONFIG, evaluate
from support.models import SENTENCES, reference_loss, text_task, tiny_model, tiny_tokenizer
from support.project import running, wait_until

BUILD = "from model import *\ndef build(args):\n    return GPT(GPTConfig(**args))\n"


@pytest.fixture
def gpt(project):
    torch.manual_seed(0)
    model = nanogpt.GPT(nanogpt.GPTConfig(n_embd=8)).eval()
    saved = {"model": model.state_dict(), "model_args": {"n_embd": 8}}
    torch.save(saved, project.write("runs/a/step_1.pt", ""))
    shutil.copy(nanogpt.__file__, "model.py")
    tiny_tokenizer().save_pretrained("tokenizer")
    return model


def with_factory(project, code=BUILD, **tasks):
    project.write("build.py", code)
    model = {"factory": "build.py:build", "tokenizer": "tokenizer"}
    project.configure(
        checkpoints=[{"path": "runs", "model": model}], tasks=tasks or {"t": text_task(project)}
    )
    evaluate()
    return project.states("t", "reason")[1]


def test_language_tasks_run_on_a_plain_module(project, gpt):
    tokenizer, rows = (
        tiny_tokenizer(),
        [{"q": s[:8].strip(), "a": s[8:].split()[0]} for s in SENTENCES],
    )
    project.write_rows("rows.jsonl", rows)
    task = {"data": "rows.jsonl", "prompt": "q", "target": "a"}
    with_factory(
        project,
        t=task | {"type": "completion"},
        g=task | {"type": "generation", "max_new_tokens": 4, "stop": []},
    )
    for row, scored, written in zip(
        rows, project.samples("a", 1, "t"), project.samples("a", 1, "g"), strict=True
    ):
        prompt = tokenizer.encode(row["q"])
        ids = tokenizer.encode(f"{row['q']} {row['a']}")
        steps = (
            gpt(torch.tensor([ids[:i]]))[0].log_softmax(2)[0, 0, ids[i]]
            for i in range(len(prompt), len(ids))
        )
        assert scored["logprob"] == pytest.approx(sum(steps).item(), rel=1e-5)
        ids = list(prompt)
        for _ in range(4):
            ids.append(int(gpt(torch.tensor([ids]))[0].argmax()))
        assert written["output"] == tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)


def test_an_edit_to_the_models_code_reruns_only_what_used_the_model(project, gpt):
    project.write("norm.py", "def evaluate(ctx):\n    return {'n': len(ctx.state_dict)}\n")
    tasks = {"t": text_task(project), "n": {"type": "python", "function": "norm.py:evaluate"}}
    with_factory(project, **tasks)
    before = project.values("t", "loss")
    project.write("model.py", Path("model.py").read_text().replace("(x, mask)", "(2 * x, mask)"))
    user_code._MODULES.clear()  # as in a new job
    with_factory(project, **tasks)
    assert project.values("t", "loss")[1] != before[1]
    assert len(project.stored()) == 3


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (BUILD.replace("**args", "causal=False, **args"), "depend on later tokens"),
        (BUILD.replace("**args", ""), "wrongly shaped keys"),
        ("def build(args):\n    return 3\n", "returned 3, not a torch.nn.Module"),
        (
            "import torch\ndef build(args):\n    return torch.nn.Linear(1, 1)\n",
            "unexpected keys (lm_head.weight",
        ),
    ],
)
def test_a_module_that_does_not_fit(project, gpt, code, cause):
    assert cause in with_factory(project, code)


def test_a_factorys_traceback_is_kept_whole(project, gpt):
    code = "def inner(args):\n    return args['depth']\ndef build(args):\n    return inner(args)\n"
    assert with_factory(project, code) == "KeyError: 'depth'"
    log = (project.output / "a/eval-results-1/problems.log").read_text()
    assert "line 4, in build" in log and "line 2, in inner" in log


def test_a_factory_may_return_a_transformers_model(project, gpt):
    torch.save(tiny_model().state_dict(), "runs/a/step_1.pt")
    with_factory(
        project, "from support.models import *\ndef build(a):\n    return tiny_model(seed=5)\n"
    )
    assert project.values("t", "loss") == {1: pytest.approx(reference_loss(tiny_model()))}


def test_a_missing_factory_is_a_config_error(project, gpt):
    with pytest.raises(UserError, match=r'model\.factory: build\.py defines no "build"'):
        with_factory(project, "def make(args): ...")


SCRIPT = """
import json, os, struct, sys
from helper import FACTOR
checkpoint, run, step, out = sys.argv[1:]
print("scoring", run, step, os.environ["GREETING"])
value = struct.unpack("<f", open(checkpoint + "/model.safetensors", "rb").read()[-4:])[0]
json.dump({"value": FACTOR * value, "acc": [1, 0, 1, 1]}, open(out, "w"))
"""


def with_command(project, *words, **settings):
    project.configure(tasks={"c": {"type": "command", "command": list(words), **settings}})
    evaluate()
    return project.states("c", "reason")[3]


def test_a_command_is_given_its_fields_and_reruns_with_its_source(project, capfd):
    project.save(3, run="a $(b) {c}; 'd'")
    project.write("tools/score.py", SCRIPT)
    project.write("tools/helper.py", "FACTOR = 2")
    fields = ("{{ checkpoint }}", "{{ run }}", "{{ step }}", "{{ metrics_file }}")
    with_command(project, sys.executable, "tools/score.py", *fields, env={"GREETING": "hello"})
    assert (project.values("c"), project.values("c", "acc")) == ({3: 6}, {3: 0.75})
    assert "scoring a $(b) {c}; 'd' 3 hello" in capfd.readouterr().err
    assert "hello" not in next(project.output.rglob("result.json")).read_text()
    os.rename("tools", "moved")
    with_command(
        project, sys.executable, "moved/score.py", *fields, env={"GREETING": "hello"}, timeout="1h"
    )
    assert len(project.stored()) == 1
    project.write("moved/helper.py", "FACTOR = 10")
    with_command(project, sys.executable, "moved/score.py", *fields, env={"GREETING": "hello"})
    assert project.values("c") == {3: 30}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo first >&2; echo last; exit 4", "sh exited with status 4; last"),
        ("true", "wrote nothing to {{ metrics_file }}"),
        ('echo nonsense > "$0"', "is not JSON"),
        ('echo \'{"a": NaN}\' > "$0"', "NaN"),
        ("echo '[1]' > \"$0\"", "must return a dict"),
    ],
)
def test_a_command_that_fails(project, script, cause):
    project.save(3)
    assert cause in with_command(project, "sh", "-c", script, "{{ metrics_file }}")
    if "first" in script:
        assert "first" in (project.output / "a/eval-results-3/problems.log").read_text()


def test_a_timeout_ends_the_command_and_its_children(project):
    project.save(3)
    reason = with_command(project, "sh", "-c", "sleep 100 & echo $! > child; wait", timeout=0.5)
    assert "timeout of 0.5 s" in reason
    assert "timeout of 0.6 s" in with_command(
        project, "sh", "-c", "sleep 100 & echo $! > child; wait", timeout=0.6
    )
    child = int(Path("child").read_text())
    wait_until(lambda: not running([child]), 10)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["python", "absent.py"], "absent.py does not exist"),
        (["env/bin/python"], "not an executable file"),
        (["sh", "{{ checkpoints }}"], 'uses "checkpoints"'),
    ],
)
def test_a_bad_command_is_a_config_error(project, command, cause):
    project.configure(tasks={"c": {"type": "command", "command": command}})
    with pytest.raises(UserError, match=cause):
        Project.load(CONFIG)
