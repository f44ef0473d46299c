"""`lm_eval` tasks and encoder-decoder models, against lm-evaluation-harness itself."""

import json
import shutil
import sys

import numpy as np
import pytest
import transformers
import yaml

from ckpteval.config.project import Project
from ckpteval.control.look import lookup
from ckpteval.core.errors import UserError
from ckpteval.planning.machine import Machine
from ckpteval.results.analysis.flips import flips_between
from ckpteval.tasks.harness.task import HarnessTask
from support.engine import assert_parts_equal_the_whole
from support.inprocess import CONFIG, evaluate
from support.model_server import stand_in
from support.models import (
    CHAT_TEMPLATE,
    SENTENCES,
    VOCABULARY,
    hub_model,
    save_model,
    tiny_tokenizer,
)

ROWS = [
    {
        "text": s,
        "start": s[:12].strip(),
        "next": s[12:].split()[0],
        "options": ["the", "a dog", s[12:20].strip()],
        "gold": i % 3,
    }
    for i, s in enumerate(SENTENCES)
]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}
LETTER = {
    "name": "letter",
    "filter": [{"function": "regex", "regex_pattern": "([a-z])"}, {"function": "take_first"}],
}
TASKS = {
    "pick": CHOICE | {"metrics": ["acc", "acc_norm"]},
    "pick_again": CHOICE | {"doc_to_text": "So: {{start}}", "num_fewshot": 2, "metrics": ["acc"]},
    "word": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{next}}",
        "metrics": ["perplexity", "acc"],
    },
    "whole": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "text",
        "metrics": ["word_perplexity", "bits_per_byte"],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{next[0]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
        "filter_list": [LETTER],
        "metrics": ["exact_match"],
    },
}
TASKS["sample"] = TASKS["write"] | {
    "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": True, "temperature": 1.0},
    "repeats": 2,
}
TASKS["begun"] = TASKS["write"] | {"description": "Go on.", "gen_prefix": "Next:"}


@pytest.fixture
def tasks(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    data = project.write_rows("rows.jsonl", ROWS)
    for name, own in TASKS.items():
        task = {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "start"}
        task["dataset_kwargs"] = {
            "data_files": {"test": str(data)},
            "cache_dir": str(project.root / "cache"),
        }
        task |= own | {"metric_list": [{"metric": metric} for metric in own["metrics"]]}
        del task["metrics"]
        project.write(f"tasks/{name}.yaml", yaml.safe_dump(task | {"metadata": {"version": 1}}))
    group = {"group": "both", "task": ["pick", "pick_again"]}
    aggregate = {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}
    project.write("tasks/both.yaml", yaml.safe_dump(group | aggregate))
    return {"type": "lm_eval", "include_path": "tasks", "tasks": ["both", "word", "whole", "write"]}


@pytest.mark.slow
def test_a_server_writes_the_text_and_the_engine_scores(project, tasks):
    save_model("runs/a/checkpoint-1")
    tables = []
    for server in (None, stand_in("token_ids")):
        source = {"path": "runs/*/checkpoint-*", "model": {"server": server}}
        project.configure(checkpoints=[source], tasks={"h": tasks})
        assert evaluate()
        tables.append((project.table("metrics"), project.samples("a", 1, "h")))
    assert project.all_done()
    assert (project.root / "server.jsonl").exists()
    assert tables[0] == tables[1]


def in_process(folder, names, template_args=None, **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path="tasks", include_defaults=False)
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype="float32")
    # The harness would tie flan-t5's output layer to its embeddings, from which it differs.
    model.tie_weights = lambda: None
    peer = HFLM(model, tokenizer=folder, chat_template_args=template_args)
    options |= {"tasks": names, "task_manager": manager, "bootstrap_iters": 0}
    return lm_eval.simple_evaluate(peer, **options)


