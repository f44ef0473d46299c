"""What the report shows, as JSON data. Every part has a limit, so that the file stays small."""

from ckpteval import __version__
from ckpteval.config.project import Project
from ckpteval.planning.status import State, tally
from ckpteval.results.analysis.ranking import Ranking
from ckpteval.results.report.curves import curves_of, drops_of
from ckpteval.results.report.examples import excerpts_of
from ckpteval.results.report.missing import gaps_of, missing_of
from ckpteval.results.report.runs import runs_of
from ckpteval.results.report.values import Json, as_json

_MOST_BYTES = 14_000_000
_MOST_BYTES_OF_EXAMPLES = 6_000_000


def content_of(project: Project, ranking: Ranking) -> dict[str, str]:
    """Return the page's two blocks of JSON. The examples get the room that the rest leaves."""
    config = project.config
    directed = (curve.name for curve in ranking.table.curves if curve.direction)
    ranked_by = config.primary if ranking.runs_by(config.primary) else next(directed, None)
    runs = runs_of(project, ranking, ranked_by)
    best = {run["name"]: run["best"] and run["best"]["step"] for run in runs["runs"]}
    data = as_json(
        {
            **_totals(project, ranking),
            "primary": config.primary,
            "rankedBy": ranked_by,
            "xAxis": config.x_axis,
            **runs,
            **curves_of(ranking, ranked_by, best),
            **drops_of(ranking),
            **missing_of(project, ranking.table.statuses),
            "gaps": gaps_of(ranking.table.trained),
        }
    )
    room = min(_MOST_BYTES - len(data), _MOST_BYTES_OF_EXAMPLES) if config.report.samples else 0
    return {"data": data, "excerpts": f"[{','.join(excerpts_of(project, ranking, best, room))}]"}


def _totals(project: Project, ranking: Ranking) -> Json:
    table = ranking.table
    results = (result for status in table.statuses for result in status.scored().values())
    counts = tally(table.statuses)
    counts[State.PENDING] += counts.pop(State.RUNNING, 0)
    return {
        "title": project.store.output.absolute().name,
        "version": __version__,
        "newest": max((result.provenance.finished for result in results), default=None),
        "checkpoints": sum(bool(status.scored()) for status in table.trained),
        "counts": {state.value: counts[state] for state in State if counts[state]},
    }
