"""`compare`, `export`, `plot` and the DataFrames."""

import json
import math
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import sacrebleu
import scipy.stats
from PIL import Image
from scored_runs import (
    TASK,
    WITH_REFERENCE,
    command,
    configure,
    generation_task,
    hits,
    republished,
    save,
)

import ckpteval
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.console import console
from ckpteval.core.errors import UserError
from ckpteval.tasks import estimates
from ckpteval.tasks.base import Scores
from ckpteval.tasks.python import PythonTask
from ckpteval.tasks.requests import Likelihood
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from support.inprocess import evaluate
from support.project import snapshot

RNG = np.random.default_rng(0)
ACC, LOSS = RNG.random((4, 60)) < [[0.2], [0.9], [0.6], [0.5]], RNG.normal(2, 1, (4, 60))


@pytest.fixture
def evaluated(project):
    for i, (run, step) in enumerate([("a", 1), ("a", 2), ("a", 10), ("b@2", 5)]):
        save(project, step, run, acc=ACC[i], loss=LOSS[i], norm=i)
    configure(project, primary="t/acc")
    evaluate()
    return project


def compared(*options):
    rows = json.loads(command("compare", *options, "--json").stdout, parse_constant=pytest.fail)
    return {row["metric"]: row for row in rows}


def test_compare_equals_scipy(evaluated):
    before = snapshot(evaluated.output)
    rows = json.loads(evaluated.ckpteval("compare", "a@1", "b@2@5", "--json"))
    acc, loss, norm = rows
    test = scipy.stats.ttest_rel(LOSS[3], LOSS[0])
    assert loss == pytest.approx(
        {"task": "t", "metric": "loss", "a": LOSS[0].mean(), "b": LOSS[3].mean()}
        | {"difference": LOSS[3].mean() - LOSS[0].mean(), "p_value": test.pvalue}
        | dict(zip(("ci_low", "ci_high"), test.confidence_interval(), strict=True))
    )
    gained, flipped = np.sum(ACC[3] > ACC[0]), np.sum(ACC[3] != ACC[0])
    assert acc["p_value"] == pytest.approx(scipy.stats.binomtest(gained, flipped).pvalue)
    assert 0 < acc["ci_low"] < acc["difference"] < acc["ci_high"]
    assert [norm[key] for key in ("difference", "ci_low", "p_value")] == [3, None, None]
    assert snapshot(evaluated.output) == before


def test_compare_best_and_latest_after_the_weights_are_gone(evaluated):
    shutil.rmtree(evaluated.root / "runs")
    printed = command("compare", "a@best", "a@latest").output
    for text in ("a: a@2", "b: a@10", "b is worse", "no per-example scores", "optimistic"):
        assert text in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare", "a", "a@1"], "must look like RUN@STEP"),
        (["compare", "aa@1", "a@1"], 'did you mean "a"'),
        (["compare", "a@3", "a@1"], "a has no step 3\n.* 1, 2, 10"),
        (["compare", "a@1", "a@2", "--task", "tt"], 'did you mean "t"'),
        (["export", "--run", "a", "--task", "t", "--metric", "ac", "o.npz"], 'mean "t/acc"'),
        (["export", "--run", "a", "--task", "t", "--metric", "norm", "o.npz"], "no per-example"),
        (["export", "--run", "a", "--task", "u", "--metric", "acc", "o.npz"], 'no task "u"'),
        (["export", "--run", "a", "--task", "t", "--metric", "acc", "o.csv"], "end in .npz"),
        (["plot", "o.gif"], "must end in one of .png"),
        (["plot", "o.png", "--run", "c"], 'no run "c"'),
        (["plot", "o.png", "--metric", "t/norm", "--log-values"], "not above 0"),
    ],
)
def test_bad_input(evaluated, words, message):
    with pytest.raises(UserError, match=message):
        command(*words)
    assert not list(evaluated.root.glob("o.*"))


def test_best_needs_a_primary_and_its_direction(evaluated):
    for config, message in (({}, "needs `primary"), ({"primary": "t/norm"}, "higher_is_better")):
        configure(evaluated, **config)
        with pytest.raises(UserError, match=message):
            command("compare", "a@best", "a@1")


