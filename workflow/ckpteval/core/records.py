"""What the controller and the workers write for each other, and for later releases."""

import copy
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import PydanticSerializationError, to_json

from ckpteval.core.digest import digest
from ckpteval.core.errors import UserError
from ckpteval.core.files import Stamp, changed_files
from ckpteval.core.settings import ModelSettings, Resources

FORMAT = 1
"""The version of the stored format. docs/results.md describes it."""

REVISION = 1
"""Raised by each release that corrects how results are computed. See corrections/faults.py."""

ABSENT = "none"
"""Stands for the digest of a part that a checkpoint does not have."""

MAX_DEATHS = 3
"""A result fails once this many jobs have been killed while computing it."""


def indented_json(content: Any) -> str:
    """JSON has no infinity, but its readers take a number that is too large for one."""
    try:
        text = to_json(content, indent=2, inf_nan_mode="constants").decode()
    except PydanticSerializationError:  # half of a surrogate pair, which the slower one escapes
        text = json.dumps(content, indent=2)
    return re.sub(r"Infinity(?=,?\n)", "1e999", text) if "Infinity" in text else text


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()


class Report(Record):
    """What a worker process answers to a command. See core/worker_calls.py."""

    error: str | None = None


class Metric(Record):
    value: float
    stderr: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    n: int | None = None
    formula: str | None = None
    """How the value follows from its terms: a name in `estimates.FORMULAS`."""
    terms: list[list[float]] | None = Field(default=None, exclude=True, repr=False)
    """A few numbers for each example. They are stored in a file of their own."""


class Provenance(Record):
    """How a result came about. None of this decides whether it is current."""

    definition: dict[str, Any]
    device: str
    versions: dict[str, str]
    seconds: float
    finished: str
    host: str
    job: str


class Result(Record):
    """One task's scores for one checkpoint. Once stored, it never changes."""

    format: int = FORMAT
    run: str
    step: int
    epoch: float | None
    checkpoint: str
    task: str
    """The task's name at the time. The task is recognised by `task_key`."""
    task_key: str
    outputs_key: str | None = None
    """Tasks that share this key differ only in how they score the model's outputs."""
    inputs: dict[str, str]
    """What the task read of the checkpoint: the dtype, and a digest for each other part."""
    metrics: dict[str, Metric]
    truncated: int = 0
    """How many examples were cut to fit the model's window."""
    examples_key: str | None = None
    """A digest of the examples, where they come from the run and so are not in `task_key`."""
    higher_is_better: dict[str, bool] = {}
    """The metrics' directions, where only running the task could tell them."""
    provenance: Provenance
    revision: int = 0
    """The `REVISION` of the release that computed it."""
    replaces: str | None = None
    """The key of a result for the same task and inputs that a correction has outdated."""
    vocabulary: str | None = None
    """A digest of the tokenizer's tokens and their ids, however its files were written."""
    unjudged_key: str | None = None
    """With a judge's grades: the task key of the result that has the rest."""

    @property
    def key(self) -> str:
        return digest([self.task_key, self.inputs, *filter(None, [self.replaces])])[:20]

    def beside(self, outdated: Collection[str]) -> "Result":
        """Return this result under a key that no outdated one has, since those stay on disk."""
        if self.key not in outdated:
            return self
        return self.model_copy(update={"replaces": self.key}).beside(outdated)

    def unscored(self) -> "Result":
        """Return a result that only keeps the outputs. It is no task's, so no table shows it."""
        return self.model_copy(update={"task_key": digest([self.outputs_key]), "metrics": {}})


class Failure(Record):
    """Why a result could not be computed.

    A failure is written before each task starts and removed when it succeeds, so a job that is
    killed still leaves a record of what it was doing.
    """

    state: str
    """The `PlannedCheckpoint.state` that failed. In any other state the task is tried again."""
    reason: str
    details: str = ""
    limits: str | None = None
    """`PlannedTask.limits` at an ordinary error. With other limits the task is tried again."""
    deaths: int = 0
    """How many jobs died here; 0 for an ordinary error."""

    @property
    def final(self) -> bool:
        return self.deaths == 0 or self.deaths >= MAX_DEATHS


class Failures(Record):
    by_task_key: dict[str, Failure] = {}


