"""The subcommands that run the workflow, steer it or look at it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ckpteval.cli.app import (
    CHECKPOINT,
    PASS_ON,
    SNAKEMAKE_OPTIONS,
    ConfigFile,
    Overrides,
    app,
    config_source,
    load_project,
)
from ckpteval.core.errors import count, printable

if TYPE_CHECKING:
    from ckpteval.config.project import Project


@app.command(context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
def run(
    context: typer.Context,
    config: ConfigFile,
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", metavar="TASK", help="Evaluate only this task. Can be repeated."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Evaluate the checkpoints, and write the tables and the report.

    Only new or changed results are computed.

    Add -n for a dry run, or --verbose to see Snakemake's own output.
    """
    from ckpteval.control.launch import run_workflow

    run_workflow(config, context.args, overrides or (), tasks or ())


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Validate the config, and show what a run would evaluate.

    The command reads each task's data, prints its first prompt, and stores nothing.
    """
    from ckpteval.control import commands

    commands.check(load_project(config, overrides))


@app.command("try")
def try_task(
    config: ConfigFile,
    checkpoint: Annotated[str, typer.Argument(metavar="RUN@STEP", help=CHECKPOINT)],
    task: Annotated[str, typer.Option("--task", metavar="TASK", help="The task to try.")],
    limit: Annotated[int, typer.Option(min=1, help="How many rows to try.")] = 4,
    overrides: Overrides = None,
) -> None:
    """Try a task on a few rows, and print the prompts and scores.

    The model runs on this machine, and nothing is stored.
    """
    from ckpteval.control import trial

    trial.try_task(load_project(config, overrides), checkpoint, task, limit)


@app.command()
def status(
    config: ConfigFile,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print status.csv's rows as JSON.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Show which results are done, running, pending or failed."""
    from ckpteval.control import commands

    commands.status(load_project(config, overrides), as_json=as_json)


@app.command(context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
def retry(context: typer.Context, config: ConfigFile, overrides: Overrides = None) -> None:
    """Try the failed results again."""
    from ckpteval.control import commands

    project = load_project(config, overrides)
    print(f"{count(commands.forget_failures(project), 'failed result')} will be tried again.")
    _serve(project, config, context.args)


@app.command("eval", context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
def evaluate(
    context: typer.Context,
    config: ConfigFile,
    checkpoint: Annotated[
        str, typer.Argument(metavar="RUN@STEP", help="The run and the step, as in lr-high@300.")
    ],
    overrides: Overrides = None,
) -> None:
    """Evaluate one checkpoint now, even if `select` leaves it out.

    If a watcher is running, it takes this checkpoint before the other pending ones.
    """
    from ckpteval.control import commands

    project = load_project(config, overrides)
    if target := commands.request(project, checkpoint):
        _serve(project, config, [*context.args, "--", str(target)])
    else:
        print(printable(f"{checkpoint} has not been saved yet. It will be evaluated once it is."))


@app.command(context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
def watch(
    context: typer.Context,
    config: ConfigFile,
    until_idle: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Stop after this long with nothing to do, such as 2h."
        ),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Keep evaluating new checkpoints while training goes on.

    The watcher runs until you use `ckpteval stop`, or until --until-idle ends it.
    """
    from ckpteval.control.watcher import Watcher
    from ckpteval.core.settings import parse_duration

    try:
        seconds = None if until_idle is None else parse_duration(until_idle)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--until-idle") from None
    raise typer.Exit(Watcher(config_source(config, overrides), context.args, seconds).run())


@app.command()
def stop(config: ConfigFile, overrides: Overrides = None) -> None:
    """Stop the watcher once its running jobs have finished."""
    from ckpteval.control.requests import Holder
    from ckpteval.core.files import write_atomically
    from ckpteval.core.store import Store

    store = Store(config_source(config, overrides).output())
    if (holder := Holder.of(store)) and holder.watching:
        write_atomically(store.stop_file(), b"")
        print(f"The watcher (process {holder.pid} on {holder.host}) ends after its running jobs.")
    else:
        print(printable(f"No watcher is running on {store.output}."))


@app.command()
def publish(
    config: ConfigFile,
    again: Annotated[
        bool, typer.Option("--again", help="Send everything, even what was sent before.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Send stored results to W&B or MLflow."""
    from ckpteval.control import commands

    if not commands.publish(load_project(config, overrides), again=again):
        raise typer.Exit(1)


@app.command()
def clean(
    config: ConfigFile,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be removed, and remove nothing.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Remove caches, and old results that newer ones have replaced.

    The command removes no row of a table, and no checkpoint.
    """
    from ckpteval.control import clean

    clean.clean(load_project(config, overrides), dry_run=dry_run)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, which describes every key."""
    from ckpteval.config.schema import Config

    print(json.dumps(Config.model_json_schema(), indent=2))


def _serve(project: "Project", config: Path, options: list[str]) -> None:
    """Run the workflow, unless a controller is at work that will see the request."""
    from ckpteval.control.launch import run_workflow
    from ckpteval.control.requests import Holder

    holder = Holder.of(project.store)
    if holder is None:
        run_workflow(config, options, project.source.assignments)
    print(f"Left for {'' if holder.watching else 'the command that follows '}{holder}.")
