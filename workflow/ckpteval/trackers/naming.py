"""Names in a tracker: templates over a run's arguments, ids, and addresses without passwords."""

import re
from typing import Annotated

import jinja2
from pydantic import AfterValidator

from ckpteval.core.digest import digest
from ckpteval.trackers.base import Training

# A password may hold any character, and so may the query. The address is what lies between them.
_URI = re.compile(
    r"(?P<scheme>[^:/]*://)((?P<user>.*?)@)??"
    r"(?P<place>(\[[\w:]*\]|[^:/?@]*)(:\d+)?(/[^?@]*)?)(\?(?P<query>.*))?",
    re.DOTALL,
)


def _compiles(template: str) -> str:
    try:
        jinja2.Environment().from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"not a valid template: {error.message}") from None
    return template


Template = Annotated[str, AfterValidator(_compiles)]


def is_constant(template: str) -> bool:
    return not re.search(r"\{[{%#]", template)


def fill(template: str, training: Training, setting: str) -> str:
    # These take a third of a sender's start.
    from ckpteval.formats.arguments import flattened
    from ckpteval.tasks.rows import Row
    from ckpteval.tasks.templates import render

    if is_constant(template):  # `render` would take a bare word for an argument's name
        return template.strip()
    arguments = flattened(training.arguments) | training.arguments
    fields = arguments | {"run": training.name, "run_args": arguments}
    return render(template, Row(fields, f'the run "{training.name}"'), setting).strip()


def shortened(name: str, longest: int) -> str:
    """Long names often differ only at the end, so a digest keeps them apart."""
    return name if len(name) <= longest else f"{name[: longest - 9]}-{digest(name)[:8]}"


def run_id(training: Training) -> str:
    """Two trainings of one name, in different folders, must not form one curve."""
    readable = re.sub(r"[^a-z0-9]+", "-", training.name.lower())[:32].strip("-")
    return f"{readable or 'run'}-{digest([training.name, training.folder])[:12]}"


def without_credentials(uri: str) -> str:
    parts = _URI.fullmatch(uri)
    return f"{parts['scheme']}{parts['place']}" if parts else uri.rpartition("@")[2]


def credentials_in(uri: str) -> list[str]:
    """The password, or a token in the user's place, and the query."""
    parts = _URI.fullmatch(uri)
    if parts is None:
        return []
    user, _, password = (parts["user"] or "").partition(":")
    return [text for text in (password or user, parts["query"]) if text]
