"""Looking at the file system: every run that the config names or that has results."""

import contextlib
import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ckpteval.checkpoints.discovery import Found, discover, why_nothing
from ckpteval.checkpoints.history import History, Sighting
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.renumbering import Misread
from ckpteval.checkpoints.runs import Run
from ckpteval.config.project import Project
from ckpteval.config.sources import Reference, Source
from ckpteval.config.task_names import TaskNames
from ckpteval.control.requests import standing_requests
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import read_if_present, write_if_changed
from ckpteval.core.store import Store, read_record
from ckpteval.layouts.naming import is_step_folder

_MOST_NAMED = 8


@dataclass
class Scan:
    project: Project
    task_names: TaskNames
    requests: set[tuple[str, int]]
    runs: dict[str, Run] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    missed: dict[str, str] = field(default_factory=dict)
    """Those skipped that look like checkpoints. The warnings name them."""
    warnings: list[str] = field(default_factory=list)
    events: list[str] = field(default_factory=list)
    """The warnings that only one look can find. Later scans of the same command repeat them."""

    def require_checkpoints(self) -> None:
        if not any(run.steps() for run in self.runs.values()):
            raise UserError("\n".join(self.warnings))

    def save(self) -> None:
        """Only the holder of the controller's lock may call this."""
        store = self.project.store
        write_if_changed(store.task_names_file(), self.task_names.model_dump_json().encode())
        store.reader.save()
        for run in self.runs.values():
            if run.dtype_was_lost and run.dtype:
                store.fix_dtype(run.name, run.dtype)
            if run.history.steps:
                content = run.history.model_dump_json().encode()
                write_if_changed(store.history_file(run.name), content, durable=True)
                write_if_changed(store.spare_history_file(run.name), content)
            for step in run.newly_hashed:
                store.forget_hash(run.history.weights_stamp(step))
            run.newly_hashed.clear()


def scan(project: Project, hold: Hold, previous: Scan | None = None) -> Scan:
    """Writes nothing. The histories of a `previous` scan are taken over in place of the files'."""
    store = project.store
    warnings, unusable = list[str](), list[str]()
    events = list(previous.events) if previous else _lost_corrections(store)
    names, requests = TaskNames.of(project), standing_requests(store, warnings)
    result = Scan(project, names, requests, warnings=warnings, events=events)
    found = _discover_all(project, result)
    stored, runs_of = store.stored_runs(unusable), defaultdict[tuple[int, str], set[str]](set)
    warnings += [f"{path} cannot be read, so a run may be missing" for path in unusable]
    if left := names.take_up(project, stored):
        events.append(
            f"the config no longer has {some_of(left, 50)}, which left the tables; the results "
            f"are kept under {store.output}, and come back with the task"
        )
    for name, each in found.items():
        for item, sources in each.values():
            for source in sources:
                runs_of[id(source), item.candidate.path].add(name)
    for name in sorted(
        found.keys() | stored.keys() | (previous.runs.keys() if previous else set())
    ):
        earlier = previous.runs.get(name) if previous else None
        history = earlier.history if earlier else _history(store, name, stored.get(name), events)
        entries = list(found.get(name, {}).values())
        if entries:
            history.run_dir = entries[0][0].run_dir
            paths = sorted({source.path for _, each in entries for source in each})
            if paths != history.sources:
                history.sources, history.passed_over = paths, []
        sources = [s for s in project.config.sources() if _names_run(s, history, entries)]
        if any(source.model != sources[0].model for source in sources):
            raise UserError(
                f"run {name} is named by two sources with different `model` settings",
                "make them equal, or give one source a `name` so that the runs are kept apart",
            )
        if sources:
            history.is_reference = isinstance(sources[0], Reference)
        run = result.runs[name] = Run(history=history, sources=sources)
        run.requested = {step for each, step in result.requests if each == name}
        entries = run.renumber(entries, store, hold)
        _note_moved(run, runs_of)
        run.take_in(history, entries, following=previous is not None)
        run.settle_accounts(project.config, store, hold)
        result.skipped |= run.skipped | run.missed
        result.missed |= run.missed
        result.warnings += run.warnings
        _check_results_in_run(run)
        if run.without_epoch:
            steps = some_of(sorted(run.without_epoch))
            result.warnings.append(f"`select` goes by epoch, and {name} has none at step {steps}")
    _describe_empty_sources(result)
    _name_the_missed(result)
    result.warnings += events
    return result


