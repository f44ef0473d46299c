"""Jinja templates over a row: sandboxed, and strict about what the row lacks."""

import re
from functools import lru_cache
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ckpteval.core.errors import UserError, some_of
from ckpteval.tasks.data import Row


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError('a value is null, and would be printed as "None"')
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise ValueError('it prints a function; write row["name"] for a field of that name')
    return value


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printable
)
_MISSING_NAME = re.compile(r"'([^']*)'(?: is undefined)?$")


@lru_cache(maxsize=256)
def _compile(template: str) -> jinja2.Template:
    return _ENVIRONMENT.from_string(template)


def render(template: str, row: Row, setting: str) -> str:
    """Render the template that `setting` holds. A field's bare name stands for that field."""
    if template in row.fields:
        return str(row.get(template, setting))
    return render_template(template, row, setting)


def render_template(template: str, row: Row, setting: str) -> str:
    try:
        return _compile(template).render({**row.fields, "row": row.fields})
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{setting} is not a valid template: {error.message}") from None
    except Exception as error:  # a template can raise whatever its expressions do
        undefined = isinstance(error, jinja2.UndefinedError)
        if undefined and (missing := _MISSING_NAME.search(str(error))):
            raise row.lacks(missing[1], setting) from None
        raise UserError(f"{setting} cannot be rendered for {row.place}: {error}") from None


def render_varying(template: str, row: Row, setting: str) -> str:
    """Render a template that makes no sense as a constant, so that a slip is not scored."""
    if template and template not in row.fields and not re.search(r"\{[{%]", template):
        raise UserError(
            f'{setting} is "{template}", which uses no field and would be the same for every row',
            f'write a field as "{{{{ name }}}}"; {row.place} has: {some_of(row.fields, 20)}',
        )
    return render(template, row, setting)
