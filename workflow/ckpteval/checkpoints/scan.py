"""Scanning the file system for every run that the config names or that has results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ckpteval.checkpoints.averages import averaged, mean_of, sizes_of_averages
from ckpteval.checkpoints.catalog import Catalog, Checkpoint, Key, Run
from ckpteval.checkpoints.discovery import Found, discover_all, why_nothing
from ckpteval.checkpoints.history import History
from ckpteval.checkpoints.hold import Hold
from ckpteval.checkpoints.inspection import Inspection
from ckpteval.checkpoints.record import CheckpointRecord
from ckpteval.checkpoints.remote import Listings
from ckpteval.checkpoints.renumbering import (
    averages_taken_for_steps,
    moved_to_other_runs,
    renumber,
    reread,
)
from ckpteval.checkpoints.resumes import join, leave_out, take_over_saves
from ckpteval.checkpoints.run_scan import RunScan
from ckpteval.checkpoints.start import with_start
from ckpteval.checkpoints.torchtitan_rotary import lacks_scaling
from ckpteval.config.project import Project
from ckpteval.config.sources import Reference, Source
from ckpteval.config.task_names import TaskNames
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.files import write_if_changed
from ckpteval.core.record_files import read_record
from ckpteval.core.result_reader import Reading
from ckpteval.core.store import Store

_MOST_NAMED = 8
Readings = Callable[[str, int], list[Reading]]


class Scanner:
    """Makes catalogs. It keeps the runs' histories between scans, and writes only in `save`."""

    def __init__(self, store: Store) -> None:
        self._store, self.hold, self._listings = store, Hold(store), Listings(store)
        self._histories: dict[str, History] | None = None
        self._lasting_warnings: list[str] = []
        """Warnings that only one scan can find, and that the later ones repeat."""
        self._hashed: set[str] = set()
        self._recovered_dtypes: dict[str, str] = {}

    def scan(self, project: Project, readings: Readings | None = None) -> Catalog:
        store, earlier, lasting = self._store, self._histories or {}, list(self._lasting_warnings)
        self._listings.refresh(project)
        discovery, task_names, unreadable = (
            discover_all(project),
            TaskNames.of(project),
            list[str](),
        )
        stored = store.stored_runs(unreadable)
        warnings = [f"{path} cannot be read, so a run may be missing" for path in unreadable]
        if removed := task_names.note_config(project, stored):
            lasting.append(
                f"the config no longer has {some_of(removed, 50)}, which left the tables; the "
                f"results are kept under {store.output}, and come back with the task"
            )
        runs, skipped, missed = {}, discovery.skipped, discovery.missed
        histories = {
            name: earlier.get(name) or _load_history(store, name, stored.get(name), lasting)
            for name in sorted({*discovery.runs, *stored, *earlier})
        }
        former = [history for name, history in histories.items() if name not in discovery.runs]
        for name, history in histories.items():
            found = discovery.runs.get(name, [])
            join(history, found)
            take_over_saves(history, found, former)
            sources = _update_sources(history, found, project.config.sources())
            on_disk = self._inspect(history, found, sources, discovery.runs)
            _choose_what_to_download(history, on_disk, project)
            dtype = self._dtype_of(history, readings or store.readings)
            runs[name] = self._run_scan(history, sources).run(on_disk, dtype)
            _check_results_in_run(runs[name])
            with self._setting("start", project, runs[name], warnings):
                runs[name] = with_start(runs[name], history, self._run_scan)
            skipped |= on_disk.skipped | on_disk.missed
            missed |= on_disk.missed
            warnings += on_disk.warnings
        for run in list(runs.values()):
            for added, size in sizes_of_averages(run).items():
                with self._setting("average", project, run, warnings):
                    history = histories.setdefault(added, History(run=added))
                    if added in discovery.runs or any(r.layout for r in history.steps.values()):
                        raise UserError(f"there is a run {added} already", "set `name` or `run`")
                    runs[added] = averaged(run, size, history, store)
        catalog = Catalog(dict(sorted(runs.items())), task_names, skipped, ())
        warnings += (*_empty_sources(project, catalog), *_missed_paths(missed, catalog), *lasting)
        warnings += (*_doubtful_bases(catalog), *self._listings.warnings())
        self._histories, self._lasting_warnings = histories, lasting
        outages = self._listings.outages()
        return replace(catalog, warnings=(*outages, *warnings), outages=tuple(outages))

    def after_job(self, run: Run, step: int) -> Checkpoint:
        """One checkpoint, with the digests and the dtype that a job has found since the scan."""
        checkpoint, history = run.checkpoints[step], (self._histories or {})[run.name]
        dtype = run.dtype or self._store.fixed_dtype(run.name)
        if run.average_of and checkpoint.members:
            members = [self.after_job(run.average_of, each.step) for each in checkpoint.members]
            return mean_of(members, run.name, run.sources, dtype)
        if checkpoint.is_start and history.start:
            history = history.start
        if step not in history.steps:
            return checkpoint
        scan, is_readable = self._run_scan(history, run.sources), checkpoint.is_readable
        scan.learn_digest(step)
        scan.learn_base_digest(step, checkpoint.base, is_readable=is_readable)
        record = history.steps[step]
        inputs = record.current_inputs(dtype, is_readable=is_readable)
        return replace(checkpoint, record=record, inputs=inputs)

    def note_not_held(self, reasons: Mapping[Key, str | None]) -> None:
        """Remember why the hold lacks these checkpoints, to tell the user if they are lost."""
        for (run, step), reason in reasons.items():
            (self._histories or {})[run].update(step, not_held=reason)

    def save(self, catalog: Catalog) -> None:
        """Only the holder of the controller's lock may call this."""
        store = self._store
        write_if_changed(store.task_names_file(), catalog.task_names.model_dump_json().encode())
        store.reader.save()
        self._listings.cache.save()
        while self._recovered_dtypes:
            store.fix_dtype(*self._recovered_dtypes.popitem())
        for name, history in (self._histories or {}).items():
            if history.steps:
                content = history.model_dump_json().encode()
                write_if_changed(store.history_file(name), content, durable=True)
                write_if_changed(store.spare_history_file(name), content)
        while self._hashed:
            store.forget_hash(self._hashed.pop())

    @contextmanager
    def _setting(self, key: str, project: Project, run: Run, warnings: list[str]) -> Iterator[None]:
        """Name the key in an error. A watcher only warns, since it must go on holding."""
        try:
            yield
        except UserError as error:
            places = project.config.placed_sources()
            own = (place for place, s in places if s in run.sources and getattr(s, key))
            problem = f"{project.source.locate((*next(own, ()), key))}: {error}"
            if self._histories is None:
                raise UserError(problem) from None
            warnings.append(problem)

    def _run_scan(self, history: History, sources: tuple[Source, ...]) -> RunScan:
        known = self._listings.cache
        return RunScan(history, sources, self._store, self.hold, self._hashed.add, known)

    def _inspect(
        self,
        history: History,
        found: list[Found],
        sources: tuple[Source, ...],
        all_runs: Mapping[str, list[Found]],
    ) -> Inspection:
        """Give each checkpoint on disk its step, and add the whole ones to the history."""
        found, misread = reread(history, found, sources)
        misread = renumber(history, found, misread, self._store, self.hold)
        misread |= moved_to_other_runs(history, sources, all_runs)
        misread |= averages_taken_for_steps(history, sources)
        leave_out(history, sources, all_runs)
        on_disk = Inspection(history, found, misread, is_rescan=self._histories is not None)
        for step in [s for s in on_disk.misread if not self._store.readings(history.run, s)]:
            del history.steps[step], on_disk.misread[step]
        return on_disk

    def _dtype_of(self, history: History, readings: Readings) -> str | None:
        """The run's first result fixed its dtype, so that result can replace a lost file."""
        if dtype := history.dtype or self._store.fixed_dtype(history.run):
            return dtype
        results = (each.result for step in history.steps for each in readings(history.run, step))
        with_dtype = (result for result in results if result and "dtype" in result.inputs)
        if first := min(with_dtype, key=lambda result: result.provenance.finished, default=None):
            self._recovered_dtypes[history.run] = dtype = first.inputs["dtype"]
        return dtype


