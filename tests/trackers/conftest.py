import os

import pytest

from ckpteval.config.project import Project
from ckpteval.control import commands
from support.inprocess import CONFIG, evaluate
from support.wandb_server import KEY, WandbServer, kept_at_home


@pytest.fixture(autouse=True)
def setenv(project, monkeypatch):
    """Sets or removes variables, here and for the project's commands. The user's own are gone."""

    def change(**variables):
        for name, value in variables.items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
                project.environment.pop(name, None)
            else:
                monkeypatch.setenv(name, value)
                project.environment[name] = value

    change(**{name: None for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))})
    (project.root / "home").mkdir()
    change(**kept_at_home(project.root / "home"))
    return change


@pytest.fixture
def server(setenv):
    made = WandbServer()
    setenv(WANDB_BASE_URL=made.url, WANDB_API_KEY=KEY)
    yield made
    made.stop()


@pytest.fixture
def arrive(project):
    """Saves and evaluates checkpoints. Each one's value is half its step."""

    def save(*steps, run="a"):
        for step in steps:
            project.save(step, step / 2, run)
        evaluate()

    return save


@pytest.fixture
def overflow(project):
    """Makes a stored value infinite, as a perplexity can be and a Python task's value cannot."""

    def change(value):
        for file in project.output.rglob(".results/*/result.json"):
            file.write_text(file.read_text().replace(f'"value": {value:.1f}', '"value": Infinity'))

    return change


@pytest.fixture
def publish(capsys):
    """`ckpteval publish` with its controller in this process. Returns what it printed."""

    def run(*, again=False, succeeds=True):
        capsys.readouterr()
        outcome = commands.publish(Project.load(CONFIG), again=again)
        text = capsys.readouterr().err
        assert outcome == succeeds, text
        assert succeeds or text.count("warning:") == 1, text
        return text

    return run


@pytest.fixture
def status(capsys):
    def run():
        capsys.readouterr()
        commands.status(Project.load(CONFIG), as_json=False)
        return capsys.readouterr().out

    return run
