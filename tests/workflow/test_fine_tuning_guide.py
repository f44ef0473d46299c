"""docs/fine-tuning.md, with its files and commands taken from the page."""

import re
import shlex
import shutil

import pytest

from support.models import hub_model
from support.project import ROOT

PAGE = (ROOT / "docs/fine-tuning.md").read_text()
FILES = dict(re.findall(r"Save this as `(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)).splitlines()


@pytest.mark.parametrize("name", ["configs/fine-tuning.yaml", "configs/uses_numbers.py"])
def test_the_examples_are_the_guides(name):
    assert (ROOT / name).read_text().endswith(FILES[name])


@pytest.mark.slow
def test_the_guide_works_as_written(project, shared_data):
    hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, content in FILES.items():
        project.write(name, content)
    download, *commands = COMMANDS
    assert download.startswith("curl")  # tests have no internet, so they copy these files
    (project.root / "data").mkdir()
    shutil.copy(shared_data / "gsm8k/test.jsonl", "data/test.jsonl")
    shutil.copy(shared_data / "gsm8k/train_head.jsonl", "data/train.jsonl")
    printed = [project.command(*shlex.split(command)).stdout for command in commands]
    assert project.all_done()
    for metric in ("math", "pass@1", "pass@4", "maj@4", "pass@4.long", "maj@4.short"):
        assert list(project.values("gsm8k", metric)) == [0, 8, 16]
    for metric in ("score", "judge"):
        assert list(project.values("relevance", metric)) == [0, 8, 16]
    assert project.samples("lora", 16, "relevance")[0]["judge_reply"]
    assert all(0 < share <= 1 for share in project.values("relevance", "score").values())
    losses = project.values("chat", "loss")
    assert min(losses.values()) < 0.9 * losses[0]
    plain = float(re.search(r"(?m)^loss (\S+)", printed[-1])[1])
    assert plain == pytest.approx(min(losses.values()), abs=2e-5)
