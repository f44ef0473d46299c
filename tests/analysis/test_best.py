"""best.csv, the directions that it rests on, and what is worked out again when."""

import math
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from scored_runs import TASK, configure, hits, republished, save

from ckpteval.config.directions import Direction
from ckpteval.config.schema import Config
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.errors import UserError
from ckpteval.core.records import Metric
from ckpteval.core.store import Store
from ckpteval.results.analysis.significance import significance_of
from ckpteval.results.report import page
from ckpteval.results.table import Curve, MetricRow
from ckpteval.tasks.python import PythonTask
from support.inprocess import CONFIG, evaluate


def best(project):
    return {row["metric"]: (row["step"], row["tied_steps"]) for row in project.table("best")}


def summary(capsys):
    with republished() as session:
        print_summary(session.snapshot, session.hold)
    return capsys.readouterr().err


def test_best_step_and_its_ties(project):
    noise = np.random.default_rng(0).normal(size=(5, 100))
    for i, (right, loss) in enumerate([(20, 3), (78, 1.01), (80, 1), (80, 1.5), (50, 2)]):
        save(project, 10 * (i + 1), acc=hits(right), loss=loss + 0.3 * noise[i], mse=abs(i - 1))
    configure(project)
    evaluate()
    assert project.table("best")[0] == {
        "run": "a",
        "task": "t",
        "metric": "acc",
        "step": "30",
        "value": "0.8",
        "tied_steps": "20 30 40",
        "checkpoint": "runs/a/checkpoint-30",
    }
    assert best(project)["loss"][1] == "20 30"
    assert best(project)["mse"] == ("20", ""), "a bare number cannot be tested"
    assert not (project.output / "leaderboard.csv").exists()


def test_ties_are_corrected_for_every_pair_of_steps(project):
    p_value = scipy.stats.binomtest(0, 8).pvalue
    assert p_value * math.comb(4, 2) < 0.05 < p_value * math.comb(5, 2)
    for step, right in enumerate([72, 80, 80, 80], 1):
        save(project, step, acc=hits(right))
    configure(project)
    evaluate()
    assert best(project)["acc"] == ("2", "2 3 4")
    save(project, 5, acc=hits(80))
    evaluate()
    assert best(project)["acc"] == ("2", "1 2 3 4 5")


@pytest.mark.parametrize("formula", ["proportion", "mean"])
def test_equal_checkpoints_stay_tied_and_show_no_drop(tmp_path, formula):
    """Although the best of them is the luckiest."""
    rng, trials, steps, n = np.random.default_rng(0), 300, 12, 200
    store, untied, dropped = Store(tmp_path), 0, 0
    store.terms = lambda result: {"m": result.scores[:, None].tolist()}
    for trial in range(trials):
        curve = Curve("a", "t", "m", Direction(1))
        table = rng.normal(size=n) + rng.normal(size=(steps, n))
        for step, scores in enumerate(table > 0 if formula == "proportion" else table):
            metric = Metric(value=scores.mean(), n=n, formula=formula)
            provenance = SimpleNamespace(finished=trial, definition={})
            result = SimpleNamespace(
                examples_key=None,
                unjudged_key=None,
                step=step,
                task_key="t",
                provenance=provenance,
                metrics={"m": metric},
                scores=scores,
            )
            curve.points.append(MetricRow(step, None, "t", "m", metric, result, ("t", "m")))
        tested = significance_of(store, [curve])[curve]
        untied += len(tested.tied) < steps
        dropped += bool(tested.drops)
    print(f"{formula}: {untied / trials:.1%} lose a tie, {dropped / trials:.1%} show a drop")
    assert max(untied, dropped) <= 0.05 * trials


def test_steps_with_other_examples_are_not_tested(project):
    save(project, 1, acc=hits(5, n=90))
    save(project, 2, acc=hits(99))
    configure(project)
    evaluate()
    assert best(project)["acc"] == ("2", "")
    save(project, 3, acc=hits(98))
    evaluate()
    assert best(project)["acc"] == ("2", "2 3")


def test_lightnings_names_have_a_direction(project):
    for step in (1, 2):
        save(project, step, val_loss_epoch=step, train_acc_step=step, best_acc_epoch=step)
    configure(project)
    evaluate()
    assert best(project) == {"val_loss_epoch": ("1", ""), "train_acc_step": ("2", "")}


def test_an_unknown_direction_is_left_out_and_a_guess_is_told(project, capsys):
    for step in (1, 2):
        save(project, step, val_loss=step, norm=step, loss_scale=step)
    configure(project, primary="t/norm")
    evaluate()
    assert best(project) == {"val_loss": ("1", "")}
    printed = summary(capsys)
    assert "Guessed from the name: lower is better for t/val_loss" in printed
    assert "`higher_is_better` is set: t/norm, t/loss_scale" in printed

    configure(project, {"higher_is_better": {"norm": False, "val_loss": True}}, primary="t/norm")
    printed = summary(capsys)
    assert best(project) == {"val_loss": ("2", ""), "norm": ("1", "")}
    assert "Guessed from the name" not in printed
    assert "Best t/norm: 1 at a@1" in printed


