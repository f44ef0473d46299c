"""Token files: each format as its writer lays it out, against a plain torch loop."""

import math
import os
import struct
from contextlib import closing

import numpy as np
import pytest
import torch

from ckpteval.config.project import Project
from ckpteval.core.errors import UserError
from support.inprocess import CONFIG, evaluate, open_session, run_jobs
from support.models import VOCABULARY, save_model

LENGTH = 16
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 5 * LENGTH + 7)


def raw(project, name, dtype, ids=IDS):
    project.write(name, ids.astype(dtype).tobytes())
    return {"tokens": name, "dtype": dtype}


def numpy_file(project, name, dtype, ids=IDS):
    np.save(name, ids.astype(dtype))
    return {"tokens": name}


def llm_c(project, name, dtype):
    header = np.zeros(256, np.int32)
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(IDS)
    project.write(name, header.tobytes() + IDS.astype(dtype).tobytes())
    return {"tokens": name}


def megatron(project, name, dtype):
    prefix, lengths = name.partition(".")[0], np.array([30, 50, len(IDS) - 80], np.int32)
    offsets = (np.cumsum(lengths) - lengths).astype(np.int64) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4}[dtype], 3, 4)
    tables = lengths.tobytes() + offsets.tobytes() + np.arange(4, dtype=np.int64).tobytes()
    project.write(f"{prefix}.idx", header + tables)
    raw(project, f"{prefix}.bin", dtype)
    return {"tokens": name}


def datatrove(project, name, dtype):
    file = name.rstrip("*")
    project.write(f"{file}.metadata", f"gpt2|{np.dtype(dtype).itemsize}\n{len(IDS)}\n87 T")
    project.write(f"{file}.index", np.array([len(IDS)], np.uint64).tobytes())
    raw(project, file, dtype)
    return {"tokens": name}


FORMATS = [
    *((raw, f"raw-{dtype}.bin", dtype) for dtype in ("uint16", "uint32", "int32", "int64")),
    (raw, "olmo.npy", "uint32"),
    *((numpy_file, "real.npy", "uint16"), (numpy_file, "big-endian.npy", ">i8")),
    *((llm_c, "gpt2.bin", "uint16"), (llm_c, "llama3.bin", "uint32")),
    *((megatron, "a.bin", "uint16"), (megatron, "b.idx", "int32"), (megatron, "prefix", "int32")),
    *((datatrove, "a.ds", "uint16"), (datatrove, "b.ds*", "uint32")),
]


def task(data, **settings):
    return {"type": "perplexity", "data": data, "max_length": LENGTH, **settings}


def plain_loss(model, *arrays):
    nats = 0.0
    for ids in map(torch.tensor, arrays):
        for x, y in zip(ids[:-1].split(LENGTH), ids[1:].split(LENGTH), strict=True):
            with torch.no_grad():
                logits = model(x[None]).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, y, reduction="sum").item()
    return nats / sum(len(ids) - 1 for ids in arrays)


@pytest.fixture
def model(project):
    return save_model("runs/a/checkpoint-1", tokenizer=False)


@pytest.mark.parametrize(("write", "name", "dtype"), FORMATS, ids=[each[1] for each in FORMATS])
def test_each_format_gives_a_plain_loops_loss(project, model, write, name, dtype):
    project.configure(tasks={"ids": task(write(project, name, dtype))})
    evaluate()
    loss = plain_loss(model, IDS)
    rows = {row["metric"]: (float(row["value"]), row["n"]) for row in project.table("metrics")}
    assert rows == {
        "loss": (pytest.approx(loss, abs=1e-5), "6"),
        "perplexity": (pytest.approx(math.exp(loss), rel=1e-4), "6"),
    }


