"""`composite` tasks: their value, interval and tests, and all that chooses by them."""

import json
import math

import numpy as np
import pytest
import scipy.stats
from scored_runs import TASK, command, configure, hits, save

from ckpteval.config.project import Project
from ckpteval.control.look import look
from ckpteval.control.notices import notices
from ckpteval.control.retention import best_checkpoints
from ckpteval.core.definitions import Component, Definition
from ckpteval.core.errors import UserError
from ckpteval.core.records import Provenance, Result
from ckpteval.results.composites import CompositeMetrics
from ckpteval.results.publishing.backlog import _trainings
from ckpteval.tasks import estimates, paired
from ckpteval.tasks.base import Scores
from ckpteval.tasks.python import PythonTask
from support.inprocess import CONFIG, evaluate
from support.models import save_model
from support.project import probe_task
from support.scripted import script

OF = {"t/acc": {"chance": 0.25}, "u/loss": {"weight": -2}}
RNG = np.random.default_rng(0)
ACC = RNG.random((3, 80)) < [[0.9], [0.8], [0.3]]
LOSS = RNG.normal(0, 1, 50) + RNG.normal([[3], [2.1], [2]], 0.3, (3, 50))


def set_up(project, of=OF, more=None, **config):
    tasks = {"core": {"type": "composite", "of": of}, "t": TASK, "u": TASK | {"version": 2}}
    configure(project, **{"tasks": tasks | (more or {}), "primary": "core/score"} | config)


@pytest.fixture
def saved(project):
    for i in range(3):
        save(project, i + 1, acc=ACC[i], loss=LOSS[i], loss_too=LOSS[i] + RNG.normal(0, 0.1, 50))
    set_up(project)
    return project


def row_at(project, step):
    rows = project.table("metrics")
    return next(r for r in rows if (r["task"], r["step"]) == ("core", str(step)))


def test_value_and_interval_equal_welchs(saved):
    evaluate()
    # The score is the first mean less the second, which is what Welch's test is about.
    first, second = (ACC[0] - 0.25) / 0.75 / 3, 2 * LOSS[0] / 3
    expected = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    row = row_at(saved, 1)
    assert float(row["value"]) == pytest.approx(first.mean() - second.mean())
    assert (float(row["ci_low"]), float(row["ci_high"])) == pytest.approx(tuple(expected))
    assert row["n"] == "130"
    assert {r["task"] for r in saved.table("status")} == {"t", "u"}
    view = json.loads((saved.output / "a/eval-results-1/metrics.json").read_text())
    assert view["metrics"]["core/score"] == float(row["value"])

    [found] = json.loads(command("compare", "a@1", "a@best", "--task", "core", "--json").stdout)
    changes = (1.0 * ACC[1] - ACC[0]) / 0.75 / 3, 2 * (LOSS[1] - LOSS[0]) / 3
    test = scipy.stats.ttest_ind(*changes, equal_var=False)
    assert found["p_value"] == pytest.approx(test.pvalue, rel=1e-9, abs=0)
    assert (found["ci_low"], found["ci_high"]) == pytest.approx(tuple(test.confidence_interval()))


def test_parts_on_the_same_examples_are_not_taken_as_independent(saved):
    set_up(saved, {"t/loss": {"weight": -1}, "t/loss_too": {"weight": -1}})
    evaluate()
    scores = json.loads((saved.root / "runs/a/checkpoint-1/scores.json").read_text())
    expected = scipy.stats.sem(np.add(scores["loss"], scores["loss_too"]) / 2)
    assert float(row_at(saved, 1)["stderr"]) == pytest.approx(expected)
    assert row_at(saved, 1)["n"] == "50"


