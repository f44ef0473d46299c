"""Names in a tracker: templates over a run's arguments, ids, and addresses without passwords."""

import re
from typing import Annotated

import jinja2
from pydantic import AfterValidator

from ckpteval.core.digest import digest
from ckpteval.trackers.base import TrainingRun

# A password may hold any character, and so may the query. The address is what lies between them.
_URI = re.compile(
    r"(?P<scheme>[^:/]*://)((?P<user>.*?)@)??"
    r"(?P<place>(\[[\w:]*\]|[^:/?@]*)(:\d+)?(/[^?@]*)?)(\?(?P<query>.*))?",
    re.DOTALL,
)


def valid_template(template: str) -> str:
    try:
        jinja2.Environment().from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"not a valid template: {error.message}") from None
    return template


Template = Annotated[str, AfterValidator(valid_template)]


def is_constant(template: str) -> bool:
    return not re.search(r"\{[{%#]", template)


def fill(template: str, training: TrainingRun, setting: str) -> str:
    # These imports are here because they take a third of the sender's start-up time.
    from ckpteval.formats.arguments import flattened
    from ckpteval.tasks.rows import Row
    from ckpteval.tasks.templates import render

    if is_constant(template):  # `render` would take a bare word for an argument's name
        return template.strip()
    arguments = flattened(training.arguments) | training.arguments
    fields = arguments | {"run": training.name, "run_args": arguments}
    return render(template, Row(fields, f'the run "{training.name}"'), setting).strip()


def shortened(name: str, longest: int) -> str:
    """Cut a name to length. It ends in a digest, since long names often differ only at the end."""
    return name if len(name) <= longest else f"{name[: longest - 9]}-{digest(name)[:8]}"


def run_id(training: TrainingRun) -> str:
    """Make the run's id from its name and folder, so that two runs of one name stay apart."""
    readable = re.sub(r"[^a-z0-9]+", "-", training.name.lower())[:32].strip("-")
    return f"{readable or 'run'}-{digest([training.name, training.folder])[:12]}"


def without_credentials(uri: str) -> str:
    parts = _URI.fullmatch(uri)
    return f"{parts['scheme']}{parts['place']}" if parts else uri.rpartition("@")[2]


def credentials_in(uri: str) -> list[str]:
    """Return the URI's secret parts: the password (or a token as the user), and the query."""
    parts = _URI.fullmatch(uri)
    if parts is None:
        return []
    user, _, password = (parts["user"] or "").partition(":")
    return [text for text in (password or user, parts["query"]) if text]
