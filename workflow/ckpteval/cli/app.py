"""What all the subcommands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ckpteval

if TYPE_CHECKING:
    from ckpteval.config.project import Project

app = typer.Typer(
    help=ckpteval.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config file.")]
PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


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


def load_project(config: Path) -> "Project":
    from ckpteval.config.file import ConfigSource
    from ckpteval.config.project import Project

    return Project.load(ConfigSource([config]))
