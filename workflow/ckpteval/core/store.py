"""The files under `output`. No other module knows where they lie."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ckpteval.core import files
from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError
from ckpteval.core.locks import Lock
from ckpteval.core.names import RESULTS_PREFIX, run_folder
from ckpteval.core.records import FORMAT, Failure, Failures, Pack, Receipt, Result

Row = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

METRICS = "metrics.json"
PROBLEMS = "problems.log"

_RESULTS = ".results"
_RESULT = "result.json"
_SAMPLES = "samples.jsonl"
_TERMS = "terms.json"
_HISTORY = "history.json"


def checkpoint_id(run: str, step: int) -> str:
    return f"{digest(run)[:16]}-{step}"


class Store:
    """Results lie in the runs' folders. No result depends on what is in `.ckpteval`."""

    def __init__(self, output: str | Path) -> None:
        self.output = Path(output)
        self.work = self.output / ".ckpteval"
        self.hashes_reported: dict[str, str] = {}
        self._results_read: dict[str, Result] = {}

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
        """Which earlier results the corrections change. It must outlive `.ckpteval`."""
        return self.output / ".corrections.json"

    def tracker_dir(self) -> Path:
        """For the ledgers of what has been published, and the trackers' own files."""
        return self.work / "trackers"

    def cache_file(self, name: str) -> Path:
        """For what is slow to work out from the results, and can be worked out again."""
        return self.work / "cache" / name

    # Results

    def results(self, run: str, step: int) -> list[Result]:
        """Every result ever stored for this step, oldest first."""
        return self._results_in(self._results_dir(run, step))

    def _results_in(self, results_dir: str) -> list[Result]:
        found = []
        for key in files.names_in(f"{results_dir}/{_RESULTS}"):
            path = f"{results_dir}/{_RESULTS}/{key}/{_RESULT}"
            if result := self._results_read.get(path) or read_record(path, Result):
                self._results_read[path] = result
                found.append(result)
        return sorted(found, key=lambda result: result.provenance.finished)

    def result_link(self, result: Result) -> str:
        """The result's folder, as seen from its eval-results directory."""
        return f"{_RESULTS}/{result.key}"

    def is_result_link(self, path: Path) -> bool:
        return path.is_symlink() and os.readlink(path).startswith(f"{_RESULTS}/")

    def result_file(self, result: Result) -> Path:
        return self.results_dir(result.run, result.step) / self.result_link(result) / _RESULT

    def samples(self, result: Result) -> list[Row]:
        lines = files.read_whole(self.result_file(result).with_name(_SAMPLES)).splitlines()
        return [json.loads(line) for line in lines]

    def terms(self, result: Result) -> dict[str, list[list[float]]]:
        """`Metric.terms` of each metric that has them."""
        content = files.read_if_present(self.result_file(result).with_name(_TERMS))
        return dict(json.loads(content)) if content else {}

    @contextmanager
    def draft(self, job: str) -> Iterator[Path]:
        """A folder to build a result in. It is removed unless it is committed."""
        folder = self.work / "drafts" / f"{job}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, draft: Path, result: Result, samples: Sequence[Row]) -> Path:
        """Rename a draft into place, so that a result is either whole or absent."""
        if samples:
            lines = "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
            files.write_durably(draft / _SAMPLES, lines.encode(errors="backslashreplace"))
        if terms := {name: metric.terms for name, metric in result.metrics.items() if metric.terms}:
            files.write_durably(draft / _TERMS, json.dumps(terms, separators=(",", ":")).encode())
        files.write_durably(draft / _RESULT, result.model_dump_json(indent=2).encode())
        target = self.result_file(result)
        if read_record(target, Result) is None:
            shutil.rmtree(target.parent, ignore_errors=True)  # a damaged one
            target.parent.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.rename(draft, target.parent)
            except OSError:  # a job on another node may have stored the same result just now
                files.refresh(target.parent.parent)
                if read_record(target, Result) is None:
                    raise
        return target

    # Runs

    def history_file(self, run: str) -> Path:
        return self.run_dir(run) / _HISTORY

    def stored_runs(self) -> dict[str, list[int]]:
        """Each run that has a folder here, with its steps that have an eval-results directory."""
        runs = {}
        for folder, subfolders, names in os.walk(self.output):
            suffixes = (name.removeprefix(RESULTS_PREFIX) for name in subfolders if _is_step(name))
            steps = sorted(map(int, suffixes))
            subfolders[:] = [name for name in subfolders if name[0] != "." and not _is_step(name)]
            run = self._run_named_in(folder, steps) if steps or _HISTORY in names else None
            if run is not None and self.run_dir(run) == Path(folder):
                runs[run] = steps
        return runs

    def _run_named_in(self, folder: str, steps: list[int]) -> str | None:
        for step in steps:
            for result in self._results_in(f"{folder}/{RESULTS_PREFIX}{step}"):
                return result.run
        history = read_record(f"{folder}/{_HISTORY}", _OfRun)
        return history.run if history else None

    def dtype_file(self, run: str) -> Path:
        return self.run_dir(run) / ".dtype"

    def fixed_dtype(self, run: str) -> str | None:
        content = files.read_if_present(self.dtype_file(run))
        return content.decode() if content else None

    def fix_dtype(self, run: str, dtype: str) -> None:
        """Fix the run's precision, unless another job was first."""
        if self.fixed_dtype(run) is None:
            with self._lock(f"dtype-{digest(run)}"):
                files.refresh(self.output)
                files.refresh(self.run_dir(run))
                if self.fixed_dtype(run) is None:
                    files.write_atomically(self.dtype_file(run), dtype.encode())

    # What workers tell the controller besides results

    def hash_file(self, weights_stamp: str) -> Path:
        return self.work / "hashes" / weights_stamp

    def weights_digest(self, weights_stamp: str) -> str | None:
        content = files.read_if_present(self.hash_file(weights_stamp))
        return content.decode() if content else self.hashes_reported.get(weights_stamp)

    def forget_hash(self, weights_stamp: str) -> None:
        self.hashes_reported.pop(weights_stamp, None)
        self.hash_file(weights_stamp).unlink(missing_ok=True)

    def failures_file(self, run: str, step: int) -> Path:
        return self.work / "failures" / f"{checkpoint_id(run, step)}.json"

    def failures(self, run: str, step: int) -> dict[str, Failure]:
        return (read_record(self.failures_file(run, step), Failures) or Failures()).by_task_key

    def set_failure(self, run: str, step: int, task_key: str, failure: Failure | None) -> None:
        others = {key: old for key, old in self.failures(run, step).items() if key != task_key}
        failures = Failures(by_task_key=others | ({task_key: failure} if failure else {}))
        if failures.by_task_key:
            files.write_atomically(self.failures_file(run, step), failures.to_json(), durable=False)
        else:
            self.failures_file(run, step).unlink(missing_ok=True)

    # Locks

    def controller_lock(self) -> Lock:
        return self._lock("controller")

    def job_lock(self, job: str) -> Lock:
        return self._lock(f"job-{job}")

    def submission_lock(self, job: str) -> Lock:
        """Held by the Snakemake to which a watcher has given the job."""
        return self._lock(f"submission-{job}")

    def checkpoint_lock(self, run: str, step: int) -> Lock:
        return self._lock(f"checkpoint-{checkpoint_id(run, step)}")

    def _lock(self, name: str) -> Lock:
        return Lock(self.work / "locks" / name)

    # Steering

    def request_file(self, run: str, step: int) -> Path:
        return self.work / "requests" / f"{checkpoint_id(run, step)}.json"

    def request_files(self) -> list[Path]:
        names = files.names_in(self.work / "requests")
        return [self.work / "requests" / name for name in names if name.endswith(".json")]

    def stop_file(self) -> Path:
        return self.work / "requests" / "stop"

    def give_way_file(self, job: str) -> Path:
        """Asks a job to end before its next checkpoint."""
        return self.work / "receipts" / f"{job}.give-way"

    def busy_folders(self) -> list[Path]:
        """Whatever a job or another command does changes one of these."""
        return [self.work / name for name in ("failures", "receipts", "requests")]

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

    def receipt_of(self, pack: Pack) -> Path:
        return self.receipt_file(pack.id, needs_weights=pack.needs_weights)

    def receipt(self, pack: Pack) -> Receipt | None:
        files.refresh(self.receipt_of(pack).parent)
        return read_record(self.receipt_of(pack), Receipt)

    def unfinished_jobs(self) -> list[str]:
        """The jobs whose plans have not been cleared away."""
        return [name.removesuffix(".json") for name in files.names_in(self.work / "plans")]

    def clear_job(self, pack: Pack) -> None:
        """Remove what a job that has ended left behind, except its log."""
        for draft in (self.work / "drafts").glob(f"{pack.id}-*"):
            shutil.rmtree(draft, ignore_errors=True)
        locks = (self.job_lock(pack.id).path, self.submission_lock(pack.id).path)
        for path in (
            *locks,
            self.give_way_file(pack.id),
            self.receipt_of(pack),
            self.plan_file(pack.id),
        ):
            path.unlink(missing_ok=True)

    def tidy(self, task_keys: set[str], keep_logs: int) -> None:
        """Remove the examples of other tasks, and the oldest logs."""
        for name in files.names_in(self.work / "examples"):
            if name.removesuffix(".json") not in task_keys:
                (self.work / "examples" / name).unlink(missing_ok=True)
        for name in files.names_in(self.work / "logs")[:-keep_logs]:  # job ids start with the time
            (self.work / "logs" / name).unlink(missing_ok=True)


class _Versioned(BaseModel):
    format: int = FORMAT


class _OfRun(_Versioned):
    run: str


def is_receipt(path: str) -> bool:
    """Whether this is the receipt of a job that reads weights."""
    return Path(path).match("receipts/*.evaluated")


def _is_step(name: str) -> bool:
    return name.startswith(RESULTS_PREFIX) and name.removeprefix(RESULTS_PREFIX).isdecimal()


def read_record(path: str | Path, kind: type[Model]) -> Model | None:
    """The record in a file. A damaged one counts as absent, so that it is made again."""
    content = files.read_if_present(path)
    if content is None:
        return None
    record = _parse(content, kind)
    version = getattr(record or _parse(content, _Versioned), "format", FORMAT)
    if version > FORMAT:
        raise UserError(
            f"{path} has format {version}, and this ckpteval reads up to format {FORMAT}",
            "upgrade ckpteval, or choose another `output`",
        )
    return record


def _parse(content: bytes, kind: type[Model]) -> Model | None:
    try:
        return kind.model_validate_json(content)
    except ValidationError:
        return None
