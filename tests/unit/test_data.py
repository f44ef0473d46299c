import gzip
import json
import re

import pandas as pd
import pytest

from ckpteval.core.errors import UserError
from ckpteval.tasks import TASK_TYPES
from ckpteval.tasks.data import HubData, read_rows
from ckpteval.tasks.tables import Expected

ROWS = [{"q": 'Say "hi",\nplease', "a": "NA"}, {"q": "naïve\u2028x", "a": "007"}]
FRAME = pd.DataFrame(ROWS)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "a.jsonl": JSONL,
        "blank.jsonl": "\ufeff\n" + JSONL.replace("}\n", "}\r\n\r\n"),
        "a.jsonl.gz": gzip.compress(JSONL.encode()),
        "lines.json": JSONL,
        "list.json": json.dumps(ROWS, indent=1),
        "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
        "a.CSV": FRAME.to_csv(index=False),
        "wide.csv": FRAME.to_csv(index=False).encode("utf-16"),
        "a.tsv": FRAME.to_csv(index=False, sep="\t"),
        "a.parquet": FRAME.to_parquet(),
    }.items(),
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_every_format_gives_the_same_rows(project, name, content):
    project.write(name, content)
    assert [row.fields for row in read_rows(name)] == ROWS
    assert [row.fields for row in read_rows(name, limit=1)] == ROWS[:1]


def test_data_set_through_the_datasets_library(project, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project.root / "cache")
    project.write("set/test.jsonl", JSONL)
    assert [row.fields for row in read_rows(HubData(hub="set"))] == ROWS
    with pytest.raises(UserError, match='cannot load split "dev"'):
        read_rows(HubData(hub="set", split="dev"))


def test_stray_quotes_and_tables_with_no_header(project):
    project.write("a.tsv", '"open\t1\nshut"\t0\n')
    assert [row.fields["text"] for row in read_rows("a.tsv", Expected(["text", "label"]))] == [
        '"open',
        'shut"',
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": }', "a.jsonl, line 3, column 7: not JSON"),
        ("a.jsonl", "[1]", "line 1: a row must be an object"),
        ("a.jsonl", "[" * 100_000, "line 1 is nested more than 64 deep"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", 'a,b\n"x\ny",1\n1,2,3\n', "a.csv, line 4 has 3 cells, for 2 columns"),
        ("a.csv", 'a,b\n1,"2\n', "a.csv, line 2: unexpected end of data"),
        ("a.csv", "a,a\n1,2\n", 'two columns are called "a"'),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.txt.gz", "plain", "cannot be read"),
        ("a.doc", "", "cannot tell the format"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(project, name, content, message):
    project.write(name, content)
    with pytest.raises(UserError, match=re.escape(message)):
        read_rows(name)


def prepare(project, rows, **settings):
    project.write_rows("rows.jsonl", rows)
    return TASK_TYPES[settings["type"]].model_validate({"data": "rows.jsonl", **settings}).prepare()


def answers(project, values, choices=("x", "y", "z"), **settings):
    rows = [{"q": "?", "c": choices, "a": value} for value in values]
    examples = prepare(
        project, rows, type="multiple_choice", prompt="q", choices="c", answer="a", **settings
    )
    return [example["answer"] for example in examples]


@pytest.mark.parametrize(
    "values", [[0, 2], ["0", "2"], [0.0, 2.0], ["A", "c"], ["x", " z"], [0, "C"], ["(A)", "z"]]
)
def test_answer_forms(project, values):
    assert answers(project, values) == [0, 2]
    assert answers(project, values, choices="['x', 'y', 'z']") == [0, 2]


def test_answers_that_could_be_misread(project):
    with pytest.raises(UserError, match=r"line 2: .* seem to count from 1"):
        answers(project, [1, 3])
    assert answers(project, [1, 3], answer_format="one_based") == [0, 2]
    with pytest.raises(UserError, match="could be meant as index or text"):
        answers(project, ["1", "2"], choices=["1", "2", "3"])
    assert answers(project, ["1", "3"], choices=["1", "2", "3"]) == [0, 2]
    with pytest.raises(UserError, match="line 3: the answer 'w' is none of its choices"):
        answers(project, ["0", "1", "w"])
    with pytest.raises(UserError, match="line 1: the answer -1"):
        answers(project, [-1, 0])
    with pytest.raises(UserError, match="names no choice"):
        answers(project, [True, False], choices=["True", "False"])
    assert answers(project, [True, False], choices=["True", "False"], answer_format="text") == [
        0,
        1,
    ]
    with pytest.raises(UserError, match="must hold a list"):
        answers(project, [0], choices="['x' 'y', 'z']")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{{ question }}",
            'text uses "question", which rows.jsonl, line 1 does not have\n  it has: q, empty',
        ),
        ("{{ row['no such'] }}", 'text uses "no such"'),
        ("{{ empty }}", "a value is null"),
        ("{{ q", "not a valid template"),
        ("{{ q.__class__.__mro__ }}", "unsafe"),
        ("{q}", "uses no field"),
    ],
)
def test_bad_templates(project, template, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(project, [{"q": "x", "empty": None}], type="perplexity", text=template)


def test_data_is_never_a_template(project):
    rows = [{"a b": "{{ 7 * 7 }}"}]
    assert prepare(project, rows, type="perplexity", text='{{ row["a b"] }}\n') == [
        {"text": "{{ 7 * 7 }}\n"}
    ]


def test_too_few_rows_for_the_shots(project):
    with pytest.raises(UserError, match=r"fewshot\.count is 2, but there are only 1"):
        prepare(
            project,
            [{"q": "a"}, {"q": "b"}],
            type="completion",
            prompt="q",
            target="q",
            fewshot={"count": 2},
        )
