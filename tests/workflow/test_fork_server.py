"""The suite would pass without support/fork_server.py too, so this notices if it stops serving."""

import json
import os

import pytest

from support.models import save_model, text_task

RECORD = """
import json, psutil
with open("start.json", "w") as file:
    json.dump([psutil.Process().cmdline(), "torch" in sys.modules], file)
"""


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="torch is not forked beside a GPU")
@pytest.mark.parametrize("needs_torch", [False, True])
def test_a_worker_is_forked_with_the_libraries_that_it_needs(project, needs_torch):
    save_model(project.root / "runs/a/checkpoint-1")
    project.configure(**{"tasks": {"text": text_task(project)}} if needs_torch else {})
    project.in_workers(RECORD)
    project.run()
    words, has_torch = json.loads((project.root / "start.json").read_text())
    assert any(word.endswith("fork_server.py") for word in words)
    assert has_torch == needs_torch
