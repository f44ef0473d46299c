import json
import textwrap
from pathlib import Path

import pytest

from ckpteval.core.errors import UserError
from ckpteval.worker import hasher
from support.inprocess import evaluate
from support.models import reference_loss, save_model, text_task
from support.project import wait_until


def task(project, body, file="own.py", **settings):
    project.write(file, "def evaluate(ctx):\n" + textwrap.indent(textwrap.dedent(body), "    "))
    return {"type": "python", "function": f"{file}:evaluate", **settings}


def test_context(project, trained):
    body = """
        assert (ctx.run, ctx.epoch) == ("a", ctx.step / 2) and ctx.run_dir.samefile("runs/a")
        assert ctx.checkpoint.name == f"checkpoint-{ctx.step}"
        assert ctx.options == {"k": [1]} and ctx.device in ("cpu", "cuda:0")
        assert ctx.run_args["lr_scheduler_type"] == "linear" and "hub_token" not in ctx.run_args
        assert ctx.state_dict["lm_head.weight"].equal(ctx.model.lm_head.weight.cpu())
        assert not ctx.model.training and ctx.tokenizer.bos_token == "<s>"
        (ctx.output_dir / "note.txt").write_text("kept")
        return {"lr": ctx.run_args["learning_rate"], "hits": [True, False, True, True]}
    """
    project.configure(tasks={"own": task(project, body, options={"k": [1]})})
    evaluate()
    assert project.values("own", "lr") == {2: 0.01, 4: 0.01, 6: 0.01}, project.table("status")
    lr, hits = project.table("metrics")[:2]
    assert (lr["n"], lr["stderr"]) == ("", "")
    assert [float(hits[key]) for key in ("value", "n", "stderr")] == pytest.approx([0.75, 4, 0.25])
    assert project.samples("a", 2, "own") == [{"hits": 1}, {"hits": 0}, {"hits": 1}, {"hits": 1}]
    assert (project.output / "a/eval-results-2/own/files/note.txt").read_text() == "kept"
    assert not any(b"hf_secret" in p.read_bytes() for p in project.output.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ("None", "must return a dict"),
        ("{'x': 'high'}", "must be a number"),
        ("{'x': [[1]]}", "must be a number"),
        ("{'x': []}", "no examples"),
        ("{'x': float('nan')}", "NaN"),
        ("{'x': [1, float('inf')]}", "infinite"),
    ],
)
def test_bad_return_values(project, returned, cause):
    project.save(1)
    project.configure(tasks={"own": task(project, f"return {returned}")})
    evaluate()
    assert project.states("own") == {1: "failed"}
    assert cause in project.states("own", "reason")[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("probe.py:evalute", 'did you mean "evaluate"'),
        ("missing.py:f", "missing.py does not exist"),
        ("no_such_module:f", 'there is no module "no_such_module"'),
        ("probe.py", "must look like"),
        ("bad.py:f", "bad.py, line 2: not valid Python"),
    ],
)
def test_bad_functions_are_found_before_any_job(project, function, message):
    project.write("bad.py", "\ndef f(:")
    project.configure(tasks={"own": {"type": "python", "function": function}})
    with pytest.raises(UserError, match=message):
        evaluate()


def test_tasks_keep_their_own_neighbours(project):
    tasks = {}
    for number in (1, 2):
        project.save(number)
        project.write(f"code{number}/helper.py", f"N = {number}")
        tasks[f"t{number}"] = task(
            project, "import helper; return {'n': helper.N}", f"code{number}/main.py"
        )
    project.write("package/__init__.py", "")
    project.write("package/helper.py", "N = 3")
    task(project, "from .helper import N; return {'n': N}", "package/main.py")
    project.configure(tasks=tasks | {"t3": {"type": "python", "function": "package.main:evaluate"}})
    evaluate()
    assert [project.values(f"t{n}", "n") for n in (1, 2, 3)] == [{1: n, 2: n} for n in (1, 2, 3)]


def test_a_task_that_changes_the_model_affects_no_other(project):
    model = save_model(project.root / "runs/a/checkpoint-1")
    body = "w = ctx.model.lm_head.weight.data; s = w.sum().item(); w.zero_(); return {'sum': s}"
    tasks = {"first": task(project, body), "second": task(project, body, options={"n": 2})}
    project.configure(tasks=tasks | {"text": text_task(project)})
    evaluate()
    assert project.values("second", "sum")[1] == pytest.approx(model.lm_head.weight.sum().item())
    assert project.values("text", "loss")[1] == pytest.approx(reference_loss(model))


def test_every_call_gets_the_same_seeds(project):
    for step in (1, 2):
        project.save(step)
    body = """
        import random, numpy, torch
        return {'x': random.random() + numpy.random.rand() + torch.rand(())}
    """
    project.configure(tasks={"own": task(project, body)})
    evaluate()
    views = [json.loads(path.read_text()) for path in project.output.glob("a/*/metrics.json")]
    assert views[0]["metrics"] == views[1]["metrics"] != {}


def test_the_next_weights_are_hashed_while_a_task_is_in_another_directory(project, monkeypatch):
    def digest_weights(paths, original=hasher.digest_weights):
        if "checkpoint-1" in paths[0]:
            wait_until(lambda: Path.cwd() != project.root)
            hashing.touch()
        return original(paths)

    hashing = project.root / "hashing"
    monkeypatch.setattr(hasher, "digest_weights", digest_weights)
    for step in (1, 2):
        project.save(step)
    stays = f"os.chdir(ctx.checkpoint); wait_for({str(hashing)!r}); time.sleep(0.5)"
    project.write("hook-2.py", stays)
    project.configure()
    evaluate()
    assert project.values() == {1: 1, 2: 2}


def test_changing_directory_or_precision_reaches_no_other_task(project):
    for step in (1, 2):
        save_model(project.root / f"runs/a/checkpoint-{step}")
    report = "return {'exact': float(torch.get_float32_matmul_precision() == 'highest')}"
    project.write(
        "rough.py",
        "import os, torch\ntorch.set_float32_matmul_precision('high')\n"
        f"def f(ctx):\n    os.chdir(ctx.checkpoint); ctx.model; {report}",
    )
    rough = {"type": "python", "function": "rough.py:f"}
    project.configure(tasks={"rough": rough, "fine": task(project, f"import torch; {report}")})
    evaluate()
    assert project.values("rough", "exact") == {1: 0, 2: 0}
    assert project.values("fine", "exact") == {1: 1, 2: 1}
