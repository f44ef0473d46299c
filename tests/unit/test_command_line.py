"""The default config file, `include` and `--set`."""

import json
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from ckpteval.cli import app
from ckpteval.config.file import ConfigSource
from ckpteval.config.project import Project
from ckpteval.control.launch import Launcher
from ckpteval.core.console import console
from ckpteval.core.errors import UserError
from support.inprocess import CONFIG, evaluate
from support.project import probe_task

TASKS = "tasks:\n  arc: {type: perplexity, data: a.txt}\n  v1.5: {type: logged}\n"


def load(*assignments):
    return ConfigSource(CONFIG.files, assignments=assignments).load()


def command(*words):
    console.cache_clear()
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_every_command_that_reads_a_config_takes_set():
    commands = get_command(app).commands
    options = {name: [p.name for p in each.params] for name, each in commands.items()}
    reading = [name for name, names in options.items() if "config" in names]
    assert len(reading) >= 12
    assert [name for name in reading if "overrides" not in options[name]] == []


def test_the_config_file_is_optional_also_before_other_arguments(project):
    project.save(1), project.save(2)
    project.configure()
    evaluate()
    project.write("other.yaml", "checkpoints: runs\noutput: other\ntasks: {t: {type: logged}}")

    def states(*words):
        return {(r["task"], r["state"]) for r in json.loads(command("status", *words).stdout)}

    assert states("--json") == states("--json", "configs/config.yaml") == {("probe", "done")}
    assert states("other.yaml", "--json") == {("t", "pending")}
    assert states("--set", "tasks.probe.options.tag=x", "--json") == {("probe", "pending")}
    compared = json.loads(command("compare", "a@1", "--json", "a@2").stdout)
    assert compared[0]["difference"] == 1
    assert "Missing argument" in command("compare", "other.yaml", "a@1").output
    assert "not been saved yet" in command("eval", "a@9", "--cores", "2").output


def test_a_missing_default_config_points_to_init(project):
    with pytest.raises(UserError, match=r"(?s)configs/config.yaml does not exist.*ckpteval init"):
        command("check")


@pytest.mark.parametrize(
    ("assignment", "read", "expected"),
    [
        ("tasks.arc.limit=4", lambda c: (c.tasks["arc"].limit, c.tasks["arc"].data), (4, "a.txt")),
        ("tasks.v1.5.select.every=10", lambda c: c.tasks["v1.5"].select.every, 10),
        ("tasks.v1.5=null", lambda c: list(c.tasks), ["arc"]),
        ("tasks.arc.text={{ a }}=b", lambda c: c.tasks["arc"].text, "{{ a }}=b"),
        ("checkpoints.0.settle=1m", lambda c: c.checkpoints[0].settle, 60),
        ("checkpoints[0].select.steps=[1, 2]", lambda c: c.checkpoints[0].select.steps, [1, 2]),
        ("checkpoints.select.latest=1", lambda c: c.checkpoints[0].path, "runs"),
        ("checkpoints.1=more", lambda c: [s.path for s in c.checkpoints], ["runs", "more"]),
        ("output=007", lambda c: c.output, "007"),
    ],
)
@pytest.mark.parametrize("sources", ["runs", "[runs]", "{path: runs}"])
def test_set_changes_one_key(project, sources, assignment, read, expected):
    project.write("configs/config.yaml", f"checkpoints: {sources}\n{TASKS}")
    unchanged = load()
    assert read(load(assignment)) == expected
    assert load() == unchanged


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("tasks.arc.limt=4", '--set tasks.arc.limt: unknown key; did you mean "limit"'),
        ("tasks.arc.limit=few", "--set tasks.arc.limit: it should be a valid integer"),
        ("tasks.acr.limit=4", "--set tasks.acr.*: a task needs a type"),
        ("tasks.arc.limit", "write it as KEY=VALUE"),
        ("checkpoints.5.settle=1", '--set checkpoints.5.settle: "5" is not an index'),
    ],
)
def test_a_bad_set_is_named(project, assignment, message):
    project.write("configs/config.yaml", f"checkpoints: runs\n{TASKS}")
    with pytest.raises(UserError, match=message):
        load(assignment)


