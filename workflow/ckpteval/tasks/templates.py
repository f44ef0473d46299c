"""Jinja templates over a row: sandboxed, and strict about what the row lacks."""

import re
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ckpteval.core import notes
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.limits import LARGEST_ROW
from ckpteval.tasks.rows import Row


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError('a value is null, and would be printed as "None"')
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise ValueError('it prints a function; write row["name"] for a field of that name')
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(v) if isinstance(v, int | float) else len(v) for v in (left, right)]
        repeats = not all(isinstance(v, int | float) for v in (left, right))
        if (repeats and sizes[0] * sizes[1] > LARGEST_ROW) or (
            operator == "**" and sizes[1] > 1000
        ):
            raise ValueError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


_ENVIRONMENT = _Sandbox(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printable
)
_MISSING_NAME = re.compile(r"'([^']*)'(?: is undefined)?$")


@lru_cache(maxsize=256)
def _compile(template: str) -> tuple[jinja2.Template, set[str]]:
    """And the names that it uses."""
    names = jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(template))
    return _ENVIRONMENT.from_string(template), names


def render(template: str, row: Row, setting: str) -> str:
    """Render the template that `setting` holds. A field's bare name stands for that field."""
    if template in row.fields:
        return str(row.get(template, setting))
    if not _is_template(template):
        for name in re.findall(r"(?<!\w)\{([^{}]+)\}", template):
            if name in row.fields:
                raise UserError(
                    f'{setting} has "{{{name}}}", which would be the same for every row',
                    f'write a field as "{_placeholder(name)}", or put such text within {{% raw %}}',
                )
    return render_template(template, row, setting)


def render_template(template: str, row: Row, setting: str) -> str:
    try:
        compiled, names = _compile(template)
        used = {name: row.fields[name] for name in names if name in row.fields}
        return compiled.render(row.fields | used | {"row": row.fields})
    except jinja2.TemplateSyntaxError as error:
        meant = (
            name for name in re.findall(r"\{\{\s*(.*?)\s*\}\}", template) if name in row.fields
        )
        awkward = next((name for name in meant if not name.isidentifier()), None)
        raise UserError(
            f"{setting} is not a valid template: {error.message}",
            f"write that field as {_placeholder(awkward)}" if awkward else "",
        ) from None
    except Exception as error:  # a template can raise whatever its expressions do
        undefined = isinstance(error, jinja2.UndefinedError)
        if undefined and (missing := _MISSING_NAME.search(str(error))):
            raise row.lacks(missing[1], setting) from None
        raise UserError(f"{setting} cannot be rendered for {row.place}: {error}") from None


def names_in_template(template: str) -> set[str]:
    """The fields that it prints, if it does nothing else: `{{ a }}` and `{{ row["b c"] }}`."""
    printed = r"""\{\{-?\s*(?:(\w+)|row\[["']([^"']+)["']\])\s*-?\}\}"""
    if _is_template(re.sub(printed, "", template)):
        return set()
    return {bare or quoted for bare, quoted in re.findall(printed, template)}


def check_bare_name(template: str, rows: list[Row], setting: str) -> None:
    """Where a row lacks the field that a bare name stands for, the name would be its text."""
    lacking = [row for row in rows if template not in row.fields]
    if 0 < len(lacking) < len(rows):
        raise lacking[0].lacks(template, setting)
    if lacking and template.isidentifier():
        notes.warn(
            f'{setting} is "{template}", which is no field of {rows[0].place}, so that word is '
            f"every row's {setting}; the fields are {some_of(rows[0].fields, 20)}"
        )


def is_constant(template: str, row: Row) -> bool:
    return template not in row.fields and not _is_template(template)


def _is_template(text: str) -> bool:
    return bool(re.search(r"\{[{%]", text))


def _placeholder(name: str) -> str:
    return f"{{{{ {name if name.isidentifier() else f'row[{name!r}]'} }}}}"


def render_varying(template: str, row: Row, setting: str) -> str:
    """Render a template that makes no sense as a constant, so that a slip is not scored."""
    if template and is_constant(template, row):
        raise UserError(
            f'{setting} is "{template}", which uses no field and would be the same for every row',
            f'write a field as "{{{{ name }}}}"; {row.place} has: {some_of(row.fields, 20)}',
        )
    return render(template, row, setting)