def test_results_of_other_examples_are_never_paired(evaluated, monkeypatch):
    save(evaluated, 11, acc=hits(5, n=10))
    evaluate()
    assert compared("a@1", "a@11")["acc"]["p_value"] is None
    monkeypatch.setattr("ckpteval.results.analysis.compare._WIDTH_FOR_WORDS", 999)
    assert "t/acc is not tested: not the same examples" in command("compare", "a@1", "a@11").output
    with pytest.raises(UserError, match="10, 60 examples at different steps"):
        command("export", "--run", "a", "--task", "t", "--metric", "acc", "o.npz")

    shutil.rmtree(evaluated.root / "runs/a/checkpoint-1")
    configure(evaluated, {"version": "2"})
    evaluate()
    with pytest.raises(UserError, match="a@1 has no results"):
        command("compare", "a@1", "a@2")


def test_infinite_values(project, monkeypatch):
    def overflow(self, examples, checkpoint):
        nats = LOSS[0] * 0.1 + LOSS[checkpoint.planned.step] + 1000 * (checkpoint.planned.step > 1)
        return Scores({"perplexity": estimates.exponential(estimates.mean(nats.tolist()))})

    monkeypatch.setattr(PythonTask, "evaluate", overflow)
    for step in (1, 2, 3):
        save(project, step)
    configure(project, primary="t/perplexity")
    evaluate()
    assert [(row["step"], row["tied_steps"]) for row in project.table("best")] == [("1", "1")]
    assert compared("a@1", "a@2")["perplexity"]["difference"] == math.inf
    assert compared("a@2", "a@3")["perplexity"]["difference"] is None
    assert "2 values not finite" in command("plot", "o.png").output
    assert ckpteval.read_metrics("results").value.tolist()[1:] == [math.inf] * 2


def test_flipped_examples_come_with_their_text(project, monkeypatch):
    rows = [{"q": f"[red]{n} + 1 =", "a": f"it is just {n + 1}"} for n in range(4)]
    right = {1: ("it is just 1", "it is just 2"), 2: ("it is just 2", "it is just 3")}

    def write(step, row):
        return row["a"] if row["a"] in right[step] else "\x1b[2Jno idea"

    project.save(1), project.save(2)
    project.configure(
        tasks={"g": generation_task(project, monkeypatch, rows, write, metrics=["chrf"])}
    )
    evaluate()
    found = compared("a@1", "a@2", "--flips")
    gained, lost = found["exact_match"]["flips"]
    assert (gained["example"], gained["a"], gained["b"], lost["example"]) == (2, 0, 1, 0)
    assert gained["text"] == {
        "prompt": "[red]2 + 1 =",
        "answer": "it is just 3",
        "a answered": "\x1b[2Jno idea",
        "b answered": "it is just 3",
    }
    assert found["chrf"]["flips"] is None
    printed = command("compare", "a@1", "a@2", "--flips").output
    assert "prompt: [red]0 + 1 =" in printed
    assert "b answered: \\x1b[2Jno idea" in printed

    command("export", "--run", "a", "--task", "g", "--metric", "chrf", "o.npz")
    assert np.load("o.npz")["values"][0] == pytest.approx(
        [sacrebleu.sentence_chrf(write(1, row), [row["a"]]).score for row in rows]
    )


def test_a_flip_in_acc_norm_shows_the_choice_that_it_made(project, monkeypatch):
    def backend(self, **_):
        pair = [Likelihood(p, 1, 0, False) for p in (-1, -30 if self.planned.step == 1 else -3)]
        return SimpleNamespace(score=lambda requests, _: pair * 2)

    monkeypatch.setattr(LoadedCheckpoint, "backend", backend)
    project.write_rows("d.jsonl", [{"q": "?", "c": ["no", "a long right answer"], "a": 1}] * 2)
    task = {"data": "d.jsonl", "prompt": "{{ q }}", "choices": "c", "answer": "a"}
    project.configure(tasks={"m": {"type": "multiple_choice"} | task})
    project.save(1), project.save(2)
    evaluate()
    flip = compared("a@1", "a@2", "--flips")["acc_norm"]["flips"][0]
    assert (flip["text"]["a answered"], flip["text"]["b answered"]) == ("no", "a long right answer")


def test_seeds_with_few_steps_in_common_are_drawn_singly(project):
    for seed in (0, 1):
        for step in (0, 100 + seed, 200 + seed):
            save(project, step, f"r{seed}", {"seed": seed}, acc=hits(50))
    configure(project, primary="t/acc")
    evaluate()
    assert "share 1 of 5 steps" in command("plot", "o.svg", "--by-setting").output
    assert ">r1<" in (project.root / "o.svg").read_text()


