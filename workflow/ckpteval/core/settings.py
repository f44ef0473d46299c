"""The parts of the config that jobs and tasks need too."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from ckpteval.core.errors import did_you_mean

_MOST_ERRORS = 100
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(min|[smhd])\s*"


class Settings(BaseModel):
    """A section of the config. Unknown keys are errors that name the nearest known one."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _hint_at_known_keys(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """Keep the other errors too, so that one run names every mistake in the config."""
        try:
            return validate(data)
        except ValidationError as error:
            errors = [_with_hint(each, cls.model_fields) for each in error.errors()[:_MOST_ERRORS]]
            raise ValidationError.from_exception_data(error.title, errors) from None


def _with_hint(error: ErrorDetails, known: Iterable[str]) -> InitErrorDetails:
    kind, text = error["type"], error["msg"]
    if kind in ("extra_forbidden", "invalid_key") and len(error["loc"]) == 1:
        kind, text = "unknown_key", f"unknown key; {did_you_mean(error['loc'][0], known)}"
    renewed = PydanticCustomError(kind, "{text}", {**error.get("ctx", {}), "text": text})
    return {"type": renewed, "loc": error["loc"], "input": error["input"]}


def parse_duration(text: str) -> float:
    """Seconds in "90", "45s", "10m", "1h30m" or "2d"."""
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"({_AMOUNT})+", text):
        raise ValueError(f'"{text}" is not a duration; write it like 45s, 10m, 1h30m or 2d')
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_AMOUNT, text))


def _seconds(value: Any) -> Any:
    return parse_duration(value) if isinstance(value, str) else value


def _minutes(value: Any) -> Any:
    has_unit = isinstance(value, str) and not value.isdigit()
    return -(-parse_duration(value) // 60) if has_unit else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _compiles(value: Any) -> Any:
    try:
        re.compile(str(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return value


Seconds = Annotated[NonNegativeFloat, BeforeValidator(_seconds, json_schema_input_type=float | str)]
Minutes = Annotated[PositiveInt, BeforeValidator(_minutes, json_schema_input_type=int | str)]
Strings = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
Numbers = Annotated[
    list[float], BeforeValidator(_listed, json_schema_input_type=list[float] | float)
]
Regex = Annotated[str, BeforeValidator(_compiles)]
DType = Literal["float32", "float16", "bfloat16", "float64"]
Axis = Literal["step", "epoch", "tokens"]


class LogSpaced(Settings):
    count: Annotated[int, Field(ge=2, le=100_000)]
    """How many points the geometric series has."""
    max: PositiveFloat | None = None
    """The last point. Default: the run's last checkpoint, so the points move as it grows."""


class Select(Settings):
    """Which checkpoints to evaluate: any of `steps`, `every` and `log_spaced`, then narrowed."""

    steps: Numbers | None = None
    """Exactly these steps."""
    every: PositiveFloat | None = None
    """The first checkpoint at or after each multiple."""
    log_spaced: LogSpaced | None = None
    """The first checkpoint at or after each point of a geometric series."""
    min: NonNegativeFloat | None = None
    """Leave out earlier checkpoints."""
    max: NonNegativeFloat | None = None
    """Leave out later checkpoints."""
    latest: PositiveInt | None = None
    """Keep only this many of the newest checkpoints that the other keys choose."""
    best: PositiveInt | None = None
    """For a task: keep only this many of each run's best checkpoints by `primary`."""
    by: Axis = "step"
    """Whether the other keys count steps, epochs or tokens."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}): nothing is selected")
        return self


class Resources(Settings):
    """What one job asks for. None of it changes a result."""

    gpu: NonNegativeInt = 1
    """GPUs per job. A model that does not fit on one is spread over them."""
    gpu_model: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    """Slurm's name for the kind of GPU, such as a100-80gb."""
    gres: str | None = None
    """Slurm's --gres, such as "gpu:a100-80gb:1", in place of `gpu` and `gpu_model`."""
    threads: PositiveInt = 4
    """CPU threads per job. Default: 4 on Slurm. Local jobs divide --cores among them."""
    mem_mb: PositiveInt = 16_000
    """Host memory per job on Slurm. Default: enough for the weights, and at least 16000."""
    runtime: Minutes = 60
    """The time limit on Slurm: minutes, or a duration such as "2h"."""
    max_mem_mb: PositiveInt | None = None
    """The most memory that a retry, or a job with large weights, may ask for."""
    max_runtime: Minutes | None = None
    """The most time that a retry may ask for."""
    slurm_partition: str | None = None
    """Slurm's --partition."""
    slurm_account: str | None = None
    """Slurm's --account."""
    qos: str | None = None
    """Slurm's --qos."""
    constraint: str | None = None
    """Slurm's --constraint."""
    slurm_extra: str | None = None
    """Further sbatch options."""
    checkpoints_per_job: PositiveInt | Literal["auto"] = "auto"
    """`auto` keeps every job slot busy and fits the time limit."""
    jobs_per_checkpoint: PositiveInt | Literal["auto"] = "auto"
    """The most jobs that may share one checkpoint. `auto` takes as many as finish it sooner."""
    batch_tokens: PositiveInt | None = None
    """Tokens per forward pass. The default suits the device, and is halved if memory runs out."""
    env: dict[str, str] | str | None = None
    """Environment variables for the job; or its conda environment, under `--sdm conda`."""

    @property
    def wants_gpu(self) -> bool:
        return bool(re.search("gpu|shard|mps", self.gres)) if self.gres else self.gpu > 0

    @property
    def names_gpu(self) -> bool:
        """Whether the config itself asks for a GPU, and not just the default."""
        return self.wants_gpu and bool(self.model_fields_set & {"gpu", "gpu_model", "gres"})


