"""`by`, `keep` and `where`, and the metrics that a finished task can gain."""

import contextlib
import math
import shutil

import numpy as np
import pytest

from ckpteval.config.project import Project
from ckpteval.control.look import lookup
from ckpteval.core.console import console
from ckpteval.core.errors import UserError
from ckpteval.results.analysis.compare import compare
from ckpteval.results.analysis.flips import flips_between
from support.inprocess import CONFIG, evaluate, open_session
from support.models import SENTENCES, save_model

ROWS = [
    {
        "id": index,
        "text": text,
        "start": text[:12].strip(),
        "options": ["thé", "a dog", "rain"],
        "answer": index % 3,
        "kind": ("error analysis", "v1.5")[index % 2],
        "output": "theirs",
    }
    for index, text in enumerate(SENTENCES)
]
PROMPTED = {"data": "rows.jsonl", "prompt": "start"}
TASKS = {
    "p": {"type": "perplexity", "data": "rows.jsonl"},
    "c": PROMPTED | {"type": "completion", "target": "{{ options[answer] }}"},
    "m": PROMPTED | {"type": "multiple_choice", "choices": "options", "answer": "answer"},
    "g": PROMPTED | {"type": "generation", "target": "text", "max_new_tokens": 4},
}


def evaluated(project, tasks=TASKS, **settings):
    project.configure(tasks={name: task | settings for name, task in tasks.items()})
    evaluate()
    assert project.all_done(), project.table("status")
    numbers = ("value", "stderr", "ci_low", "ci_high", "n")
    return {
        f"{row['task']}/{row['metric']}": [float(row[name]) for name in numbers]
        for row in project.table("metrics")
    }


def prepared(project, rows=ROWS, **settings):
    project.write_rows("rows.jsonl", rows)
    project.configure(tasks={"m": TASKS["m"] | settings})
    return Project.load(CONFIG).examples["m"]


@pytest.fixture
def checkpoint(project):
    project.write_rows("rows.jsonl", ROWS)
    save_model("runs/a/checkpoint-1")
    return project.root / "runs/a/checkpoint-1"


def test_a_category_equals_a_task_of_its_rows_and_needs_no_weights(project, checkpoint):
    alone = evaluated(project, where="kind == 'v1.5'")
    plain = evaluated(project)
    lines = project.samples("a", 1, "m")
    shutil.rmtree(checkpoint)

    found = evaluated(project, by="kind", keep=["id", "answer", "output"])
    assert {name: found[name] for name in plain} == plain and len(found) == 3 * len(plain)
    for name, numbers in alone.items():
        assert found[f"{name}.v1.5"] == pytest.approx(numbers, rel=1e-3) and numbers[-1] == 3
    kept = {"id": 1, "row.answer": 1, "row.output": "theirs", "kind": "v1.5"}
    assert project.samples("a", 1, "m")[1] == lines[1] | kept
    with contextlib.closing(open_session()) as session:
        table = session.snapshot.table
        assert table.overall_values(table.statuses[0]).keys() == plain.keys()
    assert table.config.direction("m", "acc.error analysis").sign == 1
    assert table.config.why_no_metric("m/acc.v1.5") is None

    assert evaluated(project, by="{{ id // 3 }}")["m/acc.0"][-1] == 3
    assert project.samples("a", 1, "m")[4] == lines[4] | {"category": "1"}


