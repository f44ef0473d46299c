"""The trackers' sections of the config, and the names that they give."""

import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.core.errors import UserError
from ckpteval.results.publishing.sender import explain
from ckpteval.trackers.mlflow import Mlflow, accepted_name
from ckpteval.trackers.naming import without_credentials
from support.inprocess import CONFIG

START = "checkpoints: [runs]\ntasks: {t: {type: perplexity, data: a.txt}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wandb: {project: ' '}", "line 3: wandb.project: the project's name is empty"),
        ("wandb: {key: s3cret}", "wandb.project: this key is required"),
        ("wandb: {project: a/b}", 'W&B refuses the project name "a/b"'),
        ("wandb: {project: p, projet: q}", 'unknown key; did you mean "project"?'),
        ("wandb: {project: p, group: '{{ a'}", "wandb.group: not a valid template"),
        ("wandb: {project: p, tags: ['']}", 'wandb.tags: W&B refuses the tag ""'),
        ("wandb: {project: p, key: [s3cret]}", "wandb.key: it must be text"),
        ("wandb: [{key: s3cret}]", "wandb: it must be a mapping of keys"),
        ("mlflow: http://me:s3cret@host", "mlflow: it must be a mapping of keys"),
        ("mlflow: {tracking_uri: 'http://me:s3cret@h'}", "experiment_name: this key is required"),
        ("mlflow: {experiment_name: ''}", "the experiment's name is empty"),
        ("mlflow: {tracking_uri: 'me:s3cret@h:5000', experiment_name: e}", "it lacks a scheme"),
        ("mlflow: {tracking_uri: mlflow.db, experiment_name: e}", "it lacks a scheme"),
    ],
)
def test_mistakes_are_named_and_secrets_are_not(project, text, message):
    project.write("configs/config.yaml", START + text)
    with pytest.raises(UserError) as caught:
        CONFIG.load()
    assert message in str(caught.value)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("package", ["mlflow", "sqlalchemy", "wandb"])
def test_a_missing_package_is_a_config_error(project, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    project.configure(wandb={"project": "p"}, mlflow={"experiment_name": "e"})
    with pytest.raises(
        UserError, match=f"the package {package} is not installed; run: pip install"
    ):
        CONFIG.load()


def test_publishing_needs_a_tracker(project):
    project.configure()
    assert "configs/config.yaml names no tracker" in project.ckpteval("publish", status=1)


def test_a_run_without_the_argument_is_held_back_alone(project, server, arrive, publish, capsys):
    project.write("runs/a/args.yaml", "optim: {lr: 0.1}\n")
    project.write("runs/b/args.yaml", "rate: 0.2\n")
    project.configure(wandb={"project": "p", "run_name": "{{ run }} at {{ run_args['optim.lr'] }}"})
    arrive(1, run="a")
    arrive(1, run="b")
    text = publish(succeeds=False)
    assert (
        'configs/config.yaml: wandb.run_name uses "optim.lr", which the run "b" does not have'
        in text
    )
    assert server.only_run().labels["displayName"] == "a at 0.1"
    commands.check(Project.load(CONFIG))
    assert "not published to W&B: b" in capsys.readouterr().out


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:p@ss/s3cret@db/runs",
        "https://s3cret@host",
        "mysql://db/runs?password=s3cret",
        "http://me:s3%63ret@host",
        "postgresql://me:s3?c=ret@db/runs",
        "postgresql://me:s3@c@ret@db:5432/runs?user=me@host",
        "mysql://db/runs?user=me@host&password=s3cret",
    ],
)
def test_passwords_are_cut_from_messages(uri):
    tracker = Mlflow(tracking_uri=uri, experiment_name="e")
    message = explain(OSError(f"{uri} ({uri.replace('%63', 'c')}) is down"), tracker)
    assert "ret" not in message
    assert "s3" not in repr(tracker) + without_credentials(uri)
    assert message.endswith("is down")


def test_mlflow_accepts_every_mapped_name_and_none_collide():
    from mlflow.utils.validation import _validate_metric

    @given(st.text("a_@,/. \nβ", max_size=6) | st.text(max_size=300))
    @example("t/" + "x" * 300)
    @example("t/../x")
    @example("..")
    def check(name):
        _validate_metric(accepted_name(name), 1.0, 0, 0)
        others = {name, name + "@", name + ",", name + "_", accepted_name(name)}
        assert len(set(map(accepted_name, others))) == len(others)

    check()
    assert accepted_name("arc/acc_norm") == "arc/acc_norm"