def test_a_category_is_lined_up_with_its_whole_task(project, monkeypatch):
    level = np.random.default_rng(1).choice([1.0, 2.0], 80)
    project.write(
        "d.jsonl", "".join(f'{{"q": "{i}", "level": {n}}}\n' for i, n in enumerate(level))
    )
    task = {"type": "generation", "data": "d.jsonl", "prompt": "{{ q }}", "target": "{{ q }}"}
    tasks = {
        "t": task | {"by": "level"},
        "all": {"type": "composite", "of": ["t/exact_match"]},
        "core": {"type": "composite", "of": ["t/exact_match.1", "all/score"]},
    }
    project.configure(tasks=tasks)
    for step in (1, 2):
        save_model(f"runs/a/checkpoint-{step}", seed=step)
        script(monkeypatch, [[str(i) if hit else "no"] for i, hit in enumerate(ACC[step])])
        evaluate()

    def stderr(hits):  # of the two means' mean, by the delta method
        own = (level == 1) * (hits - hits[level == 1].mean()) / (level == 1).mean()
        return scipy.stats.sem((hits + own) / 2)

    assert float(row_at(project, 1)["stderr"]) == pytest.approx(stderr(1.0 * ACC[1]))
    assert row_at(project, 1)["n"] == "80"
    [found] = json.loads(command("compare", "a@1", "a@2", "--task", "core", "--json").stdout)
    width = 2 * scipy.stats.t.ppf(0.975, 79) * stderr(1.0 * ACC[2] - ACC[1])
    assert found["ci_high"] - found["ci_low"] == pytest.approx(width)


def test_it_chooses_the_best_and_a_change_computes_nothing(saved):
    more = {"test": probe_task() | {"select": {"best": 1}}}
    set_up(saved, more=more, hold={"keep_best": 1})
    evaluate()
    assert not saved.calls()  # it waits for both parts
    evaluate()
    assert saved.new_calls() == [2]  # neither the best accuracy nor the best loss
    found = look(Project.load(CONFIG))
    assert best_checkpoints(found.project.config, found.statuses) == {("a", 2)}
    [best] = (row for row in saved.table("best") if row["task"] == "core")
    assert best["step"] == "2"
    assert best["tied_steps"].startswith("2")  # step 1 is far worse
    assert (
        "reaches -1.5 at a@2"
        in command("bisect", "--run", "a", "--metric", "core/score", "--threshold", "-1.5").output
    )

    def point():
        [training] = _trainings(look(Project.load(CONFIG)).table)
        return next(p for p in training.points if (p.task, p.step) == ("core", 1))

    before = point()
    set_up(saved, ["t/acc"])
    assert evaluate() == []
    assert saved.values("core", "score") == pytest.approx(dict(enumerate(ACC.mean(1), 1)))
    assert saved.table("leaderboard")[0]["step"] == "1"
    assert point().values == {"core/score": pytest.approx(ACC[0].mean())}
    assert point().version != before.version


def test_naming_it_evaluates_its_parts(saved):
    more = {"other": probe_task(), "outer": {"type": "composite", "of": ["core/score", "t/acc"]}}
    set_up(saved, more=more)
    saved.run("--task", "outer")
    core, outer = saved.values("core", "score"), saved.values("outer", "score")
    assert outer == pytest.approx({s: (core[s] + ACC[s - 1].mean()) / 2 for s in (1, 2, 3)})
    assert not saved.calls()

    save(saved, 4, acc=hits(5), loss=[1, 2])
    set_up(saved, more=more, checkpoints=[{"path": "runs", "tasks": ["core"]}])
    evaluate()
    assert 4 in saved.values("core", "score")
    assert not saved.calls()
    assert "score: ((t/acc - 0.25) / 0.75 - 2 * u/loss) / 3" in command("check").output


def test_it_is_absent_where_a_part_is_and_says_why(saved):
    save(saved, 4, acc=hits(5), los=[1, 2])
    save(saved, 0, acc=0.5, loss=1)
    evaluate()
    assert list(saved.values("core", "score")) == [0, 1, 2, 3]
    assert row_at(saved, 0)["stderr"] == ""
    [notice] = notices(look(Project.load(CONFIG)))
    assert notice == 'core has no score at a@4, which lacks u/loss; did you mean "los"?'


