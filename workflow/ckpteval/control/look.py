"""One look at the disk: scan the checkpoints, read what is stored, select and assess."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

from ckpteval.checkpoints.catalog import Catalog, Checkpoint, Key, Run
from ckpteval.checkpoints.judge_models import with_judges
from ckpteval.checkpoints.scan import Scanner
from ckpteval.checkpoints.tokens import missing_positions
from ckpteval.config.project import Project
from ckpteval.control.requests import standing_requests
from ckpteval.core.errors import some_of
from ckpteval.core.records import REVISION
from ckpteval.core.result_reader import Reading
from ckpteval.core.store import checkpoint_id
from ckpteval.corrections.case import Case
from ckpteval.corrections.faults import why_outdated
from ckpteval.corrections.log import CorrectionLog
from ckpteval.planning.assessment import Assessment, assess
from ckpteval.planning.selection import select
from ckpteval.planning.status import CheckpointStatus, Stored
from ckpteval.results.analysis.lookup import Lookup
from ckpteval.results.table import MetricTable

_MOST_NAMED = 20


@dataclass(frozen=True)
class Snapshot:
    project: Project
    catalog: Catalog
    statuses: list[CheckpointStatus]
    requests: set[Key]
    warnings: list[str]
    corrections: dict[tuple[Key, str], str]
    """Why this command replaces each of these results of an earlier release, by task."""

    @cached_property
    def table(self) -> MetricTable:
        return MetricTable(self.project.config, self.statuses)

    @cached_property
    def by_key(self) -> dict[Key, CheckpointStatus]:
        return {status.key: status for status in self.statuses}


class Observer:
    """Takes snapshots, and remembers what was costly to learn. It writes only in `save`."""

    def __init__(self, project: Project) -> None:
        self.scanner, self.log = Scanner(project.store), CorrectionLog(project.store)
        self._corrections: dict[tuple[Key, str], str] = {}

    def look(self, project: Project, extra: Mapping[Key, set[str]] = {}) -> Snapshot:
        """`extra` are tasks that are wanted for some checkpoints, whatever the selection."""
        project = with_judges(project)
        store, statuses, warnings = project.store, list[CheckpointStatus](), list[str]()
        requests, readings = standing_requests(store, warnings), cache(store.readings)
        catalog = self.scanner.scan(project, readings)
        warnings += (*catalog.warnings, *self.log.warnings)
        busy = store.busy_checkpoints()
        for run in catalog.runs.values():
            selection = select(run, project.config, requests, extra)
            warnings += missing_positions(run, project.config, selection.passed_over)
            stored = {
                step: self._stored(project, catalog, each, readings(*each.key), busy)
                for step, each in run.checkpoints.items()
            }
            statuses += assess(project, catalog.task_names, run, selection, stored)
        if damaged := [path for status in statuses for path in status.stored.damaged_files]:
            warnings.append(
                f"damaged or missing: {some_of(damaged, _MOST_NAMED)}\n  such a result is computed "
                "again if its checkpoint is selected and can be read; otherwise restore the file "
                "from a backup, or delete its folder to drop the result"
            )
        outcomes = ((s, task, each) for s in statuses for task, each in s.outcomes.items())
        self._corrections |= {(s.key, t): o.correction for s, t, o in outcomes if o.correction}
        return Snapshot(project, catalog, statuses, requests, warnings, dict(self._corrections))

    def look_at(self, snapshot: Snapshot, run: Run, step: int, tasks: set[str]) -> CheckpointStatus:
        """One checkpoint as it is now, with these tasks selected, and without a new scan."""
        project, catalog, store = snapshot.project, snapshot.catalog, snapshot.project.store
        checkpoint, busy = self.scanner.after_job(run, step), store.busy_checkpoints()
        stored = self._stored(project, catalog, checkpoint, store.readings(run.name, step), busy)
        return Assessment(project, catalog.task_names, run, checkpoint, stored).status(tasks)

    def save(self, snapshot: Snapshot) -> None:
        self.scanner.save(snapshot.catalog)
        self.log.save()

    def _stored(
        self,
        project: Project,
        catalog: Catalog,
        checkpoint: Checkpoint,
        readings: list[Reading],
        busy: set[str],
    ) -> Stored:
        store, key = project.store, checkpoint.key
        results = [each.result for each in readings if each.result]
        earlier = product((r for r in results if r.revision < REVISION), project.tasks.values())
        cases = (Case(project, catalog, self.log, checkpoint, *each) for each in earlier)
        is_busy = bool(busy) and checkpoint_id(*key) in busy
        return Stored(
            results=results,
            damaged_files=[path for each in readings for path in each.damaged],
            damaged_results={
                r.result.key: r.damaged[0] for r in readings if r.result and r.damaged
            },
            corrected={case.result.key: why for case in cases if (why := why_outdated(case))},
            failures=store.failures(*key) if is_busy else {},
            activities=store.activities(*key) if is_busy else (),
            parts=store.parts(*key) if is_busy else (),
        )


def look(project: Project, extra: Mapping[Key, set[str]] = {}) -> Snapshot:
    """For the commands that only read. They need no lock, so they work beside a watcher."""
    return Observer(project).look(project, extra)


def lookup(project: Project) -> Lookup:
    snapshot = look(project)
    snapshot.catalog.require_checkpoints()
    return Lookup(project, snapshot.statuses)
