"""The planner, on made-up catalogs; and whole histories of a run against one clean evaluation."""

import contextlib
import dataclasses
import itertools
import random
import shutil
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ckpteval.checkpoints.catalog import Checkpoint, Run
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.config.project import Project
from ckpteval.config.task_names import TaskNames
from ckpteval.core.records import Failure
from ckpteval.planning.assessment import assess
from ckpteval.planning.machine import Machine
from ckpteval.planning.memory import Weights
from ckpteval.planning.packing import Pending, pack
from ckpteval.planning.selection import select
from ckpteval.planning.status import State, Stored
from ckpteval.planning.timings import Timings
from support.inprocess import CONFIG, evaluate, open_session, run_jobs
from support.project import probe_task, snapshot

PLACES = {"on disk": State.PENDING, "held": State.PENDING}
PLACES |= {"gone": State.LOST, "being saved": State.INCOMPLETE}


def made_up_run(project, places):
    source = project.config.checkpoints[0]
    checkpoints = {
        step: Checkpoint(
            run="a",
            step=step,
            record=CheckpointRecord.empty(f"runs/a/checkpoint-{step}", None),
            sources=(source,) if place == "on disk" else (),
            incomplete="cut off" if place == "being saved" else None,
            is_gone=place in ("held", "gone"),
            held_in="hold" if place == "held" else None,
        )
        for step, place in sorted(places.items())
    }
    return Run("a", "runs/a", checkpoints, (source,))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    places=st.dictionaries(st.integers(0, 60), st.sampled_from(list(PLACES)), min_size=1),
    requests=st.sets(st.integers(0, 60), max_size=3),
    slots=st.integers(1, 5),
)
def test_every_pending_result_is_in_one_job_and_planning_touches_nothing(
    project, places, requests, slots
):
    late = probe_task(tag="late") | {"select": {"min": 30}}
    project.configure(tasks={"all": probe_task(), "late": late})
    loaded, before = Project.load(CONFIG), snapshot(project.root)
    run = made_up_run(loaded, places)
    selection = select(run, loaded.config, {("a", step) for step in requests}, {})
    nothing = dict.fromkeys(places, Stored())
    statuses = assess(loaded, TaskNames.of(loaded), run, selection, nothing)

    wanted = {(s, "all") for s in places} | {
        (s, "late") for s in places if s >= 30 or s in requests
    }
    states = {(s.step, task): each.state for s in statuses for task, each in s.outcomes.items()}
    assert states == {(step, task): PLACES[places[step]] for step, task in wanted}

    todo = [status for status in statuses if status.has_work]
    weights = {status.key: Weights(1, None, 4, built_on_host=False) for status in todo}
    ids = map(str, itertools.count())
    pending = Pending(todo, weights, {}, Timings(statuses))
    jobs = pack(loaded, Machine(1, cluster_jobs=slots), pending, lambda: next(ids))
    planned = Counter((c.step, task) for job in jobs for c in job.checkpoints for task in c.tasks)
    assert planned == Counter(key for key, state in states.items() if state == State.PENDING)
    if asked := requests & {status.step for status in todo}:
        assert jobs[0].checkpoints[0].step == max(asked)
    assert snapshot(project.root) == before


def test_a_later_look_leaves_an_earlier_catalog_as_it_was(project):
    folder = project.save(1)
    project.configure()
    with contextlib.closing(open_session()) as session:
        (first,) = session.snapshot.catalog.checkpoints()
        then = repr(first)
        run_jobs(session.plan(session.statuses))
        shutil.rmtree(folder)
        session.look()
        (second,) = session.snapshot.catalog.checkpoints()
    assert repr(first) == then and (first.is_gone, first.record.hashed) == (False, False)
    assert (second.is_gone, second.record.hashed) == (True, True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.is_gone = True


class Training:
    """A trainer, a user and a cluster, who each do things at random."""

    def __init__(self, project, seed):
        self.project, self.random = project, random.Random(seed)
        self.mode = self.random.choice(["auto", "none"])
        self.on_disk, self.seen, self.queued = {}, {}, []
        self.steps, self.factor = itertools.count(1), 1
        self.edit_task()
        self.save()
        self.look()

    def configure(self, **more):
        task = probe_task(factor=self.factor)
        self.project.configure(tasks={"probe": task}, hold={"mode": self.mode}, **more)

    def edit_task(self):
        self.factor = self.random.randint(1, 3)
        self.configure()

    def save(self, step=None):
        step = step or next(self.steps)
        self.on_disk[step] = self.random.randrange(1, 10**6)
        self.project.save(step, self.on_disk[step])

    def overwrite(self):
        self.save(self.random.choice(list(self.on_disk)))

    def delete(self):
        if len(self.on_disk) > 1:
            step = self.random.choice(list(self.on_disk))
            shutil.rmtree(f"runs/a/checkpoint-{step}")
            del self.on_disk[step]

    def look(self):
        open_session().close()
        self.seen |= self.on_disk

    def evaluate(self):
        evaluate()
        self.seen |= self.on_disk

    def kill(self):
        """A job finishes some checkpoints and dies in the next. No table is written."""
        with contextlib.closing(open_session()) as session:
            for job in session.plan(session.statuses):
                done = self.random.randrange(len(job.checkpoints))
                run_jobs([job.model_copy(update={"checkpoints": job.checkpoints[:done]})])
                victim = job.checkpoints[done]
                killed = Failure(state=victim.state, reason="killed", deaths=1)
                session.store.set_failure("a", victim.step, job.tasks["probe"].key, killed)
        self.seen |= self.on_disk

    def change_while_queued(self):
        changes = (self.save, self.overwrite, self.delete, self.edit_task)
        self.seen |= self.on_disk
        evaluate(before_jobs=self.random.choice(changes))
        self.seen |= self.on_disk


def test_an_unevaluated_checkpoint_of_an_earlier_training_is_named(project):
    folders = [project.save(step) for step in (1, 2, 3)]
    project.configure()
    open_session().close()
    shutil.rmtree(folders[1])
    project.save(1, value=7)
    evaluate()
    assert project.states() == {1: "done", 3: "stale"}
    assert project.states(column="reason")[3] == "the run started over at step 1"


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_events_ends_in_the_tables_of_one_clean_run(project, seed):
    training = Training(project, seed)
    events = ["save"] * 3 + ["delete"] * 2 + ["overwrite", "edit_task", "look", "evaluate", "kill"]
    for event in training.random.choices([*events, "change_while_queued"], k=14):
        getattr(training, event)()
    training.evaluate()
    assert evaluate() == []
    states, reasons, rows = (
        project.states(),
        project.states(column="reason"),
        project.table("metrics"),
    )

    assert training.on_disk.keys() <= states.keys() <= training.seen.keys()
    # A deleted checkpoint has no row only if it is of a training that has since started over.
    checkpoints = open_session(read_only=True).snapshot.catalog.runs["a"].checkpoints
    assert all(checkpoints[step].superseded for step in training.seen.keys() - states.keys())
    done = {step for step, state in states.items() if state == "done"}
    assert project.values() == {step: training.seen[step] * training.factor for step in done}
    for step in states.keys() - done:
        assert states[step] in ("lost", "stale") and reasons[step]
        assert step not in training.on_disk or "started over" in reasons[step]
        assert states[step] == "stale" or training.mode == "none"

    project.output = project.root / "clean"
    training.configure(output="clean")
    evaluate()
    clean = [row for row in project.table("metrics") if int(row["step"]) in done]
    assert clean == [row for row in rows if int(row["step"]) in training.on_disk]