@pytest.mark.parametrize(
    "options", [["--config", "a=1", "tasks.arc.limit=4"], ["-Ctasks.arc.limit=4"]]
)
def test_snakemakes_config_option_points_to_set(options):
    with pytest.raises(UserError, match=r"--set tasks\.arc\.limit=VALUE"):
        Launcher.of(options)
    Launcher.of(["--config", "output=a.b", "--set-resources", "evaluate.x=1"])


def test_included_files_are_merged_first_and_watched(project):
    project.write(
        "configs/config.yaml", "include: [shared/a.yaml, b.yaml]\ncheckpoints: runs\noutput: o"
    )
    project.write("configs/shared/a.yaml", "include: ../b.yaml\noutput: a\nwatch: {poll: 1}")
    project.write(
        "configs/b.yaml", "watch: {poll: 2}\nhold: {max_gb: 3}\ntasks: {t: {type: logged}}"
    )
    loaded = Project.load(CONFIG)
    config = loaded.config
    assert (config.output, config.watch.poll, config.hold.max_gb) == ("o", 1, 3)
    project.write("configs/b.yaml", "tasks:\n  t:\n    type: logged\n    selct: {}")
    assert [Path(file).name for file in loaded.changed_files()] == ["b.yaml"]
    with pytest.raises(UserError, match=r"b\.yaml, line 4: tasks\.t\.selct: unknown key"):
        load()


@pytest.mark.parametrize(
    ("included", "message"),
    [
        ("missing.yaml", "missing.yaml is not a file"),
        ("config.yaml", "itself"),
        ("{a: 1}", "a list"),
    ],
)
def test_a_bad_include_is_named(project, included, message):
    project.write("configs/config.yaml", f"include: {included}\ncheckpoints: runs\n{TASKS}")
    with pytest.raises(UserError, match=rf"configs/config.yaml: include: .*{message}"):
        load()


def test_all_unknown_keys_are_named_at_once_with_only_near_suggestions(project):
    task = "{type: completion, data: a.jsonl, prompt: p, target: t, filter: x, limt: 3}"
    project.write(
        "configs/config.yaml", f"checkpoints: runs\nouput: o\nwach: {{}}\ntasks: {{t: {task}}}"
    )
    with pytest.raises(UserError) as raised:
        load()
    hints = {line.split(": ")[1]: line for line in str(raised.value).splitlines()}
    assert hints.keys() == {"ouput", "wach", "tasks.t.filter", "tasks.t.limt"}
    assert 'did you mean "limit"' in hints["tasks.t.limt"]
    assert "choose from" in hints["tasks.t.filter"]


@pytest.mark.parametrize("line", ["output:\xa0o", "output\xa0: o", "hold:\n\xa0\xa0max_gb: 1"])
def test_a_no_break_space_is_named(project, line):
    project.write("configs/config.yaml", f"{line}\ncheckpoints: runs\n{TASKS}")
    with pytest.raises(UserError, match=r"line \d has a no-break space"):
        load()


def test_run_takes_one_task_and_a_changed_key_and_says_little(project):
    for step in range(10):
        project.save(step)
    project.configure(tasks={"probe": probe_task(), "later": probe_task(tag="later")})
    options = ("--task", "probe", "--set", "tasks.probe.options.factor=2", "--cores", "1")
    said = project.command("ckpteval", "run", *options).stdout
    assert project.values() == {step: 2 * step for step in range(10)}
    assert set(project.states("later").values()) == {"pending"}
    assert len(said.splitlines()) <= 25 and "Select jobs" not in said
    (log,) = (project.root / ".snakemake/log").iterdir()
    assert "Select jobs" in log.read_text()
    assert "Select jobs" in project.run("--task", "later", "--verbose")
    assert set(project.states("later").values()) == {"done"}
    assert 'did you mean "probe"' in project.run("--task", "prob", status=1)


@pytest.mark.parametrize("text", [r"#### (\d+)", r"Grade: (\d)", r"no. #1 (\d) ", "- x", "[0-9]+"])
def test_set_takes_text_as_it_was_typed(project, text):
    task = {"type": "generation", "data": "d.jsonl", "prompt": "{{ q }}", "target": "{{ a }}"}
    project.configure(tasks={"g": task})
    assert load(f"tasks.g.extract={text}").tasks["g"].extract == text