def _load_history(store: Store, run: str, steps: list[int] | None, warnings: list[str]) -> History:
    """`steps` have results. It is None for a run that is new, or whose results were deleted."""
    history = read_record(store.history_file(run), History)
    if history is None and steps is not None:
        history = read_record(store.spare_history_file(run), History)
        outcome = (
            "its second copy is used"
            if history
            else "it is rebuilt from the results, without the arguments of deleted "
            "checkpoints or any record that the run started over"
        )
        warnings.append(f"{store.history_file(run)} was damaged or missing, so {outcome}")
    history = history or History(run=run)
    for step in steps or ():
        is_known = step in history.steps or (step == 0 and history.start)
        if not is_known and (results := store.results(run, step, damaged_too=True)):
            history.steps[step] = CheckpointRecord.from_results(results)
            history.run_dir = history.run_dir or str(Path(results[-1].checkpoint).parent)
    return history


def _update_sources(
    history: History, found: list[Found], configured: Iterable[Source]
) -> tuple[Source, ...]:
    """The sources that name this run. The history notes them, for when its folder is gone."""
    if found:
        finders = {id(source) for item in found for source in item.sources}
        # A joined run keeps the source of an earlier job, whose checkpoints may all be gone.
        earlier = history.sources if history.folders else ()
        sources = tuple(
            source
            for source in configured
            if id(source) in finders
            or (source.path in earlier and (not source.run or source.run_name("") == history.run))
        )
        history.run_dir = found[0].run_dir
        if (paths := sorted({source.path for source in sources})) != history.sources:
            history.sources, history.passed_over = paths, []
    else:
        sources = tuple(
            source
            for source in configured
            if source.path in history.sources and not isinstance(source, Reference)
            if source.name is None or history.run.startswith(f"{source.name}/")
        )
    if any(source.model != sources[0].model for source in sources):
        raise UserError(
            f"run {history.run} is named by two sources with different `model` settings",
            "make them equal, or give one source a `name` so that the runs are kept apart",
        )
    if sources:
        history.is_reference = isinstance(sources[0], Reference)
        history.dtype = sources[0].model.dtype
    return sources


