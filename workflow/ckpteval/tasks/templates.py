"""Jinja templates over a row: sandboxed, and strict about what the row lacks."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ckpteval.core import notes
from ckpteval.core.bounded import Allowance, PastLimit, capped_memory
from ckpteval.core.errors import UserError, abridged, some_of
from ckpteval.core.limits import LARGEST_ROW, mebibytes
from ckpteval.tasks.rows import Row


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError('a value is null, and would be printed as "None"')
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise ValueError('it prints a function; write row["name"] for a field of that name')
    return value


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printable
)
_SHORT = 4096
_MISSING_NAME = re.compile(r"'([^']*)'(?: is undefined)?$")


class _Template:
    def __init__(self, source: str) -> None:
        self._source, self._allowance = source, Allowance()
        only_prints = not is_template(source) or bool(names_in_template(source))
        self._is_quick = only_prints and len(source) < _SHORT

    @cached_property
    def _compiled(self) -> tuple[jinja2.Template, set[str]]:
        """Compile the template and list its names. This is lazy, as Jinja evaluates constants."""
        names = jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(self._source))
        return _ENVIRONMENT.from_string(self._source), names

    def render(self, row: Row, more: Mapping[str, Any]) -> str:
        if self._is_quick:  # most only print fields, which costs less than setting the limits
            return self._render(row, more)
        with capped_memory():
            return self._allowance.run(partial(self._render, row, more))

    def _render(self, row: Row, more: Mapping[str, Any]) -> str:
        compiled, names = self._compiled
        used = {name: row.fields[name] for name in names if name in row.fields}
        pieces, size = [], 0
        for piece in compiled.generate(row.fields | used | {"row": row.fields, **more}):
            pieces.append(piece)
            if (size := size + len(piece)) > LARGEST_ROW:
                raise PastLimit(f"its text is over the limit of {mebibytes(LARGEST_ROW)}")
        notes.count_text(size)
        return "".join(pieces)


_template_of = lru_cache(maxsize=256)(_Template)


def render(template: str, row: Row, setting: str) -> str:
    """Render the template that `setting` holds. A field's bare name stands for that field."""
    if template in row.fields:
        return str(row.get(template, setting))
    if not is_template(template):
        for name in re.findall(r"(?<!\w)\{([^{}]+)\}", template):
            if name in row.fields:
                raise UserError(
                    f'{setting} has "{{{name}}}", which would be the same for every row',
                    f'write a field as "{_placeholder(name)}", or put such text within {{% raw %}}',
                )
    return render_template(template, row, setting)


def render_template(template: str, row: Row, setting: str, more: Mapping[str, Any] = {}) -> str:
    """`more` are further names, which hide the row's fields."""
    try:
        return _template_of(template).render(row, more)
    except jinja2.TemplateSyntaxError as error:
        printed = map(str.strip, re.findall(r"\{\{([^{}]*)\}\}", template))
        awkward = next((n for n in printed if n in row.fields and not n.isidentifier()), None)
        raise UserError(
            f"{setting} is not a valid template: {error.message}",
            f"write that field as {_placeholder(awkward)}" if awkward else "",
        ) from None
    except Exception as error:  # a template can raise whatever its expressions do
        undefined = isinstance(error, jinja2.UndefinedError)
        if undefined and (missing := _MISSING_NAME.search(str(error))):
            raise row.lacks(missing[1], setting) from None
        reason = abridged(str(error), 400) or type(error).__name__
        raise UserError(f"{setting} cannot be rendered for {row.place}: {reason}") from None


def names_in_template(template: str) -> set[str]:
    """Name the fields of a template that only prints them, as `{{ a }}` or `{{ row["b c"] }}`."""
    printed = r"""\{\{-?\s*(?:(\w+)|row\[["']([^"']+)["']\])\s*-?\}\}"""
    if is_template(re.sub(printed, "", template)):
        return set()
    return {bare or quoted for bare, quoted in re.findall(printed, template)}


def check_bare_name(template: str, rows: list[Row], setting: str) -> None:
    """Catch a bare field name that rows lack, since the name itself would become their text."""
    lacking = [row for row in rows if template not in row.fields]
    if 0 < len(lacking) < len(rows):
        raise lacking[0].lacks(template, setting)
    if lacking and template.isidentifier():
        notes.warn(
            f'{setting} is "{template}", which is not a field of {rows[0].place}, so that word is '
            f"every row's {setting}; the fields are {some_of(rows[0].fields, 20)}"
        )


def is_constant(template: str, row: Row) -> bool:
    return template not in row.fields and not is_template(template)


def is_template(text: str) -> bool:
    return bool(re.search(r"\{[{%]", text))


def _placeholder(name: str) -> str:
    return f"{{{{ {name if name.isidentifier() else f'row[{name!r}]'} }}}}"


def render_varying(template: str, row: Row, setting: str) -> str:
    """Render a template that must use a field. A constant is taken for a typo and refused."""
    if template and is_constant(template, row):
        raise UserError(
            f'{setting} is "{template}", which uses no field and would be the same for every row',
            f'write a field as "{{{{ name }}}}"; {row.place} has: {some_of(row.fields, 20)}',
        )
    return render(template, row, setting)


def holds(condition: str, row: Row) -> bool:
    """Evaluate the Jinja expression `where` on a row."""
    bare = re.sub(r"^\s*\{\{(.*)\}\}\s*$", r"\1", condition, flags=re.DOTALL)
    for name, constant in _compared_with_no_text(bare):
        if isinstance(value := row.fields.get(name), str) and value.strip():
            raise UserError(
                f'{row.place}: `where` compares the text {value!r:.40} in "{name}" with {constant}',
                f"write `{name} | int` or `{name} | float` for a number, "
                "or put the other side in quotes",
            )
    printed = "{{ 'text' if _value is string else 'yes' if _value else 'no' }}"
    verdict = render_template(f"{{% set _value = ({bare}) %}}{printed}", row, "where")
    if verdict == "text":  # a table's cell "false" or "0" would count as true
        raise UserError(
            f"{row.place}: `where` gives a text, and not true or false",
            f"compare it with something, as in {bare.strip()} == 'yes'",
        )
    return verdict == "yes"


@lru_cache(maxsize=256)
def _compared_with_no_text(condition: str) -> list[tuple[str, object]]:
    """List the fields that are compared with a number or a bool, as in `level != 3`.

    A CSV file's "3" is not 3, so such a condition would silently keep other rows than for JSON.
    """
    try:
        tree = _ENVIRONMENT.parse(f"{{{{ ({condition}) }}}}")
    except (jinja2.TemplateSyntaxError, RecursionError):  # rendering reports it
        return []
    found = []
    for comparison in tree.find_all(nodes.Compare):
        sides = [comparison.expr, *(each.expr for each in comparison.ops)]
        items = [item for side in sides for item in getattr(side, "items", [side])]
        constants = [item.value for item in items if isinstance(item, nodes.Const)]
        if constants and all(isinstance(each, int | float) for each in constants):
            found += [(side.name, constants[0]) for side in sides if isinstance(side, nodes.Name)]
    return found
