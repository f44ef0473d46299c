"""Choosing the examples that the report shows: as many as fit, the wrong ones first."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from ckpteval.config.project import Project
from ckpteval.core.cache import Cache
from ckpteval.core.digest import digest
from ckpteval.core.names import safe_name
from ckpteval.core.result_files import SAMPLES
from ckpteval.core.store import Row, Store
from ckpteval.results.analysis.ranking import Ranking
from ckpteval.results.report.answers import Answers, scoring_curve
from ckpteval.results.report.values import as_json
from ckpteval.results.table import Curve, MetricRow, grouped, identity

_CACHE = "excerpts-3"  # rename this whenever an excerpt's content changes
_STEPS = 4
_LEAST_BYTES = 30_000
# For each example of another kind, an excerpt takes this many that the best step gets wrong.
_WRONG_PER_CHANGED, _WRONG_PER_OTHER = 3, 10


def excerpts_of(
    project: Project, ranking: Ranking, best: Mapping[str, int | None], room: int
) -> Iterator[str]:
    """Yield an excerpt, as JSON, for each run and task. The best run gets half of the room."""
    overall = (c for c in ranking.table.curves if not ranking.table.category_of(c.points[0]))
    tasks = grouped(overall, lambda curve: (curve.run, curve.task)).values()
    scoring = (scoring_curve(project.config, curves) for curves in tasks)
    by_run = grouped(filter(None, scoring), lambda curve: curve.run)
    runs, left = [run for run in best if run in by_run], room
    others = sum(len(by_run[run]) for run in runs[1:])
    for run in runs:
        sharing = len(by_run[run]) if run == runs[0] else others
        share = max(_LEAST_BYTES, _first_digit(room // min(2, len(runs)) // sharing))
        curves = by_run[run][: max(0, left // share)]
        for excerpt in _of_run(project, run, curves, best[run], share):
            left -= len(excerpt)
            yield excerpt


def _first_digit(number: int) -> int:
    """Round down coarsely, so that a new run or result seldom outdates the cached excerpts."""
    return int(number - number % 10 ** (len(str(number)) - 1))


def _of_run(
    project: Project, run: str, curves: list[Curve], best: int | None, room: int
) -> list[str]:
    cache, excerpts = Cache(project.store.cache_file(f"{_CACHE}/{digest(run)}.json")), []
    results = {identity(p.result): p.result for curve in curves for p in curve.points}

    @lru_cache(_STEPS + 1)  # the subtasks of a task share its files
    def read(result: str) -> list[Row]:
        return project.store.samples(results[result])

    for curve in curves:
        points, chosen = _points(curve, best)
        key = digest([curve.name, [identity(point.result) for point in points], chosen, room])
        if (excerpt := cache.get(key)) is None:
            try:
                excerpt = _excerpt(project, curve, points, chosen, read, room)
            except (OSError, LookupError, ValueError):  # a damaged file must not cost the report
                continue
            cache.put(key, excerpt)
        excerpts.append(excerpt)
    cache.save()
    return list(filter(None, excerpts))


def _points(curve: Curve, best: int | None) -> tuple[list[MetricRow], int]:
    """Return a few evenly spread points and the best one, with the place of that among them."""
    every = curve.points
    chosen = next((point for point in every if point.step == best), curve.best or every[-1])
    spread = {every[round(i * (len(every) - 1) / (_STEPS - 1))] for i in range(_STEPS)}
    points = sorted(spread | {chosen}, key=lambda point: point.step)
    return points, points.index(chosen)


def _excerpt(
    project: Project,
    curve: Curve,
    points: list[MetricRow],
    chosen: int,
    read: Callable[[str], list[Row]],
    room: int,
) -> str:
    columns = [Answers(project, point, read(identity(point.result))) for point in points]
    if not columns[chosen].scores:
        return ""
    verdicts = _verdicts([column.scores for column in columns])
    excerpt = {
        "run": curve.run,
        "task": curve.task,
        "metric": curve.metric,
        "steps": [point.step for point in points],
        "chosen": chosen,
        "files": [_samples_file(project.store, point) for point in points],
        "verdicts": Counter(verdicts),
    }
    rows, room = {}, room - len(as_json(excerpt | {"examples": []}))
    for index in _by_interest(verdicts, chosen):
        row = columns[chosen].question(index) | {"index": index, "verdicts": verdicts[index]}
        row["answers"] = [column.answer(index) for column in columns]
        if (room := room - len(as_json(row)) - 1) < 0:
            break
        rows[index] = row
    return as_json(excerpt | {"examples": [rows[index] for index in sorted(rows)]})


def _samples_file(store: Store, point: MetricRow) -> str:
    """The documented path, from the report's folder."""
    folder = store.results_dir(point.result.run, point.step).relative_to(store.output)
    return f"{folder}/{safe_name(point.stored_as[0])}/{SAMPLES}"


def _verdicts(columns: list[list[float | None]]) -> list[str]:
    """Return a letter for each example and step: right, wrong, partly right, or "-" for none."""
    scores = {score for column in columns for score in column if score is not None}
    is_share = all(0 <= score <= 1 for score in scores)

    def letter(score: float | None) -> str:
        return "-" if score is None or not is_share else {0.0: "w", 1.0: "r"}.get(score, "p")

    return ["".join(map(letter, row)) for row in zip(*columns, strict=True)]


def _by_interest(verdicts: list[str], chosen: int) -> list[int]:
    def spacing(index: int) -> int:
        if verdicts[index][chosen] in "wp":
            return 1
        return _WRONG_PER_CHANGED if len(set(verdicts[index])) > 1 else _WRONG_PER_OTHER

    kinds = grouped(range(len(verdicts)), spacing).items()
    turns = ((turn * gap, index) for gap, own in kinds for turn, index in enumerate(own))
    return [index for _, index in sorted(turns)]
