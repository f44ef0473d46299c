"""Large or endless input costs what is used of it, or is refused with the limit's name."""

import gzip
import json
import pickle
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.core import bounded, limits, text
from ckpteval.core.errors import UserError
from ckpteval.formats.arguments import cleaned, read_run_args
from ckpteval.formats.inert import Damaged
from ckpteval.tasks import TASK_TYPES, data
from ckpteval.tasks.data import read_rows
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render
from support.inprocess import CONFIG, evaluate

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]) << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from ckpteval.cli import main
sys.argv[1:] = ["check", "configs/config.yaml"]
main()
"""
PAIRS = {"type": "completion", "prompt": "q", "target": "a"}
SENTENCE = "The quick brown fox jumps over the lazy dog again and again and again!"
ENDLESS = r"^(\w+\s?)+$"


def check_under_caps(project, mebibytes, status):
    project.environment["OPENBLAS_NUM_THREADS"] = "1"
    said = project.command(sys.executable, "-c", CAPPED, str(mebibytes), status=status).stdout
    assert "Traceback" not in said
    return said


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(bounded, "SECONDS", 0.2)


def prepare(settings, **more):
    return TASK_TYPES[settings["type"]].model_validate(settings | more).prepare()


ALIASES = f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]"


def test_aliases_of_a_long_text(project):
    project.write("configs/config.yaml", ALIASES)
    with pytest.raises(UserError, match=r"line 2: with its aliases .* limit of 4 MiB"):
        CONFIG.load()
    with pytest.raises(Damaged, match="limit of 4 MiB"):
        read_run_args(str(project.write("hparams.yaml", ALIASES)))


def test_arguments_are_bounded_in_any_format(project):
    with pytest.raises(Damaged, match="limit of 4 MiB"):
        cleaned(pickle.loads(pickle.dumps({"a": ["x" * 100_000] * 1000})))
    with pytest.raises(Damaged, match="limit of 4 MiB"):
        read_run_args(str(project.write("args.yaml", "#" * 5_000_000)))
    with pytest.raises(Damaged, match="10,000 bits"):
        read_run_args(str(project.write("args.yaml", f"a: 0x{'f' * 9000}")))
    assert cleaned({"a_" * 50_000 + "api_key": "secret", "b": 1}).values == {"b": 1}


def test_yaml_is_parsed_no_further_than_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_SETTINGS", 100)
    with pytest.raises(limits.YamlPastLimit, match="more than 100 values"):
        yaml.load(f"[{'1, ' * 5000} }} not YAML", limits.ModestLoader)


def test_aliases_add_to_the_depth():
    chain = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(70))
    with pytest.raises(limits.YamlPastLimit, match="nested more than 64"):
        yaml.load(chain, limits.ModestLoader)
    shallow = "".join(chain.splitlines(keepends=True)[:50])
    assert yaml.load(shallow, limits.ModestLoader) == yaml.safe_load(shallow)


def test_a_config_of_many_mistakes_names_the_first(project):
    project.configure(checkpoints=[[1]] * 2000)
    with pytest.raises(UserError, match="further mistakes") as raised:
        CONFIG.load()
    assert len(str(raised.value).splitlines()) == 51


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "longer",
        ),
        ("{{ ((9 ** 999) ** 999) ** 999 }}", "longer"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "longer"),
        ("{{ lipsum(99999999) }}", "longer"),
        ("{{ q.center(9999999999) }}", "more memory"),
        ("{{ 'q' | center(9999999999) }}", "more memory"),
        ("{{ '%2000000000s' % q }}", "more memory"),
        ("{{ '{:>9999999999}'.format(q) }}", "more memory"),
        ("{% set s = q * 999999 %}{% for a in range(999) %}{{ s }}{% endfor %}", "over"),
    ],
)
def test_templates(impatient, template, limit):
    with pytest.raises(UserError, match=f"for line 1: .*{limit} (than )?the limit"):
        render(template, Row({"q": "x"}, "line 1"), "prompt")
    assert len(bytes(2 * bounded.MEMORY)) > bounded.MEMORY  # the cap is gone


def test_a_template_that_is_slow_on_every_row(project, impatient, monkeypatch):
    monkeypatch.setattr(bounded, "SECONDS_ON_AVERAGE", 0.001)
    project.write_rows("d.jsonl", [{"q": "x", "a": "y"}] * 5000)
    slow = "{% for a in range(99999) %}{% if a < 0 %}{{ q }}{% endif %}{% endfor %}"
    with pytest.raises(UserError, match="on average"):
        prepare(PAIRS, data="d.jsonl", prompt=slow)


@pytest.mark.parametrize("more", [{"prompt": "{{ q * 100 }}"}, {"fewshot": {"count": 90}}])
def test_much_text_from_a_small_file(project, monkeypatch, more):
    monkeypatch.setattr("ckpteval.core.notes.LARGEST_FILE", 1 << 20)
    project.write_rows("d.jsonl", [{"q": f"{i:200}", "a": "y"} for i in range(100)])
    project.configure(tasks={"t": PAIRS | {"data": "d.jsonl"} | more})
    with pytest.raises(UserError, match="texts come to more than the limit of 1 MiB"):
        Project.load(CONFIG)


@pytest.mark.parametrize("part", ["{{", "{{ q }}"])
def test_a_very_long_template(project, impatient, part):
    project.write_rows("d.jsonl", [{"q": "x", "a": "y"}])
    with pytest.raises(UserError, match=r"not a valid template|the limit|RecursionError|recursion"):
        prepare(PAIRS, data="d.jsonl", prompt=part * 140_000)


def test_an_endless_step_pattern(project, impatient):
    project.save(1, run="a_long_name_of_a_run_with_many_words_in_it")
    project.configure(checkpoints=[{"path": "runs", "step": r"(\w+\s?)+=(\d+)"}])
    with pytest.raises(UserError, match=r"`step` .* longer than the limit"):
        evaluate()


def test_a_run_with_too_large_arguments_is_evaluated_with_a_warning(project, capsys):
    project.save(1)
    project.write("runs/a/hparams.yaml", ALIASES)
    project.configure()
    evaluate()
    commands.check(Project.load(CONFIG))
    assert re.search("warning: runs/a/hparams.yaml .* limit of 4 MiB", capsys.readouterr().out)
    assert project.values() == {1: 1}


def test_an_endless_chat_template(impatient):
    from ckpteval.tasks.requests import Message
    from ckpteval.worker.engine.chat import ChatTemplate
    from support.chats import chat_tokenizer

    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(UserError, match="longer than the limit"):
        ChatTemplate(chat_tokenizer(loops)).prompt((Message("user", "Hi"),))


def test_a_pattern_on_a_target_and_on_an_output(project, impatient):
    task = TASK_TYPES["generation"].model_validate(
        PAIRS | {"type": "generation", "data": "d.jsonl", "extract": ENDLESS}
    )
    project.write_rows("d.jsonl", [{"q": "x", "a": "y"}])
    with pytest.raises(UserError, match=r"`extract` .*The quick.* longer than the limit"):
        task.score_again(task.prepare()[0], {"output": SENTENCE, "truncated": False})
    project.write_rows("d.jsonl", [{"q": "x", "a": SENTENCE}])
    with pytest.raises(UserError, match="longer than the limit"):
        task.prepare()


def test_a_pattern_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(bounded.first_match, r"é(\d+)", "1é23", "step").result() == "23"
        assert pool.submit(bounded.first_match, r"\d", "none", "step").result() is None
        with pytest.raises(UserError, match="longer than the limit"):
            pool.submit(bounded.first_match, ENDLESS, SENTENCE, "step").result()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    rows=st.lists(st.dictionaries(st.text(), JSON, max_size=3), min_size=1, max_size=4),
    indent=st.sampled_from([None, 1]),
    wrapped=st.booleans(),
    block=st.sampled_from([4, 8, 44]),
)
def test_json_is_the_same_wherever_its_blocks_end(tmp_path_factory, rows, indent, wrapped, block):
    path = tmp_path_factory.getbasetemp() / "any.json"
    content = {"n": 1.5e300, "tags": ["a"], "data": rows, "z": {}} if wrapped else rows
    path.write_text(json.dumps(content, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", block)
        assert [row.fields for row in read_rows(str(path))] == rows


@pytest.mark.parametrize("mistake", ['{"a": }]', '{"a": 1} {}]', "{}", "{},]", '{"a": "x', "{}] 1"])
@pytest.mark.parametrize("gap", [" ", "\n"])
def test_a_mistake_in_json_is_placed_as_json_places_it(project, monkeypatch, mistake, gap):
    monkeypatch.setattr(text, "_BLOCK", 8)
    content = "[" + f'{{"a": "some text"}},{gap}' * 9 + mistake
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads(content)
    with pytest.raises(UserError, match=f"line {raised.value.lineno}, column .*not JSON") as ours:
        read_rows(str(project.write("d.json", content)))
    assert mistake == "{},]" or f"column {raised.value.colno}:" in str(ours.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_text_is_the_same_wherever_its_blocks_end(project, monkeypatch, encoding, end):
    monkeypatch.setattr(text, "_BLOCK", 16)
    for shift in range(16):
        lines = ["a" * (40 + shift), "", "café – 5 €", "b" * shift, "“quoted” words", "last"]  # noqa: RUF001
        path = project.write("d.txt", end.join(lines).encode(encoding))
        assert "".join(text.read_lines(path)).split("\n") == lines


@pytest.mark.parametrize("name", ["d.jsonl", "d.json", "d.csv", "d.tsv", "d.parquet", "d.xlsx"])
def test_every_format_has_the_limits(project, monkeypatch, name):
    frame = pd.DataFrame({"q": ["short", "x" * 30_000] * 20, "a": "y"})
    frame.to_json("d.jsonl", orient="records", lines=True)
    frame.to_json("d.json", orient="records")
    frame.to_csv("d.csv", index=False)
    frame.to_csv("d.tsv", index=False, sep="\t")
    frame.to_parquet("d.parquet")
    frame.to_excel("d.xlsx", index=False)
    monkeypatch.setattr(data, "_KEPT_UNCHECKED", 100_000)
    assert [row.fields for row in read_rows(name)] == frame.to_dict("records")
    for limit, size in {"LARGEST_ROW": 20_000, "LARGEST_FILE": 200_000, "MOST_ROWS": 30}.items():
        with monkeypatch.context() as patch:
            patch.setattr(data, limit, size)
            with pytest.raises(UserError, match="the limit of"):
                read_rows(name)
            assert len(read_rows(name, limit=1)) == 1


def test_a_few_rows_of_large_files_take_little_memory(project):
    """Each unpacks to 300 MiB, and the command may have 250."""
    row = {"q": "x" * (1 << 16), "a": "y"}
    line, many = json.dumps(row), 16 * 10
    files = {
        "d.jsonl.gz": ("", f"{line}\n", ""),
        "list.json.gz": ("[", f"{line},", f"{line}]"),
        "wrapped.json.gz": ('{"data": [', f"{line},", f"{line}]}}"),
        "d.csv.gz": ("q,a\n", f"{row['q']},y\n", ""),
        "d.tsv.gz": ("q\ta\n", f"{row['q']}\ty\n", ""),
    }
    for name, (start, each, end) in files.items():
        parts = (gzip.compress(part.encode(), 1) for part in (start, each * many, end))
        project.write(name, next(parts) + next(parts) * 30 + next(parts))
    project.write_rows("other.jsonl", [{"q": "?", "a": "!"}])
    shots = {"count": 2, "sampler": "random", "data": "d.jsonl.gz"}
    tasks = {name: PAIRS | {"data": name, "limit": 10} for name in files}
    project.configure(tasks=tasks | {"shots": PAIRS | {"data": "other.jsonl", "fewshot": shots}})
    project.save(1)
    assert check_under_caps(project, 250, status=0).count("10 examples") == len(files)


def test_small_files_that_unpack_past_a_limit(project):
    repeats = pa.DictionaryArray.from_arrays(pa.array([0] * 2000), pa.array(["x" * (1 << 20)]))
    pq.write_table(pa.table({"text": repeats}), "a.parquet", compression="zstd", store_schema=False)
    pq.write_table(pa.table({"text": ["x" * (70 << 20)]}), "b.parquet", compression="zstd")
    project.write("c.json.gz", gzip.compress(b'[{},\n{"text": "%s"}]' % (b"x" * (70 << 20)), 1))
    listed = pa.table({"text": pa.ListArray.from_arrays([0, 2000], repeats)})
    pq.write_table(listed, "d.parquet", compression="zstd", store_schema=False)
    names = ("a.parquet", "b.parquet", "c.json.gz", "d.parquet")
    project.configure(tasks={name: {"type": "perplexity", "data": name} for name in names})
    said = check_under_caps(project, 1500, status=1)
    assert "a.parquet holds more than the limit of 1,024 MiB" in said
    assert len(re.findall("(row 1|line 2): a row is over the limit of 64 MiB", said)) == 3


def test_too_little_memory_is_said_plainly(project):
    project.write("d.jsonl.gz", gzip.compress(b'{"text": "%s"}\n' % (b"x" * (1 << 20))) * 300)
    project.configure(tasks={"t": {"type": "perplexity", "data": "d.jsonl.gz"}})
    assert "tasks.t: there is not enough memory" in check_under_caps(project, 250, status=1)


def test_shots_come_from_the_whole_file_whatever_the_limit(project):
    project.write_rows("d.jsonl", [{"q": f"Q{i}", "a": "A"} for i in range(300)])
    examples = prepare(PAIRS, data="d.jsonl", limit=20, fewshot={"count": 3, "sampler": "random"})
    generator = random.Random(1234)  # as lm-evaluation-harness draws
    for index, example in enumerate(examples):
        drawn = [i for i in generator.sample(range(300), 4) if i != index][:3]
        assert example["shots"] == [[f"Q{i}", "A"] for i in drawn]