def by_command(project, folder, names):
    options = ["--tasks", ",".join(names), "--include_path", "tasks", "--device", "cpu"]
    model = ["--model_args", f"pretrained={folder},dtype=float32", "--output_path", "peer"]
    project.command(sys.executable, "-m", "lm_eval", *options, *model, "--log_samples")
    output = json.loads(next(project.root.glob("peer/*/results*.json")).read_text())
    lines = next(project.root.glob("peer/*/samples_write*")).read_text().splitlines()
    return output | {"samples": {"write": list(map(json.loads, lines))}}


@pytest.mark.parametrize("peer", ["library", pytest.param("command", marks=pytest.mark.slow)])
def test_every_request_type_and_a_group_equal_the_harness(project, tasks, peer):
    for step in (1, 2):  # the first is the second to be evaluated, with the tasks built already
        save_model(f"runs/a/checkpoint-{step}", seed=step)
    project.configure(tasks={"h": tasks}, primary="h.both/acc")
    evaluate()
    folder = "runs/a/checkpoint-1"
    theirs = (
        in_process(folder, tasks["tasks"])
        if peer == "library"
        else by_command(project, folder, tasks["tasks"])
    )
    expected = {
        (f"h.{task}", key.removesuffix(",none").replace(",", ".")): pytest.approx(value, rel=1e-4)
        for task, values in theirs["results"].items()
        for key, value in values.items()
        if "," in key and "_stderr" not in key
    }
    rows = [row for row in project.table("metrics") if row["step"] == "1"]
    assert {(row["task"], row["metric"]): float(row["value"]) for row in rows} == expected
    assert ("h.write", "exact_match.letter") in expected and ("h.both", "acc") in expected
    assert all(row["stderr"] for row in rows)
    written = [
        sample["output"] for sample in project.samples("a", 1, "h") if sample["task"] == "write"
    ]
    assert written == [sample["resps"][0][0] for sample in theirs["samples"]["write"]]

    loaded = Project.load(CONFIG)
    (curve,) = lookup(loaded).curves_named("h.write/exact_match.letter", ["a"])
    scores = np.zeros(len(ROWS)), np.ones(len(ROWS))
    text = flips_between(loaded, curve.points, scores, 2)[1].text
    assert (text["prompt"], text["a answered"]) == (ROWS[1]["start"], written[1])


NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}"


@pytest.mark.parametrize(
    "settings, template",
    [
        ({"num_fewshot": 2, "system": "Be brief."}, CHAT_TEMPLATE),
        pytest.param(
            {"num_fewshot": 0, "chat_options": {"mood": "Glad "}},
            "{{ mood }}" + CHAT_TEMPLATE,  # the text no longer starts with BOS, so one is added
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"num_fewshot": 2, "fewshot_as_multiturn": False},
            NO_SYSTEM + CHAT_TEMPLATE,
            marks=pytest.mark.slow,
        ),
        pytest.param({"num_fewshot": 0}, None, marks=pytest.mark.slow),
        pytest.param({"num_fewshot": 2, "system": "Be brief."}, None, marks=pytest.mark.slow),
    ],
    ids=["turns", "options", "one turn", "SmolLM2", "SmolLM2 with turns"],
)
def test_chat_equals_the_harness(project, tasks, settings, template):
    folder, names = "runs/a/checkpoint-1", ["pick", "word", "begun", "write"]
    if template:
        save_model(folder)
        project.write(f"{folder}/chat_template.jinja", template)
    else:
        shutil.copytree(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), folder)
    shared = {"gen_kwargs": {"max_gen_toks": 5}, "limit": 3}
    project.configure(
        checkpoints=[{"path": "runs/a", "model": {"dtype": "float32"}}],
        tasks={"h": tasks | shared | settings | {"tasks": names, "chat": True}},
    )
    evaluate()
    theirs = in_process(
        folder,
        names,
        settings.get("chat_options"),
        apply_chat_template=True,
        num_fewshot=settings["num_fewshot"],
        system_instruction=settings.get("system"),
        fewshot_as_multiturn=settings.get("fewshot_as_multiturn", True),
        **shared,
    )["samples"]
    ours = project.samples("a", 1, "h")
    assert len(ours) == 12 and "[user] " in ours[0]["prompt"]
    for sample in ours:
        peer = theirs[sample["task"]][sample["doc_id"]]
        if "output" in sample:
            assert sample["output"] == peer["resps"][0][0]
        else:
            logprobs = [logprob for logprob, _ in peer["filtered_resps"]]
            close = pytest.approx(logprobs, abs=1e-4, rel=1e-5)
            assert [each[0] for each in sample["responses"]] == close
    assert any(sample.get("output") for sample in ours)


