"""Generation tasks from config to table: samples, votes, math, thinking, messages and scorers."""

import contextlib
import importlib.util
import math
import re
import shutil
import statistics
from pathlib import Path

import pytest

from ckpteval.config.project import Project
from ckpteval.control.look import lookup
from ckpteval.control.terminal.summary import print_summary
from ckpteval.core.errors import UserError
from ckpteval.results.analysis.pairing import TermReader, why_unpaired
from ckpteval.tasks import math_answers
from ckpteval.tasks.generation import Generation
from ckpteval.tasks.requests import Generated
from ckpteval.tasks.scorer import Scorer
from support.inprocess import CONFIG, evaluate, open_session
from support.models import CHAT_TEMPLATE, save_model
from support.scripted import script

ROWS = [{"id": f"q{i}", "q": f"What is {i} and {i}?", "a": str(2 * i)} for i in range(1, 4)]
TASK = {"type": "generation", "data": "rows.jsonl", "prompt": "q", "target": "a"}
FOUR = {"temperature": 1.0, "samples": 4}
OUTPUTS = [["2", "2", "3", "5"], ["1", "1", "1", "4"], ["7", "8", "9", ""]]


@pytest.fixture
def run(project):
    """Evaluates one checkpoint with these settings, and returns the task's metrics."""
    save_model("runs/a/checkpoint-1")
    project.write_rows("rows.jsonl", ROWS)

    def with_settings(**settings):
        task = {name: value for name, value in (TASK | settings).items() if value is not None}
        project.configure(tasks={"g": task})
        evaluate()
        return {row["metric"]: float(row["value"]) for row in project.table("metrics")}

    return with_settings


def graded(outputs, target, **settings):
    sampling = {"temperature": 1, "samples": len(outputs)}
    task = Generation.model_validate(TASK | sampling | settings)
    example = {"prompt": "", "targets": [target]}
    return task.score(example, [Generated(text, False, "stop") for text in outputs])


def test_the_row_is_the_unit_of_every_metric(project, run, monkeypatch):
    script(monkeypatch, OUTPUTS)
    found = run(**FOUR, metrics=["pass@1", "pass@2", "pass@4", "maj@4"])
    assert found == pytest.approx(
        {
            "exact_match": (2 / 4 + 1 / 4) / 3,
            "pass@1": (2 / 4 + 1 / 4) / 3,
            "pass@2": (5 / 6 + 3 / 6) / 3,
            "pass@4": 2 / 3,
            "maj@4": 1 / 3,
        }
    )
    first = project.table("metrics")[0]
    assert (first["n"], first["ci_low"]) == ("3", "0.0")
    assert float(first["stderr"]) == pytest.approx(statistics.stdev([0.5, 0.25, 0]) / math.sqrt(3))
    lines = project.samples("a", 1, "g")
    assert [line["outputs"] for line in lines] == OUTPUTS
    assert lines[0]["ended_by"] == ["end_token"] * 4
    assert {row["metric"] for row in project.table("best")} == set(found)


def test_samples_differ_and_do_not_depend_on_the_other_rows(project, run):
    def outputs(**settings):
        run(**FOUR, max_new_tokens=6, **settings)
        return [line["outputs"] for line in project.samples("a", 1, "g")]

    every = outputs()
    assert len({text for row in every for text in row}) == 12
    assert outputs(limit=2) == every[:2]
    assert outputs(seed=1) != every