def test_a_direction_that_only_the_result_tells_is_checked_too(saved, monkeypatch):
    scores = Scores({"bias": estimates.mean([1, 2])}, higher_is_better={"bias": False})
    monkeypatch.setattr(PythonTask, "evaluate", lambda *_: scores)
    set_up(saved, ["t/bias"])
    evaluate()
    assert saved.values("core", "score") == {}
    assert "write {weight: -1} for it" in notices(look(Project.load(CONFIG)))[0]
    set_up(saved, {"t/bias": {"weight": -1}})
    evaluate()
    assert saved.values("core", "score")[1] == -1.5


@pytest.mark.parametrize(
    ("of", "message"),
    [
        (["t/acc", "u/loss"], r"u/loss.*lower is better.*write \{weight: -1\}"),
        ({"t/acc": {"weight": -2}}, "must be positive"),
        ({"t/acc": {"weight": 0}}, "leave the metric out"),
        ({"t/acc": {"chance": 1}}, "less than 1"),
        (["t/acc", "t/acc"], "listed twice"),
        (["tes/acc"], 'did you mean "test"'),
        (["t"], "write it as task/metric"),
        (["core/score"], "a part of itself"),
        (["test/acc"], "cannot run on only that"),
        ([{"t/acc": 1}], "write a list such as"),
    ],
)
def test_mistakes(project, of, message):
    set_up(project, of, {"test": TASK | {"select": {"best": 1}}})
    with pytest.raises(UserError, match=message):
        CONFIG.load()


class StoreInMemory:
    def __init__(self, folder):
        self.cache_file, self.samples = lambda name: folder / name, lambda result: []

    def terms(self, result):
        return {name: metric.terms for name, metric in result.metrics.items()}


def test_coverage(tmp_path):
    """Three tasks of unlike sizes. Two of the parts share examples, and mostly agree on them."""
    rng, trials = np.random.default_rng(1), 1500
    parts = (
        Component("arc", "acc", 1 / 3, "arc"),
        Component("arc", "acc_norm", 1 / 3, "arc"),
        Component("piqa", "acc", 1 / 2, "piqa"),
        Component("val", "perplexity", -0.02, "val"),
    )
    definition, estimator = Definition(parts), CompositeMetrics(StoreInMemory(tmp_path))
    made = Provenance.model_construct()

    def truth(gain):
        return (0.4 + gain) / 3 + (0.45 + gain) / 3 + (0.7 + gain) / 2 - 0.02 * math.exp(2 - gain)

    def results(luck, gain):
        arc, piqa, tokens, nats = luck
        arc, piqa = (np.where(rng.random(len(u)) < 0.3, rng.random(len(u)), u) for u in (arc, piqa))
        loss = estimates.ratio(tokens * (nats - gain + rng.normal(0, 0.2, 60)), tokens)
        metrics = {
            "arc": {
                "acc": estimates.proportion(1 * (arc < 0.4 + gain)),
                "acc_norm": estimates.proportion(1 * (arc < 0.45 + gain)),
            },
            "piqa": {"acc": estimates.proportion(1 * (piqa < 0.7 + gain))},
            "val": {"perplexity": estimates.exponential(loss)},
        }
        return {
            t: Result.model_construct(run="a", metrics=m, provenance=made)
            for t, m in metrics.items()
        }

    def contributions(found):
        metrics = ((part, found[part.task].metrics[part.metric]) for part in parts)
        return paired.combined(
            (part, paired.Contributions.of(m.formula, np.array(m.terms, float)))
            for part, m in metrics
        )

    values = differences = 0
    for trial in range(trials):
        luck = rng.random(120), rng.random(200), rng.integers(5, 50, 60), rng.normal(2, 0.5, 60)
        a, b = results(luck, 0), results(luck, 0.05)
        metric = estimator.metric(definition, definition.value(a), a, str(trial))
        values += metric.ci_low < truth(0) < metric.ci_high
        low, high = paired.interval(contributions(a), contributions(b))
        differences += low < truth(0.05) - truth(0) < high
    print(f"\ncomposite: covers {values / trials:.1%}, a difference {differences / trials:.1%}")
    assert 0.93 <= values / trials <= 0.97
    assert 0.93 <= differences / trials <= 0.97