@pytest.mark.slow
def test_check_counts_examples_and_refuses_what_cannot_be_decoded(project, tasks):
    save_model("runs/a/checkpoint-1")
    project.configure(tasks={"h": tasks | {"tasks": ["pick", "write"], "limit": 4}})
    assert "h (lm_eval, 8 examples)" in project.ckpteval("check")
    for options, message in (({"num_beams": 4}, "num_beams=4"), ({"max_gen_toks": 0}, "1 or more")):
        project.configure(tasks={"h": tasks | {"tasks": "write", "gen_kwargs": options}})
        with pytest.raises(UserError, match=message):
            Project.load(CONFIG)


def test_two_shuffled_parts_give_the_whole_result(project, tasks, monkeypatch):
    save_model("runs/a/checkpoint-1")
    project.configure(tasks={"h": tasks | {"tasks": [*tasks["tasks"], "sample"], "max_length": 24}})
    assert_parts_equal_the_whole(project, monkeypatch)
    repeats = [line["repeats"] for line in project.samples("a", 1, "h") if line["task"] == "sample"]
    assert len({text for row in repeats for text in row}) == 2 * len(ROWS)


@pytest.mark.slow
def test_repeats_replaces_the_task_files_for_generation_alone(project, tasks):
    save_model("runs/a/checkpoint-1")
    project.configure(tasks={"h": tasks | {"tasks": ["pick", "sample"], "repeats": 3, "limit": 2}})
    evaluate()
    found = {(s["task"], len(set(s.get("repeats", ())))) for s in project.samples("a", 1, "h")}
    assert found == {("pick", 0), ("sample", 3)}


@pytest.mark.slow
def test_jobs_that_share_a_harness_task_give_the_result_of_one(project, tasks):
    save_model("runs/a/checkpoint-1")
    tasks, found = {"h": tasks | {"tasks": [*tasks["tasks"], "sample"], "max_length": 24}}, []
    for number in (1, 3):
        shutil.rmtree(project.output, ignore_errors=True)
        project.configure(tasks=tasks, resources={"jobs_per_checkpoint": number})
        assert len(evaluate(machine=Machine(1, cluster_jobs=4))) == number
        rows, samples = project.table("metrics"), project.samples("a", 1, "h")
        values = {(row["task"], row["metric"]): float(row["value"]) for row in rows}
        found.append((values, [sample["output"] for sample in samples if "output" in sample]))
    assert len(found[0][0]) > 8 and found[1][0] == pytest.approx(found[0][0], rel=1e-4)
    assert len(found[0][1]) == 2 * len(ROWS) and found[1][1] == found[0][1]


@pytest.mark.slow
def test_a_harness_task_is_known_by_its_version_config_and_data(project, tasks):
    def key(**settings):
        project.configure(tasks={"h": tasks | {"tasks": "pick"} | settings})
        return Project.load(CONFIG).tasks["h"].key

    def edit(name, old, new):
        project.write(name, (project.root / name).read_text().replace(old, new))

    keys = [key()]
    shutil.copytree("tasks", "moved")
    assert key(include_path="moved") == keys[0]
    for change in (
        ("tasks/pick.yaml", "version: 1", "version: 2"),
        ("tasks/pick.yaml", "acc_norm", "acc_bytes"),
        ("rows.jsonl", '"gold": 0', '"gold": 1'),
    ):
        edit(*change)
        keys.append(key())
    assert len(set(keys)) == 4
    with pytest.raises(UserError, match='did you mean "hellaswag"'):
        key(tasks="helaswag")


