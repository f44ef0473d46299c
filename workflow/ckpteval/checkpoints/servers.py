"""Checking `model.server`, and naming it in the inputs of the text that it generates."""

from ckpteval.core.digest import digest, digest_files
from ckpteval.core.errors import UserError
from ckpteval.core.settings import ServerSettings
from ckpteval.tasks.programs import Program

_NUMBERS = ("port", "gpus", "threads", "max_length")
_TEXTS = ("model", "dtype", "scratch")


def server_digest(settings: ServerSettings) -> str:
    """The program is not looked for here, since only the job's node may have it."""
    program = Program([*(settings.command or ()), *settings.args], "model.server")
    fields = dict.fromkeys(_NUMBERS, 1) | dict.fromkeys(_TEXTS, "a")
    words = program.words(fields)
    for name in ("model", "port") if settings.command else ():
        if program.words(fields | {name: fields[name] * 2}) == words:
            raise UserError(f"model.server: `command` must pass {{{{ {name} }}}} to the server")
    scripts = sorted(digest_files([file]) for file in program.sources())
    return digest([settings.type, program.without_scripts(), scripts])