def _choose_what_to_download(history: History, on_disk: Inspection, project: Project) -> None:
    """Users' code gets whole shards, since helpers such as `dcp_to_torch_save` read every value."""
    for step, sources in on_disk.whole.items():
        if size := history.steps[step].contents.optimizer_bytes:
            is_whole = any(map(project.config.runs_user_code_on, sources))
            history.update(step, skipped_bytes=0 if is_whole else size)


def _check_results_in_run(run: Run) -> None:
    for each in run.checkpoints.values():
        if each.record.contents.owns_run_folder and any(s.results_in_run for s in each.sources):
            raise UserError(
                f"results_in_run: the trainer of {run.name} would take a folder in "
                f"{each.run_dir} for a checkpoint, and delete it or resume from it",
                "leave it out: the same files are under `output`",
            )


def _missed_paths(missed: Mapping[str, str], catalog: Catalog) -> Iterator[str]:
    """One warning for each reason. A path that another source could use is not named."""
    used = {each.record.path for each in catalog.checkpoints() if each.is_present}
    by_reason = defaultdict(list)
    for path, reason in missed.items():
        if path not in used:
            by_reason[reason].append(path)
    return (f"skipped {some_of(paths, _MOST_NAMED)}: {why}" for why, paths in by_reason.items())


def _doubtful_bases(catalog: Catalog) -> Iterator[str]:
    models = ((each.run, each.model) for each in catalog.checkpoints() if not each.members)
    configs = {run: m.parts.get("config") for run, m in models if m and m.type == "torchtitan"}
    if runs := [run for run, config in configs.items() if lacks_scaling(config)]:
        yield (
            f"{some_of(runs)}: model.base lacks the rotary scaling with which torchtitan trains "
            "its Llama 3 flavours (llama3, factor 8), so the scores may be wrong\n"
            "  unless you trained without it, use a config.json with Llama 3.1's rope_scaling"
        )


def _empty_sources(project: Project, catalog: Catalog) -> Iterator[str]:
    on_disk = {each.run for each in catalog.checkpoints() if each.is_present or each.incomplete}
    in_use = {id(source) for name in on_disk for source in catalog.runs[name].sources}
    skipped = [f"skipped {path}: {why}" for path, why in list(catalog.skipped.items())[:3]]
    for index, source in enumerate(project.config.checkpoints):
        if id(source) not in in_use:
            place = project.source.locate(("checkpoints", index))
            problem = f'{place}: no checkpoint matches "{source.path}"'
            yield str(UserError(problem, why_nothing(source), *skipped))
