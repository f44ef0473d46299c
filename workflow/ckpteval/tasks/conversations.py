"""A row's conversation, in the forms that data sets write it."""

import json
from typing import Any

from ckpteval.core import notes
from ckpteval.core.errors import UserError, some_of
from ckpteval.tasks.base import Example
from ckpteval.tasks.fields import list_field, parse_cell
from ckpteval.tasks.requests import Turn, text_of
from ckpteval.tasks.rows import Row

_SHAREGPT_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_NEED_NO_CONTENT = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Arguments of apply_chat_template itself. A row must not choose its template, for one.
_NOT_FOR_ROWS = frozenset(
    {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages"}
)


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    if refused := sorted(_NOT_FOR_ROWS & options.keys()):
        raise ValueError(f"`chat_options` cannot set {some_of(refused)}")
    return options


def _turns_in(row: Row, field: str) -> list[Turn]:
    # "interactions", "text" and "only_last" are mistral-finetune's.
    other = field == "messages" and row.fields.get(field) is None and "interactions" in row.fields
    given = list_field(row, "interactions" if other else field, "messages")
    turns = [_turn(each, f"{row.place}: message {n}") for n, each in enumerate(given, 1)]
    system = row.fields.get("system")
    lacks_system = "role" not in given[0] and turns[0]["role"] != "system"
    if system and isinstance(system, str) and lacks_system:
        turns.insert(0, {"role": "system", "content": system})  # ShareGPT keeps it apart
    return turns


def conversation_in(row: Row, field: str) -> Example:
    """Read a row's messages, the turns to score, and the chat template's other arguments."""
    turns = _turns_in(row, field)
    replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
    wanted = replies[-1:] if row.fields.get("only_last") is True else replies
    scored = [i for i in wanted if turns[i].get("weight") != 0]
    if not scored or scored[0] == 0:
        raise UserError(
            f"{row.place}: the conversation has no assistant turn to score, or starts with one",
            'each needs a message with the role "assistant", after at least one other',
        )
    return _for_template(turns, row) | {"scored": scored}


def prompt_in(row: Row, field: str) -> tuple[Example, str]:
    """Read a conversation whose next turn is wanted. A last reply is returned apart from it."""
    turns = _turns_in(row, field)
    reply = text_of(turns.pop()) if turns[-1]["role"] == "assistant" else ""
    if not turns:
        raise UserError(f"{row.place}: the conversation has no message before the assistant's")
    return _for_template(turns, row), reply


def _for_template(turns: list[Turn], row: Row) -> Example:
    example: Example = {"messages": list(map(_message, turns))}
    options = _options(row)
    return example | ({"options": _as_json(options)} if options else {})


def texts_only(example: Example) -> Example:
    """Reduce the conversation to roles and texts, as it was read before revision 1."""
    rest = {name: value for name, value in example.items() if name != "options"}
    return rest | {"messages": [each[:2] for each in example["messages"]]}


def _turn(given: object, place: str) -> Turn:
    # A table has the same fields for every message, so those that one lacks are null.
    turn = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if "role" not in turn and isinstance(turn.get("from"), str):
        turn = _from_sharegpt(turn, place)
    if "content" not in turn and "text" in turn:
        turn["content"] = turn.pop("text")
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = _objects(calls, f'{place}: "tool_calls"')
    content, is_result = turn.get("content"), turn.get("role") in ("tool", "ipython")
    if isinstance(content, list) and not is_result:
        turn["content"] = [_text_part(part, place) for part in content]
    if content is None:
        is_usable = any(map(turn.get, _NEED_NO_CONTENT))
    else:
        is_usable = is_result or isinstance(content, str | list)  # a tool's result may be any data
    if not (is_usable and isinstance(turn.get("role"), str)):
        raise UserError(
            f'{place} needs a "role" and a "content" text', f"it has: {some_of(turn) or 'neither'}"
        )
    return turn


def _from_sharegpt(turn: Turn, place: str) -> Turn:
    speaker, value = turn.pop("from").lower(), turn.pop("value", None)
    turn["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return turn | ({} if value is None else {"content": value})
    calls = _objects(value, f"{place}: the function call")
    return turn | {"tool_calls": [{"type": "function", "function": each} for each in calls]}


def _text_part(part: object, place: str) -> Turn:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if not (isinstance(part, dict) and kind in _TEXT_PARTS and isinstance(part.get("text"), str)):
        raise UserError(
            f'{place} has a part of the type "{kind}" with no "text"',
            "only text can be scored; remove the part or the row",
        )
    return {"type": "text", "text": part["text"]}


def _message(turn: Turn) -> list[str]:
    said = {key: value for key, value in turn.items() if key != "weight"}
    text = text_of(said)
    is_plain = said == {"role": said["role"], "content": text}
    return [said["role"], text] if is_plain else [said["role"], text, _as_json(said)]


def _options(row: Row) -> dict[str, Any]:
    given = row.fields.get("chat_template_kwargs")
    settings = _objects(given, f'{row.place}: "chat_template_kwargs"')[0] if given else {}
    if refused := sorted(_NOT_FOR_ROWS & settings.keys()):
        raise UserError(f'{row.place}: "chat_template_kwargs" cannot set {some_of(refused)}')
    options = {name: value for name, value in settings.items() if value is not None}
    for name in ("tools", "documents"):
        try:
            if (value := row.fields.get(name)) and (objects := _objects(value, f'"{name}"')):
                options[name] = objects
        except UserError:  # a field of that name may mean something else
            notes.warn(f'the field "{name}" is not a list of objects, so it is left out')
    return options


def _objects(value: object, what: str) -> list[dict[str, Any]]:
    """Read one object or a list of them. A table's cell holds them as JSON text."""
    value = parse_cell(value)
    items = list(map(parse_cell, value)) if isinstance(value, list) else [value]
    objects = [each for each in items if isinstance(each, dict)]
    if len(objects) < len(items):
        raise UserError(f"{what} must hold JSON objects, not {value!r:.100}")
    return objects


def _as_json(value: object) -> str:
    """Write JSON with the keys in their given order, since templates print them."""
    return json.dumps(value, ensure_ascii=False, default=str)
