"""Data in many files or compressed, and what a command need not read again."""

import gzip
import json
import os
import time

import pyarrow
import pytest
from PIL import Image

from ckpteval.config.project import Project
from ckpteval.core.errors import UserError
from ckpteval.tasks import images
from ckpteval.tasks.perplexity import Perplexity
from support.inprocess import CONFIG

# `printf '{"text": "from zstd"}\n' | zstd`
FROM_ZSTD = bytes.fromhex("28b52ffd0458b100007b2274657874223a202266726f6d207a737464227d0aab3203ed")


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def load(project, data, **settings):
    project.configure(tasks={"t": {"type": "perplexity", "data": data, **settings}})
    return Project.load(CONFIG)


def texts(project, data, **settings):
    return [example["text"] for example in load(project, data, **settings).examples["t"]]


def test_globs_and_lists_are_read_in_sorted_order(project):
    project.write("val/web/b.jsonl.zst", zstd(lines("3")) + FROM_ZSTD)
    project.write("val/web/a.jsonl.gz", gzip.compress(lines("2")))
    project.write("val/code/z.csv", "text\n1\n")
    project.write("val/code/.hidden.txt", "no")
    project.write("val/code/empty.jsonl", "")
    expected = ["1", "2", "3", "from zstd"]
    assert texts(project, "val/*/*") == texts(project, "val/**") == expected
    assert texts(project, ["val/web/*", "val/code/z.csv", "val/web/a.jsonl.gz"]) == expected
    named = texts(project, "val/*/*", text="{{ _folder }} {{ _file }}", limit=2)
    assert named == ["code z.csv", "web a.jsonl.gz"]
    project.write("whole.jsonl", lines(*expected))
    assert load(project, "val/*/*").tasks["t"].key == load(project, "whole.jsonl").tasks["t"].key


def test_a_name_with_brackets_is_a_file_and_the_added_fields_hide_none(project):
    project.write("a[1].jsonl", lines("literal"))
    project.write("a1.jsonl", lines("matched"))
    assert texts(project, "a[1].jsonl") == ["literal"]
    project.write("b.csv", "File,n\nown,1\n")
    assert texts(project, ["b.csv"], text="{{ file }} {{ _file }}") == ["own b.csv"]
    with pytest.raises(UserError, match='uses "folder"'):
        texts(project, ["b.csv"], text="{{ folder }}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("val/*.json", r"no file matches val/\*.json\n.*val holds: a.jsonl"),
        (["val/a.jsonl", "val/b.jsonl"], "val/b.jsonl does not exist"),
        (["val/a.jsonl", "vall/*"], r"no file matches vall/\*"),
        ("val/*.jsonl", r"val/bad.jsonl, line 1"),
        ("cut.jsonl.zst", "cut.jsonl.zst cannot be read"),
        ("plain.jsonl.zst", "plain.jsonl.zst cannot be read"),
        ([], "at least 1"),
    ],
)
def test_mistakes(project, data, message):
    project.write("val/a.jsonl", lines("a"))
    project.write("val/bad.jsonl", '{"other": 1}\n')
    project.write("cut.jsonl.zst", zstd(lines(*map(str, range(99))))[:-5])
    project.write("plain.jsonl.zst", lines("a"))
    with pytest.raises(UserError, match=message):
        load(project, data)


def test_a_watcher_notices_a_new_file(project):
    project.write("val/a.jsonl", lines("a"))
    loaded = load(project, "val/*.jsonl")
    assert loaded.changed_files() == []
    project.write("val/b.jsonl", lines("b"))
    assert loaded.changed_files() == ["val/b.jsonl"]


def run():
    """Load the project as a command that evaluates does, once its files' times have settled."""
    time.sleep(0.05)
    loaded = Project.load(CONFIG)
    loaded.freeze_examples()
    return loaded


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_unchanged_data_is_not_read_again_and_any_change_is(project, monkeypatch):
    file = project.write("val/a.txt", "caf\xe9 one".encode("cp1252"))
    first = load(project, "val/*.txt")
    calls = counting(monkeypatch, Perplexity, "prepare")
    run()
    again = run()
    assert len(calls) == 1
    assert (again.tasks, again.examples, again.notes) == (first.tasks, first.examples, first.notes)
    assert again.notes["t"].warnings

    before = file.stat()
    file.write_bytes("caf\xe9 two".encode("cp1252"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run().examples["t"] == [{"text": "caf\xe9 two"}]
    project.write("val/b.txt", "more")
    loaded = run()
    assert len(loaded.examples["t"]) == 2
    loaded.store.examples_file(loaded.tasks["t"].key).write_text('[{"text": "damaged"}]')
    assert run().examples == loaded.examples
    assert texts(project, "val/*.txt", text="{{ text }}!")[1] == "more!"


def test_an_edit_on_another_node_is_seen_although_stat_is_out_of_date(project, monkeypatch):
    old, real = project.write("a.txt", "old").stat(), os.stat
    load(project, "a.txt")
    run()
    project.write("a.txt", "newer")
    monkeypatch.setattr(os, "stat", lambda p, **more: old if p == "a.txt" else real(p, **more))
    assert run().examples["t"] == [{"text": "newer"}]


def test_an_edit_to_the_few_shot_file_or_an_included_config_is_seen(project):
    def first(name, content):
        project.write(name, content)
        return run().examples["t"][0]

    task = "{type: completion, data: a.csv, target: '{{ a }}', fewshot: {count: 1, data: b.csv}"
    project.write("a.csv", "q,a\nx,1\n")
    project.write("b.csv", "q,a\ny,2\n")
    project.configure(tasks={}, include=[str(project.root / "tasks.yaml")])
    for mark in "?!":
        included = f"tasks:\n  t: {task}, prompt: '{{{{ q }}}}{mark}'}}"
        assert first("tasks.yaml", included)["prompt"] == f"x{mark}"
    assert first("b.csv", "q,a\nz,3\n")["shots"] == [["z!", "3"]]


def test_images_lie_beside_their_own_file_and_are_hashed_once(project, monkeypatch):
    for folder, colour in {"a": "red", "b": "blue"}.items():
        project.write(f"val/{folder}/rows.csv", "image,caption\n0.png,a square\n")
        Image.new("RGB", (2, 2), colour).save(f"val/{folder}/0.png")
    task = {"type": "retrieval", "data": "val/*/rows.csv", "image": "image", "caption": "caption"}
    project.configure(tasks={"t": task})
    calls = counting(monkeypatch, images, "digest_of_image")
    key = run().tasks["t"].key
    assert run().tasks["t"].key == key and len(set(calls)) == len(calls) == 2
    Image.new("RGB", (2, 2), "green").save("val/b/0.png")
    assert run().tasks["t"].key != key