def test_a_scorer_runs_again_after_an_edit_or_a_fault_without_the_checkpoint(
    project, run, monkeypatch
):
    asked = script(monkeypatch, OUTPUTS)
    scored = FOUR | {"target": None, "scorer": "check.py:score", "metrics": ["pass@4"]}
    project.write("check.py", "def score(row, output):\n    return int(output) > int(row['a'])")
    assert run(**scored) == {}
    reason = project.states("g", "reason")[1]
    assert "rows.jsonl, line 3: the scorer check.py:score raised ValueError" in reason

    shutil.rmtree("runs/a/checkpoint-1")
    shutil.rmtree(project.output / ".ckpteval/hold", ignore_errors=True)
    project.write(
        "check.py",
        "def score(row, output):\n"
        "    print('noise')\n"
        "    return {'score': output == row['a'], 'f1': int(output) if output else None}",
    )
    found = run(**scored, by="id")
    assert found["score"] == pytest.approx(0.25) and found["pass@4"] == pytest.approx(2 / 3)
    assert found["f1"] == pytest.approx((12 / 4 + 7 / 4 + 24 / 3) / 3)
    assert found["f1.q3"] == 8
    assert len(asked) == 12 and project.all_done() and not project.table("stale")
    assert project.samples("a", 1, "g")[2]["scores"][3] == {"score": 0, "f1": None}


def test_rows_that_a_scorer_leaves_out_are_not_counted_and_still_pair(project, run, monkeypatch):
    project.write("check.py", "def score(row, output):\n    return int(output) if output else None")
    script(monkeypatch, [["1"], [""], ["0"]])
    assert run(scorer="check.py:score", metrics=["pass@1"])["pass@1"] == 0.5
    save_model("runs/a/checkpoint-2", seed=2)
    script(monkeypatch, [["1"], ["3"], ["2"]])
    run(scorer="check.py:score", metrics=["pass@1"])
    loaded = Project.load(CONFIG)
    a, b = lookup(loaded).curves_named("g/score", ["a"])[0].points
    assert [(each.value, each.metric.n) for each in (a, b)] == [(0.5, 2), (2, 3)]
    assert why_unpaired(a, b) is None
    # The row that was left out stands at the mean, so it adds nothing to the spread.
    assert TermReader(loaded.store).contributions(a).values.tolist() == [1.25, 0.5, -0.25]


@pytest.mark.parametrize(
    "body, message",
    [
        ("while True: pass", "took longer than 1 s"),
        ("__import__('os')._exit(3)", "ended its process with the status 3"),
        ("return 'yes'", "it must return a finite number"),
        ("return float('nan')", "it must return a finite number"),
        ("return {'outputs': 1}", 'a metric named "outputs"'),
    ],
)
def test_a_scorers_fault_names_the_row(project, body, message):
    project.write("check.py", f"def score(row, output):\n    {body}")
    scorer = Scorer("check.py:score", [], 1)
    with pytest.raises(UserError, match=rf"(?s)line 7: the scorer check.py:score.*{message}"):
        scorer.scores({"row": {}, "_place": "line 7"}, "text", {"outputs"})
    scorer.close()


def test_unfinished_thinking_is_no_answer(project, run, monkeypatch):
    script(monkeypatch, [["3?\n\nNo.</think>\n\n2"], ["4"], ["6</think>5"]])
    assert run(thinking="</think>") == pytest.approx(
        {"exact_match": 1 / 3, "unfinished_thinking": 1 / 3}
    )


@pytest.mark.parametrize(
    ("template", "options", "thinks"),
    [
        ("qwen3", {}, True),  # the model opens the thinking
        ("qwen3_thinking_2507", {}, True),  # the template does
        ("qwen3", {"enable_thinking": False}, False),
        ("qwen3_5_nothink", {}, False),
    ],
)
def test_a_real_template_that_turns_thinking_off_is_no_score_of_zero(
    project, run, template, options, thinks
):
    trl = importlib.util.find_spec("trl") or pytest.skip("trl has the templates")
    if not (file := Path(trl.origin).with_name("chat_templates") / f"{template}.jinja").exists():
        pytest.skip("this trl lacks the template")
    shutil.copy(file, "runs/a/checkpoint-1/chat_template.jinja")
    found = run(chat=True, chat_options=options, thinking="</think>", max_new_tokens=2)
    assert found == ({"exact_match": 0, "unfinished_thinking": 1} if thinks else {})
    assert thinks or "the model will not think" in project.states("g", "reason")[1]