def test_export(evaluated):
    printed = command("export", "--run", "a", "--task", "t", "--metric", "acc", "new/o.npz").output
    assert "3 checkpoints by 60 examples" in printed
    matrix = np.load("new/o.npz")
    assert matrix["steps"].tolist() == [1, 2, 10]
    assert np.isnan(matrix["epochs"]).all()
    assert np.array_equal(matrix["values"], ACC[:3])


def test_a_real_run(project, trained):
    import transformers

    from support.models import SENTENCES, reference_loss, text_task

    project.configure(tasks={"text": text_task(project)})
    evaluate()
    command("export", "--run", "a", "--task", "text", "--metric", "perplexity", "o.npz")
    matrix = np.load("o.npz")
    model = transformers.AutoModelForCausalLM.from_pretrained(trained / "checkpoint-4")
    expected = [math.exp(reference_loss(model, texts=[text])) for text in SENTENCES]
    assert matrix["values"][1] == pytest.approx(expected, rel=1e-4)
    assert (matrix["epochs"].tolist(), matrix["terms"].shape) == ([1, 2, 3], (3, 6, 2))
    rows = compared("a@2", "a@6")
    assert rows["perplexity"]["p_value"] == rows["loss"]["p_value"]
    for row in rows.values():
        assert row["ci_low"] < row["difference"] < row["ci_high"]


def test_plot(project, monkeypatch):
    for run, seed in (("_$x$ <b>", 0), ("other", 1)):
        for step in (0, 10, 100):
            save(project, step, run, {"seed": seed, "lr": 1}, acc=hits(step // 2 + seed))
    save(project, 0, "base", acc=hits(30))
    configure(project, primary="t/acc", group_by="lr", **WITH_REFERENCE)
    evaluate()

    def texts(*options):
        command("plot", "o.svg", *options)
        return {
            "".join(each.itertext()) for each in ElementTree.parse("o.svg").iterfind(".//{*}text")
        }

    assert {"_$x$ <b>", "other", "base", "t/acc", "step"} <= texts("--log-steps")
    assert {"_$x$ <b>", "other"} & texts("--run", "other") == {"other"}
    assert "lr=1 (2 seeds)" in texts("--by-setting")
    assert compared("base", "other@100")["acc"]["a"] == 0.3
    command("plot", "o.png")
    with Image.open("o.png") as image:
        assert (image.format, image.width > 1200) == ("PNG", True)


def test_frames_keep_names_and_hold_only_current_results(project):
    for run in ("007", "NA", "=x"):
        save(project, 1, run, acc=[1, 0, 1], example=[0.5, 2, 3], norm=0.1 + 0.2)
    gone = save(project, 2, "=x", acc=[0, 0, 1])
    configure(project, tasks={"-t": TASK})
    evaluate()
    metrics = ckpteval.read_metrics(project.output)
    assert list(metrics) == list(project.table("metrics")[0])
    assert (set(metrics.run), set(metrics.task)) == ({"007", "NA", "=x"}, {"-t"})
    norm = metrics[metrics.metric == "norm"].iloc[0]
    assert norm.value == 0.1 + 0.2
    assert norm[["stderr", "n"]].isna().all()
    samples = ckpteval.read_samples("results", "=x", "-t")
    assert list(samples) == ["run", "step", "example", "acc", "sample.example"]
    matrix = samples.pivot(index="step", columns="example", values="acc")
    assert matrix.to_numpy().tolist() == [[1, 0, 1], [0, 0, 1]]

    shutil.rmtree(gone)
    configure(project, tasks={"-t": TASK | {"version": "2"}})
    evaluate()
    assert set(ckpteval.read_samples("results", "=x", "-t").step) == {1}
    for arguments, message in [
        (("results", "=x", "-t", 2), "these do: 1"),
        (("results", "07", "-t"), 'did you mean "007"'),
        (("results", "NA", "t"), 'did you mean "-t"'),
        (("runs", "NA", "-t"), "runs/metrics.csv does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            ckpteval.read_samples(*arguments)


def test_a_task_with_no_match_shows_an_example(project, monkeypatch, capsys):
    rows = [{"q": "France?", "a": "Paris"}]
    task = generation_task(project, monkeypatch, rows, lambda step, row: "Paris\nSpain?")
    project.save(1)
    project.configure(tasks={"g": task})
    evaluate()
    console.cache_clear()
    with republished() as session:
        print_summary(session.snapshot, session.hold)
    assert r"a@1, which wrote 'Paris\nSpain?' for 'Paris'" in capsys.readouterr().err
