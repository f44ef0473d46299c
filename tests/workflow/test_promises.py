"""The promises of docs/results.md. Most are checked through real Snakemake."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.inprocess import evaluate
from support.models import SENTENCES, reference_loss, save_model, text_task, tiny_tokenizer
from support.project import probe_task


@pytest.fixture
def evaluated(project):
    """Steps 10, 20 and 30, each with its result."""
    for step in (10, 20, 30):
        project.save(step)
    project.configure()
    evaluate()
    assert project.all_done()
    assert project.new_calls() == [10, 20, 30]
    return project


def test_only_changed_weights_rerun(evaluated):
    assert "Evaluating" not in evaluated.run()

    for path in (evaluated.root / "runs").rglob("*"):
        os.utime(path)
    evaluated.save(20, value=-1)
    evaluated.run()
    assert evaluated.new_calls() == [20]
    assert evaluated.values() == {10: 10, 20: -1, 30: 30}

    evaluated.save(20)
    evaluated.run()
    assert evaluated.new_calls() == [], "undoing the change brings the old result back"
    assert evaluated.values() == {10: 10, 20: 20, 30: 30}


def test_a_new_task_runs_alone_and_a_renamed_one_not_at_all(evaluated):
    evaluated.configure(tasks={"renamed": probe_task(), "new": probe_task(tag="new")})
    evaluated.run()
    assert evaluated.new_calls("tag") == ["new"] * 3
    assert evaluated.values("renamed") == evaluated.values("new") == {10: 10, 20: 20, 30: 30}
    names = {path.name for path in (evaluated.output / "a/eval-results-10").glob("[!.]*")}
    assert names == {"metrics.json", "renamed", "new"}


def test_results_outlive_weights(evaluated):
    shutil.rmtree(evaluated.root / "runs/a/checkpoint-10")
    shutil.rmtree(evaluated.output / ".ckpteval")
    evaluated.configure(checkpoints=[{"path": "runs", "select": {"steps": [10, 30]}}])
    evaluated.run()
    assert evaluated.values() == {10: 10, 20: 20, 30: 30}

    tasks = {"probe": probe_task(factor=2), "late": probe_task(factor=3)}
    evaluated.configure(checkpoints=[{"path": "runs", "select": {"steps": [10, 30]}}], tasks=tasks)
    assert "2 stale results" in evaluated.run()
    assert evaluated.values() == {30: 60}
    assert evaluated.values(table="stale") == {10: 10, 20: 20}
    assert evaluated.states("late") == {10: "lost", 30: "done"}

    evaluated.configure()
    evaluated.run()
    assert evaluated.values() == {10: 10, 20: 20, 30: 30}
    assert not (evaluated.output / "stale.csv").exists()


def test_a_run_that_starts_over_does_not_splice(evaluated):
    shutil.rmtree(evaluated.root / "runs/a")
    evaluated.save(10, value=-10)
    assert "the run started over at step 10" in evaluated.run()
    assert evaluated.values() == {10: -10}
    assert evaluated.states() == {10: "done", 20: "stale", 30: "stale"}
    assert not (evaluated.output / "a/eval-results-30/metrics.json").exists()


def test_a_failure_waits_for_retry_or_a_change(project):
    for step in (1, 2, 3):
        project.save(step)
    project.configure()
    for step in (1, 2):
        project.write(f"hook-{step}.py", "raise KeyError('oops')")
    assert "KeyError: 'oops'" in project.run(status=1)
    assert project.states() == {1: "failed", 2: "failed", 3: "done"}
    assert "Traceback" in (project.output / "a/eval-results-1/problems.log").read_text()
    assert project.new_calls() == [1, 2, 3]

    for step in (1, 2):
        (project.root / f"hook-{step}.py").unlink()
    project.save(2, value=22)
    project.run(status=1)
    assert project.new_calls() == [2]
    project.ckpteval("retry", "--cores", "1")
    assert project.new_calls() == [1]
    assert project.values() == {1: 1, 2: 22, 3: 3}
    assert not (project.output / "a/eval-results-1/problems.log").exists()


def test_code_that_ends_its_process_fails_alone(project):
    endings = {
        2: "import ctypes; ctypes.string_at(0)",
        3: "os._exit(0)",
        4: "raise SystemExit(3)",
        5: "os.kill(os.getpid(), 9)",
        6: "os.kill(os.getppid(), 9); time.sleep(60)",
    }
    for step in range(1, 8):
        project.save(step)
        ending = endings.get(step, "pass")
        project.write(f"hook-{step}.py", f"if not ctx.options:\n    {ending}")
    project.configure(tasks={"probe": probe_task(), "other": probe_task(tag="other")})
    project.run("--retries", "4", status=1)
    assert project.values() == {1: 1, 7: 7}
    assert len(project.values("other")) == 7
    assert [step for step, state in project.states().items() if state == "failed"] == list(endings)
    reasons = project.states(column="reason")
    assert "SIGSEGV" in reasons[2]
    assert "memory" in reasons[5]
    assert [call["step"] for call in project.calls() if not call["tag"]].count(7) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise OSError('libcudart.so: cannot open')", "libcudart.so"),
        ("import os; os.kill(os.getpid(), 9)", "before it reached a checkpoint"),
    ],
)
def test_a_job_that_cannot_start_fails_no_checkpoint(project, fault, message):
    save_model(project.root / "runs/a/checkpoint-1")
    project.write("broken/torch.py", fault)
    project.configure(tasks={"text": text_task(project)})
    project.in_workers("sys.path.insert(0, 'broken')", before_torch=True)
    printed = project.run(status=1)
    assert message in printed
    assert project.states("text") == {1: "pending"}


def test_bad_checkpoints_in_a_pack_cost_only_themselves(project):
    folders = {step: project.root / f"runs/a/checkpoint-{step}" for step in range(1, 8)}
    expected = {
        step: reference_loss(save_model(folder, seed=step)) for step, folder in folders.items()
    }
    weights = {step: folder / "model.safetensors" for step, folder in folders.items()}
    weights[2].write_bytes(b"garbage!" * 1000)
    weights[3].write_bytes(weights[3].read_bytes()[:-1])
    save_file({k: v * torch.nan for k, v in load_file(weights[4]).items()}, weights[4])
    save_file({k: v for k, v in load_file(weights[5]).items() if "norm" not in k}, weights[5])

    class Trap:
        def __reduce__(self):
            return open, (str(project.root / "sprung"), "w")

    weights[6].unlink()
    torch.save({"w": Trap()}, folders[6] / "pytorch_model.bin")
    project.configure(tasks={"text": text_task(project)})

    project.run(status=1)

    assert project.values("text", "loss") == pytest.approx({1: expected[1], 7: expected[7]})
    states, reasons = project.states("text"), project.states("text", "reason")
    assert [states[step] for step in range(2, 7)] == ["failed", "incomplete", *["failed"] * 3]
    for step, cause in {
        2: "corrupt",
        3: "cut off",
        4: "NaN",
        5: "layers.0.input_layernorm.weight",
    }.items():
        assert cause in reasons[step]
    assert not (project.root / "sprung").exists()


def test_a_changed_tokenizer_reruns_what_reads_it(project):
    model = save_model(project.root / "runs/a/checkpoint-1", tokenizer=False)
    tiny_tokenizer().save_pretrained(project.root / "runs/a")
    project.configure(tasks={"text": text_task(project), "probe": probe_task()})
    evaluate()
    assert project.all_done()

    other = tiny_tokenizer(texts=tuple(text.upper() for text in SENTENCES))
    other.save_pretrained(project.root / "runs/a")
    evaluate()
    assert project.all_done()
    assert reference_loss(model, other) != pytest.approx(reference_loss(model))
    assert project.values("text", "loss") == {1: pytest.approx(reference_loss(model, other))}
    assert project.new_calls() == [1]


def test_generations_are_scored_again_without_weights(project):
    save_model(project.root / "runs/a/checkpoint-1")
    project.write_rows("qa.jsonl", [{"q": "The cat", "a": "no match"}])
    task = {
        "type": "generation",
        "data": "qa.jsonl",
        "prompt": "q",
        "target": "a",
        "max_new_tokens": 6,
    }
    project.configure(tasks={"say": task})
    evaluate()
    assert project.values("say", "exact_match") == {1: 0}

    sample = project.samples("a", 1, "say")[0]
    shutil.rmtree(project.root / "runs")
    project.write_rows("qa.jsonl", [{"q": "The cat", "a": sample["output"]}])
    project.configure(tasks={"say": task | {"metrics": ["cer"]}})
    assert "on this machine, with no weights" in project.run()
    assert project.values("say", "exact_match") == {1: 1}
    assert project.values("say", "cer") == {1: 0}
