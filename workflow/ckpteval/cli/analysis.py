"""The subcommands that answer questions about the results."""

from pathlib import Path
from typing import Annotated

import typer

from ckpteval.cli.app import CHECKPOINT, PASS_ON, ConfigFile, Overrides, app, load_project
from ckpteval.core.errors import printable

RunName = Annotated[str, typer.Option("--run", metavar="RUN", help="The run's name in the tables.")]
FirstStep = Annotated[int, typer.Option("--from", metavar="STEP", help="Search from here.")]
LastStep = Annotated[int | None, typer.Option("--to", metavar="STEP", help="Search up to here.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def compare(
    config: ConfigFile,
    a: Annotated[str, typer.Argument(metavar="A", help=CHECKPOINT)],
    b: Annotated[str, typer.Argument(metavar="B", help=CHECKPOINT)],
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", metavar="TASK", help="Only this task. It may be repeated."),
    ] = None,
    flips: Annotated[
        bool, typer.Option("--flips", help="Show examples that only one of the two gets right.")
    ] = False,
    limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="With --flips: the most per metric, each way.")
    ] = 5,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Test whether two checkpoints differ on the same examples. Differences are B less A."""
    from ckpteval.control.look import lookup
    from ckpteval.results.analysis.compare import compare

    found = lookup(load_project(config, overrides))
    compare(found, (a, b), tasks or [], as_json=as_json, flips=limit * flips)


@app.command()
def export(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(metavar="OUT.npz", help="The file to write.")],
    run: RunName,
    task: Annotated[str, typer.Option("--task", metavar="TASK", help="The task's name.")],
    metric: Annotated[str, typer.Option("--metric", metavar="METRIC", help="The metric's name.")],
    overrides: Overrides = None,
) -> None:
    """Write a metric's per-example scores as a matrix of checkpoints by examples."""
    from ckpteval.control.look import lookup
    from ckpteval.results.analysis.export import export

    exported = export(lookup(load_project(config, overrides)), run, f"{task}/{metric}", file)
    print(printable(f"Wrote {file}: {exported}."))


@app.command(context_settings=PASS_ON)
def bisect(
    context: typer.Context,
    config: ConfigFile,
    run: RunName,
    metric: Annotated[str, typer.Option(metavar="TASK/METRIC", help="The metric to follow.")],
    threshold: Annotated[float, typer.Option(metavar="X", help="The value that it crosses.")],
    first: FirstStep = 0,
    last: LastStep = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Find where a metric crosses a value, by evaluating about log2(n) of a run's checkpoints.

    It assumes one crossing. Other options go to Snakemake, as for `run`.
    """
    from ckpteval.control.bisection import Question, bisect

    question = Question(run, metric, threshold, first, last)
    bisect(load_project(config, overrides), question, context.args, as_json=as_json)


@app.command(context_settings=PASS_ON)
def race(
    context: typer.Context,
    config: ConfigFile,
    run: RunName,
    metric: Annotated[str, typer.Option(metavar="TASK/METRIC", help="The metric to rank by.")],
    first: FirstStep = 0,
    last: LastStep = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Find a run's best checkpoint, and stop scoring each other one once it is measurably worse.

    Other options go to Snakemake, as for `run`.
    """
    from ckpteval.control.race import RaceCommand

    command = RaceCommand(load_project(config, overrides), run, metric, (first, last))
    result = command.run(context.args)
    if as_json:
        print(result.to_json())
    else:
        result.print()


@app.command()
def plot(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(metavar="OUT", help="A .png, .svg or .pdf file.")],
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric", metavar="TASK/METRIC", help="Default: `primary`. It may be repeated."
        ),
    ] = None,
    runs: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="RUN", help="Only this run. It may be repeated."),
    ] = None,
    by_setting: Annotated[
        bool, typer.Option("--by-setting", help="Mean and standard deviation over the seeds.")
    ] = False,
    log_steps: Annotated[bool, typer.Option("--log-steps", help="A log scale for x.")] = False,
    log_values: Annotated[
        bool, typer.Option("--log-values", help="Values on a log scale.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Draw a metric against `x_axis`, with its 95% interval, as a figure."""
    from ckpteval.control.look import lookup
    from ckpteval.results.report.plot import PlotOptions, plot

    options = PlotOptions(log_steps, log_values, by_setting)
    plot(lookup(load_project(config, overrides)), file, metrics or [], runs or [], options)
    print(printable(f"Wrote {file}."))