def test_every_built_in_metric_knows_its_direction():
    prompted = {"data": "d", "prompt": "p"}
    texts = ["f1", "rouge_l", "bleu", "chrf", "wer", "cer"]
    tasks = {
        "perplexity": {"data": "d"},
        "completion": prompted | {"target": "t"},
        "multiple_choice": prompted | {"choices": "c", "answer": "a"},
        "generation": prompted | {"target": "t", "metrics": texts},
        "classification": {"data": "d", "text": "t", "label": "l"},
        "zero_shot": {"data": "d", "image": "i", "label": "l", "classes": "c"},
        "retrieval": {"data": "d", "image": "i", "caption": "c"},
        "arithmetic": {},
    }
    config = Config(checkpoints="runs", tasks={t: {"type": t, **rest} for t, rest in tasks.items()})
    for task, settings in config.tasks.items():
        for name in settings.metric_names():
            lower = "perplexity" in name or name in ("loss", "bits_per_byte", "wer", "cer")
            assert config.direction(task, name) == Direction(-1 if lower else 1, inferred=False)


def test_a_misspelt_direction_is_an_error(project):
    task = {"type": "perplexity", "data": "d", "higher_is_better": {"los": True}}
    project.configure(tasks={"t": task})
    with pytest.raises(UserError, match=r'tasks.t.higher_is_better: .* did you mean "loss"'):
        CONFIG.load()


def test_a_result_with_subtasks_is_shown_as_those_tasks(project, monkeypatch):
    for step in (1, 2):
        save(project, step, **{"arc/acc": hits(step * 40), "arc/brier": step, "wiki/a/b": 1})
    configure(project)
    evaluate()
    monkeypatch.setattr(PythonTask, "HAS_SUBTASKS", True)
    with republished() as session:
        for status in session.statuses:
            status.results()["t"].higher_is_better["arc/brier"] = False
        (project.output / "best.csv").unlink()
    assert list(session.snapshot.table.values(status)) == ["t.arc/acc", "t.arc/brier", "t.wiki/a/b"]
    assert project.values("t.arc", "acc") == {1: 0.4, 2: 0.8}
    assert project.table("summary")[0]["t.wiki/a/b"] == "1.0"
    assert best(project) == {"acc": ("2", "2"), "brier": ("1", "")}


def test_only_a_harness_task_has_parts():
    harness = {"type": "lm_eval", "tasks": ["arc"], "higher_is_better": {"arc/x": False}}
    config = Config(checkpoints="runs", tasks={"t": TASK, "h": harness}, primary="h.arc/x")
    assert (config.why_no_metric("h.arc/acc"), config.direction("h.arc", "x").sign) == (None, -1)
    assert "as in h.arc_easy/acc" in config.why_no_metric("h/acc")
    assert 'no task "t.arc"' in config.why_no_metric("t.arc/acc")


def test_only_what_is_new_is_worked_out(project, monkeypatch):
    for run, step in ((run, step) for run in "ab" for step in range(1, 7)):
        save(project, step, run, acc=hits(90 if step == 2 else 50 - step))
    configure(project)
    evaluate()
    read, rendered, terms, render = [], [], Store.terms, page.render
    monkeypatch.setattr(Store, "terms", lambda s, r: read.append((r.run, r.step)) or terms(s, r))
    monkeypatch.setattr(page, "render", lambda *given: rendered.append(1) or render(*given))
    evaluate()
    assert (read, rendered) == ([], [])

    save(project, 7, acc=hits(10))
    evaluate()
    assert (sorted(read), rendered) == ([("a", 2), ("a", 6), ("a", 7)], [1])


def test_deleted_or_damaged_files_are_made_again(project):
    for step in (1, 2, 3):
        save(project, step, acc=hits(30 * step))
    configure(project)
    evaluate()
    files = [project.output / name for name in ("best.csv", "report.html")]
    before = [file.read_bytes() for file in files]
    files[0].write_text("edited")
    files[1].unlink()
    for cache in project.output.glob(".ckpteval/cache/*/*.json"):
        cache.write_text("[1")
    evaluate()
    assert [file.read_bytes() for file in files] == before

    shutil.rmtree(project.output / ".ckpteval")
    (project.output / "a/eval-results-1/t/terms.json").write_text("{")
    evaluate()
    assert best(project)["acc"] == ("3", "3"), "what cannot be tested is not called tied"


def test_a_rerun_imports_no_slow_library(project):
    for step in (1, 2):
        save(project, step, acc=hits(30 * step))
    configure(project, primary="t/acc")
    evaluate()
    script = (
        "import sys, pathlib, ckpteval\n"
        "assert 'numpy' not in sys.modules\n"
        "import ckpteval.control.pipeline as p\n"
        "config = p.ConfigSource([pathlib.Path('configs/config.yaml')])\n"
        "p.Session(p.Project.load(config), p.Machine(1), read_only=False).publish()\n"
        "print(sorted({'scipy', 'matplotlib', 'torch'} & set(sys.modules)))"
    )
    assert project.command(sys.executable, "-c", script).stdout.strip() == "[]"
