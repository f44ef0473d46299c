"""Checking `model.server`, and naming it in the inputs of the text that it generates."""

from collections.abc import Iterator

from ckpteval.core.digest import digest, digest_files
from ckpteval.core.errors import UserError
from ckpteval.core.settings import ServerSettings
from ckpteval.tasks.programs import Program

_NUMBERS = ("port", "gpus", "threads", "max_length")
_TEXTS = ("model", "dtype", "scratch")
# These change vLLM's memory and speed, and its text only by rounding, as another GPU does.
_OF_CAPACITY = {
    *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--cpu-offload-gb"),
    *("--max-model-len", "--max-num-seqs", "--max-num-batched-tokens", "--enforce-eager"),
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
    *("-tp", "-pp", "-dp", "--disable-custom-all-reduce", "--disable-log-stats"),
}


def server_digest(settings: ServerSettings) -> str:
    """The program is not looked for here, since only the job's node may have it."""
    program = Program([*(settings.command or ()), *settings.args], "model.server")
    fields = dict.fromkeys(_NUMBERS, 1) | dict.fromkeys(_TEXTS, "a")
    words = program.words(fields)
    for name in ("model", "port") if settings.command else ():
        if program.words(fields | {name: fields[name] * 2}) == words:
            raise UserError(f"model.server: `command` must pass {{{{ {name} }}}} to the server")
    if settings.type == "vllm":
        program = Program(list(_without_capacity(settings.args)), program.setting)
    scripts = sorted(digest_files([file]) for file in program.sources())
    return digest([settings.type, program.without_scripts(), scripts])


def _without_capacity(args: list[str]) -> Iterator[str]:
    """Leave out those flags, with their values. vLLM takes `_` for `-` in a flag's name."""
    counts = True
    for word in args:
        if word.startswith("-"):
            counts = word.partition("=")[0].replace("_", "-") not in _OF_CAPACITY
        if counts:
            yield word
