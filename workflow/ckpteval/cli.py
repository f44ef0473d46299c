"""The `ckpteval` command. Each subcommand imports what it needs, so that --help is quick."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ckpteval
from ckpteval.core.errors import count, user_errors

if TYPE_CHECKING:
    from ckpteval.controller.project import Project

app = typer.Typer(
    help=ckpteval.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config file.")]
_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ckpteval {ckpteval.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_PASS_ON)
def run(context: typer.Context, config: ConfigFile) -> None:
    """Evaluate what is pending. Other options go to Snakemake: --cores 4, --profile slurm, -n."""
    from ckpteval.controller.launch import run_workflow

    run_workflow(config, context.args)


@app.command()
def check(config: ConfigFile) -> None:
    """Validate the config, data and templates, and list what would run. Writes nothing."""
    from ckpteval.controller import commands

    commands.check(_project(config))


@app.command()
def status(
    config: ConfigFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print status.csv's rows as JSON.")] = False,
) -> None:
    """Show the state of every result."""
    from ckpteval.controller import commands

    commands.status(_project(config), as_json=as_json)


@app.command(context_settings=_PASS_ON)
def retry(context: typer.Context, config: ConfigFile) -> None:
    """Try the failed results again. Other options go to Snakemake, as for `run`."""
    from ckpteval.controller import commands
    from ckpteval.controller.launch import run_workflow

    project = _project(config)
    print(f"{count(commands.forget_failures(project), 'failed result')} will be tried again.")
    if holder := project.store.controller_lock().holder():
        print(f"The output is in use by {holder}; the next run takes them up.")
    else:
        run_workflow(config, context.args)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema."""
    from ckpteval.controller.config import Config

    print(json.dumps(Config.model_json_schema(), indent=2))


def _project(config: Path) -> "Project":
    from ckpteval.controller.config_file import ConfigSource
    from ckpteval.controller.project import Project

    return Project.load(ConfigSource([config]))


def main() -> None:
    with user_errors():
        app(prog_name="ckpteval")