@pytest.mark.slow
def test_a_shipped_task_runs_from_its_own_folder_alone(project, tasks):
    """Its data are on the Hub, so a local file takes their place under the same name."""
    save_model("runs/a/checkpoint-1")
    options = [
        {
            "question": r["start"],
            "choices": {"text": r["options"], "label": list("ABC")},
            "answerKey": "ABC"[r["gold"]],
        }
        for r in ROWS
    ]
    for split in ("train", "validation", "test"):
        project.write_rows(f"allenai/ai2_arc/{split}.jsonl", options)
    project.write(
        "allenai/ai2_arc/README.md", "---\nconfigs:\n- config_name: ARC-Easy\n  data_dir: .\n---\n"
    )
    project.environment["XDG_CACHE_HOME"] = str(project.root / "cache")
    project.configure(tasks={"h": {"type": "lm_eval", "tasks": ["arc_easy"], "num_fewshot": 1}})
    project.run()
    assert {(r["task"], r["metric"], r["n"]) for r in project.table("metrics")} == {
        ("h.arc_easy", "acc", "6"),
        ("h.arc_easy", "acc_norm", "6"),
    }


def tiny_t5(folder):
    transformers.set_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, decoder_start_token_id=0, initializer_factor=3.0, **sizes
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tiny_tokenizer("$A </s>").save_pretrained(folder)


@pytest.mark.parametrize(
    "model", ["tiny", pytest.param("google/flan-t5-small", marks=pytest.mark.slow)]
)
def test_an_encoder_decoder_equals_the_harness(project, tasks, model):
    folder = "runs/a/checkpoint-1"
    tiny_t5(folder) if model == "tiny" else shutil.copytree(hub_model(model), folder)
    shared = {"data": "rows.jsonl", "prompt": "start"}
    ours = {
        "pick": shared | {"type": "multiple_choice", "choices": "options", "answer": "gold"},
        "word": shared | {"type": "completion", "target": "next"},
        "write": shared
        | {"type": "generation", "target": "next", "stop": ".", "max_new_tokens": 8},
        "whole": {"type": "perplexity", "data": "rows.jsonl"},
    }
    project.configure(tasks=ours)
    evaluate()
    theirs = in_process(folder, ["pick", "word", "write"])["samples"]
    for name, field in (("pick", "logprobs"), ("word", "logprob")):
        for sample, peer in zip(project.samples("a", 1, name), theirs[name], strict=True):
            expected = [response[0] for response in peer["filtered_resps"]]
            assert sample[field] == pytest.approx(
                expected if name == "pick" else expected[0], rel=1e-4
            )
    written = [sample["output"] for sample in project.samples("a", 1, "write")]
    # The harness lets a decoder write as many more tokens as the prompt has.
    for text, peer in zip(written, theirs["write"], strict=True):
        assert peer["resps"][0][0].startswith(text)
    assert all(written)
    assert 'the perplexity task "whole" needs a causal' in project.states("whole", "reason")[1]


def test_some_documents_score_as_they_do_among_all(project, tasks, monkeypatch):
    """A race needs this. The sample has no document of the subtasks `pick_again` and `whole`."""
    seen, summarize = [], HarnessTask.summarize
    monkeypatch.setattr(HarnessTask, "summarize", lambda *a: seen.append(a) or summarize(*a))
    save_model("runs/a/checkpoint-1")
    project.configure(tasks={"h": tasks})
    evaluate()
    [(task, prepared, samples)] = seen
    whole = summarize(task, prepared, samples)
    order = list(dict.fromkeys(sample["task"] for sample in whole.samples))
    indices = [order.index(n) * len(ROWS) + i for n in ("pick", "word", "write") for i in (1, 4)]
    some = task.summarize_some(prepared, {i: samples[i] for i in sorted(indices)}, [])
    for name in ("pick/acc", "both/acc", "word/perplexity", "write/exact_match.letter"):
        assert some.metrics[name].terms == [whole.metrics[name].terms[i] for i in (1, 4)]
    assert some.higher_is_better["word/perplexity"] is False
    assert summarize(task, prepared, samples) == whole