class ServerSettings(Settings):
    """An inference server that the job starts, and that generates in place of the engine."""

    type: Literal["vllm"] | None = None
    executable: str | None = None
    """The path of the `vllm` program, which may be in another environment."""
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """In place of `type`: any OpenAI-compatible server. It gets {{ model }} and {{ port }}."""
    args: list[str] = Field(default=[])
    """Further arguments."""
    parallel: PositiveInt | None = None
    """How many requests are under way at a time. Default: 256 for vLLM, else 16."""
    start_timeout: Annotated[Seconds, Field(gt=0)] = 1200
    """How long the server may take to get ready."""
    timeout: Annotated[Seconds, Field(gt=0)] = 600
    """How long it may go without sending any text."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.type is None) == (self.command is None):
            raise ValueError("give either `type: vllm` or a `command`")
        if self.command and self.executable:
            raise ValueError("`executable` is for `type: vllm`; a `command` starts with its own")
        if self.type and (fixed := {"--host", "--port"} & {a.partition("=")[0] for a in self.args}):
            raise ValueError(f"ckpteval sets {min(fixed)}, so leave it out of `args`")
        return self

    @property
    def at_a_time(self) -> int:
        return self.parallel or (256 if self.type else 16)


def _preset(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


AnyServer = Annotated[
    ServerSettings,
    BeforeValidator(_preset, json_schema_input_type=ServerSettings | Literal["vllm"]),
]


class ModelSettings(Settings):
    """How to turn a checkpoint into a model. What is left out is detected."""

    type: (
        Literal[
            "hf",
            "peft",
            "mistral",
            "grok",
            "graphcore_clip",
            "python",
            "megatron",
            "torchtitan",
            "olmo_core",
            "litgpt",
        ]
        | None
    ) = None
    base: str | None = None
    """A folder or Hub id: an adapter's base model, or the config and tokenizer for bare weights."""
    tokenizer: str | None = None
    """A folder or Hub id, used in place of the checkpoint's tokenizer; or CLIP's merges file."""
    dtype: DType | None = None
    """Default: the saved tensors' on a GPU, float32 on a CPU, fixed at the run's first result."""
    factory: str | None = None
    """file.py:build or module:build, where build(run_args) returns a torch.nn.Module."""
    convert: Annotated[list[str], Field(min_length=1)] | None = None
    """A program and its arguments, which write {{ checkpoint }} to {{ out }} for transformers."""
    weights_key: str | None = None
    """Where the weights are within the checkpoint, such as "ema" or "state_dict.teacher"."""
    rename: dict[Regex, str | None] = Field(default={})
    """Regular expressions and their replacements in the weights' names. null drops a weight."""
    trust_pickle: bool = False
    """Load the weights with plain `torch.load`, which runs whatever code the file names."""
    trust_remote_code: bool = False
    """Let transformers run the model's and the tokenizer's own code."""
    fast: bool = True
    """False evaluates with plain forward passes only."""
    server: AnyServer | None = None
    """`vllm`, or another inference server, to generate text with."""

    @model_validator(mode="after")
    def _check_factory(self) -> Self:
        if self.type is not None and (self.type == "python") != (self.factory is not None):
            raise ValueError("`type: python` and `factory` go together")
        if self.convert and not any(re.search(r"{{.*\bout\b", word) for word in self.convert):
            raise ValueError('`convert` must be told where to write: one word needs "{{ out }}"')
        if self.convert and self.type not in (None, "hf", "python"):
            raise ValueError(f"`convert` writes a transformers model, so `type` is not {self.type}")
        return self
