"""The subcommands for a first start: a new project, a check of the site, and a training."""

from pathlib import Path
from typing import Annotated

import typer

from ckpteval.cli.app import PASS_ON, ConfigFile, Overrides, app, config_source

demo = typer.Typer(help="Train a small model, to try the pipeline on.", no_args_is_help=True)
app.add_typer(demo, name="demo")


@demo.command()
def grok(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")],
    steps: Annotated[int, typer.Option(min=0, help="Train up to this step.")] = 6000,
    save_every: Annotated[int, typer.Option(min=0, help="0 saves only at the end.")] = 100,
    keep: Annotated[int | None, typer.Option(min=1, help="Keep only the last few.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last step.")] = False,
) -> None:
    """Train a transformer to subtract modulo 97, with a console. Evaluate it with `arithmetic`."""
    from ckpteval.demo.grok import train

    train(folder, steps, save_every, keep, resume)


@demo.command()
def pretraining(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It gets runs/ and data/.")],
) -> None:
    """Pretrain a tiny model with two batch sizes, and resume one run in a second folder."""
    from ckpteval.demo.pretraining import main

    main(folder)


@app.command()
def init(
    runs_dir: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUNS_DIR]",
            help="A folder, or s3://bucket/prefix. Default: runs, or else this folder.",
        ),
    ] = None,
) -> None:
    """Look at your runs, and write a config, a Snakefile and the profiles here."""
    from ckpteval.control import starter

    starter.init(runs_dir)


@app.command(context_settings=PASS_ON)
def doctor(
    context: typer.Context,
    config: ConfigFile,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a list of {check, ok, detail}.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Send one small job, and say whether this site works. Other options go to Snakemake."""
    from ckpteval.control.doctor import command

    source = config_source(config, overrides)
    raise typer.Exit(command.doctor(source, context.args, as_json=as_json))
