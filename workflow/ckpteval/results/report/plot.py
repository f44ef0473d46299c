"""`ckpteval plot`: curves as a figure."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from ckpteval.core.console import warn
from ckpteval.core.errors import UserError, count, printable
from ckpteval.core.files import write_atomically
from ckpteval.results.analysis.lookup import Lookup
from ckpteval.results.analysis.ranking import Spread
from ckpteval.results.analysis.seeds import settings_of
from ckpteval.results.table import Curve, MetricRow, MetricTable, grouped

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS, _STYLES = 10, ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_MOST_BANDS = 10
_MOST_MARKERS = 40
_MOST_INSIDE = 6
_LEGEND_ROWS = 17
_REMEDIES = {"tokens": "set `tokens_per_step` on the source", "epoch": "set `x_axis: step`"}


@dataclass(frozen=True)
class PlotOptions:
    log_steps: bool
    log_values: bool
    by_setting: bool


@dataclass(frozen=True)
class _Line:
    label: str
    points: Sequence[tuple[float, float, float | None, float | None]]
    """Each point is a place on the x axis, a value, and the lower and upper edges of the band."""


def plot(
    lookup: Lookup, file: Path, metrics: list[str], runs: list[str], options: PlotOptions
) -> None:
    table = lookup.table
    if file.suffix.lower() not in _FORMATS:
        raise UserError(f"{file}: the name must end in one of {', '.join(_FORMATS)}")
    if not (names := list(filter(None, dict.fromkeys(metrics or [table.config.primary or ""])))):
        raise UserError("say what to plot: --metric TASK/METRIC, or `primary` in the config")
    lines, levels = list[_Line](), dict[str, float]()
    fixed = {status.run.name for status in table.references}
    chosen = [each for each in dict.fromkeys(runs or table.arguments) if each not in fixed]
    settings = settings_of(table.arguments, table.config.group_by) if options.by_setting else {}
    for name in names:
        curves, ending = lookup.curves_named(name, chosen), f": {name}" * (len(names) > 1)
        for run in set(runs) - {*fixed, *(curve.run for curve in curves)}:
            warn(f"{run} has no {name}")
        groups = grouped(curves, lambda curve: settings.get(curve.run, curve.run))
        own = (line for label, group in groups.items() for line in _lines(table, label, group))
        lines += (replace(line, label=line.label + ending) for line in own)
        levels |= {
            c.run + ending: c.points[0].value for c in table.reference_curves if c.name == name
        }
    name, axis = ", ".join(names), table.config.x_axis
    if not lines and axis != "step":
        raise UserError(
            f"x_axis is {axis}, which is unknown for all checkpoints with {name}", _REMEDIES[axis]
        )
    # Text stays editable text, in fonts that journals accept.
    with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42, "font.size": 9}):
        content = io.BytesIO()
        figure = _figure(name, axis, lines, levels, options)
        figure.savefig(content, format=file.suffix[1:].lower(), dpi=300, bbox_inches="tight")
    write_atomically(file, content.getvalue())


def _placed(table: MetricTable, curve: Curve) -> list[tuple[float, MetricRow]]:
    """The points that have a place on the x axis, each with that place."""
    places = ((table.position(curve.run, point.step), point) for point in curve.points)
    placed = [(x, point) for x, point in places if x is not None]
    if missing := len(curve.points) - len(placed):
        axis, points = table.config.x_axis, count(missing, "point")
        warn(f"{curve.run}: left out {points} with no {axis}; {_REMEDIES[axis]}")
    return placed


def _lines(table: MetricTable, label: str, group: list[Curve]) -> list[_Line]:
    curves = {curve.run: points for curve in group if (points := _placed(table, curve))}
    if not curves:
        return []
    # Of a seed's several checkpoints in one epoch, the mean takes the last.
    values = grouped(
        (pair for each in curves.values() for pair in dict(each).items()), itemgetter(0)
    )
    # The mean uses only steps that every seed has, or it would jump where one seed ends.
    shared = sorted(step for step, each in values.items() if len(each) == len(curves) > 1)
    if len(curves) > 1 and len(shared) < len(values):
        instead = "the others are left out" if 2 * len(shared) >= len(values) else "each is drawn"
        warn(f"{label}: its seeds share {len(shared)} of {len(values)} steps, so {instead}")
    if 2 * len(shared) < len(values):
        return [
            _Line(run, [(x, p.value, p.metric.ci_low, p.metric.ci_high) for x, p in points])
            for run, points in curves.items()
        ]
    spreads = ((step, Spread.of([point.value for _, point in values[step]])) for step in shared)
    means = [(step, mean, mean - (std or 0), mean + (std or 0)) for step, (_, mean, std) in spreads]
    return [_Line(f"{label} ({count(len(curves), 'seed')})", means)]


def _figure(
    name: str, axis: str, lines: list[_Line], levels: dict[str, float], options: PlotOptions
) -> Figure:
    figure = Figure(figsize=(5.5, 3.4))
    axes = figure.add_subplot()
    handles = [_draw(axes, line, index, len(lines)) for index, line in enumerate(lines)]
    levels = {label: value for label, value in levels.items() if math.isfinite(value)}
    for index, value in enumerate(levels.values()):
        style = _STYLES[1:][index % len(_STYLES[1:])]
        handles.append(axes.axhline(value, color="0.35", linewidth=1, linestyle=style))
    if options.log_steps:
        _use_log_steps(axes, {point[0] for line in lines for point in line.points})
    else:
        marks = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=axis != "epoch")
        axes.xaxis.set_major_locator(marks)
    axes.xaxis.set_major_formatter("{x:g}" if axis == "epoch" else EngFormatter(sep=""))
    if options.log_values:
        if any(point[1] <= 0 for line in lines for point in line.points):
            raise UserError(f"--log-values: {name} has values that are not above 0")
        axes.set_yscale("log")
    axes.set(xlabel=axis, ylabel=_literal(name))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    legend = axes.legend(
        handles,
        ["label"] * len(handles),
        frameon=False,
        ncols=math.ceil(len(handles) / _LEGEND_ROWS),
        loc="upper left" if len(handles) > _MOST_INSIDE else "best",
        bbox_to_anchor=(1, 1) if len(handles) > _MOST_INSIDE else None,
    )
    # Labels are set afterwards, since some Matplotlib versions drop those that start with "_".
    for text, label in zip(legend.texts, [*(line.label for line in lines), *levels], strict=True):
        text.set_text(_literal(label))
    return figure


def _use_log_steps(axes: Axes, steps: set[float]) -> None:
    """Step 0 has no logarithm, so it is drawn a little before the first step that has."""
    first, last = min(steps - {0}, default=1), max(steps | {1})
    axes.set_xscale("symlog", linthresh=first, linscale=max(0.2, math.log10(last / first) / 8))
    marks = LogLocator(subs=(1, 2, 5) if last <= 100 * first else (1,)).tick_values(first, last + 1)
    within = [mark for mark in marks if first <= mark <= last]
    axes.set_xticks([*(steps & {0}), *(within if len(within) > 1 else sorted({first, last}))])
    axes.set_xticks([], minor=True)


def _draw(axes: Axes, line: _Line, index: int, total: int) -> Line2D:
    steps, values, lows, highs = (
        [x if x is not None and math.isfinite(x) else math.nan for x in column]
        for column in zip(*line.points, strict=True)
    )
    if gaps := sum(map(math.isnan, values)):
        warn(f"{line.label}: {count(gaps, 'value')} not finite, and left out")
    colour, style = f"C{index % _COLOURS}", _STYLES[index // _COLOURS % len(_STYLES)]
    if total <= _MOST_BANDS:
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)
    marker = "o" if len(steps) <= _MOST_MARKERS else ""
    return axes.plot(
        steps, values, color=colour, linestyle=style, linewidth=1.3, marker=marker, markersize=2.5
    )[0]


def _literal(text: str) -> str:
    """Escape dollar signs, which Matplotlib would read as mathematics."""
    return printable(text).replace("$", r"\$")