def test_the_summary_shows_what_was_asked_for(project, run, monkeypatch, capsys):
    script(monkeypatch, [["2"] * 4] * 3)
    run(
        **FOUR,
        thinking="</think>",
        metrics=[f"{v}@{k}" for v in ("maj", "pass") for k in (4, 2, 1)],
    )
    with contextlib.closing(open_session()) as session:
        print_summary(session.snapshot, session.hold)
    printed = capsys.readouterr().err
    assert re.findall(r"g/\S+", printed) == ["g/maj@4"]
    assert "no output at a@1 finished its thinking" in printed


def test_a_conversations_next_turn_is_generated_with_the_templates_options(
    project, run, monkeypatch
):
    asked = script(monkeypatch, [["Fine."], ["No."]])
    project.write("runs/a/checkpoint-1/chat_template.jinja", CHAT_TEMPLATE + "{{ mood }}")
    turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Fine."}]
    own = {"chat_template_kwargs": {"mood": "sad"}}
    project.write_rows("rows.jsonl", [{"chat": turns}, {"chat": turns * 2} | own])
    chat = {"messages": "chat", "system": "Be brief.", "chat_options": {"mood": "glad"}}
    assert run(prompt=None, target=None, **chat) == {"exact_match": 0.5}
    opening = "<s>[system]\nBe brief.</s>[user]\nWell?</s>[assistant]\n"
    assert asked == [f"{opening}glad", f"{opening}Fine.</s>[user]\nWell?</s>[assistant]\nsad"]


@pytest.mark.parametrize(
    "target, output, is_right",
    [
        (r"\frac{1}{2}", r"So it is $\boxed{0.5}$.", 1),
        ("1,000", "The answer is 1000.", 1),
        (r"2\sqrt{2}", "2", 0),
        (r"2\pi", r"\boxed{2}", 0),
        (r"2\pi", r"2\pi", 1),
        ("x+1", r"\boxed{1 + x}", 1),
        ("even", "even", 1),
        ("She has 3 and gets 15.\n#### 18", "#### 18", 1),
        ("She has 3 and gets 15.\n#### 18", "She has 15", 0),
        ("18", "", 0),
    ],
)
def test_math(target, output, is_right):
    assert graded([output], target, metrics=["math"])["math"] == is_right


def test_equal_formulas_vote_together_and_no_answer_has_no_vote():
    outputs = ["0.5", r"\boxed{\frac12}", "1/2", "3", "3", *["I do not know"] * 4]
    line = graded(outputs, r"\frac{1}{2}", metrics=["math", "maj@9", "pass@1"])
    assert (line["maj@9"], line["pass@1"]) == pytest.approx((1, 3 / 9))


@pytest.mark.slow
def test_an_answer_that_sympy_cannot_finish_is_wrong_and_marked(monkeypatch):
    monkeypatch.setattr(math_answers, "SECONDS", 1.0)
    line = graded([r"\boxed{9^{9^{9^9}}}", "4"], "4", metrics=["math", "maj@2"])
    assert [each["math"] for each in line["scores"]] == [0, 1] and line["maj@2"] == 1
    assert line["scores"][0]["math_timed_out"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"samples": 4}, "`samples` needs a `temperature`"),
        (FOUR | {"metrics": ["pass@8"]}, "pass@8 needs `samples: 8`"),
        ({"metrics": ["maths"]}, 'did you mean "math"'),
        ({"metrics": ["pass@0"]}, "there is no metric"),
        ({"target": None}, "give either `target`"),
        ({"messages": "chat"}, "give either `prompt`"),
        ({"chat_options": {"a": 1}}, "needs `chat: true`"),
        ({"chat": True, "chat_options": {"tokenize": True}}, "cannot set"),
        ({"scorer": "probe.py:evalute"}, 'defines no "evalute"'),
        ({"target": None, "scorer": "probe.py:evaluate", "metrics": ["f1"]}, "f1 needs a `target`"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, message):
    project.write_rows("rows.jsonl", ROWS)
    project.configure(tasks={"g": TASK | settings})
    with pytest.raises(UserError, match=message):
        Project.load(CONFIG)
