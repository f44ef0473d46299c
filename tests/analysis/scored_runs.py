"""Runs whose per-example scores, or generated texts, a test chooses."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import yaml
from typer.testing import CliRunner

import ckpteval.cli.analysis  # noqa: F401 (it adds its commands)
from ckpteval.cli.app import app
from ckpteval.core.console import console
from ckpteval.tasks.requests import Generated
from ckpteval.worker.loaded_checkpoint import LoadedCheckpoint
from support.inprocess import open_session

TASK = {"type": "python", "function": "scores.py:evaluate"}
_CODE = """
import json
from types import SimpleNamespace

def evaluate(ctx):
    return json.loads((ctx.checkpoint / "scores.json").read_text())
"""


# With this in the config, `save(project, 0, "base")` makes a reference model.
WITH_REFERENCE = {
    "checkpoints": [{"path": "runs", "exclude": "base"}],
    "references": {"base": "runs/base/checkpoint-0"},
}


def configure(project, task=None, **config):
    project.write("scores.py", _CODE)
    project.configure(**{"checkpoints": ["runs"], "tasks": {"t": TASK | (task or {})}} | config)


def save(project, step, run="a", arguments=None, **metrics):
    """A checkpoint at which the task returns these metrics."""
    plain = {name: np.asarray(value).tolist() for name, value in metrics.items()}
    project.write(f"runs/{run}/checkpoint-{step}/scores.json", json.dumps(plain))
    if arguments:
        project.write(f"runs/{run}/args.yaml", yaml.safe_dump(arguments))
    return project.save(step, run=run)


def hits(right, n=100):
    """The first few examples are right."""
    return [1] * right + [0] * (n - right)


def generation_task(project, monkeypatch, rows, write, **settings):
    """A real generation task, but for the model: `write(step, row)` gives each output."""

    def backend(self, **_):
        each = [row for row in rows for _ in range(settings.get("samples", 1))]
        answers = [Generated(write(self.planned.step, row), False) for row in each]
        return SimpleNamespace(
            generate=lambda _, decoding, __: [answers[index] for index in decoding.indices],
            batch_size=lambda *_: len(answers),
        )

    monkeypatch.setattr(LoadedCheckpoint, "backend", backend)
    project.write_rows("qa.jsonl", rows)
    templates = {"prompt": "{{ q }}", "target": "{{ a }}"}
    return {"type": "generation", "data": "qa.jsonl", **templates, **settings}


@contextlib.contextmanager
def republished():
    """Writes the tables again, after the test has changed what the session saw."""
    with contextlib.closing(open_session()) as session:
        yield session
        session.publish()


def command(verb, *options):
    """In this process, to spare its start-up. A UserError is raised, and not printed."""
    console.cache_clear()
    words = [verb, "configs/config.yaml", *map(str, options)]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done
