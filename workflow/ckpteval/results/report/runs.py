"""The runs, with their arguments and their best checkpoints, as the page's data."""

import os

from ckpteval.checkpoints.averages import MEAN_OF
from ckpteval.config.project import Project
from ckpteval.core.errors import abridged
from ckpteval.core.settings import Axis
from ckpteval.planning.status import CheckpointStatus
from ckpteval.results.analysis.ranking import RankedRun, Ranking
from ckpteval.results.analysis.seeds import differing
from ckpteval.results.report.values import Json, estimate, number, ranges
from ckpteval.results.table import grouped

_MOST_ARGUMENT_CELLS = 30_000
_MOST_RANGES = 8
_AXES: tuple[Axis, ...] = ("epoch", "tokens")


def runs_of(project: Project, ranking: Ranking, ranked_by: str | None) -> Json:
    """The runs that have results, the best first."""
    table = ranking.table
    ranked = {each.curve.run: each for each in ranking.runs_by(ranked_by)}
    names = list(dict.fromkeys([*ranked, *(curve.run for curve in table.curves)]))
    arguments = differing({name: table.arguments[name] for name in names})
    arguments = arguments[: _MOST_ARGUMENT_CELLS // max(1, len(names))]
    statuses = grouped(table.trained, lambda status: status.run.name)
    runs = []
    for name in names:
        own = {status.step: status for status in statuses[name]}
        values = map(table.arguments[name].get, arguments)
        runs.append(
            {
                "name": name,
                "setting": ranking.settings[name],
                "arguments": [abridged(v, 80) if isinstance(v, str) else v for v in values],
                "start": next((s.path for s in own.values() if s.checkpoint.is_start), None),
                "axes": _axes(statuses[name]),
                "best": _best(project, ranked[name], ranking, own) if name in ranked else None,
            }
        )
    return {"arguments": arguments, "runs": runs}


def _axes(statuses: list[CheckpointStatus]) -> Json:
    """The run's steps, and what else is known of their places on a horizontal axis."""
    axes = {axis: [number(s.checkpoint.position(axis)) for s in statuses] for axis in _AXES}
    known: Json = {axis: places for axis, places in axes.items() if any(places)}
    return known and known | {"step": [status.step for status in statuses]}


def _best(
    project: Project, ranked: RankedRun, ranking: Ranking, statuses: dict[int, CheckpointStatus]
) -> Json:
    curve, best = ranked.curve, ranked.best
    steps, tied = [point.step for point in curve.points], ranking.significance[curve].tied
    equal = {point.step for point in curve.ranked[1:] if point.value == best.value}
    row = {
        "rank": ranked.rank,
        "step": best.step,
        **estimate(best.metric),
        **_weights(project, statuses[best.step]),
        "equal": _listed(ranges(steps, equal)),
        "tied": _listed(ranges(steps, set(tied))),
        "tiedCount": len(tied),
        "of": len(steps),
        "mean": number(ranked.spread.mean),
        "std": number(ranked.spread.std),
    }
    left = next((p for p in curve.ranked if statuses[p.step].checkpoint.is_readable), best)
    if left is not best:
        row["left"] = {
            "step": left.step,
            **estimate(left.metric),
            **_weights(project, statuses[left.step]),
        }
    return row


def _listed(texts: list[str]) -> str:
    """Keep both ends of a long list of steps, since the last say how long a run stayed good."""
    half = _MOST_RANGES // 2
    return ", ".join([*texts[:half], "…", *texts[-half:]] if texts[_MOST_RANGES:] else texts)


def _weights(project: Project, status: CheckpointStatus) -> Json:
    """Where the checkpoint's weights are now, and how to make a model of them if they are none."""
    checkpoint, is_average = status.checkpoint, status.path.startswith(f"{MEAN_OF} ")
    if not status.run.sources:
        state = "unlisted"
    elif checkpoint.is_only_in_hold:
        state = "held" if checkpoint.current_path else "gone"
    else:
        state = "present" if checkpoint.is_present else "unlisted"
    row = {"weights": state}
    if is_average:
        row["average"] = status.path  # which says in words of what it is the mean
    else:
        row["path"] = _absolute(checkpoint.current_path or status.path, checkpoint.is_start)
    if checkpoint.is_readable and (is_average or checkpoint.is_adapter):
        row["save"] = project.source.command("save", status.label, "best-model")
    return row


def _absolute(path: str, may_be_on_hub: bool) -> str:
    """A path that works from any folder. A URL and a Hub id do so already."""
    is_elsewhere = "://" in path or (may_be_on_hub and not os.path.exists(path))
    return path if is_elsewhere else os.path.abspath(path)
