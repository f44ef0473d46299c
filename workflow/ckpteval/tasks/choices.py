"""A question's choices, in the forms that data sets write them."""

import difflib
from typing import Any, NamedTuple

from ckpteval.core import notes
from ckpteval.core.errors import UserError
from ckpteval.tasks.fields import label_text, list_field, parse_cell, texts_of
from ckpteval.tasks.rows import Fields, Row
from ckpteval.tasks.templates import is_constant, names_in_template, render


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str] | None = None


def choices_in(rows: list[Row], setting: str | list[str]) -> list[Choices]:
    """Read each row's choices. `setting` is a field with all of them, or a template for each."""
    columns = Fields.fromkeys(name for row in rows for name in row.fields)
    found = []
    for row in rows:
        if isinstance(setting, str):
            values, labels = _of_field(row, setting)
        else:
            values, labels = _of_templates(row, setting, columns), None
        # A table has as many columns as its longest question has choices.
        while values and _is_blank(values[-1]):
            values = values[:-1]
        if len(values) < 2:
            raise UserError(f"{row.place}: a question needs at least two choices, not {values}")
        if any(map(_is_blank, values)):
            raise UserError(
                f"{row.place}: choices holds a blank before its last text: {values!r:.200}",
                "only the last choices may be blank; give it a text, or move the later ones up",
            )
        own = labels and list(map(label_text, labels[: len(values)]))
        found.append(Choices(texts_of(values, "choices", row), own))
    return found


def _of_field(row: Row, name: str) -> tuple[list[Any], list[Any] | None]:
    """Read the choices' texts, and their labels if they have any, from one field."""
    parent, _, last = name.rpartition(".")
    has_labels_beside = last == "text" and parent and name not in row.fields
    value = parse_cell(row.get(parent if has_labels_beside else name, "choices"))
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):  # as in ARC
        labels = value.get("label")
        if labels is not None and not (isinstance(labels, list) and len(labels) == len(texts)):
            raise UserError(f'{row.place}: "{name}" needs one label for each text: {value!r:.200}')
        return texts, labels
    if isinstance(value, dict) and value:
        return list(value.values()), list(value)
    items = value if isinstance(value, list) and value else list_field(row, name, "choices")
    if not all(isinstance(item, dict) and "text" in item for item in items):
        return items, None
    labels = [item.get("label") for item in items]
    return [item["text"] for item in items], None if None in labels else labels


def _of_templates(row: Row, templates: list[str], columns: dict[str, Any]) -> list[Any]:
    """Render the choices, leaving out the last ones where all their fields are blank."""
    templates = list(templates)
    while templates and _shows_only_blanks(templates[-1], row, columns):
        template = templates.pop()
        if names_in_template(template) and not template.strip().startswith("{"):
            notes.corrected("a blank option was scored as a choice")
    _refuse_misspelt(templates, row)
    return [render(template, row, "choices") for template in templates]


def _shows_only_blanks(template: str, row: Row, columns: dict[str, Any]) -> bool:
    names = {template} if template in columns else names_in_template(template)
    return bool(names) and all(n in columns and _is_blank(row.fields.get(n)) for n in names)


def _is_blank(value: object) -> bool:
    return value is None or value != value or not str(value).strip()  # pandas writes NaN


def _refuse_misspelt(choices: list[str], row: Row) -> None:
    """Refuse a fixed choice that looks like a misspelling of the field names beside it."""
    named = [each for each in choices if each in row.fields]
    fixed = [each for each in choices if is_constant(each, row)]
    for text in fixed if len(named) > len(fixed) else ():
        if len(text) in map(len, named) or difflib.get_close_matches(text, named):
            remedy = f'to use it as fixed text, write "{{{{ {text!r} }}}}"'
            raise UserError(str(row.lacks(text, "choices")), remedy)