def test_a_limit_counts_windows_over_files_and_only_those_ids_are_in_the_key(project, model):
    parts = {"code": IDS[: LENGTH + 5], "web": IDS[::-1].copy()}
    for folder, ids in parts.items():
        raw(project, f"val/{folder}/0.bin", "uint16", ids)
    data = {"tokens": "val/*/*.bin", "dtype": "uint16"}
    project.configure(tasks={"ids": task(data, limit=5)})
    evaluate()
    used = parts | {"web": parts["web"][: 3 * LENGTH + 1]}
    assert project.values("ids", "loss")[1] == pytest.approx(plain_loss(model, *used.values()))
    assert "ids (perplexity, 5 examples)" in project.ckpteval("check")

    raw(project, "val/web/0.bin", "uint16", np.append(used["web"], [1, 2, 3]))
    assert evaluate() == []
    project.configure(tasks={"ids": task(data, limit=5, by="_folder")})
    assert [job.needs_weights for job in evaluate()] == [False]
    for folder, ids in used.items():
        assert project.values("ids", f"loss.{folder}")[1] == pytest.approx(plain_loss(model, ids))


@pytest.mark.slow
def test_try_scores_the_first_windows(project, model):
    project.configure(tasks={"ids": task(raw(project, "v.bin", "uint16"), by="_file")})
    text = project.ckpteval("try", "a@1", "--task", "ids", "--limit", "2")
    assert f"{plain_loss(model, IDS[: 2 * LENGTH + 1]):.4g}" in text and "loss.v.bin" in text


def test_a_file_past_the_limit_for_data_is_not_copied(project, model):
    os.truncate(project.write("big.bin", b""), 4 << 30)
    data = {"tokens": "big.bin", "dtype": "uint16"}
    project.configure(tasks={"ids": task(data, limit=100)})
    evaluate()
    assert project.table("metrics")[0]["n"] == "100"
    (stored,) = project.output.glob(".ckpteval/examples/*")
    assert stored.stat().st_size < 1000


def test_a_models_own_class_needs_no_tokenizer_either(project):
    build = "import torch\ndef build(run_args):\n    return torch.nn.Embedding(320, 320)"
    project.write("bigram.py", build)
    table = torch.randn(VOCABULARY, VOCABULARY)
    torch.save({"weight": table}, project.write("runs/a/step_1.pt", ""))
    source = {"path": "runs", "model": {"factory": "bigram.py:build"}}
    project.configure(checkpoints=source, tasks={"ids": task(raw(project, "v.bin", "uint16"))})
    evaluate()
    loss = torch.nn.functional.cross_entropy(table[IDS[:-1]], torch.tensor(IDS[1:]))
    assert project.values("ids", "loss")[1] == pytest.approx(loss.item())


def test_what_the_real_writers_leave_among_their_files(project):
    datatrove(project, "val/b.ds", "uint16")
    project.write("val/a.ds", b"")
    project.write("val/a.ds.metadata", "gpt2|2\n0\n0 T")
    project.write("val/merged.ds.metadata", "gpt2|2\n87\n87 T")

    def loaded(mask, data="val/*", **settings):
        project.write("val/b.ds.loss", bytes(mask))
        project.configure(tasks={"ids": task({"tokens": data} | NARROW, by="_file", **settings)})
        return Project.load(CONFIG)

    plain = loaded([1] * len(IDS), limit=1)
    assert [each["category"] for each in plain.examples["ids"]] == ["b.ds"]
    assert not plain.notes["ids"].warnings
    assert "its 7 masked ids" in str(loaded([1] * 80 + [0] * 7).notes["ids"].warnings)
    raw(project, "dolma.npy", "uint16", np.pad(IDS, (0, 20_000)))
    assert "long run of zeros" in str(loaded([], "dolma.npy").notes["ids"].warnings)


def test_a_races_sample_of_windows_has_their_files_categories(project):
    for name in "ab":
        raw(project, f"{name}.bin", "uint16")
    project.configure(tasks={"ids": task({"tokens": "*.bin"} | NARROW, by="_file")})
    loaded = Project.load(CONFIG)
    samples = {index: {"logprob": -index, "tokens": 1} for index in (0, 1, 7)}
    scores = loaded.config.tasks["ids"].summarize_some(loaded.examples["ids"], samples, ["loss.a"])
    assert [scores.metrics[f"loss.{name}.bin"].value for name in "ab"] == [0.5, 7]


def test_very_many_windows_get_a_warning(project):
    os.truncate(project.write("v.bin", b""), 12_000_002)
    project.configure(tasks={"ids": task({"tokens": "v.bin", "dtype": "uint16"}, max_length=1)})
    assert "6,000,000 windows" in str(Project.load(CONFIG).notes["ids"].warnings)


