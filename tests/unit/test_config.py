import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from ckpteval.config.file import ConfigSource
from ckpteval.config.schema import Config
from ckpteval.core.errors import UserError
from support.inprocess import CONFIG
from support.project import ROOT

START = "checkpoints: [runs]\ntasks:\n  t:\n    type: perplexity\n    data: a.txt\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "    limt: 3", 'line 6: tasks.t.limt: unknown key; did you mean "limit"?'),
        (START + "    limit: 0", "line 6: tasks.t.limit: it should be greater than 0, not 0"),
        (START + "    limit: 1\n    limit: 2", 'line 7: the key "limit" appears twice'),
        (START + "    text: {{ a }}", "put a template in quotes"),
        (
            START + "    select: {evry: 3}",
            'tasks.t.select.evry: unknown key; did you mean "every"?',
        ),
        (START + "    select: {min: 3, max: 2}", "min (3) is above max (2)"),
        (
            START.replace("perplexity", "perplexty"),
            'line 4: tasks.t.type: unknown task type "perplexty"; did you',
        ),
        (START.replace("    data: a.txt\n", ""), "line 3: tasks.t.data: this key is required"),
        (
            START.replace("a.txt", "{hub: x, splt: y}"),
            'tasks.t.data.splt: unknown key; did you mean "split"',
        ),
        (
            START.replace("  t:", "  a/b:"),
            'line 3: tasks.a/b: a task\'s name must not be empty or contain "/"',
        ),
        (
            START.replace("[runs]", "[{path: r, tasks: [u]}]"),
            'checkpoints[0].tasks: there is no task "u"',
        ),
        (
            START.replace("[runs]", "[{path: r, step: '('}]"),
            "checkpoints[0].step: not a regular expression",
        ),
        (START + "primary: t/los", 'task "t" has no metric "los"; did you mean "loss"?'),
        (START + "resources: {gpus: 2}", 'resources.gpus: unknown key; did you mean "gpu"?'),
        (START + "resources: {runtime: 1:30:00}", "is not a duration"),
        (
            START + "resources: {checkpoints_per_job: many}",
            "line 6: resources.checkpoints_per_job: it should be",
        ),
        (START + "output: a{b}", "braces"),
        (
            START + "output: !!python/object/apply:os.getcwd []",
            "line 6: could not determine a constructor",
        ),
        (
            START.replace("perplexity", "completion"),
            "give either `prompt` and `target`, or `messages`",
        ),
        ("", "must hold a mapping"),
        ("tasks: [", "line 1"),
    ],
)
def test_mistakes_name_their_place(project, text, message):
    project.write("configs/config.yaml", text)
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        CONFIG.load()
    assert str(raised.value).startswith("configs/config.yaml")


def test_values_mean_what_people_mean(project):
    text = """
checkpoints: {path: runs, resources: {gpu: 2}, settle: 2m}
resources: {runtime: 1h30m, mem_mb: 5}
tasks:
  2024: {type: multiple_choice, data: a.csv, prompt: q, choices: [yes, no, 007, 1], answer: a}
  own: {type: python, function: "f.py:f", options: {lr: 1e-4, day: 2020-01-01, on: true}}
"""
    project.write("configs/config.yaml", text.replace("\n", "\r\n").encode("utf-16"))
    config = CONFIG.load()
    assert config.tasks["2024"].choices == ["yes", "no", "007", "1"]
    assert config.tasks["own"].options == {"lr": 1e-4, "day": "2020-01-01", "on": True}
    resources = config.resources_for(config.checkpoints[0])
    assert (resources.gpu, resources.runtime, resources.mem_mb) == (2, 90, 5)
    assert config.checkpoints[0].settle == 120


def test_published_schema_is_current():
    published = json.loads((ROOT / "configs/config.schema.json").read_text())
    assert published == Config.model_json_schema(), "run `make schema`"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(START + "    limt: 3"), published)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid(path):
    assert ConfigSource([path]).load().tasks
    jsonschema.validate(yaml.safe_load(path.read_text()), Config.model_json_schema())


def test_configs_in_the_docs_are_valid(project):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [b for page in pages for b in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)]
    assert blocks
    for block in blocks:
        files = [project.write("base.yaml", START), project.write("block.yaml", block)]
        assert ConfigSource(list(map(Path, files))).load(), block


def test_a_broken_line_is_shown_without_its_secret(project):
    project.write("configs/config.yaml", "wandb:\n  key: zzz9: x\n")
    with pytest.raises(UserError, match="line 2") as caught:
        CONFIG.load()
    assert "zzz9" not in str(caught.value)
    assert CONFIG.locate(["wandb"]) == "configs/config.yaml: wandb"
