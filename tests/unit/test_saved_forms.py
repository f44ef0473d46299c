"""Data files and configs as people save them, and the limits on them."""

import gzip
import io
import json
import re
import sys

import openpyxl
import pytest

from ckpteval.config.project import Project
from ckpteval.core import bounded
from ckpteval.core.errors import UserError
from ckpteval.tasks import TASK_TYPES
from support.inprocess import CONFIG

TABLE = [
    ["question text", "A", "B", "answer"],
    ['Café, or "tea"?', "NA", "None", "1"],
    ["What; {{ 7 * 7 }}", "007", "1e5", "0"],
]
CLEAN = [
    {"prompt": 'Café, or "tea"?', "choices": ["NA", "None"], "answer": 1},
    {"prompt": "What; {{ 7 * 7 }}", "choices": ["007", "1e5"], "answer": 0},
]
TASK = {"type": "multiple_choice", "prompt": "{{ row['question text'] }}", "answer": "answer"}


def delimited(delimiter=",", header=TABLE[0], end="\n"):
    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' if re.search('[",;]', cell) else cell

    return "".join(delimiter.join(map(quoted, row)) + end for row in [header, *TABLE[1:]])


def workbook(*sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append([int(cell) if cell in ("0", "1") else cell for cell in row])
    book.save(content)
    return content.getvalue()


def prepared(project, name, content, **settings):
    project.write(name, content)
    settings = TASK | {"data": name, "choices": ["{{ A }}", "B"]} | settings
    return TASK_TYPES[settings["type"]].model_validate(settings).prepare()


CSV = delimited()
FORMS = {
    "bom.csv": "\ufeff" + CSV,
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.encode("cp1252"),
    "crlf.csv": delimited(end="\r\n"),
    "cr.csv": delimited(end="\r"),
    "blank-rows.csv": "\n" + delimited(end="\n,,,\n \n"),
    "title.csv": "My quiz, second draft\nanswer key inside,,,\n\n" + CSV,
    "semicolons.csv": "Quiz\n" + delimited(";"),
    "tabs.csv": delimited("\t"),
    "commas.tsv": CSV,
    "sep.csv": "sep=|\n" + delimited("|"),
    "spaced.csv": delimited(", "),
    "trailing.csv": delimited(end=",,\n"),
    "UPPER.CSV": CSV,
    "headers.csv": delimited(header=[" Question_Text", "a", "b ", "ANSWER"]),
    "quoted.tsv": delimited("\t"),
    "unquoted.tsv": "".join("\t".join(row) + "\n" for row in TABLE),
    "joined.csv": CSV.replace("What", "\0").replace(
        '"\0', "\ufeff" + CSV.split("\n")[0] + '\n"What'
    ),
    "book.XLSX": workbook([["Notes"], ["none"]], [["Quiz"], [], *TABLE]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_examples(project, name):
    assert prepared(project, name, FORMS[name]) == CLEAN


@pytest.mark.parametrize("cell", ['["x y", "it\'s"]', "['x y', \"it's\"]", "['x y'\n \"it's\"]"])
@pytest.mark.parametrize("answer", ["1", " 1.0", "b", "(B)", "it's"])
def test_lists_and_labels_in_cells(project, cell, answer):
    content = 'question text,options,answer\nq,"' + cell.replace('"', '""') + f'",{answer}\n'
    (example,) = prepared(project, "a.csv", content, choices="options")
    assert (example["choices"], example["answer"]) == (["x y", "it's"], 1)


def test_labels_from_1_are_caught_beyond_the_limit(project):
    content = "question text,A,B,answer\nq,x,y,1\nr,x,y,2\n"
    with pytest.raises(UserError, match="seem to count from 1"):
        prepared(project, "a.csv", content, limit=1)
    assert prepared(project, "a.csv", content, limit=1, answer_format="one_based")[0]["answer"] == 0


def test_a_table_of_one_column_keeps_its_separators(project):
    project.write("a.csv", 'Text\n"one, two"\nthree; four|five\ntext\n')
    task = TASK_TYPES["perplexity"].model_validate({"type": "perplexity", "data": "a.csv"})
    assert [each["text"] for each in task.prepare()] == ["one, two", "three; four|five", "text"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.replace("Café", "Вопрос").encode("cp1251"), "line 2: the text is not all"),
        ("a.csv", CSV.encode() + "é,1,2,0".encode("cp1252"), "line 4: the text is not all"),
        ("a.csv", delimited(header=["Question Text", "question_text", "B", "answer"]), "could be"),
        ("a.csv", "sep=;\nTitle\n" + delimited(";") + "Total: 2\n", "line 6 has 1 cells"),
        ("a.xlsx", workbook(TABLE, TABLE), "could be in the sheets"),
        ("a.xlsx", workbook([*TABLE, ["q", "x", "y", "7"]]), "row 4: the answer '7'"),
        ("a.xlsx", CSV, "not a whole Excel workbook"),
        ("a.csv", "a," * 20_000, "line 1: more than the limit of 10,000 columns"),
        ("a.jsonl", '{"a":' * 100 + "1" + "}" * 100, "line 1 is nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_ambiguous_or_too_large_is_named(project, name, content, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        prepared(project, name, content)


@pytest.mark.parametrize(
    "prompt",
    ["{{ A.__class__.__mro__ }}", "{{ A * 10**9 }}", "{{ 9**(99**9) }}", "{{ row.clear() }}"],
)
def test_templates_are_sandboxed(project, monkeypatch, prompt):
    monkeypatch.setattr(bounded, "SECONDS", 0.2)
    with pytest.raises(UserError, match="prompt cannot be rendered"):
        prepared(project, "a.csv", CSV, prompt=prompt)


YAML = """checkpoints: café/*
resources: {runtime: 2h}
tasks:
  t: {type: python, function: "probe.py:evaluate", options: {lr: 1e-4, id: 007, a: no}}
"""


@pytest.mark.parametrize(
    "content",
    ["\ufeff" + YAML, YAML.encode("utf-16"), YAML.encode("cp1252"), YAML.replace("\n", "\r\n\r\n")],
    ids=["bom", "utf-16", "windows", "crlf"],
)
def test_configs(project, content):
    project.write("configs/config.yaml", content)
    config = Project.load(CONFIG).config
    assert (config.checkpoints[0].path, config.resources.runtime) == ("café/*", 120)
    assert config.tasks["t"].options == {"lr": 1e-4, "id": "007", "a": "no"}


ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(30)
)
LIMITED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (900 << 20,) * 2)
from ckpteval.cli import main
sys.argv[1:] = ["check", "configs/config.yaml"]
main()
"""


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (ALIASES, "more than 100,000 values"),
        ("a: " + "[" * 50_000, "nested more than 64 deep"),
        ("a: &a [*a]", "holds itself"),
        ("#" * 2_000_000, "limit of 1 MiB"),
        (
            "checkpoints: x\ntasks: {t: {type: perplexity, data: a.jsonl.gz}}",
            "line 2 is over the limit",
        ),
    ],
    ids=["aliases", "nesting", "cycle", "size", "row"],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(project, config, cause):
    project.write("configs/config.yaml", config)
    project.write("a.jsonl.gz", gzip.compress(b"{}\n") + gzip.compress(b"a" * (1 << 24)) * 200)
    said = project.command(sys.executable, "-c", LIMITED, status=1).stdout
    assert cause in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "Q: {question text}"}, "write a field as \"{{ row['question text'] }}\""),
        ({"prompt": "Q: {{ question text }}"}, "write that field as {{ row['question text'] }}"),
        ({"choices": ["A", "B", "E"]}, 'choices uses "E", which a.csv, line 2 does not have'),
    ],
)
def test_a_slip_in_naming_a_field_is_not_scored(project, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepared(project, "a.csv", CSV, **settings)


def test_a_list_in_a_jsonl_file(project):
    rows = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
    assert prepared(project, "a.jsonl", json.dumps(rows, indent=1)) == CLEAN


def test_check_in_an_ascii_locale(project):
    project.write("a.csv", CSV)
    project.save(1)
    project.configure(tasks={"t": TASK | {"data": "a.csv", "choices": ["A", "B"]}})
    project.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Caf\\xe9" in project.ckpteval("check")


def test_fixed_text_that_only_resembles_a_slip(project):
    settings = {"prompt": r"Use \boxed{answer}", "choices": ["A", "B", "None of them"]}
    first = prepared(project, "a.csv", CSV, **settings)[0]
    assert (first["prompt"], first["choices"][2]) == (r"Use \boxed{answer}", "None of them")
