"""Reads and writes the files under `output`. No other module knows their paths."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, get_args

from ckpteval.core import failures, files
from ckpteval.core.activity import Activity
from ckpteval.core.digest import digest
from ckpteval.core.locks import Lock
from ckpteval.core.names import RESULTS_PREFIX, run_folder, safe_name
from ckpteval.core.parts import Part, read_parts
from ckpteval.core.record_files import Versioned, read_record
from ckpteval.core.records import Failure, Failures, Job, Receipt, Result, Share
from ckpteval.core.result_files import (
    RESULT,
    SAMPLES,
    TERMS,
    DamagedFile,
    StoredResult,
    contents_of,
)
from ckpteval.core.result_reader import Reading, ResultReader

Row = dict[str, Any]
Progress = Literal["parts", "results"]

METRICS = "metrics.json"
PROBLEMS = "problems.log"

_RESULTS = ".results"
_HISTORY = "history.json"
_DTYPE = re.compile(rb"b?float(16|32|64)")
_DIGEST = re.compile(rb"[0-9a-f]{32}")


def checkpoint_id(run: str, step: int) -> str:
    return f"{digest(run)[:16]}-{step}"


class Store:
    """Results lie in the runs' folders. No result depends on what is in `.ckpteval`."""

    def __init__(self, output: str | Path) -> None:
        self.output = Path(output)
        self.work = self.output / ".ckpteval"
        self.hashes_reported: dict[str, str] = {}
        self.reader = ResultReader(self.output, self.cache_file("checked"))

    def run_dir(self, run: str) -> Path:
        return self.output / run_folder(run)

    def results_dir(self, run: str, step: int) -> Path:
        return Path(self._results_dir(run, step))

    def _results_dir(self, run: str, step: int) -> str:
        return f"{self.output}/{run_folder(run)}/{RESULTS_PREFIX}{step}"

    def metrics_file(self, run: str, step: int) -> Path:
        return Path(f"{self._results_dir(run, step)}/{METRICS}")

    def table_file(self, name: str) -> Path:
        return self.output / f"{name}.csv"

    def report_file(self) -> Path:
        return self.output / "report.html"

    def corrections_file(self) -> Path:
        """This lists the results that corrections outdate, and must outlive `.ckpteval`."""
        return self.output / ".corrections.json"

    def tracker_dir(self) -> Path:
        """This folder holds the record of what was published, and the trackers' own files."""
        return self.work / "trackers"

    def replies_dir(self, replies_key: str) -> Path:
        """A judge's replies may have been paid for, so they must outlive `.ckpteval`."""
        return self.output / ".judges" / replies_key

    def cache_file(self, name: str) -> Path:
        """A cache file holds what is slow to compute from the results, and may be deleted."""
        return self.work / "cache" / name

    # Results

    def results(self, run: str, step: int, *, damaged_too: bool = False) -> list[Result]:
        """Every result ever stored for this step, oldest first.

        `damaged_too` includes those whose metrics can be read although another file is damaged.
        """
        readings = self.readings(run, step)
        return [r.result for r in readings if r.result and (damaged_too or not r.damaged)]

    def readings(self, run: str, step: int) -> list[Reading]:
        return self._readings_in(self._results_dir(run, step))

    def _readings_in(self, results_dir: str) -> list[Reading]:
        folder = f"{results_dir}/{_RESULTS}"
        found = [self.reader.read(f"{folder}/{key}") for key in files.names_in(folder)]
        return sorted(found, key=lambda r: r.result.provenance.finished if r.result else "")

    def result_link(self, result: Result) -> str:
        return f"{_RESULTS}/{result.key}"

    def link_task(self, task: str, result: Result) -> None:
        """Make eval-results-STEP/TASK lead to this result."""
        path = self.results_dir(result.run, result.step) / safe_name(task)
        # On a file system without links, metrics.json still names the result's folder.
        with suppress(OSError), files.replacing(path) as link:
            os.symlink(self.result_link(result), link)
            # Some ways of copying turn a link into a folder, which would keep an old result.
            if not path.is_symlink() and (path / RESULT).is_file():
                shutil.rmtree(path)

    def is_result_link(self, path: Path) -> bool:
        return path.is_symlink() and os.readlink(path).startswith(f"{_RESULTS}/")

    def result_file(self, result: Result) -> Path:
        return self.results_dir(result.run, result.step) / self.result_link(result) / RESULT

    def samples(self, result: Result) -> list[Row]:
        """Raises FileNotFoundError for a result that never had any."""
        return [json.loads(line) for line in self._read_beside(result, SAMPLES).splitlines()]

    def terms(self, result: Result) -> dict[str, list[list[float]]]:
        try:
            return dict(json.loads(self._read_beside(result, TERMS)))
        except FileNotFoundError:
            return {}

    def _read_beside(self, result: Result, name: str) -> bytes:
        path = self.result_file(result).with_name(name)
        if not (isinstance(result, StoredResult) and name in result.other_files()):
            return files.read_whole(path)
        content = files.read_if_present(path) or b""
        if not result.accepts(name, content):
            raise DamagedFile(path)
        return content

    @contextmanager
    def draft(self, job: str) -> Iterator[Path]:
        """Give a folder to build a result in. It is removed unless it is committed."""
        folder = self.work / "drafts" / f"{job}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, draft: Path, result: Result, samples: Sequence[Row]) -> Path:
        """Rename a draft into place, so that a result is either whole or absent."""
        for name, content in contents_of(result, samples).items():
            files.write_durably(draft / name, content)
        target = self.result_file(result)
        if self.reader.read_afresh(str(target.parent)).damaged:
            shutil.rmtree(target.parent, ignore_errors=True)  # if there is one
            target.parent.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.rename(draft, target.parent)
            except OSError:  # a job on another node may have stored the same result just now
                files.refresh(target.parent.parent)
                if self.reader.read_afresh(str(target.parent)).damaged:
                    raise
        return target

    # Parts

    def parts_dir(self, run: str, step: int) -> Path:
        return self.work / "parts" / checkpoint_id(run, step)

    def parts(self, run: str, step: int, *, afresh: bool = False) -> list[Part]:
        """`afresh` also finds those that a job on another node has stored just now."""
        for folder in (self.work, self.work / "parts") if afresh else ():
            files.refresh(folder)
        return read_parts(self.parts_dir(run, step))

    def checkpoints_with_parts(self) -> set[str]:
        return set(files.names_in(self.work / "parts"))

    # Runs

    def history_file(self, run: str) -> Path:
        return self.run_dir(run) / _HISTORY

    def spare_history_file(self, run: str) -> Path:
        """The history has a second copy, since nothing else describes deleted checkpoints."""
        return self.work / "histories" / f"{digest(run)}.json"

    def stored_runs(self, unusable: list[str] | None = None) -> dict[str, list[int]]:
        """Each run that has a folder here, with its steps that have an eval-results directory.

        The paths that should tell of a run, and cannot be read, are added to `unusable`.
        """
        unusable = [] if unusable is None else unusable

        def note(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError) and "lost+found" not in error.filename:
                unusable.append(error.filename)

        runs = {}
        for folder, subfolders, names in os.walk(self.output, onerror=note):
            suffixes = (name.removeprefix(RESULTS_PREFIX) for name in subfolders if _is_step(name))
            steps = sorted(map(int, suffixes))
            subfolders[:] = [name for name in subfolders if name[0] != "." and not _is_step(name)]
            run = self._run_named_in(folder, steps) if steps or _HISTORY in names else None
            if run is not None and self.run_dir(run) == Path(folder):
                runs[run] = steps
            elif run is None and _HISTORY in names:
                unusable.append(f"{folder}/{_HISTORY}")
        return runs

    def _run_named_in(self, folder: str, steps: list[int]) -> str | None:
        for step in steps:
            for reading in self._readings_in(f"{folder}/{RESULTS_PREFIX}{step}"):
                if reading.result:
                    return reading.result.run
        spare = self.spare_history_file(os.path.relpath(folder, self.output))
        history = read_record(f"{folder}/{_HISTORY}", _OfRun) or read_record(spare, _OfRun)
        return history.run if history else None

    def dtype_file(self, run: str) -> Path:
        return self.run_dir(run) / ".dtype"

    def fixed_dtype(self, run: str, *, afresh: bool = False) -> str | None:
        for folder in (self.output, self.run_dir(run)) if afresh else ():
            files.refresh(folder)
        return _read_word(self.dtype_file(run), _DTYPE)

    def fix_dtype(self, run: str, dtype: str) -> None:
        """Fix the run's precision, unless another job was first."""
        if self.fixed_dtype(run) is None:
            with self._lock(f"dtype-{digest(run)}"):
                if self.fixed_dtype(run, afresh=True) is None:
                    files.write_atomically(self.dtype_file(run), dtype.encode())

    # What workers tell the controller besides results

    def hash_file(self, weights_stamp: str) -> Path:
        return self.work / "hashes" / weights_stamp

    def weights_digest(self, weights_stamp: str) -> str | None:
        stored = _read_word(self.hash_file(weights_stamp), _DIGEST)
        return stored or self.hashes_reported.get(weights_stamp)

    def forget_hash(self, weights_stamp: str) -> None:
        self.hashes_reported.pop(weights_stamp, None)
        self.hash_file(weights_stamp).unlink(missing_ok=True)

    def failures_file(self, run: str, step: int) -> Path:
        return self.work / "failures" / f"{checkpoint_id(run, step)}.json"

    def failures(self, run: str, step: int, share: Share | None = None) -> dict[str, Failure]:
        """The failures by task key, as the job with this share is to see them."""
        return failures.by_task(self._failure_entries(run, step), share)

    def _failure_entries(self, run: str, step: int) -> dict[str, Failure]:
        return (read_record(self.failures_file(run, step), Failures) or Failures()).by_task_key

    def busy_checkpoints(self) -> set[str]:
        """The `checkpoint_id` of each that has failures, parts or a lock file, from listings."""
        failed = (name.removesuffix(".json") for name in files.names_in(self.work / "failures"))
        locks = (name.partition("checkpoint-")[2] for name in files.names_in(self.work / "locks"))
        locked = (name.partition(".")[0] for name in locks if name)
        return {*failed, *locked, *self.checkpoints_with_parts()}

    def set_failure(
        self, run: str, step: int, task_key: str, new: Failure | None, share: Share | None = None
    ) -> None:
        path = self.failures_file(run, step)
        with self._lock(f"failures-{checkpoint_id(run, step)}") if share else nullcontext():
            if share:  # a job on another node may have written the file just now
                files.refresh(path.parent)
            old = self._failure_entries(run, step)
            if entries := failures.with_failure(old, task_key, new, share):
                files.write_atomically(path, Failures(by_task_key=entries).to_json(), durable=False)
            else:
                path.unlink(missing_ok=True)

    # Locks

    def controller_lock(self) -> Lock:
        return self._lock("controller")

    def judge_lock(self, replies_key: str) -> Lock:
        return self._lock(f"judge-{replies_key}")

    def job_lock(self, job: str) -> Lock:
        return self._lock(f"job-{job}")

    def submission_lock(self, job: str) -> Lock:
        """The Snakemake process that submits a watcher's job holds this lock."""
        return self._lock(f"submission-{job}")

    def checkpoint_lock(self, run: str, step: int, share: Share | None = None) -> Lock:
        """Each of the jobs that share a checkpoint has a lock of its own."""
        suffix = f".{share.number}" if share else ""
        return self._lock(f"checkpoint-{checkpoint_id(run, step)}{suffix}")

    def activities(self, run: str, step: int) -> list[Activity]:
        """What each job that is at this checkpoint says that it is doing."""
        own, names = self.checkpoint_lock(run, step).path.name, files.names_in(self.work / "locks")
        said = (self._lock(name).holder() for name in names if name.partition(".")[0] == own)
        return [Activity.parse(each) for each in said if each is not None]

    def _lock(self, name: str) -> Lock:
        return Lock(self.work / "locks" / name)

    # Requests to a running command or job

    def request_file(self, run: str, step: int) -> Path:
        return self.work / "requests" / f"{checkpoint_id(run, step)}.json"

    def request_files(self) -> list[Path]:
        names = files.names_in(self.work / "requests")
        return [self.work / "requests" / name for name in names if name.endswith(".json")]

    def stop_file(self) -> Path:
        return self.work / "requests" / "stop"

    def give_way_file(self, job: str) -> Path:
        """Creating this file asks a job to end before its next checkpoint."""
        return self.work / "receipts" / f"{job}.give-way"

    def busy_folders(self) -> list[Path]:
        """List the folders that change whenever a job or another command does something."""
        return [self.work / name for name in ("failures", "receipts", "requests", "races")]

    def race_locks(self) -> Path:
        return self.work / "races"

    def hold_dir(self) -> Path:
        return self.work / "hold"

    # Jobs

    def plan_file(self, job: str) -> Path:
        return self.work / "plans" / f"{job}.json"

    def receipt_file(self, job: str, *, needs_weights: bool = True) -> Path:
        return self.work / "receipts" / f"{job}.{'evaluated' if needs_weights else 'rescored'}"

    def log_file(self, job: str) -> Path:
        return self.work / "logs" / f"{job}.log"

    def examples_file(self, task_key: str) -> Path:
        return self.work / "examples" / f"{task_key}.json"

    def task_names_file(self) -> Path:
        return self.work / "task-names.json"

    def receipt_of(self, job: Job) -> Path:
        return self.receipt_file(job.id, needs_weights=job.needs_weights)

    def receipt(self, job: Job) -> Receipt | None:
        files.refresh(self.receipt_of(job).parent)
        return read_record(self.receipt_of(job), Receipt)

    def note_progress(self, job: str, kind: Progress) -> None:
        """Leave word that this attempt at a job has stored something, should it be killed."""
        files.write_atomically(self._progress_file(job, kind), b"", durable=False)

    def progress(self, job: str) -> set[Progress]:
        """Return what the job has stored since the last `take_progress`."""
        files.refresh(self.work / "receipts")
        return {kind for kind in get_args(Progress) if self._progress_file(job, kind).exists()}

    def take_progress(self, job: str) -> set[Progress]:
        found = self.progress(job)
        for kind in found:
            self._progress_file(job, kind).unlink(missing_ok=True)
        return found

    def _progress_file(self, job: str, kind: Progress) -> Path:
        return self.work / "receipts" / f"{job}.stored-{kind}"

    def unfinished_jobs(self) -> list[str]:
        return [name.removesuffix(".json") for name in files.names_in(self.work / "plans")]

    def clear_job(self, job: Job) -> None:
        for draft in (self.work / "drafts").glob(f"{job.id}-*"):
            shutil.rmtree(draft, ignore_errors=True)
        self.take_progress(job.id)
        locks = (self.job_lock(job.id).path, self.submission_lock(job.id).path)
        job_files = (self.give_way_file(job.id), self.receipt_of(job), self.plan_file(job.id))
        for path in (*locks, *job_files):
            path.unlink(missing_ok=True)

    def tidy(self, task_keys: set[str], keep_logs: int) -> None:
        for name in files.names_in(self.work / "examples"):
            if name.removesuffix(".json") not in task_keys:
                (self.work / "examples" / name).unlink(missing_ok=True)
        for name in files.names_in(self.work / "logs")[:-keep_logs]:  # job ids start with the time
            (self.work / "logs" / name).unlink(missing_ok=True)


class _OfRun(Versioned):
    run: str


def is_receipt(path: str) -> bool:
    """Whether this is the receipt of a job that reads weights."""
    return Path(path).match("receipts/*.evaluated")


def _read_word(path: Path, form: re.Pattern[bytes]) -> str | None:
    """Read a file of one word. One that was cut short counts as absent."""
    content = (files.read_if_present(path) or b"").strip()
    return content.decode() if form.fullmatch(content) else None


def _is_step(name: str) -> bool:
    return name.startswith(RESULTS_PREFIX) and name.removeprefix(RESULTS_PREFIX).isdecimal()
