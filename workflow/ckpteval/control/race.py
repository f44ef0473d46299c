"""`ckpteval race`: a run's best checkpoint, without scoring every example on the others."""

import math
import time
from collections.abc import Sequence
from contextlib import closing

from ckpteval.config.project import Project
from ckpteval.control.candidates import candidates, has_all, no_such_metric, tasks_for, why_no_value
from ckpteval.control.controller import Controller
from ckpteval.control.look import Snapshot, look
from ckpteval.control.on_demand import OnDemand, pause_after
from ckpteval.control.raced import Raced
from ckpteval.control.requests import Holder
from ckpteval.core.console import say, warn
from ckpteval.core.errors import UserError, count, some_of
from ckpteval.core.races import Drop, Race, RaceFolder, race_lock
from ckpteval.planning.status import CheckpointStatus, State, best_first
from ckpteval.results.analysis.race_result import RaceResult
from ckpteval.results.table import grouped
from ckpteval.tasks.base import WholeTask
from ckpteval.tasks.judge import JUDGE_FIELDS, judge_of
from ckpteval.tasks.racing import coarse_to_fine


class RaceCommand:
    def __init__(
        self, project: Project, run: str, metric: str, span: tuple[int, int | None]
    ) -> None:
        self._project, self._store = project, project.store
        self._run, self._metric, self._span = run, metric, span
        self._tasks = tasks_for(project, metric)
        self._definition = project.config.definition(metric)
        self._sign = self._known_sign()
        self._shown: set[int] = set()
        self._passed_over: set[int] = set()

    def run(self, options: Sequence[str]) -> RaceResult:
        statuses = self._entrants()
        say(f"Racing {count(len(statuses), 'checkpoint')} of {self._run} by {self._metric}.")
        if reason := self._why_none_is_dropped():
            say(f"note: {reason}, so no checkpoint is dropped early")
        with closing(OnDemand(self._project, self._run, self._tasks, options)) as on_demand:
            while True:
                race = self._race_among(statuses)
                if not all(has_all(status, self._tasks) for status in statuses):
                    self._serve(race, on_demand.turn())
                statuses, drops = self._entrants(), self._folder(race).drops()
                # Checkpoints that were saved meanwhile have no part in it.
                statuses = [status for status in statuses if status.step in race.states]
                if self._is_decided(race, statuses, drops):
                    return RaceResult(self._project, self._metric, statuses, drops)

    def _why_none_is_dropped(self) -> str | None:
        for part in self._definition.parts:
            task = self._project.config.tasks[part.task]
            if isinstance(task, WholeTask):
                return f"{part.task} cannot be divided into examples"
            if judge_of(task) and task.split_metric(part.metric)[0] in JUDGE_FIELDS:
                return f"the judge of {part.task} grades only whole results"
        return None

    def _is_decided(
        self, race: Race, statuses: list[CheckpointStatus], drops: dict[int, Drop]
    ) -> bool:
        """A leader that has failed cannot be the best, so those that it dropped get back in."""
        sound = drops.keys() | {status.step for status in statuses}
        return all(drop.leader in sound for drop in drops.values()) and all(
            (status.step in drops or has_all(status, self._tasks))
            and race.states[status.step] == status.run.failure_state(status.checkpoint)
            for status in statuses
        )

    def _known_sign(self) -> int | None:
        """A task with subtasks tells its metrics' directions only once it has run."""
        config = self._project.config
        direction = config.direction(*self._metric.partition("/")[::2])
        is_told = config.tasks[config.task_behind(self._metric.partition("/")[0])].HAS_SUBTASKS
        if is_told and (direction is None or direction.inferred):
            return None
        if direction is None:
            raise UserError(
                f"--metric: it is unknown whether a higher {self._metric} is better",
                "set `higher_is_better` on its task",
            )
        return direction.sign

    def _entrants(self) -> list[CheckpointStatus]:
        """The checkpoints that have a value or may still get one."""
        project, tasks = self._project, self._tasks
        found = candidates(project, self._run, tasks, self._span, needed_by="a race", fewest=1)
        # A failure shows only where its task is selected.
        selected = look(project, {status.key: tasks for status in found}).by_key
        found = [selected[status.key] for status in found]
        self._require_metric(found)
        entrants = []
        for status in found:
            value = self._definition.value(status.results())
            has_failed = not self._tasks.isdisjoint(status.tasks_in(State.FAILED))
            if has_failed or (
                has_all(status, self._tasks) and (value is None or math.isnan(value))
            ):
                if status.step not in self._passed_over:
                    self._passed_over.add(status.step)
                    warn(f"passing over {status.label} ({why_no_value(status, self._tasks)})")
            else:
                entrants.append(status)
        if not entrants:
            raise UserError(
                f"no checkpoint of {self._run} has a value of {self._metric}",
                "fix what has failed, and then run `ckpteval retry`",
            )
        return entrants

    def _require_metric(self, statuses: list[CheckpointStatus]) -> None:
        """Some tasks name their metrics only in a result, so the first one shows a misspelling."""
        finished = [status for status in statuses if has_all(status, self._tasks)]
        if finished and all(self._definition.value(s.results()) is None for s in finished):
            raise no_such_metric(self._project, finished[0], self._metric)

    def _race_among(self, statuses: list[CheckpointStatus]) -> Race:
        leader = None
        for best in best_first(self._project.config, statuses, self._metric)[:1]:
            leader = best.step, {task: best.results()[task].key for task in self._tasks}
        return Race(
            run=self._run,
            states={s.step: s.run.failure_state(s.checkpoint) for s in coarse_to_fine(statuses)},
            definition=self._definition,
            task_keys={
                task: self._project.tasks[task].judged.key for task in self._definition.tasks
            },
            sign=self._sign,
            leader=leader,
        )

    def _folder(self, race: Race) -> RaceFolder:
        return RaceFolder.of(self._store, race.id)

    def _serve(self, race: Race, controller: Controller | None) -> None:
        """Return once the race has no work left, or the watcher that served it has ended."""
        lock = race_lock(self._store, self._run)
        if not lock.acquire(patience=1):
            say(f"Waiting for another race of {self._run}")
            lock.acquire(patience=math.inf)
        try:
            self._folder(race).describe(race)
            lock.announce(race.id)
            if controller:
                self._with_own_jobs(race, controller)
            else:
                self._with_watcher(race)
        finally:
            lock.release()

    def _with_own_jobs(self, race: Race, controller: Controller) -> None:
        session = controller.session
        session.races = [race]
        try:
            controller.compute(
                lambda key, task: key in session.raced.remaining and task in self._tasks,
                after_step=lambda: self._follow(race, session.snapshot),
            )
        except UserError:
            controller.cancel()
            raise
        if left := some_of(s.label for s in self._follow(race, session.snapshot)):
            raise UserError(
                f"{left} got no result", "start the race again: the scores so far are kept"
            )

    def _with_watcher(self, race: Race) -> None:
        while (holder := Holder.of(self._store)) and holder.watching:
            if self._folder(race).refusal_file().exists():
                raise UserError(
                    f"the watcher's config differs for {self._run} or {some_of(race.task_keys)}",
                    "use the watcher's config file, or end the watcher with `ckpteval stop`",
                )
            started, extra = time.monotonic(), Raced.of(self._store, [race]).added_to({})
            if not self._follow(race, look(self._project, extra)):
                return
            pause_after(started)

    def _follow(self, race: Race, snapshot: Snapshot) -> list[CheckpointStatus]:
        """Say what has happened since the last look. Return the checkpoints that are undecided."""
        drops = self._folder(race).drops()
        statuses = [s for step in race.states if (s := snapshot.by_key.get((self._run, step)))]
        self._require_metric(statuses)
        self._show_drops({step: drop for step, drop in drops.items() if step not in self._shown})
        own = (status.only(lambda _, task: task in self._tasks) for status in statuses)
        return [status for status in own if status.has_work and status.step not in drops]

    def _show_drops(self, drops: dict[int, Drop]) -> None:
        self._shown |= drops.keys()
        alike = grouped(sorted(drops), lambda step: (drops[step].sample, drops[step].leader))
        for (sample, leader), steps in sorted(alike.items()):
            say(f"Dropped {some_of(steps)}: worse than step {leader} on {sample:,} examples")