def _note_moved(run: Run, runs_of: dict[tuple[int, str], set[str]]) -> None:
    """`runs_of` has the runs in which each source, by its id, has found each checkpoint."""
    if not is_step_folder(os.path.basename(run.history.run_dir)):
        return  # only such a folder can have been taken for a run
    for step, sighting in run.history.steps.items():
        now = {n for source in run.sources for n in runs_of.get((id(source), sighting.path), ())}
        if now and run.name not in now:
            run.misread[step] = Misread(f"{sighting.path} now belongs to the run {min(now)}")


def _name_the_missed(result: Scan) -> None:
    """One line for each reason. What another source has taken has its row."""
    used = {run.history.steps[step].path for run in result.runs.values() for step in run.present}
    by_reason = defaultdict(list)
    for path, reason in result.missed.items():
        if path not in used:
            by_reason[reason].append(path)
    for reason, paths in by_reason.items():
        result.warnings.append(f"skipped {some_of(paths, _MOST_NAMED)}: {reason}")


Entries = dict[str, tuple[Found, list[Source]]]


def _discover_all(project: Project, result: Scan) -> dict[str, Entries]:
    runs: dict[str, Entries] = defaultdict(dict)
    folders: dict[str, str] = {}
    real = cache(os.path.realpath)
    resolved = project.store.output.resolve()
    output = {str(path) for path in (resolved, *resolved.parents)}
    for place, source in project.config.placed_sources():
        try:
            discovery = discover(source)
        except UserError as error:
            raise UserError(f"{project.source.locate(place)}: {error}") from None
        result.skipped |= discovery.skipped
        result.missed |= discovery.missed
        for item in discovery.found:
            folder = real(item.run_dir)
            if folders.setdefault(item.run, folder) != folder:
                raise UserError(
                    f'two folders give the run name "{item.run}": {folders[item.run]} and {folder}',
                    "give one of their sources a `name`",
                )
            parent, name = os.path.split(item.candidate.path)
            path = f"{real(parent)}/{name}"
            if path in output:
                raise UserError(
                    f"output: {project.store.output} lies in the checkpoint {item.candidate.path}",
                    "the trainer may delete it, or be confused by it; choose a folder elsewhere",
                )
            runs[item.run].setdefault(path, (item, []))[1].append(source)
    return runs


def _check_results_in_run(run: Run) -> None:
    for step, sources in run.present.items():
        sighting = run.history.steps[step]
        if sighting.contents.owns_run_folder and any(s.results_in_run for s in sources):
            raise UserError(
                f"results_in_run: the trainer of {run.name} would take a folder in "
                f"{run.history.run_dir} for a checkpoint, and delete it or resume from it",
                "leave it out: the same files are under `output`",
            )


def _names_run(source: Source, history: History, entries: list[tuple[Found, list[Source]]]) -> bool:
    if entries:
        return any(source is other for _, sources in entries for other in sources)
    if isinstance(source, Reference):
        return False
    prefixed = source.name is None or history.run.startswith(f"{source.name}/")
    return source.path in history.sources and prefixed


def _history(store: Store, run: str, stored_steps: list[int] | None, events: list[str]) -> History:
    """`stored_steps` is None for a run that is new, or whose folder was deleted to drop it."""
    history = read_record(store.history_file(run), History)
    if history is None and stored_steps is not None:
        history = read_record(store.spare_history_file(run), History)
        outcome = (
            "its second copy is used"
            if history
            else "it is rebuilt from the results, which tell neither the arguments of deleted "
            "checkpoints nor whether the run started over"
        )
        events.append(f"{store.history_file(run)} was damaged or missing, so {outcome}")
    history = history or History(run=run)
    for step in stored_steps or ():
        if step not in history.steps and (results := store.results(run, step, damaged_too=True)):
            sighting = history.steps[step] = Sighting.from_results(results)
            history.run_dir = history.run_dir or str(Path(sighting.path).parent)
    return history


def _lost_corrections(store: Store) -> list[str]:
    content = read_if_present(store.corrections_file())
    with contextlib.suppress(ValueError):
        json.loads(b"{}" if content is None else content)
        return []
    return [f"{store.corrections_file()} was damaged, so earlier results are checked again"]


def _describe_empty_sources(result: Scan) -> None:
    active = [run for run in result.runs.values() if run.present or run.unfinished]
    for index, source in enumerate(result.project.config.checkpoints):
        if not any(source is other for run in active for other in run.sources):
            place = result.project.source.locate(("checkpoints", index))
            skipped = [f"skipped {path}: {why}" for path, why in list(result.skipped.items())[:3]]
            problem = UserError(
                f'{place}: no checkpoint matches "{source.path}"', why_nothing(source), *skipped
            )
            result.warnings.append(str(problem))
