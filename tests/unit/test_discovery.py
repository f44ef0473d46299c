import os
import re
import shutil
import time

import pytest
import torch

from ckpteval.config.project import Project
from ckpteval.control.look import Observer
from ckpteval.core.errors import UserError
from ckpteval.core.names import run_folder
from ckpteval.planning.selection import select
from support.inprocess import CONFIG, incomplete, present
from support.models import save_model


def look(project, *sources, **config):
    project.configure(checkpoints=list(sources or ["runs"]), **config)
    loaded = Project.load(CONFIG)
    return Observer(loaded).look(loaded).catalog


def found(project, *sources):
    return {name: present(run) for name, run in look(project, *sources).runs.items()}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("runs/*/checkpoint-*", {"a": [5, 10]}),
        ("runs/*/checkpoint*/model.safetensors", {"a": [5, 10]}),
        ("runs/a", {"a": [5, 10]}),
        ("./runs/a/checkpoint-5/", {"a": [5]}),
        ("runs", {"a": [5, 10], "b[1]": [7], "lr1/seed0": [1], "lr1/debug-1": [2]}),
        ("runs/*/*/checkpoint-[17]", {"b[1]": [7], "lr1/seed0": [1]}),
        ("runs/b[1]/checkpoints/*", {"b[1]": [7]}),
        ({"path": "runs/lr1", "name": "x", "exclude": "*/debug-*"}, {"x/seed0": [1]}),
        ({"path": "runs/lr1/seed0", "step": r"lr(\d+)"}, {"seed0": [1]}),
    ],
)
def test_runs_and_steps(project, source, expected):
    for run, step in [
        ("a", 5),
        ("a", 10),
        ("b[1]/checkpoints", 7),
        ("lr1/seed0", 1),
        ("lr1/debug-1", 2),
    ]:
        project.save(step, run=run)
    shutil.copytree(project.root / "runs/a/checkpoint-5", project.root / "runs/a/tmp-checkpoint-11")
    shutil.copytree(
        project.root / "runs/a/checkpoint-5", project.root / "runs/lr1/seed0", dirs_exist_ok=True
    )
    os.symlink("checkpoint-10", project.root / "runs/a/best-1")
    os.symlink("a", project.root / "runs/0-latest")
    os.symlink("..", project.root / "runs/a/loop")
    assert found(project, source) == expected


def test_two_folders_with_one_run_name(project):
    project.save(1, run="x/a")
    project.save(1, run="y/a")
    with pytest.raises(UserError, match='two folders give the run name "a"'):
        look(project, "runs/x", "runs/y")
    assert list(found(project, "runs/x", {"path": "runs/y", "name": "y"})) == ["a", "y/a"]


def test_two_sources_can_give_one_run_different_tasks(project):
    task = {"type": "python", "function": "probe.py:evaluate"}
    for step in (1, 2):
        project.save(step)
    sources = (
        {"path": "runs", "tasks": "x"},
        {"path": "runs/a", "tasks": "y", "select": {"latest": 1}},
    )
    run = look(project, *sources, tasks={"x": task, "y": task}).runs["a"]
    assert select(run, Project.load(CONFIG).config, (), {}).tasks == {
        1: {"x"},
        2: {"x", "y"},
    }


def test_output_inside_a_checkpoint_is_refused(project):
    project.save(1)
    with pytest.raises(UserError, match="lies in the checkpoint"):
        look(project, output="runs/a/checkpoint-1/eval")


def test_of_two_checkpoints_at_one_step_the_later_is_used(project):
    older = project.save(1)
    os.utime(shutil.copytree(older, f"{older}-v") + "/config.json", (time.time() + 5,) * 2)
    run = look(project).runs["a"]
    assert (run.checkpoints[1].record.path, {1: list(run.checkpoints[1].duplicates)}) == (
        "runs/a/checkpoint-1-v",
        {1: ["runs/a/checkpoint-1"]},
    )


def test_a_trainer_save_cut_off_anywhere_is_incomplete(project, trained):
    newest = trained / "checkpoint-6"
    files = sorted(
        newest.iterdir(),
        key=lambda path: (path.name == "trainer_state.json", path.stat().st_mtime_ns),
    )
    contents = {path: path.read_bytes() for path in files}
    for path in files:
        path.unlink()
    for path, content in contents.items():
        for length in (0, len(content) // 2):
            path.write_bytes(content[:length])
            assert list(incomplete(look(project).runs["a"])) == [6], path
        path.write_bytes(content)
    run = look(project).runs["a"]
    assert (present(run), run.checkpoints[6].record.epoch) == ([2, 4, 6], 3.0)


def test_a_missing_shard_or_index_is_incomplete(project):
    folder = project.root / "runs/a/checkpoint-1"
    save_model(folder, max_shard_size="40KB")
    assert found(project) == {"a": [1]}
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    assert shard.name in incomplete(look(project).runs["a"])[1]
    (folder / "model.safetensors.index.json").unlink()
    assert "index" in incomplete(look(project).runs["a"])[1]


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_cut_off_torch_file_is_incomplete(project, as_zip):
    path = project.write("runs/a/checkpoint-1/pytorch_model.bin", "")
    tensors = {
        "a": torch.ones(50),
        "b": torch.ones(9).half(),
        "c": torch.ones(70),
        "d": torch.arange(4),
    }
    torch.save(tensors, path, _use_new_zipfile_serialization=as_zip)
    whole = path.read_bytes()
    assert found(project) == {"a": [1]}
    for length in (0, 3, 20, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert "cut off" in incomplete(look(project).runs["a"])[1]


def test_folder_names_are_readable_and_unique():
    names = [
        "a b",
        "é,1",
        "{a}",
        "}a{",
        "_a_",
        ".a",
        "..",
        "a.csv",
        "eval-results-1",
        "x" * 300,
        "x" * 301,
    ]
    folders = list(map(run_folder, names))
    assert len(set(folders)) == len(names)
    assert folders[:2] == names[:2]
    assert not any(
        re.search(r"[{}]|^\.|^eval-results-|\.csv$|.{200}", folder) for folder in folders
    )