class PlannedJudge(Record):
    """A task with a judge has two results: one with the text, and then one with the grades too."""

    key: str
    """The task key of the result with the grades."""
    unjudged_key: str
    replies_key: str
    """Judges that share this key give the same reply to the same prompt."""
    model: "PlannedCheckpoint | None"
    """A local judge's files. None for a URL."""


class PlannedTask(Record):
    """A task as jobs get it: its examples are rendered and frozen, so they read no data file."""

    name: str
    settings: dict[str, Any]
    key: str
    outputs_key: str | None
    earlier_key: str | None = None
    """Its key before revision 1, if that left out a part of the rows."""
    generates: bool = False
    judge: PlannedJudge | None = None

    @property
    def judged(self) -> "PlannedTask":
        """This task under the key of its last result, which has the judge's grades if any."""
        update = {"key": self.judge.key, "earlier_key": None} if self.judge else {}
        return self.model_copy(update=update)

    @property
    def examples_key(self) -> str:
        return self.judge.unjudged_key if self.judge else self.key

    def changed_inputs(self, read: Mapping[str, str], inputs: Mapping[str, str]) -> list[str]:
        """Compare what a result has read with `inputs`. The engine's text names no server."""
        implied = {"server": ABSENT} if self.generates else {}
        return [
            name for name, was in (implied | dict(read)).items() if inputs.get(name, ABSENT) != was
        ]

    @property
    def limits(self) -> str:
        """A digest of the settings that can make the task fail, but change no score."""
        timeout, url = self.settings.get("timeout"), (self.settings.get("judge") or {}).get("url")
        return digest([timeout, url] if url else timeout)

    def failure_among(self, failures: Mapping[str, Failure], state: str) -> Failure | None:
        """Return this task's failure, unless the checkpoint or the limits have changed since."""
        found = failures.get(self.key)
        still_holds = found and found.state == state and found.limits in (None, self.limits)
        return found if still_holds else None

    def result_among(self, results: list[Result], inputs: Mapping[str, str]) -> Result | None:
        matches = (r for r in results if self.has_key_of(r))
        return next((r for r in matches if not self.changed_inputs(r.inputs, inputs)), None)

    def has_key_of(self, result: Result) -> bool:
        scores_no_more = self.outputs_key in (None, self.key)
        keys = (self.key, self.judge and self.judge.key)
        return result.task_key in keys or (scores_no_more and self._had_key_of(result))

    def _had_key_of(self, result: Result) -> bool:
        return result.revision == 0 and result.task_key == self.earlier_key

    def has_outputs_of(self, result: Result) -> bool:
        """Check whether the result's task differs from this one at most in how it scores."""
        is_alike = (result.outputs_key or result.task_key) == (self.outputs_key or self.key)
        return is_alike or self._had_key_of(result)

    def outputs_among(self, results: list[Result], inputs: Mapping[str, str]) -> Result | None:
        """Find a stored result whose outputs this task can score without the model."""
        alike = filter(self.has_outputs_of, results)
        return next((r for r in alike if not self.changed_inputs(r.inputs, inputs)), None)


class Location(Record):
    """One place from which a checkpoint can be read, and where its other parts then lie."""

    path: str
    run_dir: str
    weights: list[str]
    parts: dict[str, str]
    """The folder that supplies each of config, adapter, tokenizer and image_processor."""
    stamps: dict[str, Stamp]
    """Every file that loading it reads, as the controller saw it."""


class Base(Record):
    """The weights of the model on which an adapter was trained."""

    weights: dict[str, Stamp]
    stamp: str
    """Names this version of the files until a worker has hashed them."""


class Share(Record):
    """One job's portion of a checkpoint that several jobs evaluate together."""

    group: str
    """An id that those jobs have in common."""
    number: int
    count: int
    start: float
    end: float
    """The job scores this stretch, within 0 to 1, of each task that can be divided."""


def digest_of_mean(members: Iterable[Mapping[str, str]]) -> str:
    """The digest of an average's weights, from the inputs of the checkpoints in it."""
    names = ("weights", "base_weights", "adapter", "config", "model_code")
    return digest([[each.get(name, ABSENT) for name in names] for each in members])


