"""Few-shot sources, headers, choices and encodings, as data sets and people have them."""

import json
import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.core.errors import UserError
from ckpteval.core.notes import collected
from ckpteval.core.text import read_text
from ckpteval.tasks import TASK_TYPES
from support.inprocess import CONFIG

ROWS = [{"q": f"Q{i}", "a": f"A{i}"} for i in range(5)]
PAIRS = {"type": "completion", "prompt": "q", "target": "a"}
QUIZ = {"type": "multiple_choice", "prompt": "q", "answer": "key"}


def task_of(settings, data, **more):
    return TASK_TYPES[settings["type"]].model_validate(settings | {"data": data} | more)


def questions(data, **settings):
    return [(each["choices"], each["answer"]) for each in task_of(QUIZ, data, **settings).prepare()]


@pytest.mark.parametrize("sampler", ["first", "random"])
@pytest.mark.parametrize(
    "source", ["./d.jsonl", "sub/../d.jsonl", "link.jsonl", "copy.jsonl", "copy.csv", "more.jsonl"]
)
def test_a_row_is_never_its_own_example(project, source, sampler):
    for name in ("d.jsonl", "copy.jsonl", "sub/unused"):
        project.write_rows(name, ROWS)
    project.write_rows("more.jsonl", [row | {"id": 7} for row in [*ROWS, {"q": "x", "a": "y"}]])
    (project.root / "link.jsonl").symlink_to("d.jsonl")
    pd.DataFrame(ROWS).to_csv("copy.csv", index=False)
    fewshot = {"count": 3, "sampler": sampler}
    examples = task_of(PAIRS, "d.jsonl", fewshot=fewshot | {"data": source}).prepare()
    for example in examples:
        assert len({prompt for prompt, _ in example["shots"]} - {example["prompt"]}) == 3
    if "copy" not in source and "more" not in source:
        assert examples == task_of(PAIRS, "d.jsonl", fewshot=fewshot).prepare()


def test_a_copy_with_too_few_other_rows(project):
    for name in ("d.jsonl", "copy.jsonl"):
        project.write_rows(name, ROWS)
    with pytest.raises(UserError, match="count is 5, but there are only 4"):
        task_of(PAIRS, "d.jsonl", fewshot={"count": 5, "data": "copy.jsonl"}).prepare()


@pytest.mark.parametrize("columns", [None, ["english", "german"]])
def test_only_the_very_header_is_left_out_and_that_is_said(project, columns):
    project.write("d.csv", "english,german\nEnglish,German\ncat,Katze\nenglish,german\ndog,Hund\n")
    task = task_of(PAIRS, "d.csv", prompt="english", target="german", columns=columns)
    with collected() as notes:
        assert [each["target"] for each in task.prepare()] == ["German", "Katze", "Hund"]
    assert "d.csv, line 4 is the header again" in list(notes.warnings)[-1]


def test_a_missing_field_does_not_make_its_name_the_prompt(project):
    project.write_rows("d.jsonl", [*ROWS, {"a": "A"}])
    with pytest.raises(UserError, match=r'prompt uses "q", which d\.jsonl, line 6 does not have'):
        task_of(PAIRS, "d.jsonl").prepare()
    with collected() as notes:
        task_of(PAIRS, "d.jsonl", prompt="question").prepare()
    assert 'prompt is "question", which is not a field' in next(iter(notes.warnings))


RAGGED = [
    {"q": "1", "A": "a", "B": "b", "C": None, "D": None, "key": "B"},
    {"q": "2", "A": "a", "B": "b", "C": "c", "D": None, "key": "C"},
    {"q": "3", "A": "a", "B": "b", "C": "c", "D": "d", "key": "D"},
]


@pytest.mark.parametrize("name", ["d.csv", "d.xlsx", "d.parquet", "nulls.jsonl", "absent.jsonl"])
@pytest.mark.parametrize("form", ["X", "{{ X }}", "({{ row['X'] }})"])
def test_blank_last_options_are_no_choices(project, name, form):
    frame = pd.DataFrame(RAGGED)
    frame.to_csv("d.csv", index=False)
    frame.to_excel("d.xlsx", index=False)
    frame.to_parquet("d.parquet")
    project.write_rows("nulls.jsonl", RAGGED)
    project.write_rows("absent.jsonl", [{k: v for k, v in row.items() if v} for row in RAGGED])
    texts = [f"({text})" if "(" in form else text for text in "abcd"]
    found = questions(name, choices=[form.replace("X", letter) for letter in "ABCD"])
    assert found == [(texts[:2], 1), (texts[:3], 2), (texts, 3)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("q,a,,c,C", "line 2: choices holds a blank before its last"),
        ("q,a,b,,C", "line 2: the answer 'C' is none of its choices"),
        ("q,a,,,A", "line 2: a question needs at least two choices"),
    ],
)
def test_blanks_that_could_hide_a_mistake(project, row, message):
    project.write("d.csv", f"q,A,B,C,key\n{row}\n")
    with pytest.raises(UserError, match=re.escape(message)):
        questions("d.csv", choices=["A", "B", "C"])


