"""What outdates a result, and what does not."""

import json
import os
import shutil

import pytest

from ckpteval.core.errors import UserError
from support.inprocess import evaluate, open_session
from support.models import SENTENCES, save_model, text_task, tiny_tokenizer
from support.project import probe_task


@pytest.fixture
def computed(project):
    """Evaluates, and returns the names of the tasks that got a new result."""

    def run(**config):
        before = project.stored()
        project.configure(**config)
        evaluate()
        files = (project.output / folder / "result.json" for folder in project.stored() - before)
        return sorted(json.loads(file.read_text())["task"] for file in files)

    return run


def test_task_keys_follow_content(project, computed):
    save_model(project.root / "runs/a/checkpoint-1")
    rows = [{"q": text[:9], "a": text[10:20]} for text in SENTENCES]
    for name in ("rows.jsonl", "shots.jsonl"):
        project.write_rows(name, rows)
    shots = {"count": 1, "data": "shots.jsonl"}
    task = {
        "type": "completion",
        "data": "rows.jsonl",
        "prompt": "q",
        "target": "a",
        "limit": 2,
        "fewshot": shots,
    }
    assert computed(tasks={"t": task}) == ["t"]

    project.write("moved.csv", "a,q\n" + "".join(f"{row['a']},{row['q']}\n" for row in rows[:2]))
    same = task | {"data": "moved.csv", "prompt": "{{q}}", "delimiter": " ", "select": {"min": 1}}
    assert computed(tasks={"t": same}, resources={"batch_tokens": 7}) == []
    assert computed(tasks={"t": task | {"limit": 3}, "u": task | {"max_length": 9}}) == ["t", "u"]
    project.write_rows("shots.jsonl", rows[1:])
    assert computed(tasks={"t": task}) == ["t"]


def test_released_keys_never_change(project):
    """A new value here means that every user's results would be computed again."""
    from ckpteval.tasks import TASK_TYPES

    project.write_rows("rows.jsonl", [{"text": "a b", "list": ["a b", "c"]}])
    project.write("own.py", "def f(ctx): pass\n")
    prompted = {"data": "rows.jsonl", "prompt": "text"}
    tasks = [
        TASK_TYPES[settings["type"]].model_validate(settings)
        for settings in (
            {"type": "perplexity", "data": "rows.jsonl"},
            {"type": "completion", "target": "text", **prompted},
            {"type": "multiple_choice", "choices": "list", "answer": "text", **prompted},
            {"type": "generation", "target": "text", **prompted},
            {"type": "python", "function": "own.py:f"},
        )
    ]
    assert [task.key(task.prepare())[:8] for task in tasks] == [
        "328ac211",
        "bde77351",
        "518cc3da",
        "fd423609",
        "f6b29095",
    ]


def test_each_part_of_a_model_outdates_only_what_reads_it(project, computed):
    folder = project.root / "runs/a/checkpoint-1"
    save_model(folder)
    chat = {
        "type": "completion",
        "data": "text.jsonl",
        "prompt": "Hi",
        "target": "text",
        "chat": True,
    }
    project.write("args.py", "def f(ctx): return {'lr': ctx.run_args['lr']}")
    project.write("runs/a/args.yaml", "lr: 1e-4")
    tasks = {
        "text": text_task(project),
        "chat": chat,
        "args": {"type": "python", "function": "args.py:f"},
    }
    assert computed(tasks=tasks) == ["args", "chat", "text"]

    (folder / "chat_template.jinja").write_text(tiny_tokenizer().chat_template.replace("[", "(["))
    assert computed(tasks=tasks) == ["chat"]
    project.write("runs/a/args.yaml", "lr: 2e-4")
    assert computed(tasks=tasks) == ["args"]
    assert project.values("args", "lr") == {1: 2e-4}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "9"}))
    assert computed(tasks=tasks) == []
    assert (
        computed(tasks=tasks, checkpoints=[{"path": "runs", "model": {"dtype": "float32"}}]) == []
    )
    assert computed(
        tasks=tasks, checkpoints=[{"path": "runs", "model": {"dtype": "bfloat16"}}]
    ) == ["chat", "text"]
    assert computed(tasks=tasks) == []
    assert {row["dtype"] for row in project.table("metrics")} == {"float32", ""}
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert computed(tasks=tasks) == ["args", "chat", "text"]


def test_precision_is_fixed_at_a_runs_first_result(project, computed):
    save_model(project.root / "runs/a/checkpoint-1")
    tasks = {"text": text_task(project)}
    computed(tasks=tasks, checkpoints=[{"path": "runs", "model": {"dtype": "bfloat16"}}])
    save_model(project.root / "runs/a/checkpoint-2")
    assert computed(tasks=tasks) == ["text"]
    assert {row["dtype"] for row in project.table("metrics")} == {"bfloat16"}


def test_user_code_with_its_neighbours_and_data(project, computed):
    project.save(1)
    project.write("code/main.py", "import helper\ndef f(ctx): return {'x': 1}")
    for name in ("code/helper.py", "code/unused.py", "data/x.txt"):
        project.write(name, "")
    free = {"type": "python", "function": "code/main.py:f", "depends_on": "data"}
    tasks = {"free": free, "versioned": free | {"version": 1}}
    assert computed(tasks=tasks) == ["free", "versioned"]
    project.write("code/unused.py", "a = 1")
    assert computed(tasks=tasks) == []
    project.write("code/helper.py", "a = 1")
    assert computed(tasks=tasks) == ["free"]
    project.write("data/x.txt", "new")
    assert computed(tasks=tasks) == ["free", "versioned"]
    assert not (project.root / "code/__pycache__").exists()