class PlannedCheckpoint(Record):
    """One checkpoint in a job: where to read it, how to load it, and which tasks to run."""

    run: str
    step: int
    epoch: float | None
    checkpoint: str
    model_type: str
    model: ModelSettings
    base: Base | str | None
    """An adapter's base model, or a message that says why it was not found."""
    locations: list[Location]
    """The held copy, if there is or will be one, then the original."""
    weights_stamp: str
    """Names this version of the weight files until a worker has hashed them."""
    inputs: dict[str, str]
    """As in `Result`. Lacks the weights' digests until they are hashed, and "dtype" until fixed."""
    state: str
    """A digest of everything whose change could turn a failure into a success."""
    logged: dict[str, float]
    only_trainable: bool
    tasks: list[str]
    hash_for: list[str] = []
    """Tasks that are not to run, but whose stored results wait for the weights' hash."""
    reads_weights: bool = True
    """False where its tasks only read what the trainer logged. The weights are then not hashed."""
    outdated: list[str] = []
    """The keys of its stored results that a correction has outdated."""
    share: Share | None = None
    race: str | None = None
    """The id of the race that may drop it before it has its results."""
    dtype_on_gpu: str | None = None
    """Stands in for the dtype of its own tensors, while its run has none fixed."""
    is_base: bool = False
    """Whether it is an adapter's base at step 0, with the tokenizer that the adapter was given."""
    is_unknown_format: bool = False
    """Whether only a converter can read its weights. All their bytes are then hashed."""
    members: list["PlannedCheckpoint"] = []
    """For an average: its checkpoints, oldest first. `locations` are then the newest's."""
    to_judge: dict[str, str] = {}
    """In a judge's job: the key of the stored result that each task is to be graded on."""

    @property
    def read_from(self) -> list["PlannedCheckpoint"]:
        return self.members or [self]

    def location(self) -> Location:
        """Return the first location whose files are unchanged, or else the original."""
        intact = (each for each in self.locations[:-1] if not changed_files(each.stamps))
        return next(intact, self.locations[-1])

    def run_dir(self, location: Location) -> str:
        """The run's folder, or the hold's copy of its small files if that is gone."""
        original = self.locations[-1].run_dir
        return original if os.path.isdir(original) else location.run_dir

    def run_args(self, by_digest: Mapping[str, dict[str, Any] | str]) -> dict[str, Any]:
        found = by_digest.get(self.inputs.get("run_args", ABSENT), {})
        if isinstance(found, str):
            raise UserError(found)
        return copy.deepcopy(found)


class Job(Record):
    """The plan of one job. It is a file, which a queued job may read after an upgrade."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT
    id: str
    output: str
    rank: int
    """Lower ranks start first."""
    resources: Resources
    needs_weights: bool
    """False where the job only scores stored outputs again, which it does on the controller."""
    key_variables: list[str] = []
    """The environment variables that hold judges' keys. The job is started without them."""
    on_cluster: bool
    shared_gpus: list[str]
    """The devices to take turns on, where no scheduler assigns them."""
    tasks: dict[str, PlannedTask]
    checkpoints: list[PlannedCheckpoint] = Field(alias="members")
    arguments: dict[str, dict[str, Any] | str]
    """The trainers' arguments, or why they cannot be read, by a checkpoint's input "run_args"."""

    @property
    def replies_key(self) -> str | None:
        """Names the judge, if this job is one's."""
        judges = (self.tasks[name].judge for each in self.checkpoints for name in each.to_judge)
        return next((judge.replies_key for judge in judges if judge), None)


class TokenQuestion(Record):
    """Asks for which of these tasks a tokenizer gave other tokens before revision 1."""

    model_type: str
    model: ModelSettings
    parts: dict[str, str]
    """The folders of the tokenizer and, if it can still be had, of the config."""
    tasks: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]]


class TokenFindings(Report):
    causes: dict[str, str | None] = {}
    """By task: "start", "chat_start", "boundary", "date", "conversation", or None if alike."""
    end_texts: list[str] | None = None
    """The end tokens that were left in outputs. None without the config."""


class Receipt(Record):
    """A job's only declared output."""

    files: list[str]
    """What the job wrote, for a reader whose file system lags behind."""
    hashes: dict[str, str]
    """The weights' digests, by `PlannedCheckpoint.weights_stamp`."""