# The key "3" is a label. As an index or as a text it would name another choice.
LABELLED = [(["x", "y", "z"], "ABC", "A"), (["3", "5", "7", "9"], "1234", "3")]
FORMS = {
    "columns": lambda texts, labels: {"text": texts, "label": list(labels)},
    "objects": lambda *both: [{"text": t, "label": n} for t, n in zip(*both, strict=True)],
    "mapping": lambda texts, labels: dict(zip(labels, texts, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_answer_is_looked_up_among_its_rows_labels(project, form):
    rows = [{"q": "?", "c": FORMS[form](texts, labels), "key": k} for texts, labels, k in LABELLED]
    expected = [(LABELLED[0][0], 0), (LABELLED[1][0], 2)]
    project.write_rows("d.jsonl", rows)
    project.write_rows("nested.jsonl", [row | {"c": {"inner": row["c"]}} for row in rows])
    pd.DataFrame(rows).to_csv("d.csv", index=False)
    assert questions("d.jsonl", choices="c") == questions("d.csv", choices="c") == expected
    assert questions("nested.jsonl", choices="c.inner") == expected
    if form == "columns":
        pd.DataFrame(rows).to_parquet("d.parquet")
        pd.read_parquet("d.parquet").to_csv("arrays.csv", index=False)
        assert questions("d.parquet", choices="c.text") == expected
        assert questions("arrays.csv", choices="c") == expected
    project.write_rows("d.jsonl", [rows[0], rows[1] | {"key": "C"}])
    with pytest.raises(UserError, match="line 2: the answer 'C' is not the label"):
        questions("d.jsonl", choices="c")
    assert questions("d.jsonl", choices="c", answer_format="letter") == expected


POLISH = "q,a\nStolica? Może się myli,Kraków ąę\n"


def test_an_assumed_encoding_is_named_and_can_be_set(project, capsys):
    def said(**more):
        project.configure(tasks={"t": PAIRS | {"data": "d.csv"} | more})
        commands.check(Project.load(CONFIG))
        return " ".join(capsys.readouterr().out.split())

    project.save(1)
    project.write("d.csv", POLISH.encode("cp1250"))
    assert re.search("warning: d.csv .* Windows-1252 .* `encoding: ", said())
    stated = said(encoding="Windows-1250")
    assert "Kraków ąę" in stated and "warning" not in stated


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1250", "šťastný"), ("cp1251", "Вопрос"), ("shift_jis", "質問"), ("latin-1", "café")],
)
@pytest.mark.parametrize("name", ["d.csv", "d.jsonl", "d.json", "d.txt"])
def test_a_stated_encoding_gives_the_task_that_utf8_gives(project, encoding, word, name):
    row = json.dumps({"text": word}, ensure_ascii=False)
    text = {"d.csv": f"text\n{word}", "d.jsonl": row, "d.json": f"[{row}]", "d.txt": word}[name]
    plain, stated = (task_of({"type": "perplexity"}, name, encoding=e) for e in (None, encoding))
    for saved in (encoding, "utf-8", "utf-16"):
        project.write(name, text.encode(saved))
        assert stated.prepare() == [{"text": word}]
    assert stated.key(stated.prepare()) == plain.key(plain.prepare())


def test_a_wrong_encoding_is_refused(project):
    for name in ("klingon", "base64"):
        with pytest.raises(ValidationError, match="is not an encoding"):
            task_of(PAIRS, "d.csv", encoding=name)
    project.write("d.csv", POLISH.encode("cp1250"))
    with pytest.raises(UserError, match="line 2: the text is not all ascii"):
        task_of(PAIRS, "d.csv", encoding="ascii").prepare()
    project.write("d.csv", POLISH.encode("utf-16")[:-1])
    with pytest.raises(UserError, match="line 2: the text is not all utf-16"):
        task_of(PAIRS, "d.csv").prepare()


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_valid_utf8_is_always_read_as_utf8(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode())
    with collected() as notes:
        assert read_text(path) == read_text(path, encoding="cp1250") == text
    assert not notes.warnings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "q,a\né,質問\n", "“Вопрос”, or not"])
def test_unicode_needs_no_key(project, encoding, text):
    assert read_text(project.write("d.txt", text.encode(encoding))) == text


@pytest.mark.parametrize("sampler", ["first", "random"])
def test_a_row_with_another_id_is_still_that_row(project, sampler):
    project.write_rows("d.jsonl", [row | {"id": i} for row in ROWS for i in range(2)])
    for example in task_of(PAIRS, "d.jsonl", fewshot={"count": 3, "sampler": sampler}).prepare():
        prompts = [prompt for prompt, _ in example["shots"]]
        assert len(prompts) == 3 and example["prompt"] not in prompts