def test_a_finished_task_gains_answer_bpb_and_answer_prob(project, checkpoint):
    evaluated(project, {name: TASKS[name] for name in "cm"})
    logprobs = np.array([line["logprobs"] for line in project.samples("a", 1, "m")])
    shutil.rmtree(checkpoint)
    more = {
        "c": TASKS["c"] | {"metrics": ["answer_bpb"]},
        "m": TASKS["m"] | {"metrics": ["answer_bpb", "answer_prob"]},
    }
    found = evaluated(project, more)
    right = logprobs[range(6), [row["answer"] for row in ROWS]]
    sizes = np.array([5, 6, 5] * 2)  # " thé" has five bytes
    assert found["m/answer_bpb"][0] == pytest.approx(np.mean(-right / math.log(2) / sizes))
    assert found["c/answer_bpb"] == pytest.approx(found["m/answer_bpb"], rel=1e-4)
    shares = np.exp(right) / np.exp(logprobs).sum(1)
    assert found["m/answer_prob"][0] == pytest.approx(shares.mean())
    directions = Project.load(CONFIG).config.direction
    assert [directions("m", name).sign for name in ("answer_bpb", "answer_prob")] == [-1, 1]


def test_a_categorys_flips_are_shown_with_their_own_rows(project, checkpoint):
    evaluated(project, {"m": TASKS["m"]}, by="kind")
    loaded = Project.load(CONFIG)
    (curve,) = lookup(loaded).curves_named("m/acc.v1.5", ["a"])
    (flip,) = flips_between(loaded, curve.points * 2, (np.zeros(3), np.array([0, 1, 0])), 2)
    assert (flip.example, flip.text["prompt"]) == (3, ROWS[3]["start"])


def test_compare_lists_categories_only_for_a_named_task(project, checkpoint, capsys):
    evaluated(project, {"m": TASKS["m"]}, by="kind")
    for tasks, as_json in (([], False), (["m"], False), ([], True)):
        console.cache_clear()
        compare(lookup(Project.load(CONFIG)), ("a@1", "a@1"), tasks, as_json=as_json, flips=0)
        table, notes = capsys.readouterr()
        assert ("acc.v1.5" in table) == bool(tasks or as_json) != ("with --task" in notes)


def test_where_comes_before_limit_and_few_shot_examples(project):
    examples = prepared(project, where="id > 1", limit=2, fewshot={"count": 1, "sampler": "first"})
    starts = [row["start"] for row in ROWS]
    assert [each["prompt"] for each in examples] == starts[2:4]
    assert [each["shots"][0][0] for each in examples] == [starts[3], starts[2]]


def test_where_does_not_make_answers_seem_to_count_from_one(project):
    assert [each["answer"] for each in prepared(project, where="{{ answer > 0 }}")] == [1, 2] * 2


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"where": "id > 9"}, "no rows for which `where` is true"),
        ({"where": "level > 1"}, 'where uses "level", which rows.jsonl, line 1 does not have'),
        ({"where": "level"}, 'where uses "level"'),
        ({"where": "kind"}, "gives a text"),
        ({"where": "options > 1"}, "where cannot be rendered for rows.jsonl, line 1"),
        ({"where": "kind > 1"}, "compares the text 'error analysis' in \"kind\" with 1"),
        ({"where": "id = 1"}, "where is not"),
        ({"by": "subject"}, 'by uses "subject"'),
        ({"by": "options"}, "line 1: `by: options` gives"),
        ({"keep": ["number"]}, 'keep uses "number"'),
    ],
)
def test_mistakes_are_named(project, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(project, **settings)


def test_a_tables_text_is_never_silently_unequal_to_a_number(project):
    project.write("rows.csv", "start,A,B,answer,level\nOne,a,b,A,3\nTwo,a,b,B,4\n")
    table = {"data": "rows.csv", "choices": ["A", "B"]}
    assert [e["prompt"] for e in prepared(project, **table, where="level | int != 3")] == ["Two"]
    for condition in ("level != 3", "level not in [3, 5]", "3 < level"):
        with pytest.raises(UserError, match=r"(?s)rows.csv, line 2.*`level \| int`"):
            prepared(project, **table, where=condition)


def test_too_many_categories_are_refused(project):
    with pytest.raises(UserError, match="has 101 values, which is more than the limit of 100"):
        prepared(project, [ROWS[0] | {"id": number} for number in range(101)], by="id")
