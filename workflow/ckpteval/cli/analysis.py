"""The subcommands that answer questions about the results."""

from pathlib import Path
from typing import Annotated

import typer

from ckpteval.cli.app import (
    CHECKPOINT,
    PASS_ON,
    SNAKEMAKE_OPTIONS,
    ConfigFile,
    Overrides,
    app,
    load_project,
)
from ckpteval.core.errors import printable

RunName = Annotated[
    str, typer.Option("--run", metavar="RUN", help="The run, as the tables name it.")
]
FirstStep = Annotated[int, typer.Option("--from", metavar="STEP", help="Ignore earlier steps.")]
LastStep = Annotated[int | None, typer.Option("--to", metavar="STEP", help="Ignore later steps.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")]


@app.command()
def compare(
    config: ConfigFile,
    a: Annotated[str, typer.Argument(metavar="A", help=CHECKPOINT)],
    b: Annotated[str, typer.Argument(metavar="B", help=CHECKPOINT)],
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", metavar="TASK", help="Compare only this task. Can be repeated."),
    ] = None,
    flips: Annotated[
        bool, typer.Option("--flips", help="Show examples that only one of the two gets right.")
    ] = False,
    limit: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="With --flips: show up to N gains and N losses per metric."
        ),
    ] = 5,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Test whether two checkpoints really differ.

    The test uses their stored scores on the same examples. Each difference is B minus A.
    """
    from ckpteval.control.look import lookup
    from ckpteval.results.analysis.compare import compare

    found = lookup(load_project(config, overrides))
    compare(found, (a, b), tasks or [], as_json=as_json, flips=limit * flips)


@app.command()
def export(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(metavar="OUT.npz", help="The file to write.")],
    run: RunName,
    task: Annotated[str, typer.Option("--task", metavar="TASK", help="The task, such as quiz.")],
    metric: Annotated[
        str, typer.Option("--metric", metavar="METRIC", help="The task's metric, such as acc.")
    ],
    overrides: Overrides = None,
) -> None:
    """Write a metric's per-example scores to a NumPy file.

    The matrix has a row for each checkpoint and a column for each example.
    """
    from ckpteval.control.look import lookup
    from ckpteval.results.analysis.export import export

    exported = export(lookup(load_project(config, overrides)), run, f"{task}/{metric}", file)
    print(printable(f"Wrote {file}: {exported}."))


@app.command(context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
def bisect(
    context: typer.Context,
    config: ConfigFile,
    run: RunName,
    metric: Annotated[str, typer.Option(metavar="TASK/METRIC", help="The metric to follow.")],
    threshold: Annotated[
        float, typer.Option(metavar="X", help="The value that the metric crosses.")
    ],
    first: FirstStep = 0,
    last: LastStep = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Find the step at which a metric crosses a threshold.

    The search evaluates about log2(n) of a run's n checkpoints, and assumes one crossing.
    """
    from ckpteval.control.bisection import Question, bisect

    question = Question(run, metric, threshold, first, last)
    bisect(load_project(config, overrides), question, context.args, as_json=as_json)


@app.command(context_settings=PASS_ON, epilog=SNAKEMAKE_OPTIONS)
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
    """Find a run's best checkpoint without evaluating all in full.

    A checkpoint is dropped as soon as it is measurably worse than the best so far.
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
    file: Annotated[
        Path, typer.Argument(metavar="OUT", help="The .png, .svg or .pdf file to write.")
    ],
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            metavar="TASK/METRIC",
            help="The metric to draw. Can be repeated. Default: the config's `primary`.",
        ),
    ] = None,
    runs: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="RUN", help="Draw only this run. Can be repeated."),
    ] = None,
    by_setting: Annotated[
        bool, typer.Option("--by-setting", help="Merge runs that differ only in their seed.")
    ] = False,
    log_steps: Annotated[bool, typer.Option("--log-steps", help="Use a log scale for x.")] = False,
    log_values: Annotated[
        bool, typer.Option("--log-values", help="Use a log scale for y.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Draw metrics and their 95% intervals to an image file."""
    from ckpteval.control.look import lookup
    from ckpteval.results.report.plot import PlotOptions, plot

    options = PlotOptions(log_steps, log_values, by_setting)
    plot(lookup(load_project(config, overrides)), file, metrics or [], runs or [], options)
    print(printable(f"Wrote {file}."))