def test_the_job_refuses_what_the_model_cannot_take(project, model):
    beyond = raw(project, "beyond.bin", "uint16", np.append(IDS, VOCABULARY))
    long = task(raw(project, "long.bin", "uint16", np.tile(IDS, 3)), max_length=97)
    project.configure(tasks={"beyond": task(beyond), "long": long})
    evaluate()
    reason = project.states("beyond", "reason")[1]
    assert "beyond.bin has the id 320, but the model's vocabulary has only 320" in reason
    assert "97 tokens, but the model takes only 96" in project.states("long", "reason")[1]


def test_a_file_that_changes_under_a_queued_job_gives_no_number(project, model):
    project.configure(tasks={"ids": task(raw(project, "val.bin", "uint16"))})
    with closing(open_session()) as session:
        jobs = session.plan(session.statuses)
        raw(project, "val.bin", "uint16", np.append(IDS[::-1], 1))
        run_jobs(jobs)
    assert project.stored() == set()
    evaluate()
    expected = plain_loss(model, np.append(IDS[::-1], 1))
    assert project.values("ids", "loss")[1] == pytest.approx(expected)


def cut(project, data, name):
    os.truncate(name, os.path.getsize(name) - 4)
    return data


LARGE_IDS = np.random.default_rng(0).integers(0, 128_000, 100)
NARROW, WIDE = {"dtype": "uint16"}, {"dtype": "uint32"}
MISTAKES = {
    "needs `dtype`\n.*`dtype: uint32`": lambda p: raw(p, "v.npy", "uint32") | {"dtype": None},
    "every second id is 0\n.*`dtype: uint32`": lambda p: raw(p, "v", "uint32") | NARROW,
    "nearly 0\n.*`dtype: uint32`": lambda p: raw(p, "v", "uint32", LARGE_IDS) | NARROW,
    "every second id is 0\n.*`dtype: int64`": lambda p: raw(p, "v", "int64") | WIDE,
    r"it has the id \d+\n.*`dtype: uint16`": lambda p: raw(p, "v", "uint16", IDS[:80]) | WIDE,
    "not a whole number of ids": lambda p: raw(p, "v", "uint16") | WIDE,
    "says that it is uint16": lambda p: llm_c(p, "v.bin", "uint16") | WIDE,
    "v.bin has 1,194 bytes": lambda p: cut(p, llm_c(p, "v.bin", "uint16"), "v.bin"),
    "v.bin has 170 bytes": lambda p: cut(p, megatron(p, "v.bin", "uint16"), "v.bin"),
    "v.ds has 170 bytes": lambda p: cut(p, datatrove(p, "v.ds", "uint16"), "v.ds"),
    "v.idx is not a whole Megatron": lambda p: (
        p.write("v.idx", "MMID") and raw(p, "v.bin", "int32")
    ),
    "id number 3 is -100": lambda p: numpy_file(p, "v.npy", "int64", np.array([1, 2, -100])),
    "holds float32": lambda p: numpy_file(p, "v.npy", "float32"),
    r"shape \(4, 20\)": lambda p: numpy_file(p, "v.npy", "int64", IDS[:80].reshape(4, 20)),
    "fewer than two ids": lambda p: raw(p, "v", "uint16", IDS[:0]),
    "is compressed": lambda p: raw(p, "v.bin.zst", "uint16"),
    "is not a file of token ids": lambda p: raw(p, "v.jsonl", "uint16"),
    "v.bin does not exist": lambda p: {"tokens": "v.bin"},
    r"data: \{tokens: v.bin\}": lambda p: raw(p, "v.bin", "uint16")["tokens"],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_before_any_job(project, message):
    project.configure(tasks={"ids": task(MISTAKES[message](project))})
    with pytest.raises(UserError, match=message):
        Project.load(CONFIG)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": None}, "need `max_length`"),
        ({"data": {"token": "v"}}, "tokens: this key is required"),
        ({"text": "{{ body }}"}, "`text` has no meaning"),
        ({"type": "completion", "prompt": "a", "target": "b"}, "only a perplexity task"),
    ],
)
def test_settings_that_do_not_go_with_tokens(project, settings, message):
    project.configure(tasks={"ids": task(raw(project, "v", "uint16")) | settings})
    with pytest.raises(UserError, match=message):
        Project.load(CONFIG)
