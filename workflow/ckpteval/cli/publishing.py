"""The subcommand that sends results to trackers."""

from typing import Annotated

import typer

from ckpteval.cli.app import ConfigFile, app, load_project


@app.command()
def publish(
    config: ConfigFile,
    again: Annotated[
        bool, typer.Option("--again", help="Send everything, even what was sent before.")
    ] = False,
) -> None:
    """Send W&B and MLflow the results that they lack. Evaluates nothing."""
    from ckpteval.control import commands

    if not commands.publish(load_project(config), again=again):
        raise typer.Exit(1)
