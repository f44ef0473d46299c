"""The subcommands for a first start: a new project, a check of the site, and a training."""

from pathlib import Path
from typing import Annotated

import typer

from ckpteval.cli.app import PASS_ON, SNAKEMAKE_OPTIONS, ConfigFile, Overrides, app, config_source

demo = typer.Typer(help="Train tiny models to try ckpteval on.", no_args_is_help=True)
app.add_typer(demo, name="demo")

DemoFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The folder in which to write runs/ and data/.")
]


@demo.command()
def sums(folder: DemoFolder) -> None:
    """Train a tiny model to add numbers, with two learning rates."""
    from ckpteval.demo.__main__ import main

    main(folder)


@demo.command()
def grok(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder to save checkpoints in.")
    ],
    steps: Annotated[int, typer.Option(min=0, help="Train up to this step.")] = 6000,
    save_every: Annotated[
        int, typer.Option(min=0, help="Steps between saves. 0 saves only at the end.")
    ] = 100,
    keep: Annotated[
        int | None, typer.Option(min=1, help="Keep only this many checkpoints.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from the last checkpoint.")
    ] = False,
) -> None:
    """Train a transformer to subtract modulo 97.

    Type `help` while it trains to list its commands. Evaluate it with an `arithmetic` task.
    """
    from ckpteval.demo.grok import train

    train(folder, steps, save_every, keep, resume)


@demo.command()
def pretraining(folder: DemoFolder) -> None:
    """Pretrain a tiny model with two batch sizes, and resume one run in a second folder."""
    from ckpteval.demo.pretraining import main

    main(folder)


@app.command()
def init(
    runs_dir: Annotated[
        str | None,
        typer.Argument(
            metavar="RUNS_DIR",
            help="Your runs' folder, or s3://bucket/prefix. Default: runs if it exists, else here.",
        ),
    ] = None,
) -> None:
    """Find your checkpoints, and write a config for them.

    The command also writes a Snakefile and its profiles in this folder. It overwrites nothing.
    """
    from ckpteval.control import starter

    starter.init(runs_dir)


@app.command(context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
def doctor(
    context: typer.Context,
    config: ConfigFile,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print the checks as JSON: a list of {check, ok, detail}."),
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Check that this machine or cluster can run jobs.

    One small job tests the GPUs, the file system and the libraries. It needs no checkpoint.
    """
    from ckpteval.control.doctor import command

    source = config_source(config, overrides)
    raise typer.Exit(command.doctor(source, context.args, as_json=as_json))