def test_copying_the_runs_elsewhere_changes_nothing(project, computed):
    for step in (1, 2, 3):
        project.save(step)
    computed(checkpoints=[{"path": "runs", "select": {"min": 2}}])
    shutil.rmtree(project.root / "runs/a/checkpoint-3")
    shutil.copytree(project.root / "runs", project.root / "moved", copy_function=shutil.copy)
    shutil.rmtree(project.root / "runs")
    assert computed(checkpoints=[{"path": "moved", "select": {"steps": 1}}]) == ["probe"]
    assert project.values() == {1: 1, 2: 2, 3: 3}


def test_starting_over_at_other_steps(project, computed):
    source = {"path": "runs", "select": {"every": 10}}
    for step in (10, 20, 30):
        project.save(step)
    computed(checkpoints=[source])
    for step in (10, 20):
        shutil.rmtree(project.root / f"runs/a/checkpoint-{step}")
    os.utime(project.save(15) / "model.safetensors", (2e9, 2e9))
    os.utime(project.save(25) / "model.safetensors", (2e9 + 1, 2e9 + 1))
    computed(checkpoints=[source])
    assert project.states() == {10: "done", 20: "stale", 25: "done", 30: "stale"}
    computed(checkpoints=[source | {"detect_restarts": False}])
    assert list(project.values()) == [10, 20, 25, 30]


def test_tables_come_back_from_the_result_files_alone(project, computed):
    save_model(project.root / "runs/a/checkpoint-1")
    tasks = {"text": text_task(project), "probe": probe_task()}
    computed(tasks=tasks)
    before = project.table("metrics")
    shutil.rmtree(project.root / "runs")
    shutil.move(project.output / "a/eval-results-1", "kept")
    shutil.rmtree(project.output)
    shutil.copytree("kept", project.output / "a/eval-results-1")
    for _ in range(2):
        computed(tasks=tasks)
        assert project.table("metrics") == before


def test_a_damaged_result_is_computed_again_and_a_newer_format_is_refused(project, computed):
    project.save(1)
    computed()
    result = project.output / "a/eval-results-1/probe/result.json"
    whole = result.read_text()
    result.write_text(whole[:50])
    computed()
    assert (project.new_calls(), project.values()) == ([1, 1], {1: 1})
    result.write_text(whole.replace('"format": 1', '"format": 99'))
    with pytest.raises(UserError, match="upgrade ckpteval"):
        computed()


@pytest.mark.parametrize("change", ["weights", "code", "during"])
def test_what_changes_after_planning_is_not_stored_under_the_old_key(project, change):
    project.save(1)
    project.configure(hold={"mode": "none"})
    changes = {
        "weights": lambda: project.save(1, value=5),
        "code": lambda: project.write("probe.py", "def evaluate(ctx): return {'value': 5}"),
        "during": lambda: project.write(
            "hook-1.py", "os.utime(ctx.checkpoint / 'model.safetensors', (5, 5))"
        ),
    }
    evaluate(before_jobs=changes[change])
    assert (project.states(), project.stored()) == ({1: "pending"}, set())


def test_another_folder_under_the_same_run_name_does_not_splice(project, computed):
    project.save(1, value=-1, run="second/a")
    for step in (1, 2):
        project.save(step, run="first/a")
    computed(checkpoints=["runs/first"])
    computed(checkpoints=["runs/second"])
    assert (project.values(), project.states()) == ({1: -1}, {1: "done", 2: "stale"})
    assert computed(checkpoints=["runs/first"]) == []
    assert project.values() == {1: 1, 2: 2}


def test_a_checkpoint_seen_halfway_through_its_deletion_keeps_its_rows(project, computed):
    for step in (1, 2):
        project.save(step)
    computed()
    for name in ("config.json", "model.safetensors"):
        (project.root / "runs/a/checkpoint-1" / name).unlink()
        assert computed() == []
        assert project.values() == {1: 1, 2: 2}


def test_a_tokenizer_saved_when_training_ends_leaves_rotated_checkpoints_alone(project, computed):
    save_model(project.root / "base")
    save_model(project.root / "runs/a/checkpoint-1", tokenizer=False)
    config = {
        "checkpoints": [{"path": "runs", "model": {"base": "base"}}],
        "tasks": {"text": text_task(project)},
    }
    computed(**config)
    shutil.rmtree(project.root / "runs/a/checkpoint-1")
    tiny_tokenizer(template="$A").save_pretrained(project.root / "runs/a")
    computed(**config)
    assert project.states("text") == {1: "done"}


def test_code_that_reads_the_checkpoint_follows_its_other_files(project, computed):
    head = project.save(1) / "head.pt"
    head.write_text("one")
    computed()
    (head.parent / "rng_state_0.pth").write_text("not needed")
    assert computed() == []
    head.write_text("two")
    assert computed() == ["probe"]


def test_a_file_added_to_depends_on_after_planning_is_noticed(project):
    project.save(1)
    project.write("data/one", "")
    project.configure(tasks={"probe": probe_task() | {"depends_on": "data"}})
    loaded = open_session(read_only=True).project
    evaluate(before_jobs=lambda: project.write("data/two", "more"))
    assert project.states() == {1: "pending"}
    assert loaded.changed_files() == ["data/two"]
