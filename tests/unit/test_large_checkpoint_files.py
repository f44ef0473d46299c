"""A checkpoint's JSON files are not parsed past a limit."""

import os
import tracemalloc

import pytest

from support.inprocess import evaluate

SIZE = (256 << 20) + 1


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("config.json", "incomplete"),
        ("trainer_state.json", "incomplete"),
        ("generation_config.json", "done"),
    ],
)
def test_a_huge_json_file_costs_no_memory_and_no_other_checkpoint(project, name, state):
    project.save(1)
    project.configure()
    evaluate()
    project.save(2)
    os.truncate(project.write(f"runs/a/checkpoint-2/{name}", "{}"), SIZE)
    tracemalloc.start()
    try:
        evaluate()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < SIZE / 2
    assert project.states() == {1: "done", 2: state}
    if state == "incomplete":
        assert f"{name} is larger than the limit of 256 MiB" in project.states(column="reason")[2]
