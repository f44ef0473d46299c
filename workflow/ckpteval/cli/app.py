"""What all the subcommands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand, TyperGroup

import ckpteval
from ckpteval.core.names import DEFAULT_CONFIG

if TYPE_CHECKING:
    from ckpteval.config.file import ConfigSource
    from ckpteval.config.project import Project

F = TypeVar("F", bound=Callable[..., Any])

_PANELS = {
    "Get started": ("init", "demo", "check", "try", "doctor"),
    "Evaluate": ("run", "watch", "stop", "status", "eval", "retry"),
    "Analyse the results": ("compare", "race", "bisect", "plot", "export"),
    "Save and maintain": ("save", "publish", "clean", "schema"),
}


class _GroupedByPurpose(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        panels = {name: panel for panel, names in _PANELS.items() for name in names}
        self.commands = {name: self.commands[name] for name in panels} | dict(self.commands)
        for name, command in self.commands.items():
            vars(command)["rich_help_panel"] = panels.get(name)


class _WithDefaultConfig(TyperCommand):
    """Makes CONFIG optional. Click cannot do that for an argument that others follow."""

    def __init__(self, *names: Any, **options: Any) -> None:
        super().__init__(*names, **options)
        for each in self.params:
            each.required &= each.name != "config"  # or --help would call it required

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = [each.name for each in self.params if each.param_type_name == "argument"]
        if names[:1] == ["config"]:
            parsed = self.make_parser(ctx).parse_args(list(args))[0]
            # Where options are passed on to Snakemake, Click takes the first for an argument.
            given = [each for each in map(parsed.get, names) if isinstance(each, str)]
            is_complete = len(given) == len(names) and not any(g.startswith("-") for g in given)
            if not (is_complete or (given and re.match(r"[^-].*\.(ya?ml|json)$", given[0]))):
                args = [str(DEFAULT_CONFIG), *args]
        return super().parse_args(ctx, args)


class _App(typer.Typer):
    def command(self, *names: Any, **options: Any) -> Callable[[F], F]:
        return super().command(*names, cls=_WithDefaultConfig, **options)


app = _App(
    cls=_GroupedByPurpose,
    help=ckpteval.__doc__,
    epilog="Start with `ckpteval init RUNS_DIR`. `ckpteval COMMAND --help` explains a command.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help=f"The config file. Default: {DEFAULT_CONFIG}.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a config key, as in tasks.arc.limit=4. Can be repeated.",
    ),
]
CHECKPOINT = "A checkpoint: RUN@STEP, RUN@best, RUN@latest, or a reference model's name."
SNAKEMAKE_OPTIONS = "Other options go to Snakemake, such as --cores 4 or --profile slurm."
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


def config_source(config: Path, overrides: list[str] | None) -> "ConfigSource":
    from ckpteval.config.file import ConfigSource

    return ConfigSource([config], assignments=overrides or [])


def load_project(config: Path, overrides: list[str] | None) -> "Project":
    from ckpteval.config.project import Project

    return Project.load(config_source(config, overrides))
