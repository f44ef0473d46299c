"""What the manual shows: valid configs, commands that exist, and links that lead somewhere."""

import re
import shlex

import pytest
import typer.main
import yaml

from ckpteval.cli import app
from ckpteval.config.file import ConfigSource
from ckpteval.config.schema import Config
from support.inprocess import evaluate
from support.models import SENTENCES
from support.project import ROOT

PAGES = [ROOT / "README.md", ROOT / "configs/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shown(language):
    found = [(page, block) for page in PAGES for block in blocks(page, language)]
    return [pytest.param(block, id=page.stem) for page, block in found]


@pytest.mark.parametrize("block", shown("yaml"))
def test_configs(project, block):
    """A fragment gets the keys that every config needs, and the task that it names as primary."""
    given = yaml.safe_load(block)
    name = given.get("primary", "t").partition("/")[0]
    needed = {"checkpoints": "runs", "tasks": {name: {"type": "logged"}}}
    missing = {key: value for key, value in needed.items() if key not in given}
    config = ConfigSource([project.write("shown.yaml", block)], missing).load()
    assert config.model_fields_set >= given.keys()


@pytest.mark.parametrize("block", shown("console"))
def test_commands(block):
    makefile = (ROOT / "Makefile").read_text()
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    for words in (line[1:] if line[:1] in (["nohup"], ["$"]) else line for line in lines):
        if words[:1] == ["make"]:
            assert re.search(rf"(?m)^[\w -]*\b{words[1]}\b[\w -]*:", makefile)
        elif words[:1] == ["ckpteval"]:
            command, rest = typer.main.get_command(app), words[1:]
            while hasattr(command, "commands"):
                command = command.commands[rest.pop(0)]
            end = next((i for i, word in enumerate(rest) if word in (">", "&", "|")), None)
            command.make_context(words[1], rest[:end])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("page", ["architecture", "extending"])
def test_the_named_files_exist(page):
    names = re.findall(r"`([\w/.-]+(?:\.py|\.smk|/))`", (ROOT / f"docs/{page}.md").read_text())
    package = ROOT / "workflow/ckpteval"
    folders = (ROOT, package, *package.iterdir())
    ours = (name for name in names if not name.startswith(("runs/", "results/a/", "../")))
    assert names
    assert [name for name in ours if not any((each / name).exists() for each in folders)] == []


def test_every_command_is_explained():
    commands, results = ((ROOT / f"docs/{p}.md").read_text() for p in ("commands", "results"))
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`ckpteval {name}" in commands
        assert f"`{name}`" in results.partition("## The public interface")[2]
        assert command.rich_help_panel, name
        assert all(each.help for each in command.params), name


def test_every_config_key_is_explained():
    schema, manual = Config.model_json_schema(), "".join(page.read_text() for page in PAGES)
    for section in (schema, *schema["$defs"].values()):
        for key, about in section.get("properties", {}).items():
            assert re.search(rf"[`.]{key}[`:]|\b{key}: ", manual), key
            assert key == "type" or about.get("description"), (section["title"], key)


def test_the_readmes_config_runs(project, trained):
    project.write("configs/config.yaml", blocks(PAGES[0], "yaml")[0])
    project.write("data/validation.txt", " ".join(SENTENCES))
    project.write("data/questions.csv", "question,answer\nWho sat?,The cat\n")
    project.write("data/quiz.csv", "question,A,B,C,D,answer\nWho sat?,A cat,A dog,I,You,A\n")
    evaluate()
    assert [row["state"] for row in project.table("status")] == ["done"] * 9
